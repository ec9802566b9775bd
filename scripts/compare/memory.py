"""Compares `lowtide plan` with the growth that the system measures, and the arena with its lower bound."""

from collections.abc import Mapping, Sequence

from .command import Lowtide, print_table
from .exported import Exported

MIB = 1 << 20
MODELS = ["face", "resnet50", "mobilenetv3", "vit-b16", "minilm", "unet"]

# A plan may differ from the measurement by this share or by this many bytes, whichever is more.
SHARE, BYTES = 0.03, 8 * MIB
# An arena may be this many times its lower bound.
ARENA_RATIO = 1.1


def compare_memory(lowtide: Lowtide, models: Mapping[str, Exported], precisions: Sequence[str]) -> bool:
    rows, passed = [], True
    for name, exported in models.items():
        for precision in precisions:
            arguments = [exported.path("traced"), *exported.input_files(0)]
            plan = lowtide.call("plan", arguments, precision)
            soak = lowtide.call("soak", [*arguments, "--calls", "4", "--reloads", "0"], precision)
            planned = plan["total_bytes"]
            measured = soak["resident_bytes" if lowtide.device == "cpu" else "gpu_bytes"]["loaded"]
            ratio = plan["packed_bytes"] / max(plan["lower_bound_bytes"], 1)
            is_within = abs(planned - measured) <= max(SHARE * measured, BYTES) and ratio <= ARENA_RATIO
            passed &= is_within
            sizes = [f"{planned / MIB:.1f}", f"{measured / MIB:.1f}", f"{(planned - measured) / MIB:+.1f}"]
            rows.append([name, precision, *sizes, f"{ratio:.3f}", "ok" if is_within else "OVER"])
    print_table(["Model", "Precision", "Planned MiB", "Measured MiB", "Miss", "Arena / lower bound", ""], rows)
    return passed
