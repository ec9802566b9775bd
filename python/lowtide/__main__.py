"""Runs the `lowtide` command, which is written in Rust, with the libraries that this Python has installed."""

import os
import signal
import sys
from pathlib import Path

from . import _native
from ._options import libavcodec_folders, nvrtc_folders


def owns_process() -> bool:
    """Whether Python was started to run this command, as a script or with `-m`, and not a program that calls it."""
    program = sys.orig_argv[-len(sys.argv) :][:1]
    return [Path(word).name for word in program] == ["lowtide"]


def main() -> int:
    # Python's own handler would only record Ctrl-C, and act on it after the command had returned.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # A program under `watch` inherits our signal settings and environment, which should be as before Python started.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    command = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    if command != "watch" and (folders := nvrtc_folders()):
        os.environ["LOWTIDE_NVRTC"] = os.pathsep.join(folders)
    if folders := libavcodec_folders():
        os.environ["LOWTIDE_LIBAVCODEC"] = folders[0]
    return _native.command(["lowtide", *sys.argv[1:]], owns_process())


if __name__ == "__main__":
    sys.exit(main())
