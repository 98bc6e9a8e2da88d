"""Operators on a model's tensors (`x + y`, keras.ops and tf), some of which are layers too."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, zip_longest
from math import prod
from operator import mod
from typing import Any

from convcalc.core.layers.catalog import ACTIVATIONS, TYPES
from convcalc.core.layers.values import normalized, numbers
from convcalc.importers.builder import Inexact, Tensor
from convcalc.importers.keras.rows import Keys, LayerCall, digest, with_frames, without_frames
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


def resize(call: LayerCall, x: Tensor) -> Tensor:
    size = call.sizes(call.get("size") or [call["height"], call["width"]], 2)
    if call.get("preserve_aspect_ratio"):
        raise Inexact
    mode = call.get("interpolation", "method", default="bilinear")
    is_bilinear = mode == "bilinear" and not call.flag("antialias")
    keeps_proportions = call.flag("crop_to_aspect_ratio") or call.flag("pad_to_aspect_ratio")

    def add(x: Tensor) -> Tensor:
        is_whole = x.shape and not any(map(mod, size, call.image_size(x)))
        is_plain = is_whole if mode == "nearest" else is_bilinear
        if is_plain and not keeps_proportions:
            return call.add("upsample", x, size=size, mode=mode, dims=2)
        return call.custom_resize(x, size)

    return call.in_layout(x, 2, add)


def unit_length(call: LayerCall, x: Tensor) -> Tensor:
    floor = {"type": "clip", "min": 1e-6 if call.builder.is_keras2 else 1e-12}
    axis = call.axis(x, call.get("axis", default=-1))
    keys = {"axis": axis, "mode": "l2", "keepdims": True, "activation": floor}
    length = call.add("reduce", x, part="length", **keys)
    return call.add("divide", x, length)


_ARITHMETIC = {
    **{name: name for name in ("add", "subtract", "multiply", "divide", "maximum", "minimum")},
    **{name: name for name in ("less", "lessequal", "greater", "greaterequal")},
    **{name: name for name in ("power", "floordivide", "mod")},
    "biasadd": "add",
    "truediv": "divide",
    "truedivide": "divide",
    "pow": "power",
}
_UNCHANGING = ("cast", "identity", "stopgradient", "converttotensor")
_PAD_MODES = {"constant": "zeros", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def add_operator(call: LayerCall, args: list[Any]) -> Any:
    """Return an operator's result: a tensor, a list of them, or sizes. Keywords are in the settings."""
    name = normalized(call.kind.rpartition(".")[2])
    if not args:
        raise call.malformed("is called without a tensor")
    first = args[0]
    second = args[1] if args[1:] else call.get("y", "bias", "x2", "slice_spec", "key")
    if name in _ARITHMETIC:
        if call.get("data_format") == "NCHW" and isinstance(second, list):
            second = [[[bias]] for bias in second]
        return arithmetic(call, _ARITHMETIC[name], [first, second])
    match name:
        case "concat" | "concatenate":
            return concatenate(call, first, call.get("axis", default=0))
        case "stack":
            return _stack(call, only_tensors(first))
        case "matmul":
            return _matmul(call, only_tensors([first, call.get("b", default=second)]))
        case "getitem":
            return _index(call, first, second)
    steps = steps_of(call, name)
    is_known = name in _UNARY or steps is not None
    if not is_known or not isinstance(first, Tensor) or len(args) > 1:
        raise Inexact
    return _UNARY[name](call, first) if steps is None else add_steps(call, first, steps)


def _matmul(call: LayerCall, inputs: list[Tensor]) -> Tensor:
    one, other = (len(call.axes(x)) for x in inputs)
    if one != other or one < 2:
        raise call.moves_batch()
    if call.get("adjoint_a") or call.get("adjoint_b"):
        raise Inexact
    return matmul(call, inputs, (call.flag("transpose_a"), call.flag("transpose_b")))


def _roll(call: LayerCall, x: Tensor) -> Tensor:
    axes = [at + 1 for at in _positions(call, x)]
    shifts = call.integers(call["shift"], "shift")
    return call.add("roll", x, shift=shifts if shifts[1:] else shifts * len(axes), axis=axes)


def _with_axis(call: LayerCall, x: Tensor, part: str = "") -> Tensor:
    axes = list(call.axes(x))
    axes.insert(call.position(call.get("axis", default=0), len(axes) + 1), 1)
    return call.add("reshape", x, part=part, shape=axes)


def _stack(call: LayerCall, inputs: list[Tensor]) -> Tensor:
    parts = [_with_axis(call, x, f"item{number}") for number, x in enumerate(inputs, 1)]
    return concatenate(call, parts, call["axis"])


def _positions(call: LayerCall, x: Tensor) -> list[int]:
    axes = call.integers(call.get("axis", default=0), "axis")
    return [call.position(axis, len(call.axes(x))) for axis in axes]


def _squeeze(call: LayerCall, x: Tensor) -> Tensor:
    ones = [at for at, size in enumerate(call.axes(x)) if size == 1]
    dropped = ones if call.get("axis") is None else _positions(call, x)
    return call.reshaped(x, [size for at, size in enumerate(call.axes(x)) if at not in dropped])


