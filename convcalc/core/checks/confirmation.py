"""Running the NumPy forward pass, and comparing each of its results with the formulas."""

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Literal

from convcalc.core.checks.claims import COUNT_NOUNS
from convcalc.core.engine.analysis import Analysis, Row, peak_activations
from convcalc.core.layers.facts import RECURRENT
from convcalc.diagnostics import Diagnostic, Fix, SpecError
from convcalc.wording import byte_size, format_shape

if TYPE_CHECKING:
    from convcalc.core.forward.context import EmptyArrays
    from convcalc.core.forward.run import LayerResult

ForwardMode = Literal["auto", "values", "shapes", "off"]
Progress = Callable[[int, int], None]
"""Called with the work done and the work in all."""

DEFAULT_MAX_MEMORY = 4 * 2**30

# Below these, real values cost a few milliseconds.
_CHEAP_MACS = 50_000_000
_CHEAP_VALUES = 1_000_000
_CHEAP_STEPS = 1_000
# NumPy has no exception of its own for these.
_TOO_LARGE = ("too big", "too large", "Maximum allowed")


def _weights_held(row: Row) -> int:
    """Return the weights in memory for a row. Fixed and shared filters count here too."""
    return max(row.params, row.least_macs // max(prod(row.output.spatial), 1))


def _scratch(row: Row) -> int:
    """Return how many values a layer holds while it runs, beside the live activations."""
    return 3 * row.size + (row.layer.workspace(row.output, *row.arriving) if row.arriving else 0)


def memory_refusal(
    analysis: Analysis, max_memory: int, samples: int = 1, value_bytes: int = 4
) -> Diagnostic | None:
    """Return an error if real values would not fit. Nothing is allocated to find out."""
    rows = analysis.rows
    shared = {row.node.shares for row in rows}
    shared_weights = sum(row.params for row in rows if row.position in shared)
    weights = max(map(_weights_held, rows)) + shared_weights
    per_sample = peak_activations(analysis, [row.size for row in rows]) + max(map(_scratch, rows))
    # Wider weights are drawn in float32 first.
    bytes_per_weight = value_bytes + 4 if value_bytes > 4 else value_bytes
    needed = per_sample * samples * value_bytes + weights * bytes_per_weight
    if needed <= max_memory:
        return None
    message = f"real values would need about {byte_size(needed)}, more than --max-memory ({byte_size(max_memory)})"
    advice = "use a smaller --input, or raise --max-memory; the table needs no values"
    return Diagnostic("limit", message, fixes=(Fix(advice),))


def _is_cheap(rows: list[Row]) -> bool:
    return (
        sum(row.least_macs for row in rows) <= _CHEAP_MACS
        and sum(row.size + _weights_held(row) for row in rows) <= _CHEAP_VALUES
        and max(map(_scratch, rows)) <= 2 * _CHEAP_VALUES
        and sum(row.one_frame.arriving[0].axes[0] for row in rows if row.layer.family is RECURRENT)
        <= _CHEAP_STEPS
    )


def _time_cost(row: Row) -> int:
    """Return roughly a layer's share of the time. Drawing a weight costs some hundred MACs."""
    return row.least_macs + 100 * (row.params + row.size)


def _mismatch(row: Row, formulas: str, forward: str) -> SpecError:
    note = "this is a bug in convcalc, not in your network; please report it with this spec"
    message = f"by the formulas {row.title} {formulas}, but the forward pass {forward}"
    return SpecError(row.node.diagnostic("forward-mismatch", message, notes=(note,)))


def checked_forward(
    analysis: Analysis, arrays: "EmptyArrays", progress: Progress | None
) -> Iterator[tuple[Row, "LayerResult"]]:
    """Yield each row with its result. Raise SpecError where the two disagree, or MemoryError if
    NumPy cannot index an array."""
    from convcalc.core.forward.run import forward

    results = forward(analysis.network, arrays)
    done, work = 0, sum(map(_time_cost, analysis.rows)) if progress else 0
    for row in analysis.rows:
        try:
            result = next(results)
        except (ValueError, OverflowError) as error:
            if isinstance(error, OverflowError) or any(words in str(error) for words in _TOO_LARGE):
                raise MemoryError from error
            raise _mismatch(row, f"gives {row.output}", f"refuses it: {error}") from None
        if (shape := result.values.shape[1:]) != row.shape:
            raise _mismatch(row, f"gives {row.output}", f"gives {format_shape(shape)}")
        for figure, count in result.figures.items():
            if (stated := getattr(row, figure)) != count:
                raise _mismatch(row, f"has {stated:,} {COUNT_NOUNS[figure]}", f"counts {count:,}")
        if progress:
            progress(done := done + _time_cost(row), work)
        yield row, result


def run_forward(
    analysis: Analysis, mode: ForwardMode, max_memory: int, progress: Progress | None
) -> None:
    """Run the pass, and record on `analysis` what ran and any disagreement."""
    if mode == "off" or analysis.is_broken:
        return
    if mode == "values" and (refusal := memory_refusal(analysis, max_memory)):
        analysis.diagnostics.append(refusal)
        return
    from convcalc.core.forward.context import EmptyArrays, SeededArrays

    on_values = mode == "values" or (mode == "auto" and _is_cheap(analysis.rows))
    arrays = SeededArrays() if on_values else EmptyArrays()
    try:
        for _ in checked_forward(analysis, arrays, progress):
            pass
    except SpecError as error:
        if empty := next((row for row in analysis.custom_rows if not row.size), None):
            # The maximum of no values is no number, though a framework may give it a shape.
            analysis.forward_note = f"{empty.name} gives no values to work on"
            return
        analysis.diagnostics += error.diagnostics
        analysis.layer_errors += error.diagnostics
    except MemoryError:
        analysis.forward_note = "the arrays are too large for NumPy"
        return
    analysis.forward = "values" if on_values else "shapes"
