"""`run`: the forward pass on real values, with each output cell's arithmetic and the loss."""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import islice
from math import isfinite
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convcalc.core import layers
from convcalc.core.checks.confirmation import Progress, checked_forward, memory_refusal
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.forward.context import Array, Role, SeededArrays
from convcalc.core.forward.pointwise import log_softmax
from convcalc.core.forward.run import LayerResult
from convcalc.core.forward.spatial import each_axis, pad, sides_of, taps_of
from convcalc.core.layers.facts import TRANSPOSED
from convcalc.core.layers.values import Numbers, squeezed
from convcalc.core.table.rows import report_rows
from convcalc.core.table.styled import Line, labelled, paragraph
from convcalc.diagnostics import SpecError, UsageError, refuse
from convcalc.wording import counted, format_shape, listed

_MOST_SHOWN = 256
_CELLS_OF_A_LARGE_LAYER = 2


class OutputCell(NamedTuple):
    at: tuple[int, ...]
    """The cell's channel, then its place on the map."""
    reads: Array
    """The input values, with a row for each channel that the cell reads."""
    weights: Array | None
    bias: float
    score: float
    """The value before the layer's activation."""
    value: float


def _can_show_cells(row: Row) -> bool:
    # A dense layer that keeps a map, and a transposed convolution, have no one window to show.
    if isinstance(row.layer, layers.Dense):
        return not row.output.spatial
    has_window = isinstance(row.layer, layers.Conv | layers.DepthwiseConv | layers.Pool)
    return has_window and row.layer.family is not TRANSPOSED


def _channels_first(row: Row, values: Array) -> Array:
    return values if row.output.channels_first else np.moveaxis(values, -1, 0)


def _cells(row: Row, reads: Array, result: LayerResult) -> Iterator[OutputCell]:
    """Yield the first sample's cells, or only the first few of a large layer."""
    values = _channels_first(row, result.values[0])
    scores = _channels_first(row, result.scores[0]) if row.layer.activation else values
    count = row.size if row.size <= _MOST_SHOWN else _CELLS_OF_A_LARGE_LAYER
    for at in islice(np.ndindex(values.shape), count):
        inputs, weights = _operands(row, reads, result.tensors, *at)
        bias = result.tensors["bias"][at[0]] if "bias" in result.tensors else 0
        yield OutputCell(at, inputs, weights, float(bias), float(scores[at]), float(values[at]))


def _operands(
    row: Row, reads: Array, tensors: Mapping[Role, Array], channel: int, *place: int
) -> tuple[Array, Array | None]:
    """Return the values that one output cell reads, and the weight of each."""
    layer, maps = row.layer, _channels_first(row, reads)
    if isinstance(layer, layers.Pool):
        fill = 0.0 if layer.counts_padding else np.nan
        window = _window(layer, maps[channel, None], place, fill=fill)
        return window[~np.isnan(window)][None], None
    weights = tensors["weight"]
    if not isinstance(layer, layers.Convolution):
        return reads.reshape(1, -1), weights.T[channel, None].copy()
    count, depth = weights.shape[:2]
    first = channel // (count * depth // len(maps)) * depth
    window = _window(layer, maps[first : first + depth], place, layer.padding_mode)
    return window, weights[channel].reshape(window.shape).copy()


def _window(
    layer: layers.Sliding, maps: Array, place: Sequence[int], mode: str = "zeros", fill: float = 0.0
) -> Array:
    batch = maps[None]
    padded = pad(batch, sides_of(layer, batch), mode, fill)[0]
    axes = zip(place, each_axis(layer.stride, batch), taps_of(layer, batch), strict=True)
    cuts = (slice(at * stride, at * stride + taps[-1] + 1, taps.step) for at, stride, taps in axes)
    return np.reshape(padded[:, *cuts], (len(maps), -1))


class Loss(NamedTuple):
    kind: str
    per_sample: list[float]

    @property
    def cost(self) -> float:
        return float(np.mean(self.per_sample))


