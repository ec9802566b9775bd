"""Runs the program's signal handler after Ctrl-C has stopped the native module."""

import inspect
import signal


def run_sigint_handler() -> None:
    """Calls the handler directly, because checking for the signal cleared Python's record of it.

    Raising the signal again would write to the wakeup descriptor a second time.
    """
    handler = signal.getsignal(signal.SIGINT)
    if callable(handler):
        frame = inspect.currentframe()
        handler(signal.SIGINT, frame.f_back if frame else None)
