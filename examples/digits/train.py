"""Trains the example classifier, and writes digits.pt, labels.txt and seven.png beside this file.

The data is the test set of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, 1998, UCI Machine
Learning Repository, CC BY 4.0), which ships with scikit-learn: 1,797 pictures of 8 x 8 pixels.
"""

from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

FOLDER = Path(__file__).parent
LABELS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SIDE = 16
HELD_OUT = 360
STEPS = 2000
BATCH = 64


def layer(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Digits(nn.Module):
    """Takes RGB or grey pictures of any size, light on dark or dark on light, and gives ten probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.side = SIDE
        self.features = nn.Sequential(layer(1, 16), layer(16, 32, 2), layer(32, 32), layer(32, 32, 2))
        self.classifier = nn.Linear(32 * (SIDE // 4) ** 2, len(LABELS))

    def scores(self, picture: Tensor) -> Tensor:
        grey = functional.adaptive_avg_pool2d(picture.mean(1, keepdim=True), (self.side, self.side))
        scores: Tensor = self.classifier(self.features(grey).flatten(1))
        return scores

    def forward(self, picture: Tensor) -> Tensor:
        return self.scores(picture).softmax(1)


def spread(*shape: int) -> Tensor:
    return 2 * torch.rand(shape) - 1


def augment(pictures: Tensor) -> Tensor:
    """Turns, shears, shrinks and moves each digit, and gives it another stroke, ink, paper and noise."""
    count = len(pictures)
    zoom = 1.25 + 0.35 * spread(count, 1, 1)
    transform = zoom * (torch.eye(2, 3) + spread(count, 2, 3) * torch.tensor([0.15, 0.25, 0.12]))
    grid = functional.affine_grid(transform, [count, 1, SIDE, SIDE], align_corners=False)
    ink = functional.grid_sample(pictures, grid, align_corners=False) ** torch.exp(0.8 * spread(count, 1, 1, 1))
    shaded = 0.15 + 0.15 * spread(count, 1, 1, 1) + ink * (0.8 + 0.4 * spread(count, 1, 1, 1))
    noisy = (shaded + 0.06 * torch.rand(count, 1, 1, 1) * torch.randn_like(ink)).clamp(0, 1)
    return torch.where(spread(count, 1, 1, 1) < 0, noisy, 1 - noisy)


def train(pictures: Tensor, answers: Tensor) -> Digits:
    model = Digits()
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=0.01, total_steps=STEPS)
    for _ in range(STEPS):
        batch = torch.randint(len(pictures), (BATCH,))
        optimiser.zero_grad()
        functional.cross_entropy(model.scores(augment(pictures[batch])), answers[batch]).backward()
        optimiser.step()
        schedule.step()
    return model.eval()


def save(model: nn.Module, path: Path) -> None:
    """Writes TorchScript without its debugging records, which hold paths on the machine that trained it."""
    whole = ZipFile(BytesIO(torch.jit.script(model).save_to_buffer()))
    with ZipFile(path, "w") as archive:
        for entry in whole.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                archive.writestr(entry.filename, whole.read(entry), entry.compress_type)


def main() -> None:
    torch.manual_seed(0)
    data = load_digits()
    pictures, answers = torch.tensor(data.images).float()[:, None] / 16, torch.tensor(data.target)
    model = train(pictures[:-HELD_OUT], answers[:-HELD_OUT])

    unseen, answers = 1 - functional.interpolate(pictures[-HELD_OUT:], 64, mode="bilinear"), answers[-HELD_OUT:]
    print(f"{int((model(unseen).argmax(1) == answers).sum())} of {HELD_OUT} held-out digits are right")
    Image.fromarray((255 * unseen[answers == 7][0, 0]).round().byte().numpy()).save(FOLDER / "seven.png")
    (FOLDER / "labels.txt").write_text("\n".join(LABELS) + "\n")
    save(model, FOLDER / "digits.pt")


if __name__ == "__main__":
    main()
