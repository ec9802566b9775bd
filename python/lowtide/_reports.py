"""The dataclasses for memory reports, plans and feed statistics. The native module fills them in."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass(frozen=True, repr=False)
class Table:
    """Prints as a table, shows as one in a notebook, and converts with `dict()`."""

    # A title, and then a label and a figure on each line.
    _text: str = field(compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The attributes as plain values, ready for `json.dumps`."""
        values = asdict(self)
        return {name: values[name] for name in self.keys()}

    def keys(self) -> list[str]:
        return [member.name for member in fields(self) if member.name != "_text"]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        from html import escape

        title, *lines = escape(self._text).split("\n")
        cells = (line.rpartition("  ") for line in lines)
        row = '<tr><td style="text-align: left">{}</td><td style="text-align: right">{}</td></tr>'
        rows = "".join(row.format(label.strip(), figure) for label, _, figure in cells)
        return f"<table><caption>{title}</caption>{rows}</table>"


@dataclass(frozen=True)
class MemoryEntry:
    """The bytes that a model, a feed or "runtime" holds for one purpose.

    The purposes are "device", "weights", "program", "plans", "arena", "workspace" and "feed".
    """

    owner: str
    purpose: str
    bytes: int


@dataclass(frozen=True, repr=False)
class MemoryReport(Table):
    """Every byte that a runtime holds on its device, beside what the operating system and the driver report.

    Attributes:
        total_bytes, peak_bytes: The sum of the entries, now and at its highest. This is what the limit caps.
        other_bytes: What the process holds on the device beyond the total: code, results and other libraries. It is
            negative while claimed memory is still untouched.
        driver_bytes: The whole process on the GPU. Containers often hide it.
        resident_bytes, peak_resident_bytes: The whole process on the host.
        file_bytes: The part of `resident_bytes` that is program code and other mapped files.
        card_bytes: All programs on the GPU together. The driver reports this in containers too.
        host_entries, host_bytes: What a GPU's runtime holds on the host, apart from the driver and NVRTC.
    """

    device: str
    entries: tuple[MemoryEntry, ...]
    total_bytes: int
    peak_bytes: int
    limit_bytes: int | None
    other_bytes: int | None
    driver_bytes: int | None
    resident_bytes: int | None
    peak_resident_bytes: int | None
    file_bytes: int | None = None
    card_bytes: int | None = None
    host_entries: tuple[MemoryEntry, ...] = ()
    host_bytes: int = 0


@dataclass(frozen=True)
class LiveTensor:
    """A block of the arena, under the source's layer that makes it: a "tensor", "scratch", "input" or "output"."""

    layer: str
    role: str
    bytes: int


@dataclass(frozen=True)
class Peak:
    """The step at which the most bytes of the arena are alive, and what is alive there, the largest first."""

    step: int
    layer: str
    bytes: int
    tensors: tuple[LiveTensor, ...]


@dataclass(frozen=True, repr=False)
class MemoryPlan(Table):
    """What a runtime with this one model holds on its device, at one set of input shapes.

    Attributes:
        arena_bytes: Intermediate tensors and scratch, for all concurrent calls together.
        plan_bytes: The compiled steps.
        program_bytes: The parsed file. It is part of `weights_bytes` on the CPU, and of `host_bytes` on a GPU.
        device_bytes: The stacks of the CPU's threads, or an estimate of a GPU's context and code.
        total_bytes: A memory limit of this size is enough.
        host_bytes: For a GPU, the most that lowtide takes on the host, apart from the driver and NVRTC.
        output_bytes: The results of one call. They are the caller's, and are not in the total.
        outputs: What a call returns, with a `TensorType` for each array.
        scratch_bytes: The most scratch that one kernel takes. It is part of `arena_bytes`.
        packed_bytes, lower_bound_bytes: One call's arena before it is rounded up to pages, and the least that it could
            be: the most bytes alive at once.
        largest_batch: With a `memory_limit`, the largest batch that fits it, or 0 if none does. It is None if the
            model does not treat the first axis as a batch.
        estimates: The names of the figures that are estimates, as some are for a GPU.
        card: The GPU that it is for: a card's name, or "any known card".
    """

    device: str
    precision: str
    weights_bytes: int
    arena_bytes: int
    plan_bytes: int
    device_bytes: int
    total_bytes: int
    output_bytes: int
    outputs: Any
    scratch_bytes: int = 0
    packed_bytes: int = 0
    lower_bound_bytes: int = 0
    peak: Peak | None = None
    largest_batch: int | None = None
    estimates: tuple[str, ...] = ()
    host_bytes: int = 0
    card: str | None = None
    program_bytes: int = 0


@dataclass(frozen=True)
class FeedStats:
    """A feed's state and counts at one moment.

    Attributes:
        state: "connecting", "playing", "ended", "failed" or "closed".
        decoded, delivered: The pictures that came out of the decoder, and the frames that were read.
        dropped: The frames of a live feed that were not read in time.
        damaged, skipped: The packets and pictures that were faulty, and those passed over until a key frame.
        size: The height and width of its frames.
        last_error: Why it failed, or why it last lost its camera.
    """

    state: str
    decoded: int
    delivered: int
    dropped: int
    damaged: int
    skipped: int
    reconnects: int
    codec: str | None
    size: tuple[int, int] | None
    frame_rate: float | None
    last_error: str | None