def _read_samples(path: Path, shape: tuple[int, ...]) -> Array:
    """Map the file without reading it, so that one that is too large can be refused first."""
    try:
        data: Array = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"cannot read {path} as a .npy array of numbers: {error}") from None
    if data.dtype.kind not in "biuf" or not data.size:
        holds = f"{format_shape(data.shape)} of {data.dtype}"
        raise UsageError(f"{path} must hold real numbers, but holds {holds}")
    # One sample needs no batch axis, and one channel no axis of its own.
    for sample in data.shape[1:], data.shape:
        if squeezed(sample) == squeezed(shape):
            return data.reshape(-1, *shape)
    takes = f"the network takes m×{format_shape(shape)} for m samples"
    raise UsageError(f"{path} is {format_shape(data.shape)}, but {takes}")


def _loss(
    layer: layers.Layer, result: LayerResult, labels: Sequence[str], classes: Sequence[str]
) -> Loss:
    """Return the loss from the scores before the softmax or sigmoid, so that none overflows."""
    function = (layer.activation or layer).type
    is_plain = not layer.activation and layer.family.depth_noun
    if not (is_plain or function in ("softmax", "log_softmax", "sigmoid")):
        endings = "a softmax, a sigmoid or plain scores"
        raise UsageError(f"--labels needs a network that ends in {endings}, not {function}")
    scores = (result.values if is_plain else result.scores).astype(np.float64)
    if sum(size > 1 for size in scores.shape[1:]) > 1:
        shape = format_shape(scores.shape[1:])
        raise UsageError(f"--labels needs one score per class, but the network gives {shape}")
    scores = scores.reshape(len(scores), -1)
    samples, outputs = scores.shape
    source = " of the plain scores" if is_plain else ""
    with np.errstate(all="ignore"):
        if function == "sigmoid" or (is_plain and outputs == 1):
            names = classes if outputs == 1 else ()
            meaning = "0 or 1 for each output of each sample"
            truth = _indices(labels, scores.size, 2, names, meaning).reshape(scores.shape)
            losses = np.logaddexp(0, np.where(truth, -scores, scores)).mean(1)
            return Loss(f"binary cross-entropy{source}", losses.tolist())
        truth = _indices(labels, samples, outputs, classes, "the right class of each sample")
        losses = 0.0 - log_softmax(scores, 1)[np.arange(samples), truth]
        return Loss(f"categorical cross-entropy{source}", losses.tolist())


def _indices(
    labels: Sequence[str], count: int, choices: int, classes: Sequence[str], meaning: str
) -> Array:
    if len(labels) != count:
        given = counted(len(labels), "label")
        raise UsageError(f"--labels has {given}, but needs {count:,}: {meaning}")
    known = {name: index for index, name in enumerate(classes[:choices])}
    for label in labels:
        is_index = label.isdecimal() and len(label) < 12 and int(label) < choices
        if label not in known and not is_index:
            names = f", or {listed(known, 'or')}" if known else ""
            raise UsageError(f"--labels has `{label}`, but a label is 0 to {choices - 1}{names}")
    return np.array([known[label] if label in known else int(label) for label in labels])


class LayerOutput(NamedTuple):
    """What a layer gave for the first sample."""

    row: Row
    values: Array | None
    """It is None when there are too many to show."""
    stats: dict[str, float]


