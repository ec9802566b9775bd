import sys
import tracemalloc

import lowtide
import numpy as np
import pytest
from support import assert_same, numbers


def misaligned(array):
    copy = np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    copy[...] = array
    return copy


def field_of_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", "u1")])
    records["value"] = array
    return records["value"]


IN_PLACE = {
    "contiguous": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1::2, 1:],
    "reversed": lambda x: x[::-1, ::-2],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype),
}
OTHERS = {
    "misaligned": misaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "field": field_of_records,
    "empty": lambda x: x[:0],
    "0-d": lambda x: x[1, 2, ...],
    "scalar": lambda x: x[1, 2],
    "memoryview": memoryview,
}


@pytest.mark.parametrize("layout", IN_PLACE | OTHERS)
def test_any_layout_goes_in(affine, layout):
    x = (IN_PLACE | OTHERS)[layout](numbers(4, 6))
    result = affine(x)
    assert type(result) is np.ndarray and result.flags.owndata and result.flags.writeable
    assert_same(result, np.asarray(np.asarray(x) * np.float32(2) + np.float32(1)))


@pytest.mark.parametrize("layout", IN_PLACE)
def test_numpy_allocates_nothing_with_out(affine, layout):
    x = IN_PLACE[layout](numbers(400, 600))
    out = affine(x)
    out[...] = 0
    tracemalloc.start()
    try:
        assert affine(x, out=out) is out
        assert tracemalloc.get_traced_memory()[1] < 2000
    finally:
        tracemalloc.stop()
    assert_same(out, x * 2 + 1)


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
def test_types_survive(method, dtype):
    assert_same(method("same")(numbers(2, 3, dtype=dtype)), numbers(2, 3, dtype=dtype))


def test_bfloat16(method):
    x = numbers(2, 3, dtype=pytest.importorskip("ml_dtypes").bfloat16)
    assert_same(method("same")(x), x)


@pytest.mark.parametrize("dtype", ["u8", "c8", "O", "U3", "M8[s]", "V2"])
def test_other_types_are_refused(affine, dtype):
    with pytest.raises(lowtide.InputError, match="astype"):
        affine(np.zeros(3, dtype))


def test_float64_is_converted_and_meaning_is_kept(method, named):
    embed = method("embed")
    assert_same(embed(numbers(2, 4, dtype="f8")), embed(numbers(2, 4)))
    with pytest.raises(lowtide.InputError, match="expects i64"):
        named(numbers(2, 3), np.array([0.0, 1.5]), 1.0)
    with pytest.raises(lowtide.InputError, match="expects f32"):
        named(numbers(2, 3, dtype="u1"), [0, 1], 1.0)


def test_float16_is_widened_where_the_model_needs_it(method, affine):
    embed = method("embed")
    assert_same(embed(numbers(2, 4, dtype="f2")), embed(numbers(2, 4)))
    assert affine(numbers(3, dtype="f2")).dtype == np.float16
    with pytest.raises(lowtide.InputError, match="2x5"):
        embed(numbers(2, 5, dtype="f2"))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (np.zeros((3, 2), "f4"), "must be 2x3:f32"),
        (np.zeros((2, 3), "f8"), "must be 2x3:f32"),
        (np.zeros((3, 2), "f4").T, "contiguous"),
        (np.frombuffer(bytes(24), "f4").reshape(2, 3), "writable"),
        (np.zeros((2, 3), ">f4"), "byte order"),
        ([0.0] * 6, "needs an array"),
    ],
)
def test_an_unfit_out_is_refused(affine, out, message):
    with pytest.raises(lowtide.InputError, match=message):
        affine(numbers(2, 3), out=out)
    assert not np.any(out)


def test_out_may_not_be_the_input(affine):
    x = numbers(2, 3)
    with pytest.raises(lowtide.InputError, match="shares memory"):
        affine(x, out=x)


def test_calls_keep_no_references(affine):
    x, out = numbers(2, 3), numbers(2, 3)
    before = sys.getrefcount(x), sys.getrefcount(out)
    affine(x), affine(x=x, out=out), affine(x, out=None)
    with pytest.raises(lowtide.InputError):
        affine(x, x, out=out)
    assert (sys.getrefcount(x), sys.getrefcount(out)) == before
