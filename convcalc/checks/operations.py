"""A network as what it does, with the ways of writing it taken out.

Names, layout and convention go. A fused activation is a step of its own; a separable convolution is
two; padding is in cells, wherever it was written; and what only rearranges values is no step at all.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from math import prod

from convcalc import layers
from convcalc.engine.analysis import Analysis, Row
from convcalc.layers import Layer, Shape

Labels = tuple[int, ...]
"""What each axis of a tensor is: 0 for the channels, then the spatial axes from 1."""

_COMMUTATIVE = ("add", "multiply", "maximum", "average")


@dataclass(eq=False)
class Operation:
    kind: str
    settings: Hashable
    inputs: list["Operation"]
    row: Row
    layer: Layer
    """The row's layer, or its activation."""
    is_frozen: bool = False
    weights_of: int | None = None
    """The row that holds its weights, when several rows share them."""
    params: int = 0
    macs: int = 0
    depth: int = field(init=False)
    """The length of the longest way to it."""

    def __post_init__(self) -> None:
        self.measure_depth()

    def measure_depth(self) -> None:
        self.depth = 1 + max((source.depth for source in self.inputs), default=0)

    @property
    def is_commutative(self) -> bool:
        return self.kind in _COMMUTATIVE


def in_one_layout(shape: Shape) -> tuple[int, ...]:
    return shape.channels, *shape.spatial


def _usual_labels(shape: Shape) -> Labels:
    spatial = range(1, len(shape.axes))
    return (0, *spatial) if shape.channels_first else (*spatial, 0)


def outputs_of(analysis: Analysis, *, dropout: bool) -> list[Operation]:
    """The last operation of each output."""
    reader = _Reader(analysis, () if dropout else ("dropout",))
    for row in analysis.rows:
        reader.read(row)
    ends = [row for row in analysis.rows if not analysis.network.readers[row.position]]
    return list(dict.fromkeys(map(reader.ending, ends)))


def in_order(outputs: list[Operation]) -> list[Operation]:
    """Each operation after its inputs, the longer of two branches first, however they were listed."""
    ordered: dict[Operation, None] = {}
    pending = [(output, False) for output in reversed(outputs)]
    while pending:
        operation, is_ready = pending.pop()
        if is_ready:
            ordered[operation] = None
        elif operation not in ordered:
            pending.append((operation, True))
            longest_first = sorted(operation.inputs, key=lambda each: -each.depth)
            pending += [(source, False) for source in reversed(longest_first)]
    return list(ordered)


def reader_counts(operations: list[Operation], outputs: list[Operation]) -> Counter[Operation]:
    """Being an output counts as being read."""
    return Counter([*outputs, *(source for each in operations for source in each.inputs)])


