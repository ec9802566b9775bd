"""Feeds, on the CPU and on a GPU. Decoding and RTSP themselves are tested in Rust."""

import gc
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import lowtide
import numpy as np
import pytest
from support import DIGITS, ROOT, VIDEO, python

PAPER = (250, 235, 200)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and shutil.which("nvidia-smi") is None:
        pytest.skip("there is no NVIDIA GPU")
    return request.param


@pytest.fixture
def runtime(device):
    with lowtide.Runtime(device=device, threads=1) as runtime:
        yield runtime


@pytest.fixture
def digits(runtime):
    return runtime.load(DIGITS, image=lowtide.Image(32))


@pytest.fixture
def silent_camera():
    """It takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"rtsp://127.0.0.1:{server.getsockname()[1]}/stream"


def feed_bytes(runtime):
    return {entry.owner: entry.bytes for entry in runtime.memory().entries if entry.purpose == "feed"}


def test_frames_come_in_order_and_go_into_a_model(runtime, digits):
    with runtime.open_feed(VIDEO) as feed:
        seen = [(frame.number, frame.time, digits(frame).argmax()) for frame in feed]
        assert seen == [(number, pytest.approx(number / 30, abs=1e-3), number // 3) for number in range(30)]
        assert feed.read() is None
        stats = feed.stats()
        assert (stats.state, stats.delivered, stats.dropped) == ("ended", 30, 0)
        assert (stats.codec, stats.size, stats.last_error) == ("H.264", (180, 162), None)
        assert (feed.name, feed.live, feed.runtime) == ("digits.mp4", False, runtime)
    assert feed.closed and "closed" in repr(feed)


def test_options_shape_the_frames(runtime):
    def first(**options):
        return np.asarray(runtime.open_feed(VIDEO, **options).read())

    whole = first()
    assert (whole.shape, whole.dtype) == ((180, 162, 3), np.uint8)
    np.testing.assert_allclose(whole[5, 5], PAPER, atol=3)
    np.testing.assert_array_equal(first(pixels="bgr"), whole[..., ::-1])
    np.testing.assert_array_equal(first(crop=(31, 11, 50, 70)), whole[11:81, 31:81])
    assert first(pixels="nv12").shape == (270, 162)
    pillow = pytest.importorskip("PIL.Image")
    expected = pillow.fromarray(whole).resize((50, 40), pillow.Resampling.BILINEAR)
    np.testing.assert_allclose(first(size=(40, 50)).astype(int), np.asarray(expected), atol=1)


@pytest.mark.parametrize("device", ["cpu"])
def test_numpy_shares_a_frame(runtime):
    frame = runtime.open_feed(VIDEO).read()
    assert np.shares_memory(np.asarray(frame), np.from_dlpack(frame))
    assert isinstance(frame, lowtide.Tensor) and repr(frame) == "<lowtide.Frame 180x162x3:u8 on cpu>"


def test_held_frames_are_kept_and_holding_all_is_an_error(runtime, digits):
    feed = runtime.open_feed(VIDEO, frames=2, name="door")
    first = feed.read().__dlpack__()
    for _ in range(20):
        feed.read()
    second = feed.read()
    with pytest.raises(lowtide.FeedError, match="door"):
        feed.read()
    assert np.asarray(digits(first)).argmax() == 0
    del first
    assert feed.read().number == 22
    pixels = np.array(second)
    runtime.close()
    np.testing.assert_array_equal(second, pixels)


def test_memory_is_listed_refused_and_returned(runtime, device):
    feed = runtime.open_feed(VIDEO, name="door")
    feed.read()
    needed, total = feed_bytes(runtime)["door"], runtime.memory().total_bytes
    assert needed > 180 * 162 * 3
    del feed
    gc.collect()
    assert feed_bytes(runtime) == {}
    runtime.close()
    with lowtide.Runtime(device=device, threads=1, memory_limit=total + needed // 2) as small:
        feed = small.open_feed(VIDEO)
        with pytest.raises(lowtide.MemoryLimitError, match="is needed"):
            small.open_feed(VIDEO)
        assert sum(1 for _ in feed) == 30


def test_a_live_feed_drops_and_counts(runtime):
    feed = runtime.open_feed(VIDEO, realtime=True)
    while feed.stats().decoded < 30:
        time.sleep(0.05)
    numbers = [frame.number for frame in feed]
    assert feed.live and numbers[-1] == 29 and feed.stats().dropped == 30 - len(numbers) > 20


@pytest.mark.parametrize("padded", [False, True])
def test_a_group_gives_batches_though_one_camera_is_dead(runtime, digits, silent_camera, padded):
    feeds = [runtime.open_feed(source, size=64, wait=False) for source in (VIDEO, silent_camera, VIDEO)]
    seen = {0: [], 2: []}
    with lowtide.FeedGroup(feeds, padded=padded) as group:
        while sum(map(len, seen.values())) < 60:
            batch = group.read(30)
            assert batch.shape == (3 if padded else len(batch.feeds), 64, 64, 3)
            for feed, number, when, scores in zip(batch.feeds, batch.numbers, batch.times, digits(batch), strict=False):
                seen[feed].append((number, round(when * 30), scores.argmax()))
    assert seen[0] == seen[2] == [(number, number, number // 3) for number in range(30)]
    assert all(feed.closed for feed in feeds)


def test_a_group_gives_frames_of_any_size_and_ends(runtime):
    group = lowtide.FeedGroup(runtime.open_feed(VIDEO, size=side) for side in (20, 40))
    shapes = {(feed, frame.shape) for frames in iter(group.read_frames, None) for feed, frame in frames.items()}
    assert shapes == {(0, (20, 20, 3)), (1, (40, 40, 3))}
    assert list(group) == []


def test_a_read_times_out_and_another_thread_can_end_it(runtime, silent_camera):
    feed = runtime.open_feed(silent_camera, wait=False)
    for timeout in (0, 0.12):
        start = time.monotonic()
        with pytest.raises(lowtide.FeedTimeoutError) as raised:
            feed.read(timeout)
        assert time.monotonic() - start >= timeout
    assert isinstance(pickle.loads(pickle.dumps(raised.value)), TimeoutError)
    closer = threading.Timer(0.1, feed.close)
    closer.start()
    with pytest.raises(lowtide.ClosedError):
        feed.read()
    closer.join()


@pytest.mark.parametrize("waiting", ["open_feed(sys.argv[1])", "open_feed(sys.argv[1], wait=False).read()"])
def test_ctrl_c_ends_a_wait(silent_camera, waiting):
    program = f"""