class Run(NamedTuple):
    analysis: Analysis
    outputs: list[LayerOutput]
    samples: int
    loss: Loss | None
    watched: Row | None
    """The layer that `--layer` names, whose `cells` are worked out."""
    cells: list[OutputCell]

    def to_lines(self, width: int) -> Iterator[Line]:
        """Yield the values of every layer, or only of the watched one and what it reads."""
        analysis, watched = self.analysis, self.watched
        classes = analysis.network.header.classes
        if self.samples > 1:
            yield from [[(f"The first of {self.samples:,} samples", "dim")], []]
        wanted = [*watched.node.inputs, watched.position] if watched else range(len(self.outputs))
        for row, output in zip(report_rows(analysis), self.outputs, strict=True):
            if output.row.position not in wanted:
                continue
            if output.row.position != min(wanted):
                yield []
            about = f"{row.description}  {row.shape_text}".strip()
            yield [(row.title, "bold"), (f"  {about}", "blue")]
            for note in _layout_notes(output.row, analysis):
                yield from paragraph(note, width, "amber", indent=2)
            if output.row is watched and self.cells:
                yield from _cell_lines(output.row, self.cells, width)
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
                yield from _other_order(output, self.outputs, width)
            else:
                yield from _grids(_channels_first(output.row, values), width)
        if loss := self.loss:
            shown = ", ".join(map(_number, loss.per_sample[:_MOST_LOSSES]))
            if self.samples > _MOST_LOSSES:
                shown += ", …"
            cost = f"{_number(loss.cost)}, the mean over {counted(self.samples, 'sample')}"
            yield []
            items = [("Loss", f"{shown} ({loss.kind})", ""), ("Cost J", cost, "bold")]
            yield from labelled(items, width, label_style="bold")

    def to_json(self) -> dict[str, Any]:
        cells = self.watched and {"cells": [_cell_json(self.watched, each) for each in self.cells]}
        return {
            **(cells or {}),
            "layers": list(map(_output_json, self.outputs)),
            "losses": self.loss and _finite(self.loss.per_sample),
            "cost": self.loss and _finite(self.loss.cost),
        }


def _denoised(values: Array) -> Array:
    """Round tiny values to 0, as floating point leaves 1e-16 of a sum such as 2 − 6·(1/3)."""
    return np.where(np.abs(values) < 1e-12, 0.0, values)


def _layer_output(row: Row, values: Array) -> LayerOutput:
    with np.errstate(all="ignore"):
        stats = {name: float(getattr(values, name)()) for name in ("min", "mean", "max", "std")}
    return LayerOutput(row, values.copy() if values.size <= _MOST_SHOWN else None, stats)


def _check_token_ids(analysis: Analysis, row: Row, result: LayerResult) -> None:
    """Refuse an id outside an embedding's table, which the forward pass would silently clip."""
    for reader in analysis.rows_in(analysis.network.readers[row.position]):
        layer = reader.layer.frame_layer
        if not isinstance(layer, layers.Embedding):
            continue
        ids = result.values.astype(np.int64)
        if (outside := ids[(ids < 0) | (ids >= layer.vocabulary)]).size:
            has = f"{reader.name} has the token ids 0 to {layer.vocabulary - 1:,}"
            message = f"{has}, but receives {outside[0]:,}"
            raise SpecError(reader.node.diagnostic("cannot-run", message))


def run_network(
    analysis: Analysis,
    watched: Row | None,
    seed: int,
    std: float | None,
    data: Path | None,
    labels: Sequence[str],
    max_memory: int,
    progress: Progress | None,
) -> Run:
    rows = analysis.rows
    if analysis.custom_rows:
        first = analysis.custom_rows[0]
        message = f"{first.name} is a `custom` row, which states figures but computes no values"
        raise SpecError(first.node.diagnostic("cannot-run", message))
    if analysis.network.header.incomplete:
        raise refuse("cannot-run", "not all of the model could be read, so it cannot be run", None)
    samples = None if data is None else _read_samples(data, rows[0].shape)
    has_numbers = any(
        isinstance(value, Numbers) for row in rows for value in vars(row.one_frame.layer).values()
    )
    # An exercise's numbers should come back as they were typed; 0.1 does not in float32.
    is_double = samples is not None and samples.dtype == np.float64
    dtype = np.float64 if has_numbers or std is not None or is_double else np.float32
    count = 1 if samples is None else len(samples)
    if refusal := memory_refusal(analysis, max_memory, count, np.dtype(dtype).itemsize):
        raise SpecError(refusal)
    outputs, cells, loss = [], [], None
    shown = watched if watched and _can_show_cells(watched) else None
    for row, result in checked_forward(analysis, SeededArrays(seed, std, samples, dtype), progress):
        if has_numbers:
            values, scores = _denoised(result.values), _denoised(result.scores)
            result = result._replace(values=values, scores=scores)
        if shown and row.position == shown.node.inputs[0]:
            reads = result.values[0].copy()
        if shown and row.position == shown.position:
            cells = [*_cells(row, reads, result)]
        _check_token_ids(analysis, row, result)
        if labels and row is analysis.last_output:
            loss = _loss(row.layer, result, labels, analysis.network.header.classes)
        outputs.append(_layer_output(row, result.values[0]))
    return Run(analysis, outputs, count, loss, watched, cells)


