"""Measures feeds on a GPU, prints each figure beside its bound, and fails if one is missed.

    python -m scripts.compare export face resnet50 --formats traced --folder build/models
    scripts/benchmark.sh feeds clips memory beside-torch face rate soak

`clips` needs ffmpeg and no GPU. Nothing else may be using the GPU.
"""

import argparse
import subprocess
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import lowtide

X264 = "-c:v libx264 -profile:v high -refs 4 -bf 3"
X265 = "-c:v libx265 -preset veryfast -x265-params ref=4:log-level=0"
# For each clip: its size, its bit rate, its encoder, and the MiB that a feed of it may take.
CLIPS = {
    "360p-h264": ("640x360", "1M", X264, 20),
    "360p-h265": ("640x360", "1M", X265, 24),
    "1080p-h264": ("1920x1080", "4M", X264, 64),
    "1080p-h265": ("1920x1080", "4M", X265, 80),
}
NVDEC_CODE_MIB = 4
IMAGENET = lowtide.Image(size=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@dataclass
class Trial:
    """The settings of one run, and the names of the figures that have missed their bounds so far."""

    clips: Path
    models: Path
    seconds: float
    missed: list[str] = field(default_factory=list)

    def check(self, what: str, figure: float, bound: float) -> None:
        print(f"{what}: {figure:.1f} (at most {bound:.4g}){', MISSED' * (figure > bound)}")
        if figure > bound:
            self.missed.append(what)

    def clip(self, name: str) -> Path:
        return self.clips / f"{name}.mp4"

    def load(self, runtime: lowtide.Runtime, name: str, image: lowtide.Image) -> lowtide.Model:
        return runtime.load(self.models / name / "traced.pt", image=image)


def card_mib() -> int:
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(command))


def used_mib(runtime: lowtide.Runtime) -> float:
    own = runtime.memory().driver_bytes
    return card_mib() if own is None else own / 2**20


def charged_mib(runtime: lowtide.Runtime) -> float:
    return runtime.memory().total_bytes / 2**20


def clips(trial: Trial) -> None:
    """Encodes the clips that the other parts play."""
    trial.clips.mkdir(parents=True, exist_ok=True)
    for name, (size, rate, encoder, _) in CLIPS.items():
        command = f"ffmpeg -v error -y -f lavfi -i testsrc2=s={size}:r=30:d=2 -pix_fmt yuv420p {encoder} -b:v {rate}"
        subprocess.run([*command.split(), trial.clip(name)], check=True)


def memory(trial: Trial, use: Callable[[lowtide.Frame], object] = id) -> None:
    """Measures feeds of full-size frames in the default ring. A runtime's first feed also pays for NVDEC's code."""
    for name, (*_, bound) in CLIPS.items():
        with lowtide.Runtime(device="cuda") as runtime:
            start, charged = used_mib(runtime), charged_mib(runtime)
            feeds: list[lowtide.Feed] = []
            taken = {}
            for count in (1, 3, 16):
                while len(feeds) < count:
                    feeds.append(runtime.open_feed(trial.clip(name)))
                    for _ in range(8):
                        use(next(feeds[-1]))
                taken[count] = used_mib(runtime) - start
            trial.check(f"{name}, MiB for the first feed and NVDEC's code", taken[1], bound + NVDEC_CODE_MIB)
            for count in (3, 16):
                trial.check(
                    f"{name}, MiB for each further one of {count}", (taken[count] - taken[1]) / (count - 1), bound
                )
            trial.check(f"{name}, MiB for all, within their charge", taken[16], charged_mib(runtime) - charged)
            for feed in feeds:
                feed.close()
            trial.check(
                f"{name}, MiB left, within the charge", used_mib(runtime) - start, charged_mib(runtime) - charged
            )


def beside_torch(trial: Trial) -> None:
    """Measures the same feeds while PyTorch shares the context and reads their frames."""
    import torch

    def use(frame: lowtide.Frame) -> float:
        return float(torch.from_dlpack(frame)[0, 0].sum())  # type: ignore[attr-defined]

    torch.zeros(3, dtype=torch.uint8, device="cuda").sum().item()
    memory(trial, use)


