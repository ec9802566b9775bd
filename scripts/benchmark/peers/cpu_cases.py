"""Prepares a model for the CPU benchmark: `python -m scripts.benchmark.peers.cpu_cases FOLDER MODEL BATCH...`.

For each batch size it writes a case, which holds inputs, PyTorch's outputs and the model's files. The files are
exported at exactly that shape, because the peers are fastest with fixed shapes.
"""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ...compare.exported import Exported
from ...compare.pytorch.export import run
from ...compare.pytorch.formats import FORMATS
from .cases import batched, case_folder, exported_module


@torch.no_grad()
def prepare(root: Path, name: str, batches: Sequence[int]) -> None:
    warnings.simplefilter("ignore")
    exported, module = exported_module(root, name)
    sample = [np.load(path) for path in exported.input_files(0)]
    for batch in batches:
        case = Exported(case_folder(root, name, "cpu", batch), exported.weights, own_errors=dict(exported.own_errors))
        arrays = batched(sample, batch)
        inputs = tuple(map(torch.from_numpy, arrays))
        case.add_sample(arrays, run(module, inputs))
        for file_format in ("traced", "onnx"):
            case.files[file_format], write = FORMATS[file_format]
            write(module, [inputs], case.path(file_format))
        case.save()


if __name__ == "__main__":
    prepare(Path(sys.argv[1]), sys.argv[2], [int(batch) for batch in sys.argv[3:]])
