"""The values that flow through a network: small arrays as grids, large ones as statistics."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from math import isfinite
from typing import Any

import numpy as np

from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.forward.context import Array
from convcalc.core.layers import AvgPool, Convolution, Flatten, Layer
from convcalc.core.layers.values import Numbers
from convcalc.core.table.rows import report_rows
from convcalc.core.table.styled import Line, labelled, paragraph
from convcalc.homework.run.values import LayerOutput, OutputCell, Run
from convcalc.wording import counted, format_shape

_MOST_LOSSES = 20
_MOST_TERMS = 200
_PLACES = [[], ["step"], ["row", "column"], ["depth", "row", "column"]]


def _number(value: float) -> str:
    if value and not 0.0005 <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value + 0.0:.3f}".rstrip("0").rstrip(".")


def _row_of(values: Array) -> str:
    return " ".join(map(_number, values.ravel().tolist()))


def run_lines(analysis: Analysis, run: Run, watched: Row | None, width: int) -> Iterator[Line]:
    """Yield the values of every layer, or only of the `watched` one and what it reads."""
    classes = analysis.network.header.classes
    if run.samples > 1:
        yield from [[(f"The first of {run.samples:,} samples", "dim")], []]
    wanted = [*watched.node.inputs, watched.position] if watched else range(len(run.outputs))
    for row, output in zip(report_rows(analysis), run.outputs, strict=True):
        if output.row.position not in wanted:
            continue
        if output.row.position != min(wanted):
            yield []
        yield [(row.title, "bold"), ("  " + f"{row.description}  {row.shape_text}".strip(), "blue")]
        for note in _layout_notes(output.row, analysis):
            yield from paragraph(note, width, "amber", indent=2)
        if output.row is watched and run.cells:
            yield from _cell_lines(output.row, run, width)
        values = output.values
        if values is None:
            stats = (f"{name} {_number(value)}" for name, value in output.stats.items())
            yield from paragraph(", ".join(stats), width, indent=2)
        elif output.row is analysis.last_output and len(classes) == values.size:
            scores = zip(classes, values.ravel().tolist(), strict=True)
            named = [(name, _number(value), "") for name, value in scores]
            yield from labelled(named, width, "  ", label_style="")
        elif values.ndim == 1:
            yield from paragraph(_row_of(values), width, indent=2)
            yield from _other_order(output, run.outputs, width)
        else:
            yield from _grids(values, width, channels_first=output.row.output.channels_first)
    if loss := run.loss:
        shown = ", ".join(map(_number, loss.per_sample[:_MOST_LOSSES]))
        if run.samples > _MOST_LOSSES:
            shown += ", …"
        cost = f"{_number(loss.cost)}, the mean over {counted(run.samples, 'sample')}"
        yield []
        items = [("Loss", f"{shown} ({loss.kind})", ""), ("Cost J", cost, "bold")]
        yield from labelled(items, width, label_style="bold")


def _layout_notes(row: Row, analysis: Analysis) -> Iterator[str]:
    """Say how a cube of typed values was read, as its channels could be at either end."""
    layer, context = row.layer, analysis.network.context
    for key in "values", "weights":
        typed = getattr(layer, key, None)
        block = typed.shape[-len(row.shape) :] if isinstance(typed, Numbers) else ()
        is_flat = isinstance(layer, Convolution) and layer.filter_depth(row.arriving[0]) == 1
        if len(block) == len(row.shape) > 2 and min(block) == max(block) > 1 and not is_flat:
            what = f"The {format_shape(block)} {key} were read"
            if context.channels_first or context.per_channel:
                yield f"{what} as one matrix per channel."
            else:
                yield (
                    f"{what} row by row, each innermost list being one cell's channels. "
                    "If you typed one matrix per channel, add --set layout=channels_first."
                )


def _term(value: float) -> str:
    """Write a term of a sum, as a fraction such as 1/9 if three decimals would round it."""
    if isfinite(value) and round(value, 3) != value:
        simple = Fraction(value).limit_denominator(1000)
        if float(simple) == value:
            return f"({simple})"
    return f"({_number(value)})" if value < 0 else _number(value)


def _arithmetic(layer: Layer, cell: OutputCell) -> str:
    if cell.reads.size > _MOST_TERMS:
        return f"from {cell.reads.size:,} values"
    if cell.weights is None:
        values = cell.reads.ravel().tolist()
        if isinstance(layer, AvgPool):
            return f"({' + '.join(map(_term, values))})/{len(values)}"
        return f"max({', '.join(map(_number, values))})"
    sums = [
        " + ".join(f"{_term(value)}·{_term(weight)}" for value, weight in zip(*pair, strict=True))
        for pair in zip(cell.reads.tolist(), cell.weights.tolist(), strict=True)
    ]
    if min(cell.reads.shape) > 1:
        sums = [f"({each})" for each in sums]
    return " + ".join([*sums, _term(cell.bias)] if cell.bias else sums)


def _cell_lines(row: Row, run: Run, width: int) -> Iterator[Line]:
    layer, items = row.layer, []
    names = ["channel" if row.output.spatial else "unit", *_PLACES[len(row.output.spatial)]]
    for cell in run.cells:
        place = [f"{name} {at + 1}" for name, at in zip(names, cell.at, strict=True)]
        label = ", ".join(place[row.output.channels == 1 and len(place) > 1 :])
        text = f"{_arithmetic(layer, cell)} = {_number(cell.score)}"
        if layer.activation:
            text += f", and {layer.activation.type} gives {_number(cell.value)}"
        items.append((label, text, ""))
    if left := row.size - len(items):
        items.append(("…", f"and {left:,} more", "dim"))
    first = run.cells[0]
    if first.weights is not None:
        brackets = ", with a bracket for each input channel" if min(first.reads.shape) > 1 else ""
        yield from paragraph(
            f"Each term is a value · its weight{brackets}.", width, "dim", indent=2
        )
    yield from labelled(items, width, "  ")
    yield []


def _other_order(output: LayerOutput, outputs: Sequence[LayerOutput], width: int) -> Iterator[Line]:
    """Yield a flatten's values in the order that the other layout gives them."""
    if not isinstance(output.row.layer, Flatten):
        return
    source = outputs[output.row.node.inputs[0]]
    if source.values is not None and 1 < source.row.output.channels < source.values.size:
        first = source.row.output.channels_first
        other = np.moveaxis(source.values, *((0, -1) if first else (-1, 0)))
        whose = "channels last, as in Keras" if first else "channels first, as in PyTorch"
        yield from paragraph(f"with {whose}: {_row_of(other)}", width, "dim", indent=2)


