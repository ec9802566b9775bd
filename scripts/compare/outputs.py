"""Compares lowtide's outputs with the framework's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .command import Lowtide, LowtideError, print_table
from .exported import Exported, bound_for, relative_error
from .frameworks import owner


@dataclass(frozen=True)
class Outcome:
    verdict: str
    error: str = ""
    bound: str = ""
    reason: str = ""


def judge(lowtide: Lowtide, exported: Exported | str, file_format: str, precision: str) -> Outcome:
    if isinstance(exported, str):
        return Outcome("not built", reason=exported)
    if file_format in exported.unwritable:
        return Outcome("not written", reason=exported.unwritable[file_format])
    errors = []
    for sample in range(len(exported.samples)):
        try:
            actual = lowtide.outputs([exported.path(file_format), *exported.input_files(sample)], precision)
        except LowtideError as error:
            return Outcome("refused" if error.kind == "unsupported" else "FAILED", reason=str(error)[:300])
        errors.append(relative_error(actual, exported.expected(sample)))
    bound, shown = bound_for(exported, precision)
    return Outcome("matches" if max(errors) <= bound else "WRONG", f"{max(errors):.1e}", shown)


def compare_outputs(
    lowtide: Lowtide,
    models: Mapping[str, Exported | str],
    formats: Sequence[str],
    precisions: Sequence[str],
    jobs: int,
    sweep: bool,
) -> bool:
    trials = [
        (name, file_format, precision)
        for name in models
        for file_format in formats
        if file_format in owner(name).formats
        for precision in precisions
    ]
    with ThreadPoolExecutor(jobs) as pool:
        outcomes = list(pool.map(lambda trial: judge(lowtide, models[trial[0]], trial[1], trial[2]), trials))
    rows = []
    for (name, file_format, precision), outcome in zip(trials, outcomes, strict=True):
        exported = models[name]
        weights = "" if isinstance(exported, str) else exported.weights
        result = f"{outcome.verdict}: {outcome.reason}" if outcome.reason else outcome.verdict
        rows.append([name, weights, file_format, precision, outcome.error, outcome.bound, result])
    print_table(["Model", "Weights", "Format", "Precision", "Relative L2 error", "Bound", "Result"], rows)
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    print(f"\nOn {lowtide.device}: " + ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    accepted = {"matches", "not written"} | ({"refused", "not built"} if sweep else set())
    return verdicts["matches"] > 0 and set(verdicts) <= accepted
