"""Prepares a model for the GPU benchmark: `python -m scripts.benchmark.peers.gpu_cases FOLDER MODEL BATCH...`.

It exports the model and writes a case for each batch size. A case holds inputs, PyTorch's outputs in plain f32,
PyTorch's own errors in tf32 and f16, and the files that PyTorch runs. Those files are traced on the GPU, since a trace
records its device and element types.
"""

import copy
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ...compare.exported import Arrays, Exported, relative_error
from ...compare.pytorch.export import run
from ...compare.pytorch.formats import trace
from .cases import batched, case_folder, exported_module
from .gpu_engines import AS_LOADED_FILE, BEST_FILE, module_to_f16, to_f16


def prepare_case(case: Exported, module: nn.Module, halved: nn.Module, arrays: Arrays) -> None:
    inputs: tuple[Tensor, ...] = tuple(torch.from_numpy(array).cuda() for array in arrays)
    halves = tuple(map(to_f16, inputs))
    outputs = {}
    for precision in ("f32", "tf32"):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
        outputs[precision] = run(module, inputs)
    outputs["f16"] = run(halved, halves)
    case.add_sample(arrays, outputs["f32"])
    case.own_errors |= {name: relative_error(outputs[name], outputs["f32"]) for name in ("tf32", "f16")}
    trace(module, [inputs]).save(case.folder / AS_LOADED_FILE)
    torch.jit.freeze(trace(halved, [halves])).save(case.folder / BEST_FILE)
    case.save()


@torch.no_grad()
def prepare(root: Path, name: str, batches: Sequence[int]) -> None:
    warnings.simplefilter("ignore")
    exported, module = exported_module(root, name)
    module = module.cuda()
    halved = module_to_f16(copy.deepcopy(module))
    sample = [np.load(path) for path in exported.input_files(0)]
    for batch in batches:
        case = Exported(case_folder(root, name, "gpu", batch), exported.weights, own_errors=dict(exported.own_errors))
        case.files["traced"] = f"../{exported.files['traced']}"
        prepare_case(case, module, halved, batched(sample, batch))


if __name__ == "__main__":
    prepare(Path(sys.argv[1]), sys.argv[2], [int(batch) for batch in sys.argv[3:]])