import lowtide, signal, sys, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(0.2, print, ["waiting"]).start()
lowtide.Runtime().{waiting.replace("]", "], timeout=600")}
"""
    command = [sys.executable, "-u", "-c", program, silent_camera]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as running:
        try:
            assert "waiting\n" in running.stdout
            running.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in running.communicate(timeout=30)[1]
        finally:
            running.kill()


def test_the_interpreter_exits_with_feeds_in_use(device):
    program = """
import collections, lowtide, sys, threading
runtime = lowtide.Runtime(device=sys.argv[1])
feeds = [runtime.open_feed(sys.argv[2], repeat=True, realtime=live) for live in (False, True)]
threading.Thread(target=collections.deque, args=(feeds[0], 0), daemon=True).start()
held = feeds[1].read()
"""
    assert python("-c", program, device, VIDEO).stderr == ""


def test_a_refused_connection_is_clear_and_hides_the_password(runtime):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"rtsp://admin:hunter2@127.0.0.1:{unheard.getsockname()[1]}/stream"
        with pytest.raises(lowtide.FeedError, match="refused") as raised:
            runtime.open_feed(address)
        feed = runtime.open_feed(address, wait=False)
        while feed.stats().last_error is None:
            time.sleep(0.01)
        assert "hunter2" not in f"{raised.value} {feed} {feed.stats()} {lowtide.FeedGroup([feed])} {runtime.memory()}"
        feed.close()


@pytest.mark.parametrize("device", ["cpu"])
def test_mistakes_are_named(runtime):
    mistakes = {"size": (1, 2, 3), "crop": (0, 0, 999, 9), "pixels": "yuv", "frames": 0, "timeout": -1, "repeat": "no"}
    for name, value in mistakes.items():
        with pytest.raises(lowtide.InputError, match=name):
            runtime.open_feed(VIDEO, **{name: value})
    with pytest.raises(TypeError, match="'fps'"):
        runtime.open_feed(VIDEO, fps=1)
    with pytest.raises(lowtide.FeedError, match=r"absent\.mp4"):
        runtime.open_feed("absent.mp4")
    feed = runtime.open_feed(os.fsencode(VIDEO))
    with pytest.raises(lowtide.InputError, match="timeout"):
        feed.read(-1)
    assert feed.read(1e18).number == 0
    for feeds in ([], feed, [VIDEO]):
        with pytest.raises(lowtide.InputError, match="list of one or more feeds"):
            lowtide.FeedGroup(feeds)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(feed)


def test_the_video_extra_serves_without_being_imported():
    pytest.importorskip("av")
    program = """
import lowtide, pathlib, sys
assert lowtide.Runtime().open_feed(sys.argv[1]).read().number == 0 and "av" not in sys.modules
assert "av.libs/libavcodec" in pathlib.Path("/proc/self/maps").read_text()
"""
    python("-c", program, VIDEO, env={name: value for name, value in os.environ.items() if "LIBAVCODEC" not in name})


@pytest.mark.parametrize("option", [None, "device", "memory_limit", "threads", "precision", "image", "entry"])
def test_a_misplaced_address_keeps_its_password(option):
    address = "rtsp://ann:hunter2@camera/live?token=hunter2"
    with pytest.raises(lowtide.Error) as caught:
        lowtide.load(DIGITS, **{option: address}) if option else lowtide.load(address)
    assert "hunter2" not in str(caught.value)


def test_the_cameras_example(device):
    lines = python(ROOT / "examples/python/cameras.py", DIGITS, VIDEO, VIDEO, VIDEO, "--device", device).stdout
    assert all(f"camera {feed} frame 29: feature" in lines for feed in range(3))
    assert lines.count(": 30 frames, 0 dropped") == 3 and "lowtide total" in lines
