"""The translation of a row into steps, as far as both frameworks share it.

Functions that write a layer take the translator as `to`: `to.reshaped(...)` is a reshape in the
framework that the code is for, and `to.input` is the shape that reaches the layer.

Between layers, a tensor is the spec's with its channels moved to where the framework has them.
Axes that count frames or steps stay in front. An `order` lists, for each of the framework's axes,
the position of that axis in the spec's shape.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, product
from math import prod
from typing import Any, NamedTuple

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers import Layer, Shape
from convcalc.core.layers.base import LayerDispatch
from convcalc.core.layers.resize import Sides
from convcalc.core.layers.values import Numbers, normalized
from convcalc.diagnostics import SpecError
from convcalc.diff.strides import axis_order, kept_axes, kept_by_readers
from convcalc.exporters.code import Brackets, Code, Comment, Const, Keyword, call, list_of
from convcalc.importers.keras.signatures import Signature
from convcalc.wording import counted


class CodeStep(NamedTuple):
    """A step is one layer or function in the code. If it has both, either may be written."""

    suffix: str = ""
    """This is added to the row's name to name the step."""
    layer: Brackets | None = None
    function: Callable[..., Code] | None = None
    """This makes the code from the inputs, followed by the name of `tensor`."""
    tensor: Brackets | None = None
    """The model stores this for `function`: numbers, or a layer that needs a special call."""
    has_weights: bool = False
    can_nest: bool = False
    """This is true if the function may be written around the previous step's code."""
    note: str = ""

    @property
    def comments(self) -> list[Code]:
        return [Comment(self.note)] if self.note else []

    def applied_to(self, inputs: Sequence[Code], name: Code | None = None) -> Code:
        """Return the step's code on `inputs`. `name` is how the code has its layer or tensor."""
        if self.function:
            return self.function(*inputs, name) if self.tensor else self.function(*inputs)
        argument = list_of(inputs) if len(inputs) > 1 else inputs[0]
        return call(layer, argument) if (layer := name or self.layer) else argument

    def used_by(self, use: Callable[..., Code]) -> "CodeStep":
        """Return the step with `use(layer, *inputs)` in place of a plain call of its layer."""
        return self._replace(layer=None, tensor=self.layer, function=lambda *x: use(x[-1], *x[:-1]))


Steps = list[CodeStep]


def compact(values: Sequence[Any]) -> Any:
    """Return one number if every axis has the same, or else a tuple."""
    return values[0] if len(set(values)) == 1 else tuple(values)


def nested(flat: Sequence[float], shape: Sequence[int], order: Sequence[int] | None = None) -> Any:
    """Return row-major numbers as nested lists, with their axes in `order`."""
    order = range(len(shape)) if order is None else order
    steps = [range(0, prod(shape[axis:]), prod(shape[axis + 1 :])) for axis in order]
    level: list[Any] = [flat[sum(offsets)] for offsets in product(*steps)]
    for size in reversed(list(map(len, steps))):
        level = [level[start : start + size] for start in range(0, len(level), size)]
    return level[0]


def subscript(x: Code, *indices: Code) -> Code:
    return Brackets(x, indices, "[]")


class FramedShape(Shape):
    """A shape whose first `kept` axes count frames or steps, and so stay in front."""

    kept = 0


def framed(shape: Shape, kept: int) -> FramedShape:
    result = FramedShape(*shape)
    result.kept = kept
    return result


def _frame_axis_count(shape: Shape) -> int:
    return shape.kept if isinstance(shape, FramedShape) else 0


def _with_frames(analysis: Analysis) -> list[Row]:
    """Return the rows with shapes that say how many leading axes stay in front."""
    wanted, rows = kept_by_readers(analysis), list[Row]()
    for row in analysis.rows:
        given = [_frame_axis_count(rows[at].output) for at in row.node.inputs]
        kept = after = kept_axes(row)
        if kept is None or after is None:
            kept = after = max(given, default=0)
            if not given or row.layer.rearranges:
                owner = row.position if given or row.node.shares is None else row.node.shares
                after = wanted.get(owner, 0)
        arriving = tuple(framed(shape, kept) for shape in row.arriving)
        rows.append(replace(row, arriving=arriving, output=framed(row.output, after)))
    return rows


