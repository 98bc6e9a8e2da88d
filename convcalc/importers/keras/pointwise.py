"""Activations, arithmetic and merging, which Keras has both as layers and as operators."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

from convcalc.core.layers.catalog import ACTIVATIONS, TYPES
from convcalc.core.layers.values import normalized, numbers
from convcalc.importers.builder import Inexact, Tensor
from convcalc.importers.keras.rows import Keys, LayerCall, digest
from convcalc.importers.operations import FUNCTIONS, clip_keys
from convcalc.wording import excerpt

_CELLWISE = """
    celu hardshrink softshrink tanhshrink squareplus sparseplus sparsesigmoid threshold
    thresholdedrelu sin cos tan sinh cosh arctan erf floor ceil round sign log1p expm1 log2 log10
""".split()  # noqa: SIM905


def _cellwise(settings: Keys, name: str) -> list[Keys]:
    """Return the step for a function that keeps the shape, and that no layer type stands for."""
    numbers = {key: value for key, value in settings.items() if type(value) in (int, float)}
    return [{"type": "custom", "operation": name, "arguments": digest(numbers), "cellwise": True}]


def steps_of(call: LayerCall, name: str) -> list[Keys] | None:
    """Return the layers that compute a function with the call's settings, or None if none do."""
    match word := normalized(name):
        case "relu":
            return _relu(call)
        case "leakyrelu":
            slope = call.get("negative_slope", "alpha", default=0.3 if name == "LeakyReLU" else 0.2)
            return [{"type": "leaky_relu", "alpha": slope}]
        case "elu" | "celu" if word == "elu" or call.get("alpha", default=1) == 1:
            return [{"type": "elu", "alpha": call.get("alpha")}]
        case "gelu":
            return [{"type": "gelu", "approximate": call.get("approximate") or None}]
        case "prelu":
            return [{"type": "prelu", "shared_axes": call.get("shared_axes")}]
        case "softmax" | "softmaxv2" | "logsoftmax" | "logsoftmaxv2":
            return [_softmax(call, "log_softmax" if word.startswith("log") else "softmax")]
        case "hardsigmoid":
            # Keras 2's slope is 1/5, and everyone else's 1/6.
            steeper = [{"type": "rescale", "factor": 1.2}] if call.builder.is_keras2 else []
            return [*steeper, {"type": "hardsigmoid"}]
        case "clip" | "clipbyvalue":
            low, high = call.get("x_min", "clip_value_min"), call.get("x_max", "clip_value_max")
            return [clip_keys(low, high)]
        case "hardtanh":
            return [clip_keys(-1, 1)]
        case "linear":
            return []
    return _cellwise(call.settings, word) if word in _CELLWISE else FUNCTIONS.get(word)


def _relu(call: LayerCall) -> list[Keys]:
    if call.number("threshold", default=0):
        return _cellwise(call.settings, "relu")
    most = call.get("max_value")
    if slope := call.number("negative_slope", "alpha", default=0):
        capped = [] if most is None else [{"type": "clip", "max": most}]
        return [{"type": "leaky_relu", "alpha": slope}, *capped]
    return [clip_keys(0, most)]


def _softmax(call: LayerCall, kind: str) -> Keys:
    axes = call.integers(call.get("axis", default=-1), "axis")
    if len(axes) != 1:
        raise Inexact
    is_default = axes == [-1] and not call.channels_first
    return {"type": kind, "axis": None if is_default else axes[0]}


def activation_of(call: LayerCall) -> list[Keys]:
    """Return the steps of the call's `activation` setting."""
    settings: Keys = {}
    match call.get("activation", default="linear"):
        case str(name) | {"class_name": "function", "config": str(name)}:
            pass
        case {"class_name": "own function", "config": str(name)}:
            return _cellwise({}, name)
        case {"class_name": "Activation", "config": dict(settings)}:
            return activation_of(call.of_setting(call.kind, settings))
        case {"class_name": str(name), "config": dict(settings)}:
            pass
        case other:
            raise call.malformed(f"cannot have the activation {excerpt(other)}")
    steps = steps_of(call.of_setting(call.kind, settings), name)
    if steps is None and (name == "glu" or settings):  # a layer may hold weights
        raise Inexact
    # Keras itself takes any other function to keep the shape.
    return _cellwise({}, name) if steps is None else steps


