"""A network as what it does, with the ways of writing it taken out.

Names, layout and convention go. A fused activation is a step of its own; a separable convolution is
two; padding is in cells, wherever it was written; and what only rearranges values is no step at all.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Analysis
from convcalc.engine.row import Row
from convcalc.layers import Layer, Mark, Shape

Labels = tuple[int, ...]
"""What each axis of a tensor is: 0 for the channels, then the spatial axes from 1."""

_COMMUTATIVE = ("add", "multiply", "maximum", "average")


@dataclass(eq=False)
class Operation:
    form: Layer
    """One of the layer's canonical forms. Its axes are given as labels."""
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
    def kind(self) -> str:
        return self.form.type

    @property
    def settings(self) -> Hashable:
        ignored = self.form.marked(Mark.UNCOMPARED) | self.form.internal
        return tuple(_rounded(value) for key, value in self.form if key not in ignored)

    @property
    def is_commutative(self) -> bool:
        return self.kind in _COMMUTATIVE


def _rounded(value: object) -> object:
    """Files keep numbers in single precision."""
    if isinstance(value, tuple):
        return tuple(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value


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
    ends = analysis.rows_in(analysis.network.outputs)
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


def _form(kind: type[Layer], name: str, **keys: Any) -> Layer:
    return kind.model_construct(type=name, **keys)


class _Reader:
    def __init__(self, analysis: Analysis, left_out: tuple[str, ...]) -> None:
        self.left_out = left_out
        self.readers = analysis.network.readers
        self.outputs = set(analysis.network.outputs)
        self.shared = {node.shares for node in analysis.network.nodes}
        self.last: dict[int, Operation] = {}
        self.labels: dict[int, Labels] = {}

    def read(self, row: Row) -> None:
        layer, activation = row.layer, row.layer.activation
        inputs = [self.last[source] for source in row.node.inputs]
        arriving = self.labels[row.node.inputs[0]] if inputs else ()
        relabels = isinstance(layer, layers.Reshape | layers.Spatial)
        labels = (
            _usual_labels(row.output) if relabels or len(arriving) != len(row.shape) else arriving
        )
        if isinstance(layer, layers.Permute):
            labels = tuple(arriving[at] for at in row.arriving[0].positions(layer.axes))
            if inputs[0].kind in ("input", "reshape") and self._is_only_reader(row, inputs[0]):
                inputs[0].form = inputs[0].form.but(shape=in_one_layout(row.output))
                labels = _usual_labels(row.output)
        steps = [(form, layer) for form in self._forms(row, arriving, inputs)]
        slopes = 0
        if activation:
            forms = activation.canonical(row.output)
            steps += [(_labelled(form, row.output, labels), activation) for form in forms]
            slopes = sum(prod(each.shape) for each in activation.parameters(row.output))
        slopes *= bool(row.params)
        owner = row.position if row.position in self.shared else row.node.shares
        for number, (form, source) in enumerate(e for e in steps if e[0].type not in self.left_out):
            own = (0, 0) if number else (row.params - slopes, row.macs)
            receives = row.arriving if source is layer and row.arriving else [row.output]
            learns = any(each.role != "statistic" for each in source.parameters(*receives))
            training = (not layer.trainable, owner) if learns else (False, None)
            counts = (slopes, 0) if source is activation else own
            inputs = [Operation(form, inputs, row, source, *training, *counts)]
        self.last[row.position], self.labels[row.position] = inputs[0], labels

    def ending(self, row: Row) -> Operation:
        """A rearrangement does count at an output, as no layer after it shows what it did."""
        last, order = self.last[row.position], tuple(filter(None, self.labels[row.position]))
        has_maps = last.row.size > last.row.output.channels
        if not row.output.spatial and has_maps and last.row is not row:
            return Operation(_form(layers.Flatten, "flatten"), [last], row, row.layer)
        if order != tuple(sorted(order)):
            return Operation(_form(layers.Permute, "permute", axes=order), [last], row, row.layer)
        return last

    def _is_only_reader(self, row: Row, source: Operation) -> bool:
        at = source.row.position
        is_private = self.readers[at] == [row.position] and at not in self.outputs
        return is_private and source.layer is source.row.layer

    def _forms(self, row: Row, labels: Labels, inputs: list[Operation]) -> Iterator[Layer]:
        """May take over the pad before it, by changing `inputs`."""
        layer = row.layer
        if not inputs:
            yield layer.but(shape=in_one_layout(row.output))
            return
        shape = row.arriving[0]
        if isinstance(layer, layers.Spatial) and labels != _usual_labels(shape):
            order = (labels[at] for at in (shape.channel_axis, *shape.spatial_axes))
            yield _form(layers.Permute, "permute", axes=tuple(order))
        for number, form in enumerate(layer.canonical(*row.arriving)):
            match form:
                case layers.Flatten() | layers.Permute():
                    pass
                case layers.Reshape():
                    if row.size > row.output.channels and row.shape[1:] and row.output != shape:
                        yield form.but(shape=in_one_layout(row.output))
                case layers.Dense():
                    # What tells two apart is the axis that each acts on.
                    yield form.but(
                        units=(form.units, labels[-1] if row.size > form.units else None)
                    )
                case layers.Reduce(mode="mean" | "max") if (
                    sorted(labels[at] for at in shape.positions(form.axis)) == sorted(labels)[1:]
                ):
                    kind = "global_avgpool" if form.mode == "mean" else "global_maxpool"
                    yield _form(layers.GlobalPool, kind)
                case layers.Sliding() if not number and self._takes_pad(row, form, inputs[0]):
                    yield _with_pad(form, inputs[0])
                    inputs[:] = inputs[0].inputs
                case _:
                    yield _labelled(form, shape, labels)

    def _takes_pad(self, row: Row, form: layers.Sliding, before: Operation) -> bool:
        """Whether the layer's own padding could do what the pad before it does."""
        pad: Any = before.form
        if before.layer.type != "pad" or not self._is_only_reader(row, before):
            return False
        if form.type != "conv":
            fills = pad.value == 0 or (form.type == "maxpool" and pad.value < 0)
            return form.type != "conv_transpose" and pad.mode == "zeros" and fills
        pads_itself = any(map(any, form.padding))
        both_zeros = pad.mode == getattr(form, "padding_mode", None) == "zeros"
        return pad.value == 0 and (not pads_itself or both_zeros)


def _with_pad(form: layers.Sliding, before: Operation) -> Layer:
    pad: Any = before.form
    shape = before.row.arriving[0]
    windows = [
        window._replace(before=window.before + first, after=window.after + last)
        for window, (first, last) in zip(form.windows(shape), pad.padding, strict=True)
    ]
    mode = {"padding_mode": pad.mode} if form.type == "conv" else {}
    return form.with_windows(windows).written_out(shape, **mode)


def _labelled(form: Layer, shape: Shape, labels: Labels) -> Layer:
    """With each axis that it names as a label, which is the same in either layout."""
    changes = {}
    for key in form.marked(Mark.AXES):
        axes = getattr(form, key)
        positions = shape.positions([axes] if isinstance(axes, int) else axes)
        is_whole = form.type.endswith("softmax") and shape.axes[positions[0]] == shape.size
        changes[key] = (0,) if is_whole else tuple(sorted(labels[at] for at in positions))
    return form.but(**changes) if changes else form
