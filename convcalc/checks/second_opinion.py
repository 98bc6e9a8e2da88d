"""The forward pass, held against the engine."""

from collections.abc import Callable
from typing import Literal

from convcalc.diagnostics import Diagnostic, UsageError
from convcalc.engine.analysis import Analysis, Row, peak_activations
from convcalc.wording import by, byte_size

Mode = Literal["auto", "values", "shapes", "off"]
Progress = Callable[[int, int], None]
"""Called with the work done and the work in all."""

DEFAULT_MAX_MEMORY = 4 * 2**30

# Below all of these, real values cost a few milliseconds.
_CHEAP_MACS = 50_000_000
_CHEAP_VALUES = 1_000_000


def _held(row: Row) -> int:
    """The values that a layer holds while it runs, beside the live activations."""
    if not row.arriving:
        return 0
    shape = row.arriving[0]
    # A fixed or shared filter has no parameters here, but is in memory all the same.
    weights = max(row.params, row.macs // max(row.size // row.output.channels, 1))
    return weights + row.layer.workspace(shape, row.output) + 3 * row.size


def check_memory(
    analysis: Analysis, max_memory: int, samples: int = 1, value_bytes: int = 4
) -> None:
    """Refuses real values before anything is allocated."""
    rows = analysis.rows
    shared = {row.node.shares for row in rows}
    per_sample = peak_activations(rows) + max(_held(row) - row.params for row in rows)
    weights = max(row.params for row in rows) + sum(
        row.params for row in rows if row.position in shared
    )
    if (needed := (per_sample * samples + weights) * value_bytes) > max_memory:
        raise TooMuchMemory(
            f"real values would need about {byte_size(needed)}, which is more than "
            f"--max-memory ({byte_size(max_memory)}); `table` needs none"
        )


class TooMuchMemory(UsageError):
    pass


def is_cheap(analysis: Analysis) -> bool:
    rows = analysis.rows
    return (
        sum(row.macs for row in rows) <= _CHEAP_MACS
        and sum(row.size + row.params for row in rows) <= _CHEAP_VALUES
        and max(map(_held, rows)) <= 2 * _CHEAP_VALUES
    )


def disagreement(row: Row, shape: tuple[int, ...], params: int) -> Diagnostic | None:
    if shape != row.shape:
        return mismatch(row, f"gives {row.output}, but the forward pass gives {by(shape)}")
    if params != row.params:
        return mismatch(row, f"has {row.params:,} parameters, but the forward pass made {params:,}")
    return None


def mismatch(row: Row, difference: str) -> Diagnostic:
    note = "this is a bug in convcalc, not in your network; please report it with this spec"
    return row.node.finding(
        "forward-mismatch", f"by the formulas {row.name} {difference}", notes=(note,)
    )


def run_forward(analysis: Analysis, mode: Mode, max_memory: int, progress: Progress | None) -> None:
    """Records on `analysis` what ran, and the first layer on which the two disagree."""
    if mode == "off" or analysis.is_broken:
        return
    from convcalc.forward.run import Refused, TooLarge, forward
    from convcalc.forward.supply import Seeded, Supply

    if mode == "values":
        check_memory(analysis, max_memory)
    on_values = mode == "values" or (mode == "auto" and is_cheap(analysis))
    rows = analysis.rows
    found, done, work = None, 0, sum(map(cost, rows))
    try:
        for result in forward(analysis.network, Seeded() if on_values else Supply()):
            row = rows[result.position]
            if found := disagreement(row, result.values.shape[1:], result.params):
                break
            if progress:
                progress(done := done + cost(row), work)
    except Refused as refusal:
        row = rows[refusal.position]
        found = mismatch(row, f"gives {row.output}, but the forward pass refuses it: {refusal}")
    except TooLarge:
        analysis.forward_note = "the arrays are too large for NumPy"
        return
    analysis.forward = "values" if on_values else "shapes"
    if found:
        analysis.diagnostics.append(found)


def cost(row: Row) -> int:
    """Roughly a layer's share of the time: drawing a weight costs some hundred MACs."""
    return row.macs + 100 * (row.params + row.size)
