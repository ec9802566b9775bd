import ctypes
import sys
import weakref

import lowtide
import numpy as np
import pytest
from support import DIGITS, Foreign, Legacy, assert_same, numbers


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("wrap", [Foreign, Legacy, np.ndarray.__dlpack__, lambda x: x.__dlpack__(max_version=(1, 0))])
def test_an_unknown_library_gets_a_tensor(affine, wrap):
    x = numbers(4, 6)[::-1, ::2]
    references = sys.getrefcount(x)
    result = affine(wrap(x))
    assert sys.getrefcount(x) == references
    assert (type(result), result.shape, result.dtype, result.device) == (lowtide.Tensor, (4, 3), "f32", "cpu")
    assert_same(np.asarray(affine(result)), x * 4 + 3)
    affine.runtime.close()
    views = [np.asarray(result), np.from_dlpack(result), np.from_dlpack(Legacy(result))]
    copies = [np.array(result), np.from_dlpack(result, copy=True), np.asarray(result, "f8")]
    del result
    assert [np.shares_memory(array, views[0]) for array in views + copies] == [True] * 3 + [False] * 3
    assert all(np.array_equal(array, x * 2 + 1) for array in views + copies)


@pytest.mark.parametrize("copy", [None, False, True])
def test_a_capsule_says_whether_it_is_a_copy(affine, copy):
    result, content = affine(Foreign(numbers(3))), ctypes.pythonapi.PyCapsule_GetPointer
    content.restype, content.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    capsule = result.__dlpack__(max_version=(1, 0), dl_device=(1, 0), copy=copy)
    flags, data = (ctypes.c_uint64 * 2).from_address(content(capsule, b"dltensor_versioned") + 24)
    assert (flags, data == np.asarray(result).ctypes.data) == ((2, False) if copy else (0, True))


def test_an_export_follows_the_array_api(affine):
    result = affine(Foreign(numbers(3)))
    for max_version, name in [(None, "dltensor"), ((0, 8), "dltensor"), ((2, 0), "dltensor_versioned")]:
        assert f'"{name}"' in repr(result.__dlpack__(max_version=max_version))
    with pytest.raises(BufferError):
        result.__dlpack__(dl_device=(2, 0))
    with pytest.raises(ValueError, match="stream"):
        result.__dlpack__(stream=1)


def test_a_namespace_makes_the_results(affine):
    class Namespaced(Foreign):
        def __array_namespace__(self):
            return Namespaced

        @staticmethod
        def from_dlpack(array):
            return Namespaced(np.from_dlpack(array))

    assert_same(affine(Namespaced(numbers(3))).array, numbers(3) * 2 + 1)


def test_exported_results_are_freed(affine):
    x = Foreign(numbers(1 << 20))
    affine(x)
    before = affine.memory().resident_bytes
    for _ in range(10):
        (
            affine(x).__dlpack__(),
            affine(x).__dlpack__(max_version=(1, 0)),
            np.from_dlpack(affine(x)),
            np.asarray(affine(x)),
        )
    assert affine.memory().resident_bytes - before < x.array.nbytes


def test_out_needs_leave_to_write(affine):
    x, out = numbers(3), np.zeros(3, "f4")
    for unfit in (Legacy(out), Foreign(np.broadcast_to(out, 3))):
        with pytest.raises(lowtide.InputError, match="writable"):
            affine(x, out=unfit)
    affine(Foreign(np.broadcast_to(x, 3)), out=Foreign(out))
    assert_same(out, x * 2 + 1)


def test_a_producers_faults_are_input_errors(affine):
    elsewhere, used = Foreign(numbers(3)), numbers(3).__dlpack__()
    elsewhere.__dlpack_device__ = lambda: (10, 0)
    np.from_dlpack(type("Once", (), {"__dlpack__": lambda *_, **__: used})())
    cases = [(elsewhere, "device"), (used, "used already"), (Foreign(np.zeros(3, "c8")), "complex64")]
    for value, message in [*cases, (Foreign(np.zeros(3, ">f4")), "cannot be read")]:
        with pytest.raises(lowtide.InputError, match=message):
            affine(value)


def test_torch_layouts(affine, torch):
    x = torch.arange(24.0).reshape(4, 6)
    negated = torch.complex(x, x).conj().imag
    for given in (x, x.T, x[1:, ::2], x[0].expand(3, 6), x[1, 2], x[:0], torch.nn.Parameter(x), negated):
        result = affine(given)
        assert type(result) is torch.Tensor and not result.requires_grad
        torch.testing.assert_close(result, given * 2 + 1, rtol=0, atol=0)


def test_torch_types(method, torch):
    same = method("same")
    for dtype in (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float64):
        torch.testing.assert_close(same(torch.arange(5).to(dtype)), torch.arange(5).to(dtype), rtol=0, atol=0)
    for unfit in (torch.eye(2).to_sparse(), torch.eye(2, device="meta"), torch.eye(2, dtype=torch.complex64)):
        with pytest.raises(lowtide.InputError):
            same(unfit)


def test_torch_out(affine, torch):
    out = torch.zeros(3)
    assert affine(numbers(3), out=out) is out and out.tolist() == [1, 3, 5]
    with pytest.raises(lowtide.InputError, match="gradients"):
        affine(numbers(3), out=out.requires_grad_())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trained_model_matches_torch_and_keeps_no_graph(runtime, torch):
    x = torch.rand(3, 3, 20, 28, requires_grad=True) * 1
    result = runtime.load(DIGITS)(x)
    torch.testing.assert_close(result, torch.jit.load(DIGITS)(x))
    alive = weakref.ref(x)
    del x
    assert alive() is None


def test_jax(affine):
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x = jax.numpy.arange(6.0)
        result = affine(x)
    assert isinstance(result, jax.Array) and result.tolist() == [1, 3, 5, 7, 9, 11]
    with pytest.raises(lowtide.InputError, match="writable"):
        affine(x, out=result)
