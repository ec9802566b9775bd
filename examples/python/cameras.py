"""Computes face features for several cameras or videos at once. On a GPU they share one context with the model."""

import argparse
import contextlib

import lowtide
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("sources", nargs="+", help="rtsp:// addresses or video files")
parser.add_argument("--device", default="cpu")
parser.add_argument("--memory-limit", default="1GiB")
arguments = parser.parse_args()

with lowtide.Runtime(device=arguments.device, memory_limit=arguments.memory_limit) as runtime:
    model = runtime.load(arguments.model, image=lowtide.Image(mean=0.5, std=0.5))
    # Scaled as they are decoded, so that cameras of any size make one batch. One that is down is tried again.
    feeds = [runtime.open_feed(source, size=(112, 112), wait=False) for source in arguments.sources]
    group = lowtide.FeedGroup(feeds, padded=True)

    with contextlib.suppress(KeyboardInterrupt):
        while True:
            try:
                batch = group.read(timeout=5)
            except lowtide.FeedError as error:
                print(error)  # The other feeds go on. A timeout says why cameras are down.
                continue
            if batch is None:
                break
            for feed, number, features in zip(batch.feeds, batch.numbers, model(batch), strict=False):
                print(f"camera {feed} frame {number}: feature {np.argmax(features)} is the largest")

    for camera in feeds:
        stats = camera.stats()
        print(f"{camera.name}: {stats.delivered} frames, {stats.dropped} dropped, {stats.reconnects} reconnects")
        if stats.last_error:
            print(f"  last error: {stats.last_error}")
    print(runtime.memory())