def _index(call: LayerCall, x: Any, key: Any) -> Any:
    if isinstance(x, list) and type(key) is int and -len(x) <= key < len(x):
        return x[key]  # a size out of tf.shape
    if not isinstance(x, Tensor):
        raise Inexact
    index = [*map(_as_slice, key if isinstance(key, list) else [key])]
    try:
        batch, *items = call.written_out(x, index)
    except IndexError as error:
        raise call.malformed(str(error)) from None
    if batch != slice(None) or ... in items:
        raise call.moves_batch()
    return call.indexed(x, items)


def _as_slice(item: Any) -> Any:
    if isinstance(item, dict) and item.keys() == {"start", "stop", "step"} and item["step"] != 0:
        bounds = item["start"], item["stop"], item["step"]
        if all(isinstance(each, int | None) for each in bounds):
            return slice(*bounds)
    return item


def _reduce(mode: str, call: LayerCall, x: Tensor) -> Tensor:
    positions, keeps = _positions(call, x), bool(call.get("keepdims"))
    if call.get("initial") is not None:
        raise Inexact
    if not keeps and len(positions) == len(call.axes(x)):
        return call.custom([1], x)
    return call.reduced(x, mode, [at + 1 for at in positions], keeps)


def _reshape(call: LayerCall, x: Tensor) -> Tensor:
    builder = call.builder
    match call.get("newshape", "shape"):
        case [-1, *sizes] if x.shape and sizes and min(call.integers(sizes, "shape")) > 0:
            leading, rest = x.shape.axes[: -len(sizes)], x.shape.axes[-len(sizes) :]
            if not builder.frames and prod(leading) > 1 and list(rest) == sizes:
                row = call.add("identity", x)  # the leading axes go into the batch, as frames
                builder.folded[row.name] = leading
                return without_frames(row, len(leading))
            whole = with_frames(x, builder.frames)
            if builder.folded and builder.frames and prod(sizes) == prod(call.axes(whole)):
                x, builder.frames = whole, ()  # the frames come out of the batch again
            return call.add("reshape", x, shape=sizes)
        case [batch, *sizes] if sizes and batch in (-1, None, builder.batch):
            return call.add("reshape", x, shape=call.integers(sizes, "shape"))
    raise call.moves_batch()


def _transpose(call: LayerCall, x: Tensor) -> Tensor:
    match call.get("axes", "perm"):
        case [0, *axes]:
            return call.add("permute", x, axes=axes)
    raise call.moves_batch()


def _pad(call: LayerCall, x: Tensor) -> Tensor:
    mode = excerpt(call.get("mode", default="constant")).lower()
    if mode not in _PAD_MODES:
        raise Inexact
    keys: Keys = {"mode": _PAD_MODES[mode], "value": call.get("constant_values") or None}
    match call.get("pad_width", "paddings"):
        case [[0, 0], [0, 0], *sides] if call.channels_first:
            layout = "channels_first"
        case [[0, 0], *sides, [0, 0]]:
            layout = "channels_last"
        case [[0, 0], [0, 0], *sides]:
            layout = "channels_first"
        case _:
            raise Inexact
    pad = partial(call.add, "pad", padding=sides, dims=len(sides), **keys)
    return call.in_layout(x, len(sides), pad, layout)


def _split(call: LayerCall, x: Tensor) -> list[Tensor]:
    at = call.position(call.get("axis", default=0), len(call.axes(x)))
    size, cuts = call.axes(x)[at], call.get("indices_or_sections", "num_or_size_splits")
    numbers = call.integers(cuts, "parts")
    if not isinstance(cuts, list):
        if not 0 < cuts <= 4096 or size % cuts:
            raise call.malformed(f"cannot split {size} cells into {excerpt(cuts)} equal parts")
        bounds = [*range(0, size + 1, size // cuts)]
    elif call.get("num_or_size_splits"):  # TensorFlow takes sizes, and Keras positions
        bounds = [0, *accumulate(size - sum(numbers) - 1 if n == -1 else n for n in numbers)]
    else:
        bounds = [0, *numbers, size]
    parts = call.split(x, at + 1, bounds)
    call.builder.spare.update(each.name for each in parts)
    return parts


def _depth_to_space(call: LayerCall, x: Tensor) -> Tensor:
    [block] = call.sizes(call["block_size"], 1)
    if len(call.axes(x)) != 3 or call.get("data_format") in ("NCHW", "channels_first"):
        raise Inexact
    height, width, _ = call.axes(x)
    x = call.add("reshape", x, part="blocks", shape=[height, width, block, block, -1])
    x = call.add("permute", x, part="rows", axes=[1, 3, 2, 4, 5])
    return call.add("reshape", x, shape=[height * block, width * block, -1])


def _normalize(call: LayerCall, x: Tensor) -> Tensor:
    if call.get("axis") is None or call.get("order", default=2) != 2:
        raise Inexact
    return unit_length(call, x)


_UNARY: dict[str, Callable[[LayerCall, Tensor], Any]] = {
    **dict.fromkeys(_UNCHANGING, LayerCall.unchanged),
    **{mode: partial(_reduce, mode) for mode in ("mean", "sum", "max")},
    **{f"reduce{mode}": partial(_reduce, mode) for mode in ("mean", "sum", "max")},
    "amax": partial(_reduce, "max"),
    "shape": lambda call, x: [call.builder.batch, *call.axes(x)],
    "reshape": _reshape,
    "expanddims": _with_axis,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "pad": _pad,
    "split": _split,
    "roll": _roll,
    "resize": resize,
    "depthtospace": _depth_to_space,
    "normalize": _normalize,
    "l2normalize": _normalize,
}