class _Reader:
    def __init__(self, analysis: Analysis, left_out: tuple[str, ...]) -> None:
        self.left_out = left_out
        self.readers = analysis.network.readers
        self.shared = {node.shares for node in analysis.network.nodes}
        self.last: dict[int, Operation] = {}
        self.labels: dict[int, Labels] = {}

    def read(self, row: Row) -> None:
        layer = row.layer
        inputs = [self.last[source] for source in row.node.inputs]
        arriving = self.labels[row.node.inputs[0]] if inputs else ()
        keeps_axes = len(arriving) == len(row.shape) and not isinstance(
            layer, layers.Reshape | layers.Spatial
        )
        labels = arriving if keeps_axes else _usual_labels(row.output)
        if isinstance(layer, layers.Permute):
            labels = tuple(arriving[at] for at in row.arriving[0].positions(layer.axes))
            if inputs[0].kind in ("input", "reshape") and self._is_only_reader(row, inputs[0]):
                inputs[0].settings, labels = in_one_layout(row.output), _usual_labels(row.output)
        activation = layer.activation
        slopes = (
            sum(prod(each.shape) for each in activation.parameters(row.output))
            if activation and row.params
            else 0
        )
        steps = [(*step, layer) for step in self._steps(row, arriving, inputs)]
        steps = [step for step in steps if step[0] not in self.left_out]
        if activation:
            steps += [(*step, activation) for step in _function(activation, row.output, labels)]
        owner = row.position if row.position in self.shared else row.node.shares
        for number, (kind, settings, source) in enumerate(steps):
            counts = (
                (slopes, 0)
                if source is activation
                else (0, 0)
                if number
                else (row.params - slopes, row.macs)
            )
            receives = row.arriving[0] if source is layer and row.arriving else row.output
            learns = any(each.role != "statistic" for each in source.parameters(receives))
            training = (not layer.trainable, owner) if learns else (False, None)
            inputs = [Operation(kind, settings, inputs, row, source, *training, *counts)]
        self.last[row.position], self.labels[row.position] = inputs[0], labels

    def ending(self, row: Row) -> Operation:
        """A rearrangement does count at an output, as no layer after it shows what it did."""
        last, labels = self.last[row.position], self.labels[row.position]
        order = tuple(filter(None, labels))
        if (
            not row.output.spatial
            and last.row.size > last.row.output.channels
            and last.row is not row
        ):
            return Operation("flatten", None, [last], row, row.layer)
        if order != tuple(sorted(order)):
            return Operation("permute", order, [last], row, row.layer)
        return last

    def _is_only_reader(self, row: Row, source: Operation) -> bool:
        return (
            self.readers[source.row.position] == [row.position] and source.layer is source.row.layer
        )

    def _steps(
        self, row: Row, labels: Labels, inputs: list[Operation]
    ) -> Iterator[tuple[str, Hashable]]:
        """May take over the pad before it, by changing `inputs`."""
        layer = row.layer
        if not inputs:
            yield "input", in_one_layout(row.output)
            return
        shape = row.arriving[0]
        is_global = row.size == shape.channels
        if isinstance(layer, layers.Spatial) and labels != _usual_labels(shape):
            yield (
                "permute",
                (
                    labels[shape.channel_axis],
                    *(label for at, label in enumerate(labels) if at != shape.channel_axis),
                ),
            )
        match layer:
            case layers.Pool() | layers.AdaptivePool() | layers.GlobalPool() if (
                is_global and _reads_all(layer, shape)
            ):
                yield "global_avgpool" if "avg" in layer.type else "global_maxpool", None
            case layers.Sliding():
                yield from self._sliding(row, layer, inputs)
            case layers.AdaptivePool() | layers.Upsample():
                if row.output != shape:
                    yield layer.type, (row.output.spatial, getattr(layer, "mode", None))
            case layers.Pad():
                yield "pad", (tuple(layer.sides(shape)), layer.mode, layer.value)
            case layers.Crop():
                if any(map(any, sides := layer.sides(*row.arriving))):
                    yield "pad", (tuple((-before, -after) for before, after in sides), "zeros", 0.0)
            case layers.Dense():
                yield (
                    "dense",
                    (layer.units, bool(layer.bias), labels[-1] if row.size > layer.units else None),
                )
            case layers.Flatten() | layers.Permute():
                pass
            case layers.Reshape():
                if len(row.shape) > 1 and row.size > row.output.channels and row.output != shape:
                    yield "reshape", in_one_layout(row.output)
            case layers.Reduce():
                axes = sorted(labels[at] for at in shape.positions(layer.axis))
                if axes == sorted(labels)[1:] and layer.mode in ("mean", "max"):
                    yield "global_avgpool" if layer.mode == "mean" else "global_maxpool", None
                else:
                    yield "reduce", (layer.mode, *axes)
            case layers.Slice():
                yield "slice", (labels[shape.position(layer.axis)], layer.bounds(shape), layer.step)
            case layers.Concat():
                yield "concat", labels[shape.position(layer.axis)]
            case layers.Affine():
                axes = sorted(labels[at] for at in layer.feature_axes(shape))
                learned = tuple(
                    each.role for each in layer.parameters(shape) if each.role != "statistic"
                )
                groups = getattr(layer, "groups", None)
                is_instance = groups == shape.channels and bool(shape.spatial)
                yield (
                    "instancenorm" if is_instance else layer.type,
                    (*axes, learned, None if is_instance else groups),
                )
            case layers.ChannelShuffle():
                yield layer.type, layer.groups
            case layers.LocalResponseNorm():
                yield layer.type, layer.size
            case layers.Arithmetic() | layers.Normalize():
                yield layer.type, None
            case _:
                yield from _function(layer, shape, labels)

    def _sliding(
        self, row: Row, layer: layers.Sliding, inputs: list[Operation]
    ) -> Iterator[tuple[str, Hashable]]:
        shape, mode = row.arriving[0], getattr(layer, "padding_mode", "zeros")
        windows = [
            each._replace(dilation=1) if each.kernel == 1 else each for each in layer.windows(shape)
        ]
        if not isinstance(layer, layers.ConvTranspose):
            sizes, pad = shape.spatial, inputs[0]
            if (
                isinstance(pad.layer, layers.Pad)
                and self._is_only_reader(row, pad)
                and _could_pad(layer, windows, pad.layer)
            ):
                before = pad.row.arriving[0]
                sizes, mode, inputs[:] = before.spatial, pad.layer.mode, pad.inputs
                windows = [
                    window._replace(before=window.before + sides[0])
                    for window, sides in zip(windows, pad.layer.sides(before), strict=True)
                ]
            # At the end, what counts is how far the last window reaches past the input.
            windows = [
                window._replace(after=max(window.overhang(size, count), 0))
                for window, size, count in zip(windows, sizes, row.output.spatial, strict=True)
            ]
        if not isinstance(layer, layers.Convolution):
            yield layer.type, tuple(windows)
        elif isinstance(layer, layers.SeparableConv):
            middle, has_bias = shape.channels * layer.multiplier, bool(layer.bias)
            yield (
                "conv",
                (middle, shape.channels, has_bias and layer.depthwise_bias, mode, *windows),
            )
            yield (
                "conv",
                (
                    layer.filters,
                    1,
                    has_bias,
                    "zeros",
                    *[layers.Window(1, 1, 1, 0, 0)] * len(windows),
                ),
            )
        else:
            kind = "conv_transpose" if isinstance(layer, layers.ConvTranspose) else "conv"
            yield (
                kind,
                (
                    row.output.channels,
                    shape.channels // layer.filter_depth(shape),
                    bool(layer.bias),
                    mode,
                    *windows,
                ),
            )


