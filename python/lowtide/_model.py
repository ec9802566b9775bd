"""A runtime, and the models and feeds that it opens. They share a file because each refers to the others."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, cast

from . import _native
from ._closing import Closing
from ._errors import ModelError
from ._options import (
    FeedOptions,
    FilePath,
    ModelOptions,
    Options,
    RuntimeOptions,
    checked,
    libavcodec_folders,
    nvrtc_folders,
)

if TYPE_CHECKING:
    from pathlib import Path

    from typing_extensions import Self, Unpack

    from ._native import Frame
    from ._reports import FeedStats, MemoryReport
    from ._types import Parameter

    # A model's path, its options and the digest of each of its files.
    _Pickled = tuple[str, dict[str, Any], tuple[int, ...]]


def load(path: FilePath, **options: Unpack[Options]) -> Model:
    """Loads a model in a runtime of its own, which closes with it.

    It takes the options of `Runtime` (device, memory_limit, threads, concurrency, idle_timeout, keep_cuda_stack_limit)
    and of `Runtime.load` (precision, image, image_inputs, entry, inputs, outputs).
    """
    given = checked(options, Options)
    runtime = Runtime(**{name: given.pop(name) for name in RuntimeOptions.__annotations__ if name in given})
    try:
        model = runtime.load(path, **given)
    except BaseException:
        # A stored traceback refers to this frame, and would otherwise keep the device in use.
        runtime.close()
        raise
    model._owns_runtime = True
    return model


class Runtime(Closing):
    """Runs models on one device, within one memory limit. Its models share its threads and arenas.

    Args:
        device: "cpu" (the default), "cuda" or "cuda:N".
        memory_limit: The most that it may hold on its device, in bytes or as in "1.5GiB". Results do not count.
        threads: CPU threads for each call. By default the process's cores are shared out among the concurrent calls.
        concurrency: How many calls run at once, each in an arena of its own (default 1). Further callers wait.
        idle_timeout: After this many seconds without a call, all memory is freed until the next call.
        keep_cuda_stack_limit: True by default. False lowers the stack limit of a new CUDA context until close, which
            saves memory but crashes other code's GPU kernels if they recurse or call through pointers.
    """

    def __init__(self, **options: Unpack[RuntimeOptions]) -> None:
        self._options = checked(options, RuntimeOptions)
        on_cpu = self._options.get("device") in (None, "cpu")
        self._native = _native.Runtime(self._options, [] if on_cpu else nvrtc_folders())

    def load(self, path: FilePath, **options: Unpack[ModelOptions]) -> Model:
        """Opens a TorchScript, torch.export, ONNX or TensorFlow model.

        Args:
            precision: "f32" on the CPU. On a GPU "tf32" (the default), "f32" or "f16".
            image: An `Image`, which makes the model take pictures.
            image_inputs: The inputs that `image` applies to, if not the first.
            entry: The TorchScript method or SavedModel signature to run.
            inputs, outputs: An ONNX or TensorFlow graph's inputs and outputs by name, in place of the file's own.
        """
        from pathlib import Path

        absolute, given = Path(os.fsdecode(path)).absolute(), checked(options, ModelOptions)
        model = _native.Model.__new__(Model, self._native, str(absolute), given)
        model._runtime, model._owns_runtime, model._path, model._options = self, False, absolute, given
        return model

    def open_feed(self, source: FilePath, *, wait: bool = True, **options: Unpack[FeedOptions]) -> Feed:
        """Opens an rtsp:// camera, or an MP4, Matroska or raw file, of H.264 or H.265. It is decoded on this device.

        Args:
            wait: Return once it plays, or raise why it does not. With False, a camera that is down is tried again.
            name: For reports and messages, in place of the file's name or the address without its password.
            size: The (height, width) that frames are stretched to. By default they follow the stream.
            crop: The (left, top, width, height) to keep, before that.
            pixels: "rgb" (the default), "bgr", or "nv12" for the decoder's own samples.
            frames: The size of the ring (default 3): the frames that wait to be read, and those that you hold.
            transport: "tcp" (the default) or "udp".
            timeout: A camera that is silent for so many seconds counts as lost (default 10).
            reconnect: Try a lost camera again, for as long as the feed is open (the default).
            reconnect_delay: The seconds before the first new attempt (default 0.25). It doubles with each failure.
            realtime: Play a file as a camera would: at its own rate, dropping what is not read in time.
            repeat: Start a file again at its end.
        """
        return Feed._open(self, source, wait, options)

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._native.device()

    @property
    def closed(self) -> bool:
        return self._native.is_closed()

    def memory(self) -> MemoryReport:
        """Lists every byte by owner, beside what the operating system and the driver report."""
        return self._native.memory()

    def trim(self) -> None:
        """Gives back the arenas and plans. Models keep their weights, and plan again when they are next called."""
        self._native.trim()

    def close(self) -> None:
        """Waits for calls in progress, closes every model and feed, and lets go of the device. Results stay valid."""
        self._native.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Runtime cannot be pickled. Pickle its models, or make a Runtime in each process")

    def __repr__(self) -> str:
        return f"<lowtide.Runtime on {self._native.device_description()}{', closed' * self.closed}>"


class Model(_native.Model, Closing):
    """A model from `load` or `Runtime.load`. Call it as you would in its framework, from any number of threads.

        features = model(batch)
        model(batch, out=features)

    Arguments go by position or by name: arrays of NumPy, PyTorch or any library with DLPack, plain values, and tuples,
    lists and dicts of them. Results are nested as the framework nests them. They are arrays of the arguments' library,
    on the GPU if an argument is, and they are yours. A feed's frames give NumPy arrays. With `out`, the results are
    written into your own contiguous arrays, nested in the same way.

    The first call at each set of shapes makes a plan, and claims its memory or raises `MemoryLimitError`.

    A model pickles as its absolute path, its options and a hash of its files, and unpickles into a runtime of its own.
    If the files have changed, or it cannot be loaded there, using it raises the error.
    """

    _runtime: Runtime
    _owns_runtime: bool
    _path: Path
    _options: dict[str, Any]

    def __new__(cls, *arguments: object, **options: object) -> Self:
        raise TypeError("use lowtide.load() or Runtime.load() to get a Model")

    @property
    def path(self) -> Path:
        return self._path

    @property
    def runtime(self) -> Runtime:
        return self._runtime

    @property
    def device(self) -> str:
        """Either "cpu" or "cuda:N"."""
        return self._runtime.device

    @property
    def precision(self) -> str:
        return self._precision()

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return self._description()[0]

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        return self._description()[1]

    @property
    def notes(self) -> tuple[str, ...]:
        """What you should know about the file, such as that it was saved in training mode."""
        return self._description()[2]

    @property
    def closed(self) -> bool:
        return self._is_closed()

    def reserve(self, /, *arguments: object, **named: object) -> None:
        """Allocates what such calls will need, so that a service that does not fit fails when it starts.

        The arguments are those of a call. A shape or a `TensorType` may stand for an array on the host.
        """
        from ._types import with_placeholders

        self._reserve(*with_placeholders(self.inputs, self._options, arguments, named))

    def memory(self) -> MemoryReport:
        """Reports the memory of the model's whole runtime."""
        return self._runtime.memory()

    def close(self) -> None:
        """Waits for calls in progress, and gives back the model's memory. Results stay valid."""
        if self._owns_runtime:
            self._runtime.close()
        else:
            self._close()

    def __reduce__(self) -> tuple[Callable[..., Model], _Pickled]:
        digests = tuple(digest for _, digest in self._files())
        return _unpickle, (str(self._path), {**self._runtime._options, **self._options}, digests)

    def __repr__(self) -> str:
        return f"<lowtide.Model {self._path.name!r} on {self.device}{', closed' * self.closed}>"


