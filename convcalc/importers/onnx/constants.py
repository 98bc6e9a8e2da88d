"""Values that do not depend on the input, and the nodes that compute them.

The common nodes are computed here, as the onnx package, which does the rest, is slow to import.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import accumulate, pairwise
from typing import Any, Generic, TypeVar

import numpy as np

from convcalc.importers.builder import Inexact
from convcalc.importers.onnx.file import TYPES, Array, Malformed, TooLarge, has_values, no_values
from convcalc.importers.onnx.graph import MOVES, RESHAPES, SPLITS, OnnxNode
from convcalc.wording import format_shape

MOST_VALUES = 2**15  # a larger constant gets a shape, but its values are not computed
_MOST_LISTED = 16
_MOST_PARTS = 2000
_MOST_SHAPE_SOURCES = 8

SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
GELU_SLOPE, GELU_CUBIC = (2 / math.pi) ** 0.5, 0.044715
_CURVE_CONSTANTS = (
    *(SELU_ALPHA, SELU_GAMMA, SELU_ALPHA * SELU_GAMMA),
    *(GELU_SLOPE, GELU_CUBIC, GELU_SLOPE * GELU_CUBIC, 2**0.5, 0.5**0.5),
    1 / 6,
)

Operand = TypeVar("Operand")


@dataclass(frozen=True, eq=False)
class Constant:
    array: Array
    name: str = ""
    root: str = ""
    """This names the stored tensor of which the constant is a copy or a rearrangement."""
    learned: bool | None = False
    """This says whether it comes from a parameter, and is None if the file does not tell."""
    shape_sources: tuple[str, ...] = ()
    """These are the activations from whose shapes it was computed."""
    parts: frozenset[tuple[str, int]] = frozenset()
    """This holds the name and size of each stored weight that it comes from."""
    formula: str = ""
    """This says how it was computed from those weights, and is empty if they only moved."""
    dtype: str = ""
    """This is the type in which those weights are stored."""
    products: frozenset[tuple[str, int]] = frozenset()
    """This holds the name and MACs of each matrix product that went into it."""
    fingerprint: str = ""
    """This identifies fixed values that were not computed."""
    unread: str = ""
    """This names a fixed tensor that went into it and could not be read."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def values(self) -> Array:
        if not has_values(self.array):
            raise Inexact
        return self.array

    @cached_property
    def description(self) -> str:
        if self.parts:
            return self.formula or f"weight {format_shape(self.shape)}"
        return self.fingerprint or digest(self.array)

    def per_sample(self, copies: int) -> "Constant":
        """Return one sample's part of a tensor that holds a copy for each of `copies` samples."""
        if copies == 1:
            return self
        size = self.array.size // copies
        is_stored = not self.formula and [each for _, each in self.parts] == [self.array.size]
        parts = frozenset((name, size if is_stored else each) for name, each in self.parts)
        products = frozenset((name, macs // copies) for name, macs in self.products)
        return replace(self, array=no_values([size]), parts=parts, products=products)

    @property
    def uniform(self) -> float | None:
        """Return the value that all cells have, or None if they differ or are unknown."""
        array = self.array
        is_uniform = has_values(array) and array.size and (array == array.flat[0]).all()
        return decimal(array.flat[0]) if is_uniform else None


def digest(value: Any) -> str:
    """Return a short text that identifies the value."""
    if isinstance(value, np.ndarray):
        if not has_values(value):
            return f"fixed {format_shape(value.shape)}"
        if value.size > _MOST_LISTED:
            checksum = hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()[:12]
            return f"fixed {format_shape(value.shape)} {checksum}"
        value = value.tolist()
    whole = str(value)
    return whole if len(whole) <= 60 else hashlib.sha256(whole.encode()).hexdigest()[:12]


def decimal(number: Any) -> float:
    """Return the shortest decimal that gives the same float32: 0.1 for 0.10000000149."""
    if math.isnan(number):
        raise Inexact  # no layer takes it as a setting
    return float(str(np.float32(number)))


def unrounded(number: Any) -> float:
    """Return `number`, made exact if it is a rounded constant of GELU, SELU or hard sigmoid."""
    # People type these to six digits, and half precision keeps about three.
    tolerance = 1e-3 if np.asarray(number).dtype == np.float16 else 1e-5
    signed = (math.copysign(each, number) for each in _CURVE_CONSTANTS)
    near = (each for each in signed if math.isclose(each, number, rel_tol=tolerance))
    return next(near, float(number))


@dataclass
class NodeCall(Generic[Operand]):
    """A node together with the values of its inputs."""

    node: OnnxNode
    operands: Sequence[Operand | Constant | None]
    opset: int
    used: set[str] = field(default_factory=set)
    """These are the attributes that `get` was called for."""
    is_refused: bool = False
    """This is true if no layer computes what the node does."""

    @property
    def settings_text(self) -> list[str]:
        return [f"{key}={digest(value)}" for key, value in sorted(self.node.attributes.items())]

    def get(self, attribute: str, default: Any = None) -> Any:
        self.used.add(attribute)
        return self.node.attributes.get(attribute, default)

    def constant(self, slot: int) -> Constant | None:
        operand = self.operands[slot] if slot < len(self.operands) else None
        if operand is None or isinstance(operand, Constant):
            return operand
        raise Inexact

    def numbers(self, slot: int, attribute: str = "") -> list[Any]:
        """Return a setting from input `slot`, or from `attribute`, where older opsets have it."""
        given = self.constant(slot)
        if given and given.learned:
            raise Inexact
        return list(np.ravel(given.values if given else self.get(attribute, [])).tolist())

    def of_constants(self) -> "NodeCall[Constant]":
        return NodeCall(self.node, [*map(self.constant, range(len(self.operands)))], self.opset)

    def required(self, slot: int) -> Constant:
        if (constant := self.constant(slot)) is None:
            raise Malformed(f"lacks its input {slot + 1}")
        return constant

    def reshaped(self, shape: tuple[int, ...]) -> list[int]:
        """Return the shape that a Reshape, Flatten, Squeeze or Unsqueeze asks for, -1 included."""
        if self.node.op == "Flatten":
            axis = self.get("axis", 1)
            return [math.prod(shape[:axis]), math.prod(shape[axis:])]
        if self.node.op == "Reshape":
            asked, zero_copies = self.numbers(1, "shape"), not self.get("allowzero")
            return [shape[at] if zero_copies and not n else n for at, n in enumerate(asked)]
        axes, cells = tuple(self.numbers(1, "axes")), np.broadcast_to(0, shape)
        if self.node.op == "Squeeze":
            return list(cells.squeeze(axes or None).shape)
        return list(np.expand_dims(cells, axes).shape)

    def shape_output(self, shape: tuple[int, ...]) -> Constant:
        """Return the output of a Shape or Size node whose input has `shape`."""
        is_size = self.node.op == "Size"
        sizes = math.prod(shape) if is_size else shape[self.get("start") : self.get("end")]
        return Constant(np.array(sizes, "int64"), shape_sources=(self.node.inputs[0],))

    def slices(self, rank: int) -> dict[int, slice]:
        starts, ends = self.numbers(1, "starts"), self.numbers(2, "ends")
        axes = self.numbers(3, "axes") or range(len(starts))
        steps = self.numbers(4) or [1] * len(starts)
        return {
            axis_in(axis, rank): slice(*bounds)
            for axis, *bounds in zip(axes, starts, ends, steps, strict=True)
        }

    def split_slices(self, shape: tuple[int, ...]) -> tuple[int, list[slice], bool]:
        """Return a split's axis, the slice for each output, and whether the axis is removed."""
        axis = axis_in(self.get("axis", 0), len(shape))
        size, sizes, given = shape[axis], self.numbers(1, "split"), self.constant(1)
        is_split = self.node.op == "Split"
        if not sizes or (given and not given.shape):
            each = sizes[0] if sizes else -(-size // len(self.node.outputs)) if is_split else 1
            edges: Sequence[int] = range(0, size + each, each)
        elif sum(sizes) == size:
            edges = list(accumulate(sizes, initial=0))
        else:
            raise Malformed(f"cuts an axis of {size} into parts that add up to {sum(sizes)}")
        if is_split:
            return axis, [slice(*ends, 1) for ends in pairwise(edges)], False
        at = range(len(edges) - 1)[self.numbers(2)[0]]
        return axis, [slice(edges[at], edges[at + 1], 1)], not (self.get("keepdims", 1) or sizes)


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Malformed(f"names axis {axis} of a tensor that has {rank}")
    return axis % rank


def _hard_sigmoid(node: OnnxNode, x: Array) -> Any:
    slope = unrounded(node.attributes.get("alpha", 0.2))
    return np.clip(x * slope + node.attributes.get("beta", 0.5), 0, 1)


def _clip(node: OnnxNode, x: Array, low: Any = None, high: Any = None) -> Any:
    low = node.attributes.get("min", -np.inf) if low is None else low
    high = node.attributes.get("max", np.inf) if high is None else high
    return np.clip(x, low, high).astype(x.dtype)


_erf = np.vectorize(math.erf, otypes=[float])
_AS_IN_NUMPY = "Add Abs Sqrt Reciprocal Exp Log Floor Ceil Round Tanh Equal Greater Less Where"
_WITHOUT_SETTINGS: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op.lower()) for op in _AS_IN_NUMPY.split()},
    **{op: getattr(np, f"logical_{op.lower()}") for op in ("Not", "And", "Or", "Xor")},
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": lambda a, b: np.trunc(a / b).astype(a.dtype) if a.dtype.kind == "i" else a / b,
    "Pow": lambda a, b: np.power(a, b.astype(float)).astype(a.dtype),
    "Max": lambda *arrays: reduce(np.maximum, arrays),
    "Min": lambda *arrays: reduce(np.minimum, arrays),
    "Neg": np.negative,
    "Erf": _erf,
    "Erfc": lambda x: 1 - _erf(x),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Relu": lambda x: np.maximum(x, 0),
    "GreaterOrEqual": np.greater_equal,
    "LessOrEqual": np.less_equal,
}
# Each takes the node and its operands' arrays.
POINTWISE: dict[str, Callable[..., Any]] = {
    **{op: lambda _, *arrays, f=f: f(*arrays) for op, f in _WITHOUT_SETTINGS.items()},
    "Mod": lambda node, a, b: (np.fmod if node.attributes.get("fmod") else np.mod)(a, b),
    "HardSigmoid": _hard_sigmoid,
    "Clip": _clip,
}


