"""Sends videos to an RTSP server, each in a loop and at its own rate, as cameras would. It needs PyAV.

python scripts/publish_video.py rtsp://127.0.0.1:8554 door.mp4    publishes rtsp://127.0.0.1:8554/door.mp4
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av


def publish(server: str, path: Path) -> None:
    with av.open(path) as source, av.open(f"{server}/{path.name}", "w", "rtsp", {"rtsp_transport": "tcp"}) as target:
        video = source.streams.video[0]
        stream = target.add_stream_from_template(video)
        start, ticks = time.monotonic(), 0
        while True:
            offset = ticks
            for packet in source.demux(video):
                if packet.pts is None or packet.dts is None:
                    continue
                time.sleep(max(0.0, start + float(ticks * packet.time_base) - time.monotonic()))
                ticks += packet.duration or 0
                packet.pts, packet.dts, packet.stream = packet.pts + offset, packet.dts + offset, stream
                target.mux(packet)
            source.seek(0)


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[2:]]
    with ThreadPoolExecutor(len(paths)) as pool:
        list(pool.map(publish, [sys.argv[1]] * len(paths), paths))
