"""Measures feeds on a GPU, prints each figure beside its bound, and fails if one is missed.

    python -m scripts.compare export face resnet50 --formats traced --folder build/models
    python scripts/feeds_benchmark.py clips memory beside-torch face rate soak

`clips` needs ffmpeg and no GPU. Nothing else may be using the GPU.
"""

import argparse
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import lowtide

X264 = "-c:v libx264 -profile:v high -refs 4 -bf 3"
X265 = "-c:v libx265 -preset veryfast -x265-params ref=4:log-level=0"
# The size, the bit rate, the encoder, and the MiB that a feed may take.
CLIPS = {
    "360p-h264": ("640x360", "1M", X264, 20),
    "360p-h265": ("640x360", "1M", X265, 20),
    "1080p-h264": ("1920x1080", "4M", X264, 64),
    "1080p-h265": ("1920x1080", "4M", X265, 64),
}
NVDEC_CODE_MIB = 4
IMAGENET = lowtide.Image(size=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def check(what: str, figure: float, bound: float) -> None:
    print(f"{what}: {figure:.1f} (at most {bound:.4g}){', MISSED' * (figure > bound)}")
    if figure > bound:
        missed.append(what)


def card_mib() -> int:
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(command))


def used_mib(runtime: lowtide.Runtime) -> float:
    own = runtime.memory().driver_bytes
    return card_mib() if own is None else own / 2**20


def charged_mib(runtime: lowtide.Runtime) -> float:
    return runtime.memory().total_bytes / 2**20


def clip(name: str) -> Path:
    return Path(arguments.clips, f"{name}.mp4")


def load(runtime: lowtide.Runtime, name: str, image: lowtide.Image) -> lowtide.Model:
    return runtime.load(Path(arguments.models, name, "traced.pt"), image=image)


def clips() -> None:
    arguments.clips.mkdir(parents=True, exist_ok=True)
    for name, (size, rate, encoder, _) in CLIPS.items():
        command = f"ffmpeg -v error -y -f lavfi -i testsrc2=s={size}:r=30:d=2 -pix_fmt yuv420p {encoder} -b:v {rate}"
        subprocess.run([*command.split(), clip(name)], check=True)


def memory(use: Callable[[lowtide.Frame], object] = id) -> None:
    """Full-size frames in the default ring. The first feed of a runtime also pays for NVDEC's code."""
    for name, (*_, bound) in CLIPS.items():
        with lowtide.Runtime(device="cuda") as runtime:
            start, charged = used_mib(runtime), charged_mib(runtime)
            feeds: list[lowtide.Feed] = []
            taken = {}
            for count in (1, 3, 16):
                while len(feeds) < count:
                    feeds.append(runtime.open_feed(clip(name)))
                    for _ in range(8):
                        use(next(feeds[-1]))
                taken[count] = used_mib(runtime) - start
            check(f"{name}, MiB for the first feed and NVDEC's code", taken[1], bound + NVDEC_CODE_MIB)
            for count in (3, 16):
                check(f"{name}, MiB for each further one of {count}", (taken[count] - taken[1]) / (count - 1), bound)
            check(f"{name}, MiB for all, within their charge", taken[16], charged_mib(runtime) - charged)
            for feed in feeds:
                feed.close()
            check(f"{name}, MiB left, within the charge", used_mib(runtime) - start, charged_mib(runtime) - charged)


def beside_torch() -> None:
    import torch

    def use(frame: lowtide.Frame) -> float:
        return float(torch.from_dlpack(frame)[0, 0].sum())  # type: ignore[attr-defined]

    torch.zeros(3, dtype=torch.uint8, device="cuda").sum().item()
    memory(use)


def face() -> None:
    start = card_mib()
    with lowtide.Runtime(device="cuda") as runtime:
        model = load(runtime, "face", lowtide.Image(size=112, mean=0.5, std=0.5))
        feeds = [runtime.open_feed(clip("360p-h264"), repeat=True) for _ in range(3)]
        group = lowtide.FeedGroup(feeds)
        for _ in range(100):
            model(group.read())
        check("three 360p feeds and the face model, MiB", card_mib() - start, 530)
        check("  the process's share, within the charge", used_mib(runtime), charged_mib(runtime))
    check("after close, MiB", card_mib() - start, 5)


