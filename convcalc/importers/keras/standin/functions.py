"""The functions of `keras.ops`, `keras.backend`, `keras.activations` and `tf` that act on symbols."""

from functools import partial
from typing import Any

from convcalc.importers.keras.config import mapped
from convcalc.importers.keras.standin.layers import ACTIVATIONS, Function
from convcalc.importers.keras.standin.symbols import operator
from convcalc.importers.keras.standin.unknown import Inert, NeedsKeras
from convcalc.importers.keras.wiring import is_symbol, plain, symbols_in

_REDUCING = "mean sum max amax reduce_mean reduce_sum reduce_max"
# The arguments after the first. Those after a `*` are the same ones under other libraries' names.
_ARGUMENTS = {
    " ".join(ACTIVATIONS): "",
    "abs absolute exp log sqrt rsqrt square negative reciprocal identity stop_gradient": "",
    "add subtract multiply divide true_divide maximum minimum pow power": "y * x2",
    "matmul": "b transpose_a transpose_b * x2",
    _REDUCING: "axis keepdims",
    "concat concatenate stack expand_dims squeeze softmax log_softmax l2_normalize": "axis",
    "relu": "negative_slope max_value threshold * alpha",
    "leaky_relu": "negative_slope * alpha",
    "elu": "alpha",
    "gelu": "approximate",
    "clip clip_by_value": "x_min x_max * clip_value_min clip_value_max",
    "cast": "dtype",
    "reshape": "shape * newshape",
    "transpose permute_dimensions": "axes * perm",
    "swapaxes": "axis1 axis2",
    "roll": "shift axis",
    "pad": "pad_width mode constant_values * paddings",
    "resize": "size interpolation * method antialias",
    "depth_to_space": "block_size",
}
NAMES = {name: keys for names, keys in _ARGUMENTS.items() for name in names.split()}
# Where a library's default is not the translation's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "backend.concatenate": {"axis": -1},
    "backend.expand_dims": {"axis": -1},
    "ops.gelu": {"approximate": True},
}


def _apply(library: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    positional, _, others = (part.split() for part in NAMES[name].partition("*"))
    kwargs.pop("name", None)
    if name in ("cast", "sqrt") and args and isinstance(args[0], int | float):
        return args[0] if name == "cast" else args[0] ** 0.5
    if (
        not (args and symbols_in(args))
        or args[len(positional) + 1 :]
        or kwargs.keys() - {*positional, *others}
    ):
        raise NeedsKeras(f"this call of `{name}`")
    given = (
        _DEFAULTS.get(f"{library}.{name}", {})
        | dict(zip(positional, args[1:], strict=False))
        | kwargs
    )
    operands = [given.pop(key) for key in ("y", "x2", "b") if key in given]
    if symbols_in(given):
        raise NeedsKeras(f"this call of `{name}`")
    kind = "transpose" if name == "permute_dimensions" else name
    given = mapped(plain(given), lambda each: None if isinstance(each, Inert) else each)
    return operator(kind, args[0], *operands, **given)


def _split(key: str, x: Any, parts: Any = None, axis: int = 0, **named: Any) -> Any:
    """TensorFlow takes sizes, and Keras the positions between them."""
    parts = named.get(key, parts)
    count = parts if isinstance(parts, int) else len(parts) + (key == "indices_or_sections")
    return operator("split", x, count=count, axis=axis, **{key: parts})


def _shape_when_run(x: Any) -> Any:
    """TensorFlow gives a tensor, whose open sizes are known once the model runs."""
    if not is_symbol(x):
        return x.shape
    return x.given_to_code([size or Inert("an open size") for size in x.sizes()])


def function(library: str, name: str) -> Any:
    """`library` is "ops", "backend", "activations" or "tf"."""
    if name == "shape" and library != "ops":
        return _shape_when_run
    if name in ("shape", "int_shape", "ndim"):
        return lambda x: x.ndim if name == "ndim" else x.shape
    if name == "split":
        return partial(_split, "num_or_size_splits" if library == "tf" else "indices_or_sections")
    return Function(name, partial(_apply, library, name)) if name in NAMES else None