class Feed(Closing):
    """A camera or a video from `Runtime.open_feed`, which a thread of its own decodes into a fixed ring of frames.

        for frame in feed:
            model(frame)

    A live feed drops its oldest frames when they are not read in time, and a file drops none.
    """

    _native: _native.Feed
    _runtime: Runtime

    def __new__(cls, *arguments: object, **options: object) -> Self:
        raise TypeError("use Runtime.open_feed() to get a Feed")

    @classmethod
    def _open(cls, runtime: Runtime, source: FilePath, wait: bool, options: FeedOptions) -> Self:
        feed, folders = object.__new__(cls), libavcodec_folders() if runtime.device == "cpu" else []
        feed._runtime = runtime
        feed._native = _native.Feed(runtime._native, os.fsdecode(source), checked(options, FeedOptions), folders)
        try:
            if wait:
                feed._native.wait_until_open()
        except BaseException:
            # A stored traceback refers to this frame, and would otherwise keep the feed open.
            feed.close()
            raise
        return feed

    def read(self, timeout: float | None = None) -> Frame | None:
        """Returns the next frame, or None at the end of a file.

        It raises `FeedTimeoutError` after `timeout` seconds, `ClosedError` once any thread closes the feed, and
        `FeedError` if the source fails or you hold every frame of the ring.
        """
        return self._native.read(timeout)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        if (frame := self.read()) is None:
            raise StopIteration
        return frame

    @property
    def name(self) -> str:
        """The name that messages and memory reports use. It never contains a password."""
        return self._native.name()

    @property
    def live(self) -> bool:
        """Whether it drops the frames that are not read in time."""
        return self._native.is_live()

    @property
    def runtime(self) -> Runtime:
        return self._runtime

    @property
    def closed(self) -> bool:
        return self._native.is_closed()

    def stats(self) -> FeedStats:
        """Returns the feed's state and counts at this moment."""
        return self._native.stats()

    def close(self) -> None:
        """Ends its reads, joins its thread and gives back its memory. The frames that you hold stay valid."""
        self._native.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Feed cannot be pickled. Open it in the process that reads it")

    def __repr__(self) -> str:
        return f"<lowtide.Feed {self.name!r} on {self._runtime.device}{', closed' * self.closed}>"