def fold(call: NodeCall[Constant]) -> list[Constant]:
    """Compute the outputs of a node whose inputs are all constants."""
    if call.node.op not in SPLITS:
        return [derived(call, call.node.outputs[0], np.asarray(_evaluate(call)))]
    whole = call.required(0).array
    axis, cuts, drops = call.split_slices(whole.shape)
    arrays = (whole[(*[slice(None)] * axis, cut.start if drops else cut, ...)] for cut in cuts)
    return [derived(call, *pair) for pair in zip(call.node.outputs, arrays, strict=False)]


def derived(call: NodeCall[Constant], name: str, array: Array, macs: int = 0) -> Constant:
    """Return an output of the node as a constant that records the weights it came from."""
    op, operands = call.node.op, [each for each in call.operands if each]
    activations = dict.fromkeys(name for each in operands for name in each.shape_sources)
    measured = tuple(activations)[-_MOST_SHAPE_SOURCES:]
    if op == "Identity":
        # That is how an exporter gives a merged tensor its own name back.
        first = operands[0]
        is_stored = len(first.parts) == 1 and not first.formula
        parts = frozenset((name if is_stored else key, size) for key, size in first.parts)
        return replace(first, name=name, parts=parts)
    is_fixed = not any(each.parts for each in operands)
    is_unknown = is_fixed and not has_values(array)
    fingerprint = f"fixed {format_shape(array.shape)} {_formula(call, name)}" if is_unknown else ""
    if op in MOVES:
        return replace(operands[0], array=array, shape_sources=measured, fingerprint=fingerprint)
    sources = {each.learned for each in operands if each.learned or each.array.size > 1}
    learned = True in sources or (None if None in sources else False)
    lacking = max((each.unread for each in operands), default="")
    made = Constant(array, name, name, learned, measured, fingerprint=fingerprint, unread=lacking)
    if is_fixed:
        return made
    weights = [each for each in operands if each.parts]
    parts = frozenset().union(*(each.parts for each in weights))
    if len(parts) + sum(len(each.products) for each in weights) > _MOST_PARTS:
        raise TooLarge(f"computes one tensor from more than {_MOST_PARTS:,} others")
    is_rearranged = op in ("Slice", "Concat", "Expand", "Tile", *SPLITS)
    is_computed = not is_rearranged or any(each.formula for each in weights)
    formula = _formula(call, name) if is_computed else ""
    own = [(name, macs)] if macs else []
    products = frozenset(own).union(*(each.products for each in weights))
    return replace(made, parts=parts, formula=formula, dtype=weights[0].dtype, products=products)


