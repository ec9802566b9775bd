"""Runs models on real photos through lowtide's image flags, beside PyTorch with Pillow."""

import tempfile
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from timm.data import ImageNetInfo
from torchvision import transforms

from .command import Lowtide, print_table
from .exported import Exported, bound_for, relative_error

# These two photos ship with scikit-learn, and are by danielbuechele and vultilion (CC BY 2.0).
PHOTOS = [Path(str(files("sklearn.datasets.images") / name)) for name in ("china.jpg", "flower.jpg")]

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# The usual PyTorch pipeline resizes with Pillow, which rounds to whole levels. lowtide does not round.
LEAST_COSINE = 0.999

# A check holds what was compared, PyTorch's answer or the bound, lowtide's answer, and whether it passes.
Check = tuple[str, str, str, bool]


def names(lowtide: Lowtide, exported: Exported, precision: str) -> Iterator[Check]:
    model, labels = torch.jit.load(exported.path("traced")), ImageNetInfo()
    resize = transforms.Resize(235, transforms.InterpolationMode.BICUBIC)
    steps = [resize, transforms.CenterCrop(224), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    flags = ["--shorter-side", "235", "--size", "224", "--interpolation", "cubic"]
    flags += ["--mean", ",".join(map(str, MEAN)), "--std", ",".join(map(str, STD))]
    for photo in PHOTOS:
        expected = int(model(transforms.Compose(steps)(Image.open(photo))[None]).argmax())
        actual = int(lowtide.outputs([exported.path("traced"), photo, *flags], precision)[0].argmax())
        theirs, ours = (labels.index_to_description(index) for index in (expected, actual))
        yield f"ResNet-50 ({exported.weights}) names {photo.name}", theirs, ours, actual == expected


def embeddings(lowtide: Lowtide, exported: Exported, precision: str, scratch: Path) -> Iterator[Check]:
    model, flags = torch.jit.load(exported.path("traced")), ["--size", "112", "--mean", "0.5", "--std", "0.5"]
    resize, normalise = transforms.Resize((112, 112), antialias=True), transforms.Normalize(0.5, 0.5)
    bound, shown = bound_for(exported, precision)
    for photo in PHOTOS:
        picture, lossless = Image.open(photo), scratch / f"{photo.stem}.png"
        picture.save(lossless)
        expected = model(normalise(resize(transforms.ToTensor()(picture)))[None]).numpy()
        error = relative_error(lowtide.outputs([exported.path("traced"), lossless, *flags], precision), [expected])
        yield f"face embeds {lossless.name}: relative L2 error", f"at most {shown}", f"{error:.1e}", error <= bound

        expected = model(normalise(transforms.ToTensor()(resize(picture)))[None]).numpy()[0]
        actual = lowtide.outputs([exported.path("traced"), photo, *flags], precision)[0][0]
        cosine = float(actual @ expected / np.linalg.norm(actual) / np.linalg.norm(expected))
        yield f"face embeds {photo.name}: cosine", f"at least {LEAST_COSINE}", f"{cosine:.5f}", cosine >= LEAST_COSINE


def compare_photos(lowtide: Lowtide, models: Mapping[str, Exported], precision: str) -> bool:
    with torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
        checks = [
            *names(lowtide, models["resnet50"], precision),
            *embeddings(lowtide, models["face"], precision, Path(scratch)),
        ]
    rows = ([what, theirs, ours, "matches" if passed else "WRONG"] for what, theirs, ours, passed in checks)
    print_table([f"On {lowtide.device} in {precision}", "PyTorch", "lowtide", "Result"], rows)
    return all(passed for *_, passed in checks)
