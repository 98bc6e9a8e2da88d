"""Sets of whole numbers, as a person would say them."""

from collections.abc import Sequence

from convcalc.wording import listed


def describe(values: Sequence[int]) -> str:
    """ "32 to 35", or "16, 32, 48, … 1024, every 16". `values` are in order."""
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
            step = runs[1].start - runs[0].start
            parts.append(
                f"{', '.join(map(_run, runs[:3]))}, … {_run(runs[count - 1])}, every {step}"
            )
        else:
            parts.append(_run(runs[0]))
            count = 1
        del runs[:count]
    return (
        "; ".join(parts)
        if any("…" in part for part in parts)
        else listed(parts, most=len(parts) + 1)
    )


def _repeats(runs: list[range]) -> int:
    """How many of the first runs are equally long and equally far apart."""
    count = 1
    while (
        count < len(runs)
        and len(runs[count]) == len(runs[0])
        and runs[count].start - runs[count - 1].start == runs[1].start - runs[0].start
    ):
        count += 1
    return count


def _run(run: range) -> str:
    return str(run.start) if len(run) == 1 else f"{run.start} to {run[-1]}"
