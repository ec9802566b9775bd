"""Cameras and videos."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn

from . import _native
from ._closing import Closing
from ._errors import InputError
from ._options import FeedOptions, FilePath, checked, libavcodec_folders

if TYPE_CHECKING:
    from typing_extensions import Self

    from ._model import Runtime
    from ._native import Batch, Frame
    from ._reports import FeedStats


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
            # A traceback that someone keeps would otherwise keep the feed.
            feed.close()
            raise
        return feed

    def read(self, timeout: float | None = None) -> Frame | None:
        """The next frame, or None at the end of a file.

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
        """As in messages and memory reports. It never holds a password."""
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
        """Its state and counts at this moment."""
        return self._native.stats()

    def close(self) -> None:
        """Ends its reads, joins its thread and gives back its memory. The frames that you hold stay valid."""
        self._native.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Feed cannot be pickled. Open it in the process that reads it")

    def __repr__(self) -> str:
        return f"<lowtide.Feed {self.name!r} on {self._runtime.device}{', closed' * self.closed}>"


class FeedGroup(Closing):
    """Reads several feeds of one runtime together. One that has no frame does not hold up the others.

        for batch in lowtide.FeedGroup(feeds):
            for feed, scores in zip(batch.feeds, model(batch)):
                ...

    Args:
        patience: The seconds to wait for the other cameras, once one has a frame.
        padded: Every batch has a row for each feed, so that a model needs one plan. The rows after the first
            `len(batch.feeds)` hold anything.
    """

    def __init__(self, feeds: Iterable[Feed], *, patience: float = 0.01, padded: bool = False) -> None:
        self._feeds, self._padded = () if isinstance(feeds, Feed) else tuple(feeds), bool(padded)
        if not self._feeds or not all(isinstance(feed, Feed) for feed in self._feeds):
            raise InputError("a FeedGroup takes a list of one or more feeds from Runtime.open_feed()")
        self._native = _native.FeedGroup([feed._native for feed in self._feeds], patience)

    @property
    def feeds(self) -> tuple[Feed, ...]:
        return self._feeds

    def read(self, timeout: float | None = None) -> Batch | None:
        """At most one frame of each feed, stacked on the device, or None when all have ended.

        A feed's failure is raised once, and the next read goes on with the others.
        """
        return self._native.read(timeout, self._padded)

    def read_frames(self, timeout: float | None = None) -> dict[int, Frame] | None:
        """The same without stacking, so that their sizes may differ. The keys are positions in `feeds`."""
        return self._native.read_frames(timeout)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.read, None)

    def close(self) -> None:
        """Closes its feeds."""
        self._native.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a FeedGroup cannot be pickled. Open its feeds in the process that reads them")

    def __repr__(self) -> str:
        return f"<lowtide.FeedGroup of {', '.join(repr(feed.name) for feed in self._feeds)}>"