def _formula(call: NodeCall[Constant], output: str) -> str:
    node = call.node
    words = [each.description for each in call.operands if each] + call.settings_text
    number = f"[{node.outputs.index(output)}]" if node.outputs[1:] else ""
    return digest(f"{node.op}({', '.join(words)}){number}")


def _evaluate(call: NodeCall[Constant]) -> Any:
    op = call.node.op
    arrays: list[Any] = [each and each.array for each in call.operands]
    given = [array for array in arrays if array is not None]
    x, are_read = arrays[0], all(map(has_values, given))

    def sized(shape: Sequence[int], compute: Callable[[], Any]) -> Any:
        return compute() if are_read and math.prod(shape) <= MOST_VALUES else no_values(shape)

    if op in POINTWISE:
        shape = np.broadcast_shapes(*(array.shape for array in given))
        return sized(shape, lambda: POINTWISE[op](call.node, *arrays))
    if op in RESHAPES:
        return x.reshape(call.reshaped(x.shape))
    match op:
        case "Identity":
            return x
        case "Cast" | "CastLike":
            dtype = arrays[1].dtype if op == "CastLike" else TYPES.get(call.get("to"), ["f4"])[0]
            return sized(x.shape, lambda: x.astype(dtype))
        case "DequantizeLinear" if x.size == 1 and are_read:
            return ((x - sum(given[2:], np.float32(0))) * given[1]).reshape(x.shape)
        case "QuantizeLinear" if x.size == 1 and are_read:
            return (x / given[1] + sum(given[2:])).reshape(x.shape)
        case "QuantizeLinear" | "DequantizeLinear":
            return no_values(x.shape)
        case "ReduceProd" if x.ndim == 1 and are_read and not call.get("noop_with_empty_axes"):
            return x.prod(keepdims=bool(call.get("keepdims", 1)))
        case "Transpose":
            return x.transpose(call.get("perm"))
        case "Slice":
            ranges = call.slices(x.ndim)
            return x[tuple(ranges.get(axis, slice(None)) for axis in range(x.ndim))]
        case "Gather":
            axis = axis_in(call.get("axis", 0), x.ndim)
            shape = (*x.shape[:axis], *arrays[1].shape, *x.shape[axis + 1 :])
            return sized(shape, lambda: x.take(arrays[1], axis))
        case "Concat":
            axis = axis_in(call.get("axis"), x.ndim)
            length = sum(array.shape[axis] for array in arrays)
            shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
            return sized(shape, lambda: np.concatenate(arrays, axis))
        case "ConstantOfShape":
            sizes = call.numbers(0)
            value = np.ravel(call.get("value", np.float32(0)))[0]
            return sized(sizes, lambda: np.full(sizes, value))
        case "Expand":
            shape = np.broadcast_shapes(x.shape, call.numbers(1))
            return sized(shape, lambda: np.broadcast_to(x, shape))
        case "Range":
            start, stop, step = (call.numbers(slot)[0] for slot in range(3))
            count = max(math.ceil((stop - start) / step), 0)
            return sized([count], lambda: np.arange(start, stop, step))
    raise Inexact
