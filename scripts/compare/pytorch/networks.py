"""The networks that no installed library provides."""

import torch
from torch import Tensor, nn


class FaceBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        last_norm = nn.BatchNorm2d(outputs)
        nn.init.zeros_(last_norm.weight)
        self.branch = nn.Sequential(
            nn.BatchNorm2d(inputs),
            nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.PReLU(outputs),
            nn.Conv2d(outputs, outputs, 3, stride, padding=1, bias=False),
            last_norm,
        )
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1:
            self.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.branch(x)
        y += self.shortcut(x)
        return y


class IResNet50(nn.Module):
    """The face embedder of ArcFace (Deng et al., 2019): 112 x 112 pixels to 512 features."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64))
        self.stages = nn.Sequential()
        for inputs, width, blocks in [(64, 64, 3), (64, 128, 4), (128, 256, 14), (256, 512, 3)]:
            rest = (FaceBlock(width, width, 1) for _ in range(blocks - 1))
            self.stages.append(nn.Sequential(FaceBlock(inputs, width, 2), *rest))
        self.norm = nn.BatchNorm2d(512)
        self.head = nn.Sequential(nn.Dropout(0.4), nn.Linear(512 * 7 * 7, 512), nn.BatchNorm1d(512))

    def forward(self, x: Tensor) -> Tensor:
        features: Tensor = self.head(torch.flatten(self.norm(self.stages(self.stem(x))), 1))
        return features


def double_convolution(inputs: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for channels in (inputs, outputs):
        convolution = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
    return layers


class UNetLevel(nn.Module):
    """Halves the picture, runs the levels below, and joins their result to what it was given."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.MaxPool2d(2), double_convolution(width, 2 * width))
        self.below = UNetLevel(2 * width, depth - 1) if depth > 1 else nn.Identity()
        self.up = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
        self.merge = double_convolution(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.up(self.below(self.down(x)))
        y = nn.functional.pad(y, [0, x.shape[3] - y.shape[3], 0, x.shape[2] - y.shape[2]])
        merged: Tensor = self.merge(torch.cat([x, y], dim=1))
        return merged


def unet() -> nn.Module:
    """The segmenter of Ronneberger et al. (2015), with batch norm and 32 to 512 channels."""
    return nn.Sequential(double_convolution(3, 32), UNetLevel(32, 4), nn.Conv2d(32, 2, 1))


class Tagger(nn.Module):
    """Two bidirectional LSTM layers: scores for each step, and the last hidden states."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(80, 256, num_layers=2, bidirectional=True, batch_first=True)
        self.head = nn.Linear(512, 32)

    def forward(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        states, (hidden, _) = self.lstm(steps)
        return self.head(states), hidden


class Encoder(nn.Module):
    """A model of the transformers library, as a function from its main input to its first output."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        first: Tensor = self.model(x)[0]
        return first


class TextEncoder(nn.Module):
    """The same as `Encoder`, for padded token ids and their mask."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        first: Tensor = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return first
