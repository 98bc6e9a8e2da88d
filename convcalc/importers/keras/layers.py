"""Keras's layer classes, as layers of a spec."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from convcalc.importers.builder import Tensor
from convcalc.importers.keras import normalization, spatial
from convcalc.importers.keras.activations import activation_of, add_steps, steps_of
from convcalc.importers.keras.config import leaves
from convcalc.importers.keras.merging import arithmetic, concatenate
from convcalc.importers.keras.site import Site

Translator = Callable[[Site, Tensor], Tensor]

_MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum")
_FUNCTIONS = ("ReLU", "LeakyReLU", "ELU", "PReLU", "Softmax")
_DROPOUTS = (
    "Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D GaussianDropout AlphaDropout"
)
# They keep the shape, hold no weights, and are there to vary or regularise the training.
_AUGMENTATIONS = """
    Identity ActivityRegularization GaussianNoise AugMix AutoContrast CutMix Equalization MixUp
    Mosaic RandAugment Solarization ContrastLimitedAdaptiveHistogramEqualization RandomBrightness
    RandomColorDegeneration RandomColorJitter RandomContrast RandomElasticTransform RandomErasing
    RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight RandomHue RandomInvert
    RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness
    RandomShear RandomTranslation RandomWidth RandomZoom
"""


def add_layer(site: Site, args: list[Any]) -> Tensor:
    """`args` holds whatever the layer was called with."""
    inputs = [leaf for leaf in leaves(args) if isinstance(leaf, Tensor)]
    if not inputs:
        raise site.malformed("is called without a tensor")
    operands = args[0] if isinstance(args[0], list) else inputs
    if site.kind in _MERGES:
        return arithmetic(site, site.kind.lower(), operands)
    if site.kind == "Concatenate":
        return concatenate(site, operands, site.get("axis", default=-1))
    if site.kind == "CustomScaleLayer" and len(inputs) == 2:  # InceptionResNetV2's
        scaled = site.add("rescale", inputs[1], part="scaled", factor=site["scale"])
        return site.add("add", inputs[0], scaled)
    if site.kind not in _LAYERS:
        raise unknown(site)
    if len(inputs) > 1:
        raise site.unsupported(f"of {len(inputs)} tensors")
    if site.get("lora_rank"):
        raise site.unsupported("with LoRA weights")
    if re.search("_from_", dtype_of(site.settings)):
        raise site.unsupported("with quantized weights")
    return _LAYERS[site.kind](site, inputs[0])


def unknown(site: Site) -> Exception:
    if site.kind == "Lambda":
        advice = "its code is never run: use a layer or an operator in its place"
    else:
        advice = "save a model that ends before this layer, or starts after it"
    return site.unsupported("", advice)


def dtype_of(settings: dict[str, Any]) -> str:
    """The name of a layer's dtype policy, such as `mixed_float16` or `int8_from_float32`."""
    match settings.get("dtype"):
        case {"config": {"mode": mode, "source_name": source}}:
            return f"{mode}_from_{source}"
        case str(name) | {"config": {"name": str(name)}}:
            return name
    return "float32"


def _dense(site: Site, x: Tensor) -> Tensor:
    dense = {"type": "dense", "units": site["units"], "bias": site.get("use_bias")}
    return add_steps(site, x, [dense, *activation_of(site)])


def _flatten(site: Site, x: Tensor) -> Tensor:
    if site.get("data_format") == "channels_first" and (rank := len(site.axes(x))) > 1:
        x = site.add("permute", x, part="in", axes=[*range(2, rank + 1), 1])
    return site.add("flatten", x)


def _repeat_vector(site: Site, x: Tensor) -> Tensor:
    step = site.add("reshape", x, part="step", shape=[1, -1])
    return site.in_layout(step, 1, lambda x: site.add("upsample", x, scale=site["n"], dims=1))


def _time_distributed(site: Site, x: Tensor) -> Tensor:
    """A layer on each step is that layer with one more axis, along which its window is 1."""
    match site["layer"]:
        case {"class_name": str(kind), "config": dict(settings)}:
            trainable = site.trainable and settings.get("trainable") is not False
            inner = replace(site, kind=kind, settings=settings, trainable=trainable)
        case _:
            raise site.malformed("needs a `layer`")
    is_last = settings.get("data_format") != "channels_first"
    if kind in ("Dense", "Activation", "ReLU", "LeakyReLU", "ELU", "Dropout"):
        return add_layer(inner, [x])
    if kind == "BatchNormalization" and settings.get("axis") in (-1, [len(site.axes(x)) - 1]):
        return add_layer(replace(inner, settings={**settings, "axis": -1}), [x])
    if kind == "Flatten" and is_last:
        return site.add("reshape", x, shape=[site.axes(x)[0], -1])
    if is_last and (pool := re.fullmatch("Global(Average|Max)Pooling([12])D", kind)):
        axes, mode = [2, 3][: int(pool[2])], "max" if pool[1] == "Max" else "mean"
        return site.add("reduce", x, axis=axes, mode=mode, keepdims=inner.get("keepdims"))
    if is_last and (window := re.fullmatch("(Conv|MaxPooling|AveragePooling)([12])D", kind)):
        longer = {
            key: [1, *inner.sizes(settings[key], int(window[2]))]
            for key in ("kernel_size", "pool_size", "strides", "dilation_rate")
            if inner.get(key)
        }
        kind = f"{window[1]}{int(window[2]) + 1}D"
        if settings.get("padding") != "causal":
            return add_layer(replace(inner, kind=kind, settings=settings | longer), [x])
    raise site.unsupported(f"around {inner.kind}")


def _layer_scale(site: Site, x: Tensor) -> Tensor:
    if site.get("projection_dim") is None:
        raise unknown(site)  # someone else's class of that name
    return site.add("scale", x, axis=site.axis(x, -1), in_channels=site["projection_dim"])


def _stochastic_depth(site: Site, x: Tensor) -> Tensor:
    if site.get("drop_path_rate") is None:
        raise unknown(site)
    return site.add("dropout", x, rate=site["drop_path_rate"])


_LAYERS: dict[str, Translator] = {
    **spatial.LAYERS,
    **normalization.LAYERS,
    **dict.fromkeys(_AUGMENTATIONS.split(), lambda site, x: site.add("identity", x)),
    **dict.fromkeys(_DROPOUTS.split(), lambda site, x: site.add("dropout", x, rate=site["rate"])),
    **dict.fromkeys(
        _FUNCTIONS, lambda site, x: add_steps(site, x, steps_of(site, site.kind) or [])
    ),
    "Activation": lambda site, x: add_steps(site, x, activation_of(site)),
    "Dense": _dense,
    "Flatten": _flatten,
    "Reshape": lambda site, x: site.add("reshape", x, shape=site["target_shape"]),
    "Permute": lambda site, x: site.add("permute", x, axes=site["dims"]),
    "RepeatVector": _repeat_vector,
    "Rescaling": lambda site, x: site.add(
        "rescale", x, factor=site["scale"], offset=site.get("offset") or None
    ),
    "TimeDistributed": _time_distributed,
    # ConvNeXt's
    "LayerScale": _layer_scale,
    "StochasticDepth": _stochastic_depth,
}