def add_steps(call: LayerCall, x: Tensor, steps: list[Keys]) -> Tensor:
    """Add the steps. The first is the layer's own row, and a function after it is its `activation`."""
    first, *rest = steps or [{"type": "identity"}]
    fused: Any = None
    if rest and rest[0]["type"] in ACTIVATIONS:
        fused = {key: value for key, value in rest.pop(0).items() if value is not None}
        fused = fused if len(fused) > 1 or fused["type"] == "prelu" else fused["type"]
    for number, step in enumerate([{**first, "activation": fused}, *rest], 1):
        x = call.cellwise(x, step, f"step{number}" if number > 1 else "")
    return x


def only_tensors(operands: Any) -> list[Tensor]:
    if not (isinstance(operands, list) and {type(each) for each in operands} == {Tensor}):
        raise Inexact
    return operands


def concatenate(call: LayerCall, operands: Any, axis: Any) -> Tensor:
    first, *others = only_tensors(operands)
    if not others:
        return call.add("identity", first)
    return call.add("concat", first, *others, axis=call.axis(first, axis))


def arithmetic(call: LayerCall, kind: str, operands: Any) -> Tensor:
    match operands:
        case [Tensor() as x]:
            return call.add("identity", x)
        case [Tensor() as x, constant] if not isinstance(constant, Tensor):
            return _with_constant(call, kind, x, constant, come_first=False)
        case [constant, Tensor() as x] if not isinstance(constant, Tensor):
            return _with_constant(call, kind, x, constant, come_first=True)
    if kind == "power" or kind not in TYPES:
        raise Inexact
    rank = max((len(x.shape.axes) for x in only_tensors(operands) if x.shape), default=0)
    return call.add(kind, *(_aligned(call, x, rank) for x in operands))


def dot(call: LayerCall, operands: Any) -> Tensor:
    axes = call.integers(call["axes"], "axes")
    inputs = only_tensors(operands)
    ranks = {len(call.axes(x)) for x in inputs}
    if len(inputs) != 2 or ranks not in ({1}, {2}) or not axes or call.flag("normalize"):
        raise Inexact
    if ranks == {1}:
        return call.add("matmul", *inputs)
    # A product sums over the first one's columns and the second one's rows.
    first, second = (call.position(axis, 2) for axis in (axes * 2)[:2])
    return matmul(call, inputs, transposed=(first == 0, second == 1))


def matmul(call: LayerCall, inputs: Sequence[Tensor], transposed: Sequence[bool]) -> Tensor:
    rank = len(call.axes(inputs[0]))
    transpose = partial(call.add, "permute", part="in", axes=[*range(1, rank - 1), rank, rank - 1])
    pairs = zip(inputs, transposed, strict=True)
    return call.add("matmul", *(transpose(x) if is_transposed else x for x, is_transposed in pairs))


def _aligned(call: LayerCall, x: Tensor, rank: int) -> Tensor:
    """Give `x` this many axes, as Keras does. A spec aligns only a vector of channels."""
    if not x.shape or len(x.shape.axes) in ((rank,) if call.channels_first else (1, rank)):
        return x
    return call.add("reshape", x, part="aligned", shape=[*[1] * rank, *x.shape.axes][-rank:])


def _with_constant(
    call: LayerCall, kind: str, x: Tensor, constant: Any, *, come_first: bool
) -> Tensor:
    try:
        shape, values = numbers(constant)
    except ValueError:
        raise Inexact from None
    if not shape or _is_per_channel(call, x, shape):
        with suppress(Inexact):
            return call.with_numbers(kind, x, values, come_first=come_first)
    pairs = zip_longest(reversed(shape), reversed((1, *call.axes(x))))
    if any(size and (not own or size not in (1, own)) for size, own in pairs):
        raise Inexact  # the constant would change the shape
    return call.custom(call.axes(x), x, arguments=digest([constant, come_first]), cellwise=True)


def _is_per_channel(call: LayerCall, x: Tensor, shape: Sequence[int]) -> bool:
    axes = call.axes(x)
    from_end = len(axes) if call.channels_first else 1
    along_channels = shape[-from_end] if from_end <= len(shape) else 1
    stretches = prod(shape) > 1 and axes[-from_end] == 1
    return along_channels == prod(shape) and len(shape) <= len(axes) + 1 and not stretches
