"""What the native module does after Ctrl-C has stopped it."""

import inspect
import signal


def run_sigint_handler() -> None:
    """Python has forgotten the signal. Raising it again would write to the wakeup descriptor a second time."""
    handler = signal.getsignal(signal.SIGINT)
    if callable(handler):
        frame = inspect.currentframe()
        handler(signal.SIGINT, frame.f_back if frame else None)
