"""The defaults and refusals of each convention: `textbook`, `pytorch` and `keras`."""

from collections.abc import Container, Mapping
from itertools import zip_longest
from typing import Any

from convcalc.core import layers
from convcalc.core.layers import Convolution, Layer, ShapeError
from convcalc.wording import excerpt

_PYTORCH: dict[str, dict[str, Any]] = {
    "dense": {"flattens": False},
    "avgpool": {"refuses_small": True},
    "instancenorm": {"refuses_small": True},
    "leaky_relu": {"alpha": 0.01},
}
_FIELDS: dict[str, dict[str, dict[str, Any]]] = {
    "pytorch": _PYTORCH,
    "textbook": {**_PYTORCH, "dense": {"flattens": True}},
    "keras": {
        "dense": {"flattens": False},
        "conv_transpose": {"padding": "valid"},
        "separable_conv": {"depthwise_bias": False},
        "batchnorm": {"counts_statistics": True, "eps": 1e-3},
        "layernorm": {"eps": 1e-3},
        "groupnorm": {"eps": 1e-3},
        "instancenorm": {"affine": True, "eps": 1e-3},
        "prelu": {"shared_axes": []},
        "leaky_relu": {"alpha": 0.3},
        "rnn": {"return_sequences": False, "recurrent_bias": False},
        "lstm": {"return_sequences": False, "recurrent_bias": False},
        "gru": {"return_sequences": False},
    },
}


def choose(frameworks: Container[str | None], *, channels_first: bool) -> str:
    """Return the convention for a spec that names none, from the frameworks of its type names."""
    if "keras" in frameworks:
        return "keras"
    return "pytorch" if "pytorch" in frameworks and channels_first else "textbook"


def defaults(
    convention: str, kind: str, given: Mapping[str, Any], *, fused: bool
) -> dict[str, Any]:
    """Return the keys that a convention sets for a type. `fused` is for an `activation` key."""
    fields = dict(_FIELDS[convention].get(kind, {}))
    if kind == "prelu" and "num_parameters" in given:
        fields.pop("shared_axes", None)
    elif kind == "leaky_relu" and fused and convention == "keras":
        fields["alpha"] = 0.2  # Keras's function and its layer differ
    elif kind == "avgpool" and excerpt(given.get("padding")).lower() == "same":
        fields.pop("refuses_small", None)  # only Keras has `same` pooling
    return fields


def check(convention: str, layer: Layer, dims: int) -> None:
    """Raise what the framework would for any input. Options of one framework follow its rules."""
    match layer:
        case layers.PerFrame():
            check(convention, layer.layer, dims=1)  # the spec's `dims` need not be a frame's
        case layers.Pool():
            _check_pool(layer)
        case Convolution():
            _check_convolution(layer, convention, dims)
        case layers.Pad() if convention == "keras" and min(map(min, layer.padding)) < 0:
            raise _refusal("has negative padding", "padding", "Keras")


def _check_pool(layer: layers.Pool) -> None:
    if isinstance(layer.padding, str):
        return
    for kernel, (before, after) in _by_axis(layer.kernel, layer.padding):
        if before == after and before > kernel // 2:
            problem = f"pads by {before}, but a pool of {kernel} takes at most {kernel // 2}"
            raise _refusal(problem, "padding", "PyTorch")
        if max(before, after) >= kernel:
            problem = f"pads by {max(before, after)}, which fills a whole window of {kernel}"
            raise _refusal(problem, "padding", "ONNX")


def _check_convolution(layer: Convolution, convention: str, dims: int) -> None:
    is_keras, is_transposed = convention == "keras", isinstance(layer, layers.ConvTranspose)
    stride, dilation = max(layer.stride), max(layer.dilation)
    if layer.padding == "same" and stride > 1 and convention == "pytorch" and not is_transposed:
        raise _refusal(f"has `same` padding with stride {stride}", "padding", "PyTorch")
    # Keras 2 has `causal` on SeparableConv1D too, though Keras 3 has not.
    lacks_causal = is_transposed or (is_keras and isinstance(layer, layers.DepthwiseConv))
    if layer.padding == "causal" and (lacks_causal or (layer.dims or dims) != 1):
        problem = "has `causal` padding, but is not a plain or separable 1-D convolution"
        raise _refusal(problem, "padding", "Keras")
    # Keras's own transposed convolution takes its padding only as a word.
    is_in_keras = is_keras and (isinstance(layer.padding, str) or not is_transposed)
    if is_in_keras and isinstance(layer, layers.Conv) and stride > 1 and dilation > 1:
        raise _refusal(f"has both stride {stride} and dilation {dilation}", "dilation", "Keras")
    if isinstance(layer, layers.ConvTranspose):
        _check_output_padding(layer, is_keras=is_keras or layer.padding == "same")


def _check_output_padding(layer: layers.ConvTranspose, *, is_keras: bool) -> None:
    extras = layer.output_padding or ()
    for extra, stride, dilation in _by_axis(extras, layer.stride, layer.dilation):
        if extra >= (stride if is_keras else max(stride, dilation)):
            problem = f"has output_padding {extra}, which is not below its stride of {stride}"
            raise _refusal(problem, "output_padding", "Keras" if is_keras else "PyTorch")


def _by_axis(*settings: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    """Zip the settings by axis. Lengths that do not agree are left for the shape rule to refuse."""
    count = max(map(len, settings))
    rows = zip_longest(*(each * count if len(each) == 1 else each for each in settings))
    return [row for row in rows if None not in row]


def _refusal(problem: str, key: str, framework: str) -> ShapeError:
    return ShapeError("framework-refuses", f"{problem}; {framework} refuses that", key)
