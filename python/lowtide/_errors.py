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
    """The request does not fit the memory limit, or the machine. What worked before still works."""


class DeviceError(Error):
    """The device, its driver or its compiler is missing or failed."""


class ClosedError(Error):
    """The model, the feed or their runtime was closed."""


class FeedError(Error):
    """A camera or video cannot be reached or read, or you hold all of its frames."""


class FeedTimeoutError(FeedError, TimeoutError):
    """No frame came in time. The feed is still open."""
