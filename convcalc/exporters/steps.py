"""A layer as the steps that a framework takes, and what both frameworks need to know of it.

Between layers, a tensor is the spec's with its channels moved to where the framework has them.
An `order` lists, for each of the framework's axes, the position of that axis in the spec's shape.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from convcalc import layers
from convcalc.engine.analysis import Analysis, Row
from convcalc.exporters.code import Brackets, Code, Keyword, Origin, Value, flat, words
from convcalc.layers import Layer, Shape
from convcalc.layers.fields import Numbers

Sides = Sequence[tuple[int, int]]

METHODS: Mapping[type[Layer], str] = {
    layers.Conv: "convolution",
    layers.DepthwiseConv: "convolution",
    layers.SeparableConv: "convolution",
    layers.ConvTranspose: "conv_transpose",
    layers.Dense: "dense",
    layers.MaxPool: "pool",
    layers.AvgPool: "pool",
    layers.GlobalPool: "global_pool",
    layers.AdaptivePool: "adaptive_pool",
    layers.Pad: "pad",
    layers.Crop: "crop",
    layers.Upsample: "upsample",
    layers.Activation: "activation",
    layers.Leaky: "leaky",
    layers.Gelu: "gelu",
    layers.Clip: "clip",
    layers.Power: "power",
    layers.Softmax: "softmax",
    layers.PRelu: "prelu",
    layers.Dropout: "dropout",
    layers.Rescale: "rescale",
    layers.Scale: "scale",
    layers.BatchNorm: "batchnorm",
    layers.LayerNorm: "layernorm",
    layers.GroupNorm: "groupnorm",
    layers.InstanceNorm: "instancenorm",
    layers.LocalResponseNorm: "lrn",
    layers.Normalize: "normalize",
    layers.Flatten: "flatten",
    layers.Reshape: "reshape",
    layers.Permute: "permute",
    layers.Slice: "slice",
    layers.ChannelShuffle: "channel_shuffle",
    layers.Reduce: "reduce",
    layers.Arithmetic: "arithmetic",
    layers.Concat: "concat",
}


class Step(NamedTuple):
    """With both a layer and a function, either will do. With neither, it is only a note."""

    suffix: str = ""
    """Added to the row's name, to name the step."""
    layer: Brackets | None = None
    function: Callable[..., Code] | None = None
    """Takes the inputs, and then the name of `tensor`."""
    tensor: Code | None = None
    has_weights: bool = False
    nests: bool = False
    """Whether the function may be wrapped around the step before it."""
    note: str = ""

    def signature(self, inputs: int) -> tuple[str, ...]:
        given = ["x"] * (inputs if self.suffix == "" else 1) + ["held"] * bool(self.tensor)
        used = self.function(*given) if self.function else ""
        return self.suffix, flat(self.layer or self.tensor or ""), flat(used)


def compact(values: Sequence[Any]) -> Any:
    """One number, when every axis has the same."""
    return values[0] if len(set(values)) == 1 else tuple(values)


def nested(flat: Sequence[float], shape: Sequence[int], order: Sequence[int] | None = None) -> Any:
    """Row-major numbers as nested lists, with their axes in `order`."""
    order = range(len(shape)) if order is None else order
    steps = [range(0, prod(shape[axis:]), prod(shape[axis + 1 :])) for axis in order]
    level: list[Any] = [flat[sum(offsets)] for offsets in product(*steps)]
    for size in reversed(list(map(len, steps))):
        level = [level[start : start + size] for start in range(0, len(level), size)]
    return level[0]


def subscript(x: Code, *indices: Code) -> Code:
    return Brackets(x, indices, "[]")


