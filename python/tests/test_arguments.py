from collections import UserDict

import lowtide
import numpy as np
import pytest
from support import DIGITS, NAMED, SEVEN, assert_same, numbers

X, Y = numbers(2, 3), numbers(2, 3) ** 2
EXTRA = {"a": X, "b": Y}


def test_results_are_nested_like_the_source(method):
    result = method("nested")((X, Y), EXTRA)
    assert [type(part) for part in (result, *result)] == [tuple, np.ndarray, list, dict, int]
    assert list(result[2]) == ["b", "a"]
    np.testing.assert_equal(result, (X + Y, [X + 1, Y + 2], {"b": Y * 3, "a": X * 4}, 2))


def test_plain_values_take_effect_in_every_call(method):
    nested = method("nested")
    assert_same(nested((X, Y), EXTRA, 2.0)[0], (X + Y) * 2)
    assert_same(nested((X, Y), EXTRA, np.float32(3), [np.int64(0)])[0], (X + Y).sum(0) * 3)
    assert_same(nested((X, Y), EXTRA, 3.0, [1])[0], (X + Y).sum(1) * 3)
    assert_same(nested(extra=UserDict(EXTRA), pair=(X, Y), mode="subtract", negate=True, axes=None)[0], Y - X)


def test_nested_out_gives_fresh_plain_values(method):
    out = (np.empty_like(X), [np.empty_like(X), np.empty_like(X)], {"a": np.empty_like(X), "b": np.empty_like(X)}, 99)
    result = method("nested")((X, Y), EXTRA, out=out)
    assert result[0] is out[0] and result[2]["a"] is out[2]["a"]
    np.testing.assert_equal(result, (X + Y, [X + 1, Y + 2], {"b": Y * 3, "a": X * 4}, 2))


def test_onnx_takes_names_and_numbers_and_gives_a_dict(named):
    result = named(gain=2, columns=[2, 0], x=X)
    np.testing.assert_equal(result, {"scaled": X * 2, "picked": X[:, [2, 0]]})
    out = dict(reversed(result.items()))
    assert named(Y, np.array([1, 1], "i4"), np.float64(0.5), out=out) is out
    np.testing.assert_equal(out, {"scaled": Y / 2, "picked": Y[:, [1, 1]]})
    with pytest.raises(lowtide.InputError, match="lacks the key 'picked'"):
        named(X, [0, 1], 1, out={"scaled": X.copy(), "other": X.copy()})
    with pytest.raises(lowtide.InputError, match="a dict of 2"):
        named(X, [0, 1], 1, out=X.copy())


@pytest.mark.parametrize("columns", [[0.5, 1], [[0], 1], ["a", "b"]])
def test_numbers_that_make_no_such_tensor_are_refused(named, columns):
    with pytest.raises(lowtide.InputError, match="tensor of int64"):
        named(X, columns, 1.0)


def test_a_graph_can_be_cut(runtime):
    assert_same(runtime.load(NAMED, inputs=["shifted", "gain"], outputs="scaled")(-X, 2.0), X * -2)


def test_bad_arguments_are_explained(affine):
    endless = []
    endless.append(endless)
    cases = [(object(), "cannot take"), (endless, "nested"), (2**70, "64 bits"), (np.zeros((1,) * 13), "13 axes")]
    for value, message in [*cases, (lowtide.TensorType((2,)), "placeholder")]:
        with pytest.raises(lowtide.InputError, match=message):
            affine(value)
    with pytest.raises(lowtide.InputError, match='no input named "y"'):
        affine(y=X)
    with pytest.raises(lowtide.InputError, match="missing"):
        affine()
    assert_same(affine(X), X * 2 + 1)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P", "CMYK", "I;16", "F"])
def test_pictures_of_any_mode(runtime, mode):
    pillow = pytest.importorskip("PIL.Image")
    picture = pillow.open(SEVEN)
    pixels = np.asarray(picture)
    picture = pillow.fromarray(pixels.astype("u2") * 257) if mode == "I;16" else picture.convert(mode)
    expected = runtime.load(DIGITS)(pixels[None, None] / np.float32(255))
    assert expected.argmax() == 7
    np.testing.assert_allclose(runtime.load(DIGITS, image=lowtide.Image())(picture), expected, atol=1e-5)


def test_a_picture_needs_image_options(affine):
    with pytest.raises(lowtide.InputError, match=r"image=lowtide\.Image"):
        affine(pytest.importorskip("PIL.Image").new("RGB", (4, 4)))


def test_image_options_take_effect(method):
    pixels, mean, std = numbers(4, 6, 3, dtype="u1"), np.array([1.0, 2, 3]), [2, 4, 8]
    image = lowtide.Image(size=(4, 2), shorter_side=4, scale=2, mean=mean, std=std, channels="bgr", layout="nhwc")
    np.testing.assert_allclose(method("same", image=image)(pixels)[0], (pixels[:, 2:4, ::-1] * 2.0 - mean) / std)
    assert image.mean == (1, 2, 3) and image in {image}


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_resizing_matches_pillow(method, interpolation):
    pillow = pytest.importorskip("PIL.Image")
    picture = pillow.fromarray(np.random.default_rng(0).uniform(0, 255, (31, 23)).astype("f4"))
    image = lowtide.Image(size=(9, 11), scale=1, channels="gray", interpolation=interpolation)
    expected = picture.resize((11, 9), pillow.Resampling[interpolation.upper()])
    np.testing.assert_allclose(method("same", image=image)(picture)[0, 0], np.asarray(expected), atol=1e-2)
