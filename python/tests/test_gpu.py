"""Run from the repository's root, alone on the GPU, with -s to see the figures. Memory is that of the whole device."""

import ctypes
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lowtide
import numpy as np
import pytest
from support import DIGITS, METHODS, ROOT, VIDEO, Foreign, Legacy, python

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

# The smallest context takes over 250 MiB, and a small model in a shared one far less.
SECOND_CONTEXT_MIB = 200


def used_mib():
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.fixture(scope="module")
def torch():
    if shutil.which("nvidia-smi") is None:
        pytest.skip("there is no NVIDIA GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    return torch


@pytest.fixture
def cupy(torch):
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def affine(torch):
    """It gives x * 2 + 1."""
    with lowtide.load(METHODS, device="cuda") as model:
        yield model


def context_of(tensor):
    context, pointer_context = ctypes.c_void_p(), 1
    get = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute
    assert get(ctypes.byref(context), pointer_context, ctypes.c_uint64(tensor.data_ptr())) == 0
    return context.value


def share_the_gpu(first):
    """It runs in a fresh process, and prints MiB above where that started."""
    import torch

    start, x = used_mib(), np.random.default_rng(0).random((2, 3, 16, 16), "f4")
    figures = {}

    def use_torch():
        on_gpu = torch.from_numpy(x).cuda()
        assert torch.allclose((on_gpu @ on_gpu).sort().values.cpu(), torch.from_numpy(x @ x).sort().values, atol=1e-3)
        return on_gpu

    if first == "torch":
        use_torch()
        figures["alone"] = used_mib() - start
    model = lowtide.load(DIGITS, device="cuda", precision="f32")
    expected = model(x)
    if first == "lowtide":
        assert not torch.cuda.is_initialized()
        figures["alone"] = used_mib() - start
    on_gpu = use_torch()
    result, allocated_by_lowtide = model(on_gpu), torch.from_dlpack(model(Foreign(on_gpu)))
    figures["together"] = used_mib() - start
    assert context_of(allocated_by_lowtide) == context_of(on_gpu) is not None
    del allocated_by_lowtide

    model.close()
    figures["closed"] = used_mib() - start
    assert np.array_equal(on_gpu.cpu().numpy(), x)
    np.testing.assert_allclose((result + 0).cpu().numpy(), expected, atol=1e-5)
    use_torch()
    # A kernel that has not run before, and that needs a stack.
    assert torch.isfinite(torch.special.zeta(on_gpu.double() + 2, 1)).all()
    print(json.dumps(figures))


def test_one_context_beside_torch_in_either_order(torch):
    figures = {first: json.loads(python(__file__, first).stdout.splitlines()[-1]) for first in ("torch", "lowtide")}
    print(f"\nMiB, by who used the GPU first: {figures}")
    for order in figures.values():
        assert order["together"] - figures["torch"]["alone"] < SECOND_CONTEXT_MIB


def test_the_report_has_the_drivers_figure(affine):
    affine(np.ones(4, "f4"))
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    listed = dict(map(int, line.split(",")) for line in subprocess.check_output(query, text=True).splitlines())
    report = affine.memory()
    if os.getpid() in listed:
        assert abs(report.driver_bytes / 2**20 - listed[os.getpid()]) < 2
    else:
        assert report.driver_bytes is None and abs(report.card_bytes / 2**20 - used_mib()) < 2


def test_gpu_memory_is_flat_over_10000_face_calls(torch, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from scripts.compare.pytorch.models import build
    from scripts.compare.pytorch.untrained import randomise

    torch.manual_seed(0)
    with torch.no_grad():
        face = build("face")
        face.module.eval()
        randomise(face)
        (x,) = face.draw(1, 112)
        expected = face.module(x)
        torch.jit.trace(face.module, x, check_trace=False).save(tmp_path / "face.pt")

    x = x.cuda().requires_grad_()
    with lowtide.load(tmp_path / "face.pt", device="cuda") as model:
        results = [model(x).cpu() for _ in range(10)]
        before, held = used_mib(), model.memory()
        results += [model(x).cpu() for _ in range(10_000)]
        after, still_held = used_mib(), model.memory()
    error = float((results[0] - expected).norm() / expected.norm())
    host = (still_held.resident_bytes - held.resident_bytes) / 2**20
    print(f"\nGPU {before} -> {after} MiB, closed {used_mib()}; host +{host:.1f} MiB; error {error:.1e}\n{held}")
    assert after <= before and still_held.total_bytes == held.total_bytes
    assert error < 1e-2
    torch.testing.assert_close(results[-1], results[0])


def test_torch_layouts(torch, affine):
    x = torch.arange(24.0, device="cuda").reshape(4, 6)
    for given in (x, x.T, x[1:, 1::2], x.flatten()[1:], x[0].expand(3, 6), x[1, 2], x[:0], x.bfloat16()):
        torch.testing.assert_close(affine(given), given * 2 + 1, rtol=0, atol=0)


def test_host_input_gives_host_output(torch, affine):
    x = torch.arange(24.0).reshape(4, 6)
    for given in (x, x.T, x.pin_memory()):
        torch.testing.assert_close(affine(given), given * 2 + 1, rtol=0, atol=0)
    np.testing.assert_array_equal(affine(x.numpy()[::-1]), x.numpy()[::-1] * 2 + 1, strict=True)
    with lowtide.load(METHODS) as on_cpu, pytest.raises(lowtide.InputError, match="on cuda:0"):
        on_cpu(x.cuda())


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_out(torch, affine, source, target):
    out = torch.zeros(3, device=target)
    assert affine(torch.arange(3.0, device=source), out=out) is out and out.tolist() == [1, 3, 5]


def test_cupy(cupy, affine):
    host = np.arange(24, dtype="f4").reshape(4, 6)
    x = cupy.asarray(host)
    for view in (lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[::-1]):
        result = affine(view(x))
        assert type(result) is cupy.ndarray
        np.testing.assert_array_equal(result.get(), view(host) * 2 + 1, strict=True)
    out = cupy.empty_like(x)
    assert affine(x, out=out) is out and np.array_equal(out.get(), host * 2 + 1)


@contextmanager
def still_busy(torch, stream, write):
    """Queues `write` behind a tenth of a second of other work. Its kernel must have run before: loading one waits."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        write()
        assert not stream.query()
        yield
    torch.cuda.synchronize()


# In each of these tests the first round plans, allocates and loads kernels, which may wait for the whole device.
@pytest.mark.parametrize("wrap", [lambda x: x, Foreign, Legacy], ids=["torch", "versioned", "legacy"])
def test_a_busy_producer_is_waited_for(torch, affine, wrap):
    x, out, stream = torch.ones(1000, device="cuda"), torch.ones(1000, device="cuda"), torch.cuda.Stream()
    for value, target in enumerate([None, out, None, out], 1):
        with still_busy(torch, stream, lambda value=value: x.fill_(value)):
            result = affine(wrap(x), out=target)
        assert torch.from_dlpack(result).tolist() == [value * 2 + 1] * 1000


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign], ids=["torch", "versioned"])
def test_a_busy_out_is_waited_for(torch, affine, wrap):
    out, stream = torch.ones(1000, device="cuda"), torch.cuda.Stream()
    for _ in range(2):
        with still_busy(torch, stream, lambda: out.fill_(-1)):
            affine(np.ones(1000, "f4"), out=wrap(out))
        assert out.tolist() == [3] * 1000


def test_a_busy_cupy_stream_is_waited_for(torch, cupy, affine):
    x = cupy.zeros(1000, "f4")
    x.fill(9)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for value in (1, 2):
            with still_busy(torch, torch.cuda.ExternalStream(stream.ptr), lambda value=value: x.fill(value)):
                result = affine(x)
            assert result.tolist() == [value * 2 + 1] * 1000


def test_results_survive_close(torch, cupy):
    x = torch.arange(3.0, device="cuda")
    with lowtide.load(METHODS, device=x.device) as model:
        of_torch, of_cupy, own = model(x), model(cupy.arange(3, dtype="f4")), model(Foreign(x))
        model(x + 5)
    assert (type(own), own.device) == (lowtide.Tensor, "cuda:0")
    for result in (of_torch, of_cupy, np.asarray(own), torch.from_dlpack(own), np.from_dlpack(own, device="cpu")):
        assert (result + 1).tolist() == [2, 4, 6]
    copy = torch.from_dlpack(own.__dlpack__(copy=True))
    assert copy.is_cuda and copy.tolist() == [1, 3, 5] and copy.data_ptr() != torch.from_dlpack(own).data_ptr()
    with pytest.raises(BufferError):
        own.__dlpack__(dl_device=(1, 0), copy=False)


def test_frames_are_in_torchs_context_and_are_not_copied(torch):
    with lowtide.Runtime(device="cuda") as runtime:
        frames = [runtime.open_feed(VIDEO).read() for _ in range(16)]
        assert {context_of(torch.from_dlpack(frame)) for frame in frames} == {context_of(torch.ones(1, device="cuda"))}
        torch.from_dlpack(frames[0]).fill_(7)
        assert (np.asarray(frames[0]) == 7).all()


@pytest.mark.parametrize("grouped", [False, True])
def test_a_frame_is_not_overwritten_under_a_stream_that_still_reads_it(torch, grouped):
    with lowtide.Runtime(device="cuda") as runtime:
        expected = np.asarray(runtime.open_feed(VIDEO).read())
        source = runtime.open_feed(VIDEO, frames=1)
        source, stream = lowtide.FeedGroup([source]) if grouped else source, torch.cuda.Stream()
        shared = torch.from_dlpack(source.read())
        copy = shared.clone().zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(1_000_000_000)
            copy.copy_(shared)
        assert not stream.query()
        del shared
        for _ in range(29):
            source.read()
        stream.synchronize()
        np.testing.assert_array_equal(copy.cpu().reshape(expected.shape), expected)


def call_sleep_and_close(torch, x):
    with lowtide.Runtime(device="cuda", idle_timeout=0.05) as runtime:
        model = runtime.load(METHODS)
        for _ in range(2):
            assert model(np.arange(3, dtype="f4")).tolist() == [1, 3, 5]
            assert np.asarray(model(x)).tolist() == [3, 7, 11]
            while runtime.memory().total_bytes:
                time.sleep(0.01)


def open_read_and_close_a_feed(torch, _):
    with lowtide.Runtime(device="cuda") as runtime:
        assert sum(torch.from_dlpack(frame).ndim == 3 for frame in itertools.islice(runtime.open_feed(VIDEO), 20)) == 20


@pytest.mark.parametrize("work", [call_sleep_and_close, open_read_and_close_a_feed])
@pytest.mark.parametrize("on_another_thread", [True, False])
def test_a_capture_stays_intact(torch, affine, work, on_another_thread):
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda") + 1
    on_gpu = affine(Foreign(torch.arange(3.0, device="cuda")))
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        count += 1
        if on_another_thread:
            pool.submit(work, torch, on_gpu).result()
        else:
            work(torch, on_gpu)
        del on_gpu
        count += 1
    graph.replay()
    assert count.item() == 3


def test_shared_frames_may_be_let_go_during_a_capture(torch):
    with lowtide.Runtime(device="cuda") as runtime:
        feed, graph, x = runtime.open_feed(VIDEO), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda") + 1
        feed.read()
        with torch.cuda.graph(graph):
            x += 1
            assert sum(torch.from_dlpack(frame).ndim == 3 for frame in itertools.islice(feed, 20)) == 20
        graph.replay()
        assert x.item() == 2


def test_a_call_on_a_captured_stream_is_refused(torch, affine):
    graph, x = torch.cuda.CUDAGraph(), torch.ones(3, device="cuda")
    with torch.cuda.graph(graph):
        x += 1
        with pytest.raises(lowtide.InputError, match="being captured"):
            affine(x)
    graph.replay()
    assert x.tolist() == [2, 2, 2]


def test_the_capture_of_a_blocking_stream_stays_intact(cupy, affine):
    x, stream = cupy.zeros(3, "f4") + 1, cupy.cuda.Stream()
    on_gpu = affine(Foreign(x))
    stream.begin_capture()
    with stream:
        x += 1
    assert np.asarray(affine(on_gpu)).tolist() == [7, 7, 7]
    stream.end_capture().launch(stream)
    stream.synchronize()
    assert x.tolist() == [2, 2, 2]


RECURSIVE_KERNEL = """
__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
extern "C" __global__ void run(int *values) { values[threadIdx.x] = fibonacci(values[threadIdx.x]); }
"""


def recurse_beside_lowtide(keep_cuda_stack_limit):
    """It runs in a fresh process, in which lowtide makes the context, and prints the MiB that lowtide took."""
    import cupy

    start, options = used_mib(), {} if keep_cuda_stack_limit else {"keep_cuda_stack_limit": False}
    model = lowtide.load(DIGITS, device="cuda", **options)
    model(np.ones((1, 3, 16, 16), "f4"))
    print(json.dumps({"card": used_mib() - start, "ledger": model.memory().total_bytes >> 20}))
    values = cupy.asarray(np.full(32, 12, "i4"))
    if not keep_cuda_stack_limit:
        model.close()
    assert cupy.cuda.runtime.deviceGetLimit(cupy.cuda.runtime.cudaLimitStackSize) == 1024
    cupy.RawKernel(RECURSIVE_KERNEL, "run")((1,), (32,), (values,))
    assert values.tolist() == [144] * 32


@pytest.mark.parametrize("scenario", ["recurse", "recurse after a lowered limit"])
def test_a_recursive_kernel_has_its_stack(cupy, scenario):
    print(f"\nMiB, {scenario}: {python(__file__, scenario).stdout}")


def fork_after_planning():
    """It runs in a fresh process, as a server's master does."""
    plan = lowtide.plan(DIGITS, (1, 3, 16, 16), device="cuda")
    if (child := os.fork()) == 0:
        lowtide.load(DIGITS, device="cuda", memory_limit=plan.total_bytes)(np.ones((1, 3, 16, 16), "f4"))
        print(json.dumps([plan.card, plan.total_bytes]), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def test_a_plan_is_for_this_card_and_leaves_the_process_free_to_fork(torch):
    torch.cuda.init()
    plan = lowtide.plan(DIGITS, (1, 3, 16, 16), device="cuda")
    assert json.loads(python(__file__, "fork").stdout) == [torch.cuda.get_device_name(0), plan.total_bytes]


if __name__ == "__main__":
    if sys.argv[1] == "fork":
        fork_after_planning()
    elif sys.argv[1].startswith("recurse"):
        recurse_beside_lowtide(sys.argv[1] == "recurse")
    else:
        share_the_gpu(sys.argv[1])