def play(runtime: lowtide.Runtime, name: str, size: int | None, model: lowtide.Model | None, live: bool) -> None:
    """Sixteen feeds in batches. What is dropped while they are still being opened does not count."""
    feeds = [runtime.open_feed(clip(name), size=size, repeat=True, realtime=live, wait=False) for _ in range(16)]
    with lowtide.FeedGroup(feeds, padded=True) as group:

        def run(is_done: Callable[[], bool]) -> int:
            frames = 0
            while not is_done() and (batch := group.read(30)):
                frames += len(batch.feeds)
                if model:
                    model(batch)
            return frames

        run(lambda: all(feed.stats().delivered > 8 for feed in feeds))
        dropped, start, busy = sum(feed.stats().dropped for feed in feeds), time.perf_counter(), time.process_time()
        frames = run(lambda: time.perf_counter() - start > arguments.seconds * (5 if live else 1))
        seconds = time.perf_counter() - start
        what = f"16 x {name}, {'scaled' if size else 'full size'}, {'ResNet-50' if model else 'decoding alone'}"
        print(f"{what}: {frames / seconds:.0f} frames a second, on {(time.process_time() - busy) / seconds:.1f} cores")
        if live:
            check(f"  dropped of {frames}", sum(feed.stats().dropped for feed in feeds) - dropped, 0)


def rate() -> None:
    with lowtide.Runtime(device="cuda") as runtime:
        model = load(runtime, "resnet50", IMAGENET)
        for size in (None, 224):
            play(runtime, "1080p-h264", size, None, live=False)
            play(runtime, "1080p-h264", size, model, live=False)
        play(runtime, "1080p-h265", 224, None, live=False)
        play(runtime, "1080p-h265", 224, model, live=False)
        play(runtime, "1080p-h264", None, model, live=True)


def soak() -> None:
    """A consumer stalls for a minute, while other feeds of its runtime give 100,000 frames."""

    def figures() -> dict[str, float]:
        counts = {kind: len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd")}
        return {"GPU MiB": used_mib(runtime), "host MiB": (runtime.memory().resident_bytes or 0) / 2**20, **counts}

    def read(count: int) -> None:
        def from_one(feed: lowtide.Feed) -> None:
            for _ in range(count // len(busy)):
                feed.read(30)

        threads = [threading.Thread(target=from_one, args=[feed]) for feed in busy]
        for step in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                step(thread)

    with lowtide.Runtime(device="cuda") as runtime:
        stalled = runtime.open_feed(clip("1080p-h264"), realtime=True, repeat=True)
        busy = [runtime.open_feed(clip(name), repeat=True) for name in ("360p-h264", "360p-h265") * 2]
        held, start = stalled.read(), time.perf_counter()
        read(10_000)
        figures()
        before = figures()
        read(100_000)
        time.sleep(max(0, 60 - (time.perf_counter() - start)))
        print(f"{sum(feed.stats().delivered for feed in busy)} frames read; {held} held; {stalled.stats()}")
        for (what, after), bound in zip(figures().items(), (0, 2, 0, 0), strict=True):
            check(f"growth in {what}", after - before[what], bound)


PARTS: list[Callable[[], None]] = [clips, memory, beside_torch, face, rate, soak]
parts = {part.__name__.replace("_", "-"): part for part in PARTS}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("parts", nargs="+", choices=parts)
parser.add_argument("--clips", type=Path, default="build/clips")
parser.add_argument("--models", type=Path, default="build/models")
parser.add_argument("--seconds", type=float, default=2, help="for each rate; live feeds get five times this")
arguments = parser.parse_args()
missed: list[str] = []
# PyTorch keeps its context for good, so it comes last.
for chosen in sorted(arguments.parts, key=lambda name: name == "beside-torch"):
    print(f"== {chosen}")
    parts[chosen]()
sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
