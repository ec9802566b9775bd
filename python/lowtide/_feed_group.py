"""Reads several cameras or videos together, as batches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NoReturn

from . import _native
from ._closing import Closing
from ._errors import InputError
from ._model import Feed

if TYPE_CHECKING:
    from ._native import Batch, Frame


class FeedGroup(Closing):
    """Reads several feeds of one runtime together. One that has no frame does not hold up the others.

        for batch in lowtide.FeedGroup(feeds):
            for feed, scores in zip(batch.feeds, model(batch)):
                ...

    Args:
        patience: The seconds to wait for the other cameras, once one has a frame.
        padded: Every batch has a row for each feed, so that a model needs one plan. The rows after the first
            `len(batch.feeds)` have unspecified contents.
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
        """Reads at most one frame of each feed and stacks them on the device, or returns None when all have ended.

        A feed's failure is raised once, and the next read goes on with the others.
        """
        return self._native.read(timeout, self._padded)

    def read_frames(self, timeout: float | None = None) -> dict[int, Frame] | None:
        """Reads frames without stacking them, so their sizes may differ. The keys are positions in `feeds`."""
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