def face(trial: Trial) -> None:
    """Measures the whole card's memory with three cameras and one model, and again after close."""
    start = card_mib()
    with lowtide.Runtime(device="cuda") as runtime:
        model = trial.load(runtime, "face", lowtide.Image(size=112, mean=0.5, std=0.5))
        feeds = [runtime.open_feed(trial.clip("360p-h264"), repeat=True) for _ in range(3)]
        group = lowtide.FeedGroup(feeds)
        for _ in range(100):
            model(group.read())
        trial.check("three 360p feeds and the face model, MiB", card_mib() - start, 830)
        trial.check("  the process's share, within the charge", used_mib(runtime), charged_mib(runtime))
    trial.check("after close, MiB", card_mib() - start, 5)


def play(
    trial: Trial, runtime: lowtide.Runtime, name: str, size: int | None, model: lowtide.Model | None, live: bool
) -> None:
    """Plays sixteen feeds in batches. Frames that are dropped while the feeds are being opened do not count."""
    feeds = [runtime.open_feed(trial.clip(name), size=size, repeat=True, realtime=live, wait=False) for _ in range(16)]
    with lowtide.FeedGroup(feeds, padded=True) as group:

        def read_until(is_done: Callable[[], bool]) -> int:
            frames = 0
            while not is_done() and (batch := group.read(30)):
                frames += len(batch.feeds)
                if model:
                    model(batch)
            return frames

        read_until(lambda: all(feed.stats().delivered > 8 for feed in feeds))
        dropped, start, busy = sum(feed.stats().dropped for feed in feeds), time.perf_counter(), time.process_time()
        frames = read_until(lambda: time.perf_counter() - start > trial.seconds * (5 if live else 1))
        seconds = time.perf_counter() - start
        what = f"16 x {name}, {'scaled' if size else 'full size'}, {'ResNet-50' if model else 'decoding alone'}"
        print(f"{what}: {frames / seconds:.0f} frames a second, on {(time.process_time() - busy) / seconds:.1f} cores")
        if live:
            trial.check(f"  dropped of {frames}", sum(feed.stats().dropped for feed in feeds) - dropped, 0)


def rate(trial: Trial) -> None:
    """Measures frames a second, for decoding alone and through ResNet-50."""
    with lowtide.Runtime(device="cuda") as runtime:
        model = trial.load(runtime, "resnet50", IMAGENET)
        for size in (None, 224):
            play(trial, runtime, "1080p-h264", size, None, live=False)
            play(trial, runtime, "1080p-h264", size, model, live=False)
        play(trial, runtime, "1080p-h265", 224, None, live=False)
        play(trial, runtime, "1080p-h265", 224, model, live=False)
        play(trial, runtime, "1080p-h264", None, model, live=True)


def soak(trial: Trial) -> None:
    """Checks that nothing grows while one reader stalls for a minute and other feeds give 100,000 frames."""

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
        stalled = runtime.open_feed(trial.clip("1080p-h264"), realtime=True, repeat=True)
        busy = [runtime.open_feed(trial.clip(name), repeat=True) for name in ("360p-h264", "360p-h265") * 2]
        held, start = stalled.read(), time.perf_counter()
        read(10_000)
        figures()
        before = figures()
        read(100_000)
        time.sleep(max(0, 60 - (time.perf_counter() - start)))
        print(f"{sum(feed.stats().delivered for feed in busy)} frames read; {held} held; {stalled.stats()}")
        for (what, after), bound in zip(figures().items(), (0, 2, 0, 0), strict=True):
            trial.check(f"growth in {what}", after - before[what], bound)


PARTS: dict[str, Callable[[Trial], None]] = {
    "clips": clips,
    "memory": memory,
    "beside-torch": beside_torch,
    "face": face,
    "rate": rate,
    "soak": soak,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("parts", nargs="+", choices=PARTS)
    add("--clips", type=Path, default="build/clips", help="where the encoded clips are kept")
    add("--models", type=Path, default="build/models", help="where exported models are kept")
    add("--seconds", type=float, default=2, help="the time that each rate is measured; live feeds get five times this")


def run(arguments: argparse.Namespace) -> bool:
    trial = Trial(arguments.clips, arguments.models, arguments.seconds)
    # PyTorch never releases its context, which would spoil the other parts' figures, so its part runs last.
    for name in sorted(arguments.parts, key=lambda name: name == "beside-torch"):
        print(f"== {name}")
        PARTS[name](trial)
    if trial.missed:
        print(f"missed: {'; '.join(trial.missed)}")
    return not trial.missed
