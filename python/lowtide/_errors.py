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
    """The model or its runtime was closed."""
