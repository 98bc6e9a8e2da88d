"""The forward pass on real values: what goes into each output cell, and the loss at the end."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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
    outputs: list[LayerOutput]
    samples: int
    loss: Loss | None
    cells: list[OutputCell]
    """The cells of the layer that `--layer` names."""


def _denoised(values: Array) -> Array:
    """Round tiny values to 0, as floating point leaves 1e-16 of a sum such as 2 − 6·(1/3)."""
    return np.where(np.abs(values) < 1e-12, 0.0, values)


def _layer_output(row: Row, values: Array) -> LayerOutput:
    with np.errstate(all="ignore"):
        stats = {name: float(getattr(values, name)()) for name in ("min", "mean", "max", "std")}
    return LayerOutput(row, values.copy() if values.size <= _MOST_SHOWN else None, stats)


def _check_token_ids(analysis: Analysis, result: LayerResult) -> None:
    """Refuse an id outside an embedding's table, which the forward pass would silently clip."""
    for reader in analysis.rows_in(analysis.network.readers[result.position]):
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
    for result in checked_forward(analysis, SeededArrays(seed, std, samples, dtype), progress):
        if has_numbers:
            values, scores = _denoised(result.values), _denoised(result.scores)
            result = result._replace(values=values, scores=scores)
        if shown and result.position == shown.node.inputs[0]:
            reads = result.values[0].copy()
        if shown and result.position == shown.position:
            cells = [*_cells(shown, reads, result)]
        _check_token_ids(analysis, result)
        if labels and result.position == (last := analysis.last_output).position:
            loss = _loss(last.layer, result, labels, analysis.network.header.classes)
        outputs.append(_layer_output(rows[result.position], result.values[0]))
    return Run(outputs, count, loss, cells)