class Translator:
    """Turns each row into steps. A subclass gives the few plain steps that others are made from."""

    channels_first: bool
    functions: str
    """This names the module that has the framework's functions on tensors."""
    spellings: Mapping[str, str]
    """These are its names for what both frameworks have. `{}` is the number of spatial axes."""
    table: LayerDispatch[Steps]
    """Each entry takes the translator and the layer."""
    signature: Callable[[str], Signature | None]
    """This returns the arguments of one of the framework's classes."""
    row: Row
    layer: Layer
    """These are being translated. The layer may be the row's activation."""

    def __init__(self, analysis: Analysis, bound: Mapping[int, Mapping[str, str]]) -> None:
        self.rows = _with_frames(analysis)
        self.outputs = set(analysis.network.outputs)
        self.bound = bound
        """For each row inside a block, this gives the keys that the block's arguments set."""
        self.helpers: set[str] = set()
        self.extra_trainable = 0
        """This counts the recurrent biases that the framework has beyond the spec's."""
        self.readers: list[list[Row]] = [[] for _ in self.rows]
        self.origins: list[tuple[int, str]] = []
        self.sharing: dict[int, list[Row]] = defaultdict(list)
        for row in self.rows:
            for at in row.node.inputs:
                self.readers[at].append(row)
            self.origins.append(self._channel_origin(row))
            self.sharing[self.owner(row).position].append(row)

    @property
    def input(self) -> Shape:
        return self.row.arriving[0]

    @property
    def output(self) -> Shape:
        return self.row.output

    def translate(self, row: Row) -> Steps:
        self.row = row
        if "int" in (dtype := row.layer.output_dtype or ""):
            raise self.refusal(f"is quantized to {dtype}; convert the model that it came from")
        steps, inputs = self._of_one_frame(row), row.node.inputs
        before = [
            self.reordered(self.order(self.rows[at].output), self.order(shape), "arrange")
            for at, shape in zip(inputs, row.arriving, strict=False)
        ]
        if row.layer.per_frame:
            steps = self.over_frames(row, steps, before)
        return self.after_each_input(before, steps)

    def after_each_input(self, before: Sequence[Steps], steps: Steps) -> Steps:
        """Return `steps`, with each input first passed through its own list in `before`."""
        if len(before) <= 1 or not any(before):
            return [*chain(*before), *steps]
        first, *rest = steps

        def function(*given: Code) -> Code:
            inputs = list(given[: len(before)])
            for at, its_steps in enumerate(before):
                for step in its_steps:
                    inputs[at] = step.applied_to([inputs[at]])
            return first.applied_to(inputs, *given[len(before) :])

        stored = first.tensor if first.function else first.layer
        return [first._replace(layer=None, tensor=stored, function=function), *rest]

    def _of_one_frame(self, row: Row) -> Steps:
        if frames := row.layer.per_frame:
            frame, kept = row.one_frame, _frame_axis_count(row.output) - frames
            arriving = tuple(framed(shape, kept) for shape in frame.arriving)
            row = replace(frame, arriving=arriving, output=framed(frame.output, kept))
        layer, owner = row.layer, self.owner(row).one_frame.layer
        if row.node.shares is not None:
            # Whether weights are trained, and where they start, is for their owner to say.
            kept_keys = {"trainable", "weights", "bias"} & layer.fields().keys()
            layer = layer.copy_with(**{key: getattr(owner, key) for key in kept_keys})
        if getattr(layer, "constant", False) and not getattr(layer, "weights", None):
            raise self.refusal("is `constant`, but its numbers are not known")
        self.row, self.layer = row, layer
        steps = self.table[layer](self, layer)
        if self._shares_nothing(row):
            steps = [step._replace(has_weights=False) for step in steps]
        if not layer.activation:
            return steps
        self.row = replace(row, arriving=(row.output,))
        self.layer = layer.activation.copy_with(trainable=layer.trainable)
        return self.with_activation(steps, self.layer)

    def _shares_nothing(self, row: Row) -> bool:
        """Return whether the row is a norm that `shares` but has no tensors to share."""
        if not isinstance(row.layer, layers.Affine) or row.layer.parameters(*row.arriving):
            return False
        sizes = {each.one_frame.output.sizes(None) for each in self.sharers(row)}
        return not isinstance(row.layer, layers.BatchNorm) or len(sizes) > 1

    def over_frames(self, row: Row, steps: Steps, before: list[Steps]) -> Steps:
        """Fold the frames into the batch by adding a step to each of `before`, and unfold after."""
        count = row.layer.per_frame
        for each, shape in zip(before, row.arriving, strict=False):
            each.append(self.rebatched(self.sizes(shape)[count:], "fold"))
        return [*steps, self.rebatched(self.sizes(row.output), "unfold")]

    def refusal(self, problem: str) -> SpecError:
        return SpecError(self.row.node.diagnostic("cannot-export", f"{self.row.name} {problem}"))

    def helper(self, name: str) -> str:
        """Return `name`, and note that the module must define that class or function."""
        self.helpers.add(name)
        return name

    def with_biases(self, layer: layers.Recurrent, step: CodeStep, count: int) -> CodeStep:
        """Note on the step, and in the total, that the framework has `count` biases per gate."""
        if not (layer.bias and (more := count - layer.bias_count)):
            return step
        if layer.trainable and self.row.node.shares is None:
            self.extra_trainable += more * layer.directions * layer.gates * layer.units
        return step._replace(note=f"Each gate has {counted(count, 'bias', 'biases')} here.")

    def with_activation(self, steps: Steps, function: Layer) -> Steps:
        after = self.table[function](self, function)
        named = (x._replace(suffix=f"{function.type}_{x.suffix}".rstrip("_")) for x in after)
        return [*steps, *named]

    def owner(self, row: Row) -> Row:
        return row if row.node.shares is None else self.rows[row.node.shares]

    def sharers(self, row: Row) -> list[Row]:
        """Return the rows that use this row's weights, including itself."""
        return self.sharing[self.owner(row).position]

    def _channel_origin(self, row: Row) -> tuple[int, str]:
        if (key := row.one_frame.layer.main_key) in ("filters", "units"):
            return row.position, key
        if row.arriving and row.arriving[0].channels == row.output.channels:
            return self.origins[row.node.inputs[0]]
        return row.position, "channels"

    def channels(self, count: int | None = None) -> Const:
        """Return the input channels as a value that knows its origin, or `count` if it differs."""
        if count not in (None, self.input.channels):
            return Const(count, "features")
        at = self.row.position if self.input is self.output else self.row.node.inputs[0]
        return Const(self.input.channels, "channels", self.origins[at])

    def key(self, name: str, value: Any = ...) -> Const:
        """Return `value`, or else the key's own, as a literal that a block can pass in.

        `name` is any spelling of the layer's key that set it, such as `strides` for `stride`.
        """
        key = self.layer.spellings().get(normalized(name), name)
        value = getattr(self.layer, key) if value is ... else value
        return Const(value, key, (self.row.position, key))

    def option(self, name: str, value: Any = ..., default: Any = ...) -> Keyword:
        """Return the argument `name=value`. Text is code, and other values go through `key`."""
        return Keyword(name, value if isinstance(value, Code) else self.key(name, value), default)

    def new(self, name: str, *given: Code | None, **settings: Any) -> Brackets:
        """Return the call of a class, without the settings that are None or at its defaults."""
        signature = self.signature(name.rpartition(".")[2])
        defaults = signature.defaults if signature else {}
        named = {key: value for key, value in settings.items() if value is not None}
        options = (self.option(key, named[key], defaults.get(key, ...)) for key in named)
        return call(name, *given, *options)

    def step(self, name: str, *given: Code | None, **settings: Any) -> CodeStep:
        """Return the step of a layer that has no weights."""
        return CodeStep(layer=self.new(name, *given, **settings))

    @property
    def has_bias(self) -> bool:
        return bool(vars(self.layer)["bias"])

    @property
    def typed_bias(self) -> list[float] | None:
        """Return the biases to start from. A `constant` layer's are zeros, unless they are typed."""
        if isinstance(bias := vars(self.layer)["bias"], Numbers):
            return list(bias.flat)
        if not (bias and getattr(self.layer, "constant", False)):
            return None
        return [0.0] * getattr(self.layer, "units", self.output.channels)

    @property
    def is_trained(self) -> bool:
        return self.layer.trainable and not getattr(self.layer, "constant", False)

    def order(self, shape: Shape) -> list[int]:
        return axis_order(shape, _frame_axis_count(shape), channels_first=self.channels_first)

    def reordered(self, order: Sequence[int], wanted: Sequence[int], suffix: str) -> Steps:
        axes = tuple(order.index(at) + 1 for at in wanted)
        return [] if list(order) == list(wanted) else [self.permuted(axes, suffix)]

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(shape.axes[at] for at in self.order(shape))

    def axes(self, positions: Sequence[int]) -> list[int]:
        """Return the framework's numbers for the input's axes at `positions`. The batch is 0."""
        return sorted(self.order(self.input).index(at) + 1 for at in positions)

    def laid_along(self, positions: Sequence[int], values: Sequence[float]) -> Any:
        """Return values in the spec's order as one number, or as nested lists that broadcast."""
        if len(set(values)) == 1:
            return values[0]
        sizes = [size if at in positions else 1 for at, size in enumerate(self.output.axes)]
        lists = nested(values, sizes, self.order(self.output))
        while len(lists) == 1:
            [lists] = lists
        return lists

    def momentum(self, layer: layers.BatchNorm) -> float | None:
        """Return the momentum, which weighs the old statistics in Keras and the new in PyTorch."""
        # The layers that count their statistics are Keras's, and channels-first code is PyTorch's.
        if layer.momentum is not None and layer.counts_statistics == self.channels_first:
            return round(1 - layer.momentum, 12)
        return layer.momentum

    def permuted(self, axes: tuple[int, ...], suffix: str) -> CodeStep:
        raise NotImplementedError

    def reshaped(self, sizes: Sequence[int], suffix: str) -> CodeStep:
        raise NotImplementedError

    def rebatched(self, sizes: Sequence[int], suffix: str) -> CodeStep:
        """Return a reshape that may also change the batch size."""
        return self.reshaped(sizes, suffix)

    def flattened(self, suffix: str) -> CodeStep:
        raise NotImplementedError

    def identity(self) -> CodeStep:
        return self.step(self.spellings["identity"])

    def padding(self, sides: Sides, suffix: str) -> CodeStep:
        raise NotImplementedError

    def cropping(self, sides: Sides, suffix: str) -> CodeStep:
        raise NotImplementedError

    def multiplied(self, factors: Any, suffix: str) -> CodeStep:
        raise NotImplementedError

    def applied(self, name: str, *inputs: Code, **keywords: Code | None) -> Code:
        """Return a call of a function that has the same name in both frameworks."""
        return call(f"{self.functions}.{name}", *inputs, **keywords)

    def function(self, name: str, *settings: Code) -> CodeStep:
        return CodeStep(function=lambda x: self.applied(name, x, *settings), can_nest=True)

    def pool(self, layer: layers.Pooling, dims: int, kind: str = "") -> str:
        """Return the framework's pooling class. `kind` is "", "Global" or "Adaptive"."""
        return self.spellings[layer.summary].format(dims, kind=kind)

    def reduction(self, mode: str, axes: Const, keepdims: bool) -> CodeStep:
        raise NotImplementedError

    @cached_property
    def takes_any_order(self) -> list[bool]:
        """Return whether each row gives a vector whose readers accept any order of its cells."""
        known = [False] * len(self.rows)

        def is_blind(reader: Row) -> bool:
            passes_on = self.treats_cells_alike(reader) or isinstance(reader.layer, layers.Concat)
            return self.learns_any_order(reader) or (passes_on and known[reader.position])

        for at, readers in reversed(list(enumerate(self.readers))):
            is_inner_vector = not (at in self.outputs or self.rows[at].output.spatial)
            known[at] = is_inner_vector and all(map(is_blind, readers))
        return known

    def learns_any_order(self, row: Row) -> bool:
        """Return whether the row is a dense layer that can learn its features in any order."""
        layer = row.layer
        if not isinstance(layer, layers.Dense) or len(self.sharers(row)) > 1:
            return False
        return not (layer.weights or isinstance(layer.bias, Numbers))

    def treats_cells_alike(self, row: Row) -> bool:
        is_elementwise = isinstance(row.layer, layers.Elementwise | layers.BatchNorm)
        return is_elementwise and len(self.sharers(row)) == 1
