"""A layer's settings in a few words, with the textbook's letters."""

import re
from collections.abc import Sequence
from typing import Any

from convcalc import layers
from convcalc.layers import Layer
from convcalc.layers.values import Numbers
from convcalc.wording import by

_LETTERS = {
    "kernel": "f",
    "stride": "s",
    "padding": "p",
    "dilation": "d",
    "groups": "g",
    "output_padding": "op",
    "multiplier": "m",
}
# What the shape already says, what is checked elsewhere, and what changes no figure.
_UNSAID = frozenset(
    {
        "type",
        "activation",
        "trainable",
        "dims",
        "shape",
        "filters",
        "units",
        "in_channels",
        "in_features",
        "normalized_shape",
        "weights",
        "values",
        "eps",
        "momentum",
        "inplace",
        "mean",
        "variance",
        "depthwise_bias",
        "keepdims",
        "factor",
        "offset",
        "count_include_pad",
        "align_corners",
        "shared_axes",
        "beta",
        "k",
    }
)


def _sizes(values: Sequence[Any]) -> str:
    words = [
        (str(value[0]) if value[0] == value[1] else f"{value[0]}{value[1]:+}")
        if isinstance(value, tuple)
        else _number(value)
        for value in values
    ]
    if len(set(words)) == 1:
        return words[0]
    return by(f"({word})" if re.search(r"\d[-+]", word) else word for word in words)


def _number(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "·" if value is None else str(value)


def _setting(key: str, value: object) -> str:
    if isinstance(value, bool):
        return key.removesuffix("_mode") if value else f"no {key}"
    if isinstance(value, str):
        return value
    if key in ("axis", "axes", "channels") and isinstance(value, tuple):
        parts = ["" if each is None else str(each) for each in value]
        return f"{key}={(':' if key == 'channels' else ',').join(parts) or 'none'}"
    return (
        f"{_LETTERS.get(key, key)}={_sizes(value) if isinstance(value, tuple) else _number(value)}"
    )


def settings_of(layer: Layer) -> list[str]:
    """The kernel and stride always; anything else where it is not the usual."""
    always = {"kernel", "stride", "rate"}
    if isinstance(layer, layers.Upsample) and "scale" in layer.model_fields_set:
        always.add("scale")
    fields = type(layer).model_fields
    words = [
        _setting(key, value)
        for key, value in layer.__dict__.items()
        if key not in _UNSAID
        and key not in layer.internal
        and not isinstance(value, Numbers)
        and (key in always or (value != fields[key].default and value != "valid"))
        and (key != "padding" or value != ((0, 0),) * len(value))
        and (key != "dilation" or max(value) > 1)
    ]
    if layer.activation and layer.activation.type != layer.type:
        words.append(layer.activation.type)
    return words if layer.trainable else [*words, "frozen"]


def describe(layer: Layer) -> str:
    kind = (
        "dense, softmax"
        if isinstance(layer, layers.Dense) and layer.type == "softmax"
        else layer.type
    )
    words = settings_of(layer)
    return kind + ((" " if "=" in words[0] else ", ") + ", ".join(words) if words else "")
