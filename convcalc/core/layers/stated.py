"""The layers whose output the spec states, as no rule gives it: an input and a `custom` row."""

from collections.abc import Iterator
from typing import Annotated

from convcalc.core.layers import values
from convcalc.core.layers.base import Layer, Parameter, Shape, ShapeError, wrong_numbers
from convcalc.core.layers.facts import CUSTOM, INPUT, Hidden, HiddenUncompared, Inferable, Reach
from convcalc.core.layers.merge import cell_by_cell
from convcalc.core.layers.values import Array, Dims, Flag, Name, Sizes, Total, ValueReader
from convcalc.wording import format_shape, listed


class Input(Layer):
    family = INPUT
    arity = range(1)
    main_key = "shape"
    aliases = {"shape": "size input_shape input_size batch_shape", "values": "data"}
    internal = Layer.internal | {"per_frame"}

    shape: Hidden[Sizes]
    values: HiddenUncompared[Array | None] = None
    dims: HiddenUncompared[Dims | None] = None

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape.with_axes(self.shape)

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        return wrong_numbers("values", self.values, self.shape)


def _stated_shape(value: object) -> tuple[int, ...]:
    """Read a shape. A scalar is one value, and an axis is 0 where a detector finds nothing."""
    return (1,) if value in ([], ()) else values.several(value, values.total)


def _stated_shapes(value: object) -> tuple[tuple[int, ...], ...]:
    if not isinstance(value, list | tuple) or any(str(each).isdecimal() for each in value):
        return (_stated_shape(value),)
    return tuple(map(_stated_shape, value))


def _stated_macs(value: object) -> int | str:
    return "unknown" if str(value).strip().lower() == "unknown" else values.total(value)


_StatedShape = Annotated[tuple[int, ...], ValueReader(_stated_shape, "integer array")]
_StatedShapes = Annotated[tuple[tuple[int, ...], ...], ValueReader(_stated_shapes, "array")]
_StatedMacs = Annotated[int | str, ValueReader(_stated_macs, "integer")]


class Custom(Layer):
    family = CUSTOM
    arity = range(2**31)
    main_key = "operation"
    aliases = {"operation": "op", "shape": "output_shape", "params": "parameters"}
    renamed = {"stated_macs": "macs"}

    operation: Name
    arguments: Hidden[Name | None] = None
    """What tells this call from another of the same operation."""
    shape: Inferable[_StatedShape | None] = None
    receives: HiddenUncompared[_StatedShapes | None] = None
    """The shapes of the inputs that the figures were stated for."""
    params: Inferable[Total] = 0
    biases: Inferable[Total] = 0
    frozen: HiddenUncompared[Total] = 0
    stated_macs: Inferable[_StatedMacs | None] = None
    cellwise: HiddenUncompared[Flag] = False
    batched: HiddenUncompared[Flag] = True
    """Whether each sample of a batch has an output of its own."""

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        arriving = [each.axes for each in (shape, *others) if each.axes]
        if self.receives is not None and list(self.receives) != arriving:
            stated, given = (listed(map(format_shape, each)) for each in (self.receives, arriving))
            problem = f"is stated for {stated or 'no input'}, but receives {given or 'none'}"
            label = "no rule gives its figures for another input"
            raise ShapeError("custom-mismatch", problem, "receives", label)
        if self.biases + self.frozen > self.params:
            problem = f"has {self.biases + self.frozen:,} `biases` and `frozen` among {self.params:,} `params`"
            raise ShapeError("bad-value", problem, "params")
        if not (self.shape or arriving):
            raise ShapeError("missing-key", "reads no layer, so it needs `shape`")
        return shape.with_axes(self.shape or shape.axes)

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        tensors = (
            Parameter("weight", (self.params - self.biases - self.frozen,)),
            Parameter("bias", (self.biases,)),
            Parameter("statistic", (self.frozen,)),
        )
        return [tensor for tensor in tensors if tensor.shape != (0,)]

    def macs(self, shape: Shape, *others: Shape) -> int | None:
        if self.stated_macs is None and not self.params:
            return 0
        return self.stated_macs if isinstance(self.stated_macs, int) else None

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        output = self.output_shape(shape, *others)
        whole = (None,) * len(output.axes)
        return [cell_by_cell(each, output) if self.cellwise else whole for each in (shape, *others)]

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        macs = self.macs(shape, *others)
        stated = "unknown" if macs is None else macs
        return [self.copy_with(shape=self.output_shape(shape, *others).axes, stated_macs=stated)]
