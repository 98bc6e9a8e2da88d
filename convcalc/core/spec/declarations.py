"""The keys of a spec that are not a layer's own settings."""

from typing import Annotated, Any

from convcalc.core.layers import values
from convcalc.core.layers.key_schema import KeySchema
from convcalc.diagnostics import ADVISORIES

_CONVENTIONS = values.choice(
    "textbook", "pytorch", "keras", torch="pytorch", tensorflow="keras", tf="keras"
)
_LAYOUTS = values.choice(
    "channels_last",
    "channels_first",
    **dict.fromkeys(["hwc", "nhwc"], "channels_last"),
    **dict.fromkeys(["chw", "nchw"], "channels_first"),
)
_ADVISORY = values.choice(*ADVISORIES)


def _codes(value: Any) -> tuple[str, ...]:
    codes = value if isinstance(value, list) else str(value).split(",")
    return tuple(map(_ADVISORY.read, codes))


def _padding(value: Any) -> Any:
    """Check the value once, so that a mistake is one error. Each layer then reads it itself."""
    values.padding(value)
    return str(value) if isinstance(value, str) else value  # without its place


class FigureKeys(KeySchema):
    aliases = {
        "params": "parameters total_params total param_count num_params",
        "shape": "output_shape output activation_shape",
        "size": "activation_size",
        "trainable": "trainable_params",
        "receptive_field": "rf",
        "biases": "bias",
    }

    params: values.Total | None = None
    macs: values.Total | None = None


class LayerExpect(FigureKeys):
    shape: values.Totals | None = None
    size: values.Total | None = None
    weights: values.Total | None = None
    biases: values.Total | None = None
    receptive_field: values.Totals | None = None
    jump: values.Totals | None = None
    flops: values.Total | None = None


class NetworkExpect(FigureKeys):
    shape: values.Totals | None = None
    trainable: values.Total | None = None
    flops: values.Total | None = None


class Budget(FigureKeys):
    weight_bytes: values.Bytes | None = None
    peak_activation_bytes: values.Bytes | None = None


class Wiring(KeySchema):
    """The keys that place a layer, or the use of a block, in the network."""

    aliases = {"from": "inputs input", "repeat": "repeats times", "name": "id"}
    renamed = {"sources": "from"}

    name: values.Name | None = None
    sources: values.Names | None = None
    like: values.Name | None = None
    shares: values.Name | None = None
    repeat: values.Count | None = None
    expect: Any = None


WIRING_KEYS = frozenset(Wiring.spellings().values())


class Header(KeySchema):
    """The top-level keys of a spec."""

    aliases = {
        "name": "title model_name model network",
        "convention": "framework",
        "layout": "data_format",
        "input": "input_shape input_size",
        "padding": "p",
        "classes": "class_names labels",
    }

    name: values.Name | None = None
    description: values.Name | None = None
    convention: Annotated[str, _CONVENTIONS] | None = None
    layout: Annotated[str, _LAYOUTS] | None = None
    dims: values.Dims | None = None
    dtype: values.Dtype = "float32"
    classes: values.Names = ()
    outputs: values.Names = ()
    ignore: Annotated[tuple[str, ...], values.ValueReader(_codes, "array")] = ()
    unused_params: values.Total = 0
    """Parameters that the model holds but no layer uses, such as auxiliary heads."""
    unused_frozen_params: values.Total = 0
    """Those of `unused_params` that are not trainable."""
    incomplete: values.Flag = False
    """The model goes on past the last row, and `unused_params` counts what the rest holds."""
    padding: Annotated[Any, values.ValueReader(_padding, "integer array")] = None
    """The padding of every convolution that does not say its own."""
    args: Any = None
    input: Any = None
    blocks: Any = None
    layers: Any = None
    expect: Any = None
    budget: Any = None