class Translator:
    """Turns each row into steps. A subclass has every method that `METHODS` names."""

    channels_first: bool

    def __init__(self, analysis: Analysis, bound: Mapping[int, Mapping[str, str]]) -> None:
        self.rows = analysis.rows
        self.bound = bound
        """For the rows within blocks, the keys that are arguments of the block."""
        self.helpers: set[str] = set()
        self.readers: list[list[Row]] = [[] for _ in self.rows]
        self.origins: list[Origin] = []
        sharing = defaultdict(list)
        for row in self.rows:
            for at in row.node.inputs:
                self.readers[at].append(row)
            self.origins.append(self._channel_origin(row))
            sharing[self.owner(row).position].append(row)
        self.sharing = dict(sharing)
        self.takes_any_order = [False] * len(self.rows)
        for row in reversed(self.rows):
            readers = self.readers[row.position]
            self.takes_any_order[row.position] = bool(readers) and all(map(self._blind, readers))

    def translate(self, row: Row) -> list[Step]:
        layer = row.layer
        if isinstance(layer, layers.Input):
            return []
        if (owner := self.owner(row)) is not row:
            # Whether weights are trained, and where they start, is for their owner to say.
            kept = {"trainable", "weights", "bias"} & type(layer).model_fields.keys()
            layer = layer.model_copy(update={key: getattr(owner.layer, key) for key in kept})
        steps = self.steps(row, layer)
        return self.with_activation(row, layer, steps) if layer.activation else steps

    def steps(self, row: Row, layer: Layer) -> list[Step]:
        method: Callable[[Row, Layer], list[Step]] = getattr(self, METHODS[type(layer)])
        return method(row, layer)

    def with_activation(self, row: Row, layer: Layer, steps: list[Step]) -> list[Step]:
        assert layer.activation
        function = layer.activation.model_copy(update={"trainable": layer.trainable})
        after = self.steps(row._replace(arriving=(row.output,)), function)
        suffixes = (f"{function.type}_{step.suffix}".rstrip("_") for step in after)
        return steps + [
            step._replace(suffix=name) for step, name in zip(after, suffixes, strict=True)
        ]

    def owner(self, row: Row) -> Row:
        return row if row.node.shares is None else self.rows[row.node.shares]

    def sharers(self, row: Row) -> list[Row]:
        """The rows that use this row's weights, itself among them."""
        return self.sharing[self.owner(row).position]

    def _channel_origin(self, row: Row) -> Origin:
        if row.layer.main_key in ("filters", "units"):
            return row.position, row.layer.main_key
        if row.arriving and row.arriving[0].channels == row.output.channels:
            return self.origins[row.node.inputs[0]]
        return row.position, "channels"

    def channels(self, row: Row, count: int | None = None) -> Value:
        """The channels that arrive, or a `count` that is traced to them if it equals them."""
        arriving = row.arriving[0].channels
        if count not in (None, arriving):
            return Value(count, "features")
        at = row.position if row.arriving[0] is row.output else row.node.inputs[0]
        return Value(arriving, "channels", self.origins[at])

    def key(self, row: Row, key: str, value: Any) -> Value:
        return Value(value, key, (row.position, key))

    def option(self, name: str, row: Row, key: str, value: Any, default: Any = ...) -> Keyword:
        return Keyword(name, self.key(row, key, value), default)

    def order(self, shape: Shape) -> list[int]:
        spatial = [at for at in range(len(shape.axes)) if at != shape.channel_axis]
        first, last = [shape.channel_axis, *spatial], [*spatial, shape.channel_axis]
        return first if self.channels_first else last

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(shape.axes[at] for at in self.order(shape))

    def axes(self, shape: Shape, positions: Sequence[int]) -> list[int]:
        """The framework's numbers for some of the spec's axes, with the batch as 0."""
        return sorted(self.order(shape).index(at) + 1 for at in positions)

    def spread(self, shape: Shape, positions: Sequence[int]) -> tuple[int, ...]:
        """The shape of a tensor that has a cell for each cell of `positions`, and broadcasts."""
        return tuple(shape.axes[at] if at in positions else 1 for at in self.order(shape))

    def laid_along(self, shape: Shape, positions: Sequence[int], values: Sequence[float]) -> Any:
        """One number, or nested lists that broadcast, from values in the spec's order."""
        if len(set(values)) == 1:
            return values[0]
        sizes = [size if at in positions else 1 for at, size in enumerate(shape.axes)]
        lists = nested(values, sizes, self.order(shape))
        while len(lists) == 1:
            [lists] = lists
        return lists

    def momentum(self, row: Row, layer: layers.BatchNorm, default: float) -> Code | None:
        """Keras's is the weight of the old statistics, and PyTorch's that of the new."""
        if layer.momentum is None:
            return None
        # The layers that count their statistics are Keras's.
        is_opposite = layer.counts_statistics != (default > 0.5)
        value = round(1 - layer.momentum, 12) if is_opposite else layer.momentum
        return self.option("momentum", row, "momentum", value, default)

    def padding(self, sides: Sides, suffix: str) -> Step:
        raise NotImplementedError

    def multiplied(self, factors: Any, suffix: str) -> Step:
        raise NotImplementedError

    def average_by_hand(self, row: Row, layer: layers.AvgPool, unpadded: Step) -> list[Step]:
        """Pads with zeros, pools, and makes up for the cells that should not have counted."""
        shape = row.arriving[0]
        windows = layer.windows(shape)
        steps = [self.padding(overhangs(row, windows), "pad"), unpadded]
        spatial = [at for at in range(len(shape.axes)) if at != shape.channel_axis]
        for at, w in zip(spatial, windows, strict=True):
            size = shape.axes[at]
            first, end = (-w.before, size + w.after) if layer.counts_padding else (0, size)
            starts = range(-w.before, row.shape[at] * w.stride - w.before, w.stride)
            counts = [min(start + w.kernel, end) - max(start, first) for start in starts]
            if set(counts) != {w.kernel}:
                factors = self.laid_along(row.output, [at], [w.kernel / count for count in counts])
                step = self.multiplied(factors, f"edges{spatial.index(at) + 1}")
                steps.append(step._replace(note="Windows at the edge average fewer cells."))
        return steps

    def permuted(self, axes: tuple[int, ...], suffix: str) -> Step:
        raise NotImplementedError

    def reshaped(self, sizes: Sequence[int], suffix: str) -> Step:
        raise NotImplementedError

    def flattened(self, suffix: str) -> Step:
        raise NotImplementedError

    def identity(self) -> Step:
        raise NotImplementedError

    def reordered(self, order: Sequence[int], wanted: Sequence[int], suffix: str) -> list[Step]:
        axes = tuple(order.index(at) + 1 for at in wanted)
        return [] if list(order) == list(wanted) else [self.permuted(axes, suffix)]

    def in_order(self, row: Row, order: Sequence[int], steps: list[Step]) -> list[Step]:
        """`steps`, taken while the axes are in `order`."""
        usual = self.order(row.output)
        before = self.reordered(usual, order, "permute")
        return [*before, *steps, *self.reordered(order, usual, "restore")]

    def as_channels(self, row: Row, positions: Sequence[int], step: Step) -> list[Step]:
        """`step`, taken on a sequence whose channels are the cells of the axes at `positions`."""
        shape, chosen = row.output, sorted(positions)
        others = [at for at in self.order(shape) if at not in chosen]
        groups = [chosen, others] if self.channels_first else [others, chosen]
        merged = [prod(shape.axes[at] for at in group) for group in groups]
        order = [*groups[0], *groups[1]]
        split = self.reshaped([shape.axes[at] for at in order], "split")
        return self.in_order(row, order, [self.reshaped(merged, "merge"), step, split])

    def _is_free(self, row: Row) -> bool:
        """A dense layer that will learn its weights for whatever order its features come in."""
        layer = row.layer
        return (
            isinstance(layer, layers.Dense)
            and not (layer.weights or isinstance(layer.bias, Numbers))
            and len(self.sharers(row)) == 1
        )

    def _treats_cells_alike(self, row: Row) -> bool:
        return isinstance(row.layer, layers.Elementwise | layers.BatchNorm) and (
            len(self.sharers(row)) == 1
        )

    def _blind(self, reader: Row) -> bool:
        passes_on = self._treats_cells_alike(reader) or isinstance(reader.layer, layers.Concat)
        return self._is_free(reader) or (passes_on and self.takes_any_order[reader.position])

    def _gives_any_order(self, row: Row) -> bool:
        while len(self.readers[row.position]) == 1 and not row.output.spatial:
            if not self._treats_cells_alike(row):
                return self._is_free(row)
            row = self.rows[row.node.inputs[0]]
        return False

    def _as_in_the_spec(self, shape: Shape) -> tuple[list[int], list[int]]:
        """The framework's order, and the nearest that holds the cells in the spec's sequence."""
        order = self.order(shape)
        long = [at for at in order if shape.axes[at] > 1]
        return order, order if long == sorted(long) else sorted(order)

    def to_vector(self, row: Row, suffix: str, *, in_any_order: bool) -> list[Step]:
        orders = self._as_in_the_spec(row.arriving[0])
        before = [] if in_any_order else self.reordered(*orders, "permute")
        return [*before, self.flattened(suffix)]

    def flatten(self, row: Row, layer: Layer) -> list[Step]:
        return self.to_vector(row, "", in_any_order=self.takes_any_order[row.position])

    def reshape(self, row: Row, layer: layers.Reshape) -> list[Step]:
        if not row.output.spatial:
            return self.flatten(row, layer)
        usual, order = self._as_in_the_spec(row.output)
        if self._gives_any_order(self.rows[row.node.inputs[0]]):
            order = usual
        return [
            *self.reordered(*self._as_in_the_spec(row.arriving[0]), "permute"),
            self.reshaped([row.shape[at] for at in order], ""),
            *self.reordered(order, usual, "restore"),
        ]

    def permute(self, row: Row, layer: layers.Permute) -> list[Step]:
        taken = row.arriving[0].positions(layer.axes)
        wanted = [taken[at] for at in self.order(row.output)]
        return self.reordered(self.order(row.arriving[0]), wanted, "") or [self.identity()]

    def around_dense(self, row: Row, layer: layers.Dense, step: Step) -> list[Step]:
        shape = row.arriving[0]
        if layer.flattens and shape.spatial:
            return [*self.to_vector(row, "flatten", in_any_order=self._is_free(row)), step]
        last = len(shape.axes) - 1
        return self.in_order(row, [*(at for at in self.order(shape) if at != last), last], [step])

    def slice(self, row: Row, layer: layers.Slice) -> list[Step]:
        shape = row.arriving[0]
        [axis] = self.axes(shape, [shape.position(layer.axis)])
        start, stop = layer.bounds(shape)
        step = (":", self.key(row, "step", layer.step)) if layer.step > 1 else ()
        cut = words(Value(start, "start"), ":", Value(stop, "stop"), *step)
        return [Step(function=lambda x: subscript(x, *[":"] * axis, cut))]

    def shuffle_by_hand(self, row: Row, layer: layers.ChannelShuffle) -> list[Step]:
        """For channels on the last axis."""
        *spatial, channels = sizes = self.sizes(row.output)
        count = len(spatial)
        return [
            self.reshaped([*spatial, layer.groups, channels // layer.groups], "split"),
            self.permuted((*range(1, count + 1), count + 2, count + 1), ""),
            self.reshaped(sizes, "merge"),
        ]

    def reduction(self, mode: str, axes: Value, keepdims: bool) -> Step:
        raise NotImplementedError

    def reduce(self, row: Row, layer: layers.Reduce) -> list[Step]:
        shape = row.arriving[0]
        reduced = shape.positions(layer.axis)
        if not reduced:
            # Of one cell, only the length is not the cell itself.
            sizes = self.sizes(shape)
            step = self.reduction(layer.mode, Value(len(sizes) + 1, "axis"), False)
            return [self.reshaped([*sizes, 1], "expand"), step]
        axes = Value(compact(self.axes(shape, reduced)), "axis")
        left = [at for at in self.order(shape) if at not in reduced]
        step = self.reduction(layer.mode, axes, layer.keepdims or not left)
        if layer.keepdims or not left:
            return [step] if layer.keepdims or not shape.spatial else [step, self.flattened("flat")]
        wanted = [sorted(left)[at] for at in self.order(row.output)]
        return [step, *self.reordered(left, wanted, "restore")]

    def operands(self, row: Row, inputs: Sequence[Code]) -> list[Code]:
        """The inputs of a cell-by-cell merge, with vectors laid along the channels."""
        new = ["None"] * len(row.output.spatial)
        indices = [":", ":", *new] if self.channels_first else [":", *new, ":"]
        return [
            subscript(x, *indices) if new and not shape.spatial else x
            for x, shape in zip(inputs, row.arriving, strict=True)
        ]

    def resized_by_axis(self, row: Row, resize: Callable[[int, int, str], Step]) -> list[Step]:
        """A framework's resizing of images, used on each axis in turn as an image's height."""
        sizes, steps = list(self.sizes(row.arriving[0])), []
        for axis, wanted in enumerate(self.sizes(row.output)):
            if wanted != sizes[axis]:
                before, after = prod(sizes[:axis]), prod(sizes[axis + 1 :])
                if self.channels_first:
                    image = resize(wanted, after, f"axis{axis + 1}")
                else:
                    image = resize(before, wanted, f"axis{axis + 1}")
                steps += [self.reshaped([before, sizes[axis], after], f"image{axis + 1}"), image]
                sizes[axis] = wanted
        return [*steps, self.reshaped(sizes, "")]


def overhangs(row: Row, windows: Sequence[layers.Window]) -> list[tuple[int, int]]:
    """The padding that gives a pool its windows without ceil mode."""
    axes = zip(row.arriving[0].spatial, row.output.spatial, windows, strict=True)
    return [
        (w.before, max((count - 1) * w.stride + w.extent - size - w.before, w.after))
        for size, count, w in axes
    ]


def slope_axes(shape: Shape, layer: layers.PRelu) -> list[int]:
    """The positions of the axes that have a slope for each cell."""
    if layer.shared_axes is None:
        return [shape.channel_axis] * ((layer.num_parameters or 1) > 1)
    shared = shape.positions(layer.shared_axes)
    return [at for at in range(len(shape.axes)) if at not in shared]


def typed_bias(layer: layers.Convolution | layers.Dense) -> list[float] | None:
    return list(layer.bias.flat) if isinstance(layer.bias, Numbers) else None


def is_trained(layer: Layer) -> bool:
    return layer.trainable and not getattr(layer, "constant", False)


def cuts_and_margins(sides: Sides) -> tuple[Sides, Sides]:
    """Signed padding as what it crops, and what it then adds."""
    cuts = [(max(-before, 0), max(-after, 0)) for before, after in sides]
    return cuts, [(max(before, 0), max(after, 0)) for before, after in sides]
