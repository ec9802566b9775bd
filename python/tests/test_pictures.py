"""`Image` beside Pillow and OpenCV."""

import lowtide
import numpy as np
import pytest
from support import VIDEO

SIZES = [(9, 11), (64, 50), (31, 40), (12, 23), (70, 5), (9, 20), (20, 30), (1, 1)]


def resize(pixels, size, interpolation, antialias):
    """By the library that these options stand for."""
    if antialias:
        pillow = pytest.importorskip("PIL.Image", minversion="13")
        method = pillow.Resampling[interpolation.upper()]
        planes = [pillow.fromarray(plane).resize(size[::-1], method) for plane in pixels.transpose(2, 0, 1)]
        return np.stack(planes, -1)
    cv2 = pytest.importorskip("cv2")
    method = getattr(cv2, "INTER_" + interpolation.removeprefix("bi").upper())
    return cv2.resize(pixels, size[::-1], interpolation=method).reshape(*size, -1)


def prepared(method, pixels, **options):
    with method("same", image=lowtide.Image(scale=1, layout="nhwc", **options)) as model:
        return model(pixels)[0]


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("u1", 1.2), ("u2", 0.02), ("f4", 0.01)])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_resizing_matches_the_library(method, interpolation, dtype, tolerance, antialias):
    # Black and white noise has an edge everywhere, so that a cubic filter overshoots.
    level = 257 if dtype == "u2" else 1
    pixels = (np.random.default_rng(0).integers(0, 2, (31, 23, 3)) * 255 * level).astype(dtype)
    for size in SIZES:
        result = prepared(method, pixels, size=size, interpolation=interpolation, antialias=antialias)
        np.testing.assert_allclose(result, resize(pixels, size, interpolation, antialias) / level, atol=tolerance)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_nearest_breaks_ties_as_the_library_does(method, dtype, antialias):
    for size in (2, 6, 14, 49, 112, 224, 300):
        model = method("same", image=lowtide.Image((1, size), scale=1, interpolation="nearest", antialias=antialias))
        for length in (*range(1, 40), 640, 1080, 1920, 8000):
            row = np.arange(length, dtype=dtype)[None, :, None]
            taken = np.rint(model(row)[0, 0, 0] * (257 if dtype == "u2" else 1))
            np.testing.assert_array_equal(taken, resize(row, (1, size), "nearest", antialias).ravel())


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
def test_the_crop_is_rounded_as_in_torchvision(method, interpolation, antialias):
    # The longer side is rounded down, and a margin that ends in a half goes to the even offset.
    cases = [((30, 47), (13, 20), (2, 5)), ((53, 30), (22, 13), (6, 2)), ((6, 7), (13, 15), (2, 2))]
    for shape, resized, (top, left) in cases:
        pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), "u1")
        result = prepared(method, pixels, size=10, shorter_side=13, interpolation=interpolation, antialias=antialias)
        expected = resize(pixels, resized, interpolation, antialias)[top : top + 10, left : left + 10]
        np.testing.assert_allclose(result, expected, atol=1.2)


@pytest.mark.parametrize("channels", ["rgb", "bgr", "gray"])
def test_frames_and_batches_know_their_pixels(runtime, method, channels):
    model = method("same", image=lowtide.Image(scale=1, channels=channels, layout="nhwc"))
    rgb = np.array(runtime.open_feed(VIDEO).read())
    expected = {"rgb": rgb, "bgr": rgb[..., ::-1], "gray": rgb @ [[0.299], [0.587], [0.114]]}[channels]
    # One model takes them all, so a plan for one order must not serve the other.
    for pixels in ("rgb", "bgr"):
        frame, *feeds = (runtime.open_feed(VIDEO, pixels=pixels) for _ in range(4))
        for given in (frame.read(), lowtide.FeedGroup(feeds[:1]).read(), lowtide.FeedGroup(feeds[1:]).read()):
            np.testing.assert_allclose(model(given)[-1], expected, atol=1e-3)
    mixed = lowtide.FeedGroup([runtime.open_feed(VIDEO, pixels=pixels) for pixels in ("rgb", "bgr")])
    for _ in range(2):
        np.testing.assert_allclose(model(mixed.read())[0], expected, atol=1e-3)
    with pytest.raises(lowtide.InputError, match="NV12"):
        model(runtime.open_feed(VIDEO, pixels="nv12").read())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("suffix", "orientation"), [*(("jpg", tag) for tag in range(2, 9)), ("png", 6), ("webp", 6), ("tiff", 6)]
)
def test_a_photo_is_turned_upright_once(method, tmp_path, suffix, orientation):
    pillow, operations = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageOps")
    path, exif = tmp_path / f"photo.{suffix}", pillow.Exif()
    stored = pillow.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), "u1"))
    exif[0x0112] = orientation
    stored.save(path, exif=exif)
    with pillow.open(path) as photo, pillow.open(path) as other:
        turned = operations.exif_transpose(other)
        assert turned.size == ((4, 6) if orientation > 4 else (6, 4))
        for given in (photo, photo, turned):
            np.testing.assert_array_equal(prepared(method, given), turned)
        assert prepared(method, photo.resize((5, 3))).shape == (3, 5, 3)
    if suffix != "tiff":
        stored.save(path, exif=b"Exif\0\0damaged")
        with pillow.open(path) as photo:
            assert prepared(method, photo).shape == (4, 6, 3)


def test_deep_pixels_are_resized_where_they_lie(method):
    model, pixels = method("same", image=lowtide.Image(size=8)), np.zeros((1000, 1000, 3), "u2")
    model(pixels)
    assert model.memory().total_bytes < pixels.nbytes