def _unpickle(path: str, options: dict[str, Any], digests: tuple[int, ...]) -> Model:
    """Loads a pickled model, and checks that its files have not changed.

    It never raises, because a pool's worker that cannot unpickle its task dies, and the pool then waits for ever.
    """
    try:
        model = load(path, **options)
        files = model._files()
        if tuple(digest for _, digest in files) == digests:
            return model
        model.close()
        changed = next((file for (file, found), pickled in zip(files, digests, strict=False) if found != pickled), path)
        raise ModelError(
            f"{changed} has changed since the model that was pickled or copied was loaded, so this would be another "
            "model. Put the original back, or load the new one and pickle that"
        )
    except Exception as error:
        return cast(Model, _Unloaded((path, options, digests), error.with_traceback(None)))


class _Unloaded(Closing):
    """Stands in for a model that could not be unpickled, and raises the reason when it is used."""

    closed = False

    def __init__(self, pickled: _Pickled, error: Exception) -> None:
        self._pickled, self._error = pickled, error

    @property  # type: ignore[misc]
    def __class__(self) -> type[Model]:  # type: ignore[override]
        """Makes `isinstance` accept it as a model, so that a type check does not hide the real error."""
        return Model

    def __call__(self, /, *arguments: object, **named: object) -> NoReturn:
        from copy import copy

        # Raising the same object again would add every call's frames to its traceback.
        raise copy(self._error)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Model, name):
            raise AttributeError(name)
        self()

    @property
    def path(self) -> Path:
        from pathlib import Path

        return Path(self._pickled[0])

    def close(self) -> None:
        self.closed = True

    def __reduce_ex__(self, protocol: object) -> tuple[Callable[..., Model], _Pickled]:
        return _unpickle, self._pickled

    def __repr__(self) -> str:
        return f"<lowtide.Model {self.path.name!r}, which could not be loaded: {self._error}>"
