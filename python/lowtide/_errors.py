"""The exceptions. Each message gives the cause and, where there is one, the remedy."""


class Error(Exception):
    """The base of all of lowtide's errors."""


class ModelError(Error):
    """The file cannot be read, is damaged, or holds no runnable model."""


class UnsupportedError(Error):
    """The model is sound, but needs something that lowtide cannot compute exactly."""


class InputError(Error, ValueError):
    """An argument or option does not suit the model."""


class MemoryLimitError(Error):
    """The request does not fit the memory limit, or the machine. What worked before still works.

    The attributes are None when the system or the GPU's driver refused the memory, since neither gives numbers.

    Attributes:
        needed_bytes: What the refused step asked for, beyond what was held already.
        available_bytes: What was left.
        limit_bytes: The runtime's limit, or else that of the process's cgroup.
    """

    def __init__(
        self,
        message: str = "",
        needed_bytes: int | None = None,
        available_bytes: int | None = None,
        limit_bytes: int | None = None,
    ) -> None:
        super().__init__(message)
        self.needed_bytes = needed_bytes
        self.available_bytes = available_bytes
        self.limit_bytes = limit_bytes


class DeviceError(Error):
    """The device, its driver or its compiler is missing or failed."""


class ClosedError(Error):
    """The model, the feed or their runtime was closed."""


class FeedError(Error):
    """A camera or video cannot be reached or read, or you hold all of its frames."""


class FeedTimeoutError(FeedError, TimeoutError):
    """No frame came in time. The feed is still open."""
