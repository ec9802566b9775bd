"""The program that the memory chart watches. Like many services, it keeps each call's result, and frees all at the end.

python -m scripts.compare.retain_results pytorch|pytorch-no-grad|lowtide MODEL INPUT.npy DEVICE
"""

import gc
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

CALLS = 40
CALLS_PER_SECOND = 4


def keep_results(call: Callable[[], Any]) -> list[Any]:
    results = [call()]
    start = time.monotonic()
    for index in range(1, CALLS):
        time.sleep(max(0.0, start + index / CALLS_PER_SECOND - time.monotonic()))
        results.append(call())
    return results


def with_lowtide(path: str, batch: Any, device: str) -> None:
    import lowtide

    with lowtide.load(path, device=device) as model:
        keep_results(lambda: model(batch))


def with_pytorch(path: str, batch: Any, device: str, gradients: bool) -> None:
    import torch

    def work() -> None:
        model = torch.jit.load(path, device).eval()
        with torch.set_grad_enabled(gradients):
            keep_results(lambda: model(torch.from_numpy(batch).to(device)).cpu())

    work()
    gc.collect()
    torch.cuda.empty_cache()


if __name__ == "__main__":
    engine, model_file, input_file, device_name = sys.argv[1:]
    if engine == "lowtide":
        with_lowtide(model_file, np.load(input_file), device_name)
    else:
        with_pytorch(model_file, np.load(input_file), device_name, gradients=engine == "pytorch")
    # This gives `lowtide watch` time to sample the memory that is left.
    time.sleep(1.5)
