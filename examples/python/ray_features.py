"""Computes face features for a folder of photos with Ray Data, in actors that each keep to a memory limit.

It uses the cluster that RAY_ADDRESS names, or else this machine. Every machine must see the model at the same path.
"""

import argparse
from io import BytesIO
from pathlib import Path
from typing import Any

import lowtide
import numpy as np
import ray.data
from PIL import Image


class Embed:
    def __init__(self, model: lowtide.Model) -> None:
        # Only its path and options travelled. This actor has loaded it in a runtime of its own.
        self.model = model

    def __call__(self, file: dict[str, Any]) -> dict[str, Any]:
        features = self.model(Image.open(BytesIO(file["bytes"])))[0]
        memory = self.model.memory()
        return {"path": file["path"], "features": features, "peak": memory.peak_bytes, "limit": memory.limit_bytes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("output", help="an .npz file, for `names` and `features`")
    parser.add_argument("--actors", type=int, default=2, help="at most")
    parser.add_argument("--memory-limit", default="512MiB", help="for each actor")
    arguments = parser.parse_args()

    image = lowtide.Image(size=(112, 112), mean=0.5, std=0.5)
    # A wrong file or option fails here, and not in every actor. A closed model still pickles.
    model = lowtide.load(arguments.model, image=image, threads=1, memory_limit=arguments.memory_limit)
    model.close()

    files = ray.data.read_binary_files(arguments.folder, include_paths=True, file_extensions=["jpg", "jpeg", "png"])
    actors = ray.data.ActorPoolStrategy(min_size=1, max_size=arguments.actors)
    rows = files.map(Embed, fn_constructor_args=[model], compute=actors, num_cpus=1).take_all()

    np.savez(
        arguments.output, names=[Path(row["path"]).name for row in rows], features=[row["features"] for row in rows]
    )
    peak, limit = (max(row[column] for row in rows) / 2**20 for column in ("peak", "limit"))
    print(f"{len(rows)} photos; no actor's model held more than {peak:.1f} of its {limit:.1f} MiB")


if __name__ == "__main__":
    main()