def _could_pad(layer: layers.Sliding, windows: list[layers.Window], pad: layers.Pad) -> bool:
    """Whether the layer's own padding could do what the pad before it does."""
    if not isinstance(layer, layers.Convolution):
        return pad.mode == "zeros" and (
            pad.value == 0 or (layer.type == "maxpool" and pad.value < 0)
        )
    pads_itself = any(window.before or window.after for window in windows)
    return pad.value == 0 and (not pads_itself or pad.mode == layer.padding_mode == "zeros")


def _reads_all(layer: Layer, shape: Shape) -> bool:
    if not isinstance(layer, layers.Pool):
        return True
    return all(
        window.kernel == size and not window.before
        for window, size in zip(layer.windows(shape), shape.spatial, strict=True)
    )


def _function(layer: Layer, shape: Shape, labels: Labels) -> Iterator[tuple[str, Hashable]]:
    match layer:
        case layers.Clip(min=0, max=6):
            yield "relu6", None
        case layers.Clip():
            yield "clip", (layer.min, layer.max)
        case layers.Leaky():
            yield layer.type, round(layer.alpha, 6)
        case layers.Power():
            yield "power", round(layer.exponent, 6)
        case layers.Dropout():
            if layer.rate:
                yield "dropout", round(layer.rate, 6)
        case layers.Softmax():
            at = shape.position(layer.axis)
            yield layer.type, None if shape.axes[at] == shape.size else labels[at]
        case layers.PRelu():
            yield "prelu", (prod(layer.parameters(shape)[0].shape),)
        case layers.Rescale():
            yield (
                "rescale",
                tuple(float(f"{value:.6g}") for value in (*layer.factor, *layer.offset)),
            )
        case layers.Elementwise():
            if layer.type != "identity":
                yield layer.type, None
        case _:
            raise TypeError(f"no operation for {layer.type}")
