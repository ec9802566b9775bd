"""Computes face features for a folder of photos, keeping every result. Each photo should be one aligned face."""

import argparse
from pathlib import Path

import lowtide
import numpy as np
from PIL import Image

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path)
parser.add_argument("folder", type=Path)
parser.add_argument("output", type=Path, help="an .npz file, for `names` and `features`")
parser.add_argument("--device", default="cpu")
parser.add_argument("--memory-limit", default="1GiB")
arguments = parser.parse_args()

photos = sorted(path for path in arguments.folder.glob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
if not photos:
    parser.error(f"{arguments.folder} holds no JPEG or PNG files")

features = []
image = lowtide.Image(size=(112, 112), mean=0.5, std=0.5)
with lowtide.load(arguments.model, image=image, device=arguments.device, memory_limit=arguments.memory_limit) as model:
    for path in photos:
        with Image.open(path) as photo:
            features.append(model(photo))
    print(model.memory())

# The model has given its memory back. The results are still ours.
np.savez(arguments.output, names=[path.name for path in photos], features=np.concatenate(features))
print(f"wrote the features of {len(photos)} photos to {arguments.output}")
