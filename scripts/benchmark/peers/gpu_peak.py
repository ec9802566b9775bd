"""Prints, as JSON, the card's name and its peak: the GFLOP/s of a large product of random matrices in cuBLAS."""

import json
import time

import torch

SIDE = 8192
PRODUCTS = 10


def gigaflops(dtype: torch.dtype) -> float:
    a, b = torch.randn(2, SIDE, SIDE, dtype=dtype, device="cuda")
    result, times = a @ b, []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(PRODUCTS):
            torch.mm(a, b, out=result)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 2 * SIDE**3 * PRODUCTS / min(times) / 1e9


if __name__ == "__main__":
    torch.backends.cuda.matmul.allow_tf32 = True
    peaks = {"f16": gigaflops(torch.float16), "tf32": gigaflops(torch.float32)}
    print(json.dumps({"card": torch.cuda.get_device_name(), "pytorch": torch.__version__, "peak_gigaflops": peaks}))