_MOST_LOSSES = 20
_MOST_TERMS = 200
_PLACES = [[], ["step"], ["row", "column"], ["depth", "row", "column"]]


def _number(value: float) -> str:
    if value and not 0.0005 <= abs(value) < 1e9:
        return f"{value:.3g}"
    return f"{value + 0.0:.3f}".rstrip("0").rstrip(".")


def _row_of(values: Array) -> str:
    return " ".join(map(_number, values.ravel().tolist()))


def _layout_notes(row: Row, analysis: Analysis) -> Iterator[str]:
    """Say how a cube of typed values was read, as its channels could be at either end."""
    layer, context = row.layer, analysis.network.context
    for key in "values", "weights":
        typed = getattr(layer, key, None)
        block = typed.shape[-len(row.shape) :] if isinstance(typed, Numbers) else ()
        is_flat = isinstance(layer, layers.Convolution) and layer.filter_depth(row.arriving[0]) == 1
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


def _arithmetic(layer: layers.Layer, cell: OutputCell) -> str:
    if cell.reads.size > _MOST_TERMS:
        return f"from {cell.reads.size:,} values"
    if cell.weights is None:
        values = cell.reads.ravel().tolist()
        if isinstance(layer, layers.AvgPool):
            return f"({' + '.join(map(_term, values))})/{len(values)}"
        return f"max({', '.join(map(_number, values))})"
    sums = [
        " + ".join(f"{_term(value)}·{_term(weight)}" for value, weight in zip(*pair, strict=True))
        for pair in zip(cell.reads.tolist(), cell.weights.tolist(), strict=True)
    ]
    if min(cell.reads.shape) > 1:
        sums = [f"({each})" for each in sums]
    return " + ".join([*sums, _term(cell.bias)] if cell.bias else sums)


def _cell_lines(row: Row, cells: Sequence[OutputCell], width: int) -> Iterator[Line]:
    layer, items = row.layer, []
    names = ["channel" if row.output.spatial else "unit", *_PLACES[len(row.output.spatial)]]
    for cell in cells:
        place = [f"{name} {at + 1}" for name, at in zip(names, cell.at, strict=True)]
        label = ", ".join(place[row.output.channels == 1 and len(place) > 1 :])
        text = f"{_arithmetic(layer, cell)} = {_number(cell.score)}"
        if layer.activation:
            text += f", and {layer.activation.type} gives {_number(cell.value)}"
        items.append((label, text, ""))
    if left := row.size - len(items):
        items.append(("…", f"and {left:,} more", "dim"))
    first = cells[0]
    if first.weights is not None:
        brackets = ", with a bracket for each input channel" if min(first.reads.shape) > 1 else ""
        legend = f"Each term is a value · its weight{brackets}."
        yield from paragraph(legend, width, "dim", indent=2)
    yield from labelled(items, width, "  ")
    yield []


def _other_order(output: LayerOutput, outputs: Sequence[LayerOutput], width: int) -> Iterator[Line]:
    """Yield a flatten's values in the order that the other layout gives them."""
    if not isinstance(output.row.layer, layers.Flatten):
        return
    source = outputs[output.row.node.inputs[0]]
    if source.values is not None and 1 < source.row.output.channels < source.values.size:
        first = source.row.output.channels_first
        other = np.moveaxis(source.values, *((0, -1) if first else (-1, 0)))
        whose = "channels last, as in Keras" if first else "channels first, as in PyTorch"
        yield from paragraph(f"with {whose}: {_row_of(other)}", width, "dim", indent=2)


def _grids(maps: Array, width: int) -> Iterator[Line]:
    """Yield a grid per channel, side by side while they fit. A sequence has a row per channel."""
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


def _cell_json(row: Row, cell: OutputCell) -> dict[str, Any]:
    return {"index": cell.at, "working": _arithmetic(row.layer, cell), "value": _finite(cell.value)}