def _grids(values: Array, width: int, *, channels_first: bool) -> Iterator[Line]:
    """Yield a grid per channel, side by side while they fit. A sequence has a row per channel."""
    maps = values if channels_first else np.moveaxis(values, -1, 0)
    if maps.ndim == 2:
        titles, maps = ["a row per channel" if len(maps) > 1 else ""], maps[None]
    else:
        slices = maps[0].size // (maps.shape[-2] * maps.shape[-1])
        titles = [f"channel {channel + 1}" for channel in range(len(maps))]
        if slices > 1:
            titles = [f"{title}, depth {depth + 1}" for title in titles for depth in range(slices)]
        elif len(maps) == 1:
            titles = [""]
        maps = maps.reshape(-1, *maps.shape[-2:])
    cells = [[[_number(value) for value in row] for row in grid] for grid in maps.tolist()]
    cell = max(len(text) for grid in cells for row in grid for text in row)
    grids = [
        [title, *(" ".join(text.rjust(cell) for text in row) for row in grid)]
        for title, grid in zip(titles, cells, strict=True)
    ]
    each = max(len(text) for grid in grids for text in grid) + 4
    across = max((min(width, 100) + 2) // each, 1)
    for start in range(0, len(grids), across):
        for index, texts in enumerate(zip(*grids[start : start + across], strict=True)):
            if any(texts):
                yield [("  " + "".join(text.ljust(each) for text in texts), "" if index else "dim")]


def _finite(value: Any) -> Any:
    """Replace infinity and NaN, which JSON lacks, by None."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return value if isfinite(value) else None


def _output_json(output: LayerOutput) -> dict[str, Any]:
    values = None if output.values is None else _finite(output.values.tolist())
    stats = {name: _finite(value) for name, value in output.stats.items()}
    return {"name": output.row.name, "shape": output.row.shape, "values": values, "stats": stats}


def _cell_json(layer: Layer, cell: OutputCell) -> dict[str, Any]:
    return {"index": cell.at, "working": _arithmetic(layer, cell), "value": _finite(cell.value)}


def run_json(run: Run, watched: Row | None) -> dict[str, Any]:
    return {
        **({"cells": [_cell_json(watched.layer, cell) for cell in run.cells]} if watched else {}),
        "layers": list(map(_output_json, run.outputs)),
        "losses": run.loss and _finite(run.loss.per_sample),
        "cost": run.loss and _finite(run.loss.cost),
    }
