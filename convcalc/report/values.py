"""The values that flow through a network: small arrays as grids, large ones as statistics."""

from collections.abc import Iterator, Sequence
from math import isfinite
from typing import Any

from convcalc.engine.analysis import Analysis
from convcalc.forward.arrays import Array
from convcalc.layers import Flatten
from convcalc.report.rows import report_rows
from convcalc.report.styled import Line, labelled, wrapped
from convcalc.running import Flow, Run
from convcalc.wording import counted

_MOST_LOSSES = 20


def number(value: float) -> str:
    if value and not 0.0005 <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value + 0.0:.3f}".rstrip("0").rstrip(".")


def _row_of(values: Array) -> str:
    return " ".join(map(number, values.ravel().tolist()))


def run_lines(analysis: Analysis, run: Run, width: int) -> Iterator[Line]:
    classes = analysis.network.header.classes
    if run.samples > 1:
        yield from [[(f"The first of {run.samples:,} samples", "dim")], []]
    for row, flow in zip(report_rows(analysis), run.flows, strict=True):
        if row.last.position:
            yield []
        yield [(row.title, "bold"), ("  " + f"{row.description}  {row.shape_text}".strip(), "blue")]
        values = flow.values
        if values is None:
            yield from _indented(
                ", ".join(f"{name} {number(value)}" for name, value in flow.stats.items()), width
            )
        elif flow.row is analysis.last_output and len(classes) == values.size:
            named = [
                (name, number(value), "")
                for name, value in zip(classes, values.ravel().tolist(), strict=True)
            ]
            yield from labelled(named, width, "  ", label_style="")
        elif values.ndim == 1:
            yield from _indented(_row_of(values), width)
            yield from _other_order(flow, run.flows, width)
        else:
            yield from _grids(values, width, channels_first=flow.row.output.channels_first)
    if loss := run.loss:
        shown = ", ".join(map(number, loss.per_sample[:_MOST_LOSSES])) + ", …" * (
            run.samples > _MOST_LOSSES
        )
        cost = f"{number(loss.cost)}, the mean over {counted(run.samples, 'sample')}"
        yield []
        yield from labelled(
            [("Loss", f"{shown} ({loss.kind})", ""), ("Cost J", cost, "bold")],
            width,
            label_style="bold",
        )


def _indented(text: str, width: int, style: str = "") -> Iterator[Line]:
    return ([(f"  {part}", style)] for part in wrapped(text, width - 2))


def _other_order(flow: Flow, flows: Sequence[Flow], width: int) -> Iterator[Line]:
    if not isinstance(flow.row.layer, Flatten):
        return
    source = flows[flow.row.node.inputs[0]]
    if source.values is not None and 1 < source.row.output.channels < source.values.size:
        rest = range(1, source.values.ndim)
        first = source.row.output.channels_first
        other = (
            source.values.transpose(*rest, 0)
            if first
            else source.values.transpose(-1, *(axis - 1 for axis in rest))
        )
        whose = "channels last, as in Keras" if first else "channels first, as in PyTorch"
        yield from _indented(f"with {whose}: {_row_of(other)}", width, "dim")


def _grids(values: Array, width: int, *, channels_first: bool) -> Iterator[Line]:
    """One grid per channel, side by side while there is room. A sequence has a row per channel."""
    maps = values if channels_first else values.transpose(-1, *range(values.ndim - 1))
    if maps.ndim == 2:
        titles, maps = ["a row per channel" * (len(maps) > 1)], maps[None]
    else:
        slices = maps[0].size // (maps.shape[-2] * maps.shape[-1])
        titles = [
            f"channel {channel + 1}" * (len(maps) > 1 or slices > 1)
            + f", depth {depth + 1}" * (slices > 1)
            for channel in range(len(maps))
            for depth in range(slices)
        ]
        maps = maps.reshape(-1, *maps.shape[-2:])
    cells = [[[number(value) for value in row] for row in grid] for grid in maps.tolist()]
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
    """JSON has no infinity."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return value if isfinite(value) else None


def run_json(run: Run) -> dict[str, Any]:
    return {
        "layers": [
            {
                "name": flow.row.name,
                "shape": flow.row.shape,
                "values": None if flow.values is None else _finite(flow.values.tolist()),
                "stats": {name: _finite(value) for name, value in flow.stats.items()},
            }
            for flow in run.flows
        ],
        "losses": run.loss and _finite(run.loss.per_sample),
        "cost": run.loss and _finite(run.loss.cost),
    }
