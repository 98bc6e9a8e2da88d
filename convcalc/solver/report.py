"""The answers of `solve`, as text and as JSON."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from typing import Any

from convcalc.core.table.styled import Line, labelled, paragraph
from convcalc.solver.solve import MOST_FRACTION, PER_UNIT, Solution
from convcalc.wording import counted, listed

_OUTGREW = "by then the model was over its budget and still growing"


def describe(values: Sequence[int], per_unit: int = 1) -> str:
    """Write sorted numbers as "32 to 35" or as "16, 32, 48, … 1024, every 16".

    With `per_unit`, they count steps of which that many make 1.
    """

    def written(run: range) -> str:
        ends = dict.fromkeys(f"{end / per_unit:.10g}" for end in (run[0], run[-1]))
        return " to ".join(ends)

    runs: list[range] = []
    for value in values:
        if runs and runs[-1].stop == value:
            runs[-1] = range(runs[-1].start, value + 1)
        else:
            runs.append(range(value, value + 1))
    parts = []
    while runs:
        count = _repeats(runs)
        if count > 4:
            first, step = ", ".join(map(written, runs[:3])), runs[1].start - runs[0].start
            parts.append(f"{first}, … {written(runs[count - 1])}, every {step / per_unit:.10g}")
        else:
            parts.append(written(runs[0]))
            count = 1
        del runs[:count]
    if any("…" in part for part in parts):
        return "; ".join(parts)
    return listed(parts, most=len(parts) + 1)


def _repeats(runs: list[range]) -> int:
    """Return how many of the first runs are equally long and equally far apart."""
    steps = [(len(run), len(after), after.start - run.start) for run, after in pairwise(runs)]
    return 1 + len([*takewhile(lambda step: step == steps[0] and step[0] == step[1], steps)])


def solution_lines(solution: Solution, width: int) -> Iterator[Line]:
    key, values = solution.key, solution.values
    if values:
        has_fractions = any(value % 1 for value in values)
        small = [value for value in values if has_fractions and value < MOST_FRACTION]
        steps = describe([round(value * PER_UNIT) for value in small], PER_UNIT)
        text = "; ".join(filter(None, [steps, describe([*map(int, values[len(small) :])])]))
        yield from labelled([(f"{key}:", text, "bold")], width, label_style="")
        tally = f"{counted(len(values), 'value works', 'values work')}, of those up to {solution.most:,}"
        if has_fractions:
            tally += f", in steps of {1 / PER_UNIT} below {MOST_FRACTION}"
        more = "; --max tries larger ones" if values[-1] == solution.most else ""
        if solution.outgrew_budget:
            more += f"; {_OUTGREW}"
        yield from paragraph(tally + more, width, "dim")
        return
    hint = _OUTGREW.capitalize() if solution.outgrew_budget else "--max tries larger ones"
    yield [(f"No value of {key} up to {solution.most:,} works.", "bold red"), (f" {hint}.", "dim")]
    if solution.misses:
        yield [("The nearest:", "")]
        misses = [(f"{key}={miss.value}", miss.reason, "") for miss in solution.misses]
        yield from labelled(misses, width, "  ", label_style="")


def solution_json(solution: Solution) -> dict[str, Any]:
    return {
        "for": solution.key,
        "solutions": solution.values,
        "nearest": [miss._asdict() for miss in solution.misses],
        **({"stopped_at": solution.most} if solution.outgrew_budget else {}),
    }
