"""Keras's layer classes, as layers of a spec. `add_layer` picks the translation."""

import re
from collections.abc import Sequence
from functools import partial
from math import prod
from operator import lt, mul
from typing import Any

from convcalc.core.layers.catalog import TYPES
from convcalc.core.layers.values import numbers
from convcalc.importers.builder import Inexact, Tensor
from convcalc.importers.keras import operators
from convcalc.importers.keras.rows import Keys, LayerCall, tensors_in
from convcalc.importers.keras.signatures import AUGMENTATIONS
from convcalc.importers.keras.structure import EXPORTED, Arguments, leaves

MERGES = ("Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate", "Dot")
_DROPOUTS = re.compile(r"(Gaussian|Alpha)?Dropout|SpatialDropout[123]D")
_CELLS = {"SimpleRNN": "rnn", "GRU": "gru", "LSTM": "lstm"}
_SPATIAL = re.compile(r"(\w+)([123])D(Transpose|)")
_SPATIAL_TYPES = {
    "Conv": "conv",
    "DepthwiseConv": "depthwise_conv",
    "SeparableConv": "separable_conv",
    "ConvTranspose": "conv_transpose",
    "MaxPooling": "maxpool",
    "AveragePooling": "avgpool",
    "GlobalMaxPooling": "global_maxpool",
    "GlobalAveragePooling": "global_avgpool",
    "AdaptiveMaxPooling": "adaptive_maxpool",
    "AdaptiveAveragePooling": "adaptive_avgpool",
    "ZeroPadding": "pad",
    "Cropping": "crop",
    "UpSampling": "upsample",
}


def _spatial_keys(kind: str, call: LayerCall, dims: int) -> Keys:
    """Return the keys of the spec's layer of this type, for the call's settings."""
    padding = None if call.get("padding") == "valid" else call.get("padding")
    window = {"stride": call.get("strides"), "padding": padding}
    match kind:
        case "maxpool" | "avgpool":
            return {"kernel": call["pool_size"], **window}
        case "global_maxpool" | "global_avgpool":
            return {"keepdims": call.flag("keepdims") or None}
        case "adaptive_maxpool" | "adaptive_avgpool":
            return {"size": call["output_size"]}
        case "pad":
            return {"padding": [call["padding"]] if dims == 1 else call["padding"]}
        case "crop":
            return {"amount": [call["cropping"]] if dims == 1 else call["cropping"]}
        case "upsample":
            return {"scale": call["size"], "mode": call.get("interpolation", default="nearest")}
    keys = {"kernel": call["kernel_size"], **window, "dilation": call.get("dilation_rate")}
    keys["bias"] = call.flag("use_bias", True)
    if kind == "conv":  # Keras 2 writes `groups` for the other kinds too, and ignores it
        keys["groups"] = call.get("groups")
    elif kind == "conv_transpose":
        keys["output_padding"] = call.get("output_padding")
    else:
        keys["multiplier"] = call.get("depth_multiplier")
    return keys if kind == "depthwise_conv" else {"filters": call["filters"], **keys}


def _spatial(kind: str, dims: int, call: LayerCall, x: Tensor) -> Tensor:
    layer = {"type": kind, **_spatial_keys(kind, call, dims), "dims": dims}
    after = operators.activation_of(call)
    if call.has_spec_layout:
        return call.in_layout(x, dims, lambda x: operators.add_steps(call, x, [layer, *after]))
    # A softmax's axis is meant in the layer's own layout, so the activation waits until then.
    x = call.in_layout(x, dims, lambda x: operators.add_steps(call, x, [layer]))
    return operators.add_steps(call.part("activation"), x, after) if after else x


def _upsampled_image(call: LayerCall, x: Tensor) -> Tensor:
    scale = call.integers(call["size"], "size") * 2

    def add(x: Tensor) -> Tensor:
        return call.custom_resize(x, [*map(mul, call.image_size(x), scale)])

    return call.in_layout(x, 2, add)


def _crop_to_size(call: LayerCall, x: Tensor) -> Tensor:
    """Add a crop of the centre, also for a random one. Keras enlarges an image that is too small."""
    size = call.sizes([call["height"], call["width"]], 2)

    def add(x: Tensor) -> Tensor:
        if x.shape and any(map(lt, call.image_size(x), size)):
            return call.custom_resize(x, size)
        return call.add("crop", x, size=size, dims=2)

    return call.in_layout(x, 2, add)


def _as_custom_row(call: LayerCall, shape: Sequence[int], xs: list[Tensor], part: str) -> Tensor:
    """Replace the latest row by a `custom` row with its figures."""
    before = len(call.builder.layers) - 1
    params, _, biases, macs = call.builder.figures_since(before)
    call.builder.forget_since(before)
    return call.custom(shape, *xs, part=part, params=params, biases=biases, macs=macs)


def _with_extras(call: LayerCall, x: Tensor, shapes: list[list[int]], what: str) -> list[Tensor]:
    """Return `x`, and a row for each further output, such as a state. These cost nothing more."""
    add_extra = partial(call.custom, operation=f"{call.kind} {what}")
    extras = [add_extra(shape, x, part=f"part{number}") for number, shape in enumerate(shapes, 2)]
    call.builder.spare.update(row.name for row in extras)
    return [x, *extras]


def _cell(call: LayerCall) -> Keys:
    gru = {"reset_after": call.flag("reset_after") and None} if call.kind == "GRU" else {}
    return {
        "units": call["units"],
        "return_sequences": call.flag("return_sequences") or None,
        "bias": call.flag("use_bias", True) and None,
        **gru,
    }


def _recurrent(call: LayerCall, inputs: list[Tensor]) -> list[Tensor]:
    cell, is_both_ways = call, call.kind == "Bidirectional"
    if is_both_ways:
        cell = _wrapped(call, call["layer"])
        backward = _wrapped(call, call.get("backward_layer") or call["layer"])
        if (cell.kind, _cell(cell)) != (backward.kind, _cell(backward)):
            raise Inexact
    merging = call.settings.get("merge_mode", "concat")
    if merging is None or cell.flag("time_major"):
        raise Inexact
    function = cell.settings.get("activation", "tanh")
    has_usual_gates = cell.get("recurrent_activation", default="sigmoid") == "sigmoid"
    runs_as_usual = merging == "concat" and not (cell.flag("go_backwards") or inputs[1:])
    part = "part1" if cell.flag("return_state") else ""
    keys = {"bidirectional": is_both_ways or None, **_cell(cell)}
    keys["nonlinearity"] = "relu" if function == "relu" else None
    row = call.add(_CELLS[cell.kind], inputs[0], part=part, **keys)
    if not (function in ("tanh", "relu") and has_usual_gates and runs_as_usual):
        *steps, width = call.axes(row)
        shape = [*steps, width if merging == "concat" else width // 2]
        row = _as_custom_row(call, shape, inputs, part)
    count = (2 if is_both_ways else 1) * (2 if cell.kind == "LSTM" else 1) if part else 0
    return _with_extras(call, row, [[cell["units"]]] * count, "state")


def _wrapped(call: LayerCall, entry: Any) -> LayerCall:
    match entry:
        case {"class_name": str(kind), "config": dict(settings)} if kind in _CELLS:
            return call.of_setting(kind, settings)
    raise Inexact


def _conv_lstm(call: LayerCall, inputs: list[Tensor], dims: int) -> list[Tensor]:
    """Add a ConvLSTM. Each of four gates has a convolution of the frame, and one of the state."""
    before = len(call.builder.layers)
    if not call.has_spec_layout or call.builder.frames:
        raise Inexact
    keys = {**_spatial_keys("conv", call, dims), "dims": dims, "per_frame": 1}
    row = call.add("conv", inputs[0], **keys)
    steps, *state = call.axes(row)
    params, _, biases, macs = call.builder.figures_since(before)
    each_cell = prod((call.integers(call["kernel_size"], "kernel") * dims)[:dims]) * call["filters"]
    call.builder.forget_since(before)
    part = "part1" if call.flag("return_state") else ""
    macs += each_cell * steps * prod(state)
    params += each_cell * call["filters"]
    shape = [steps, *state] if call.flag("return_sequences") else state
    figures = {"params": 4 * params, "biases": 4 * biases, "macs": 4 * macs}
    row = call.custom(shape, *inputs, part=part, **figures)
    return _with_extras(call, row, [state, state] if part else [], "state")


def _attention(call: LayerCall, arguments: Arguments) -> list[Tensor]:
    given = dict(zip(("query", "value", "key"), arguments.args, strict=False))
    given |= {key: value for key, value in arguments.kwargs.items() if value is not None}
    # Keras 2 saves the first argument in a list.
    query, value = next(leaves(given.get("query")), None), given.get("value")
    key = given.get("key") or value
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        raise call.malformed("needs a query and a value")
    units = call.integers(call.get("output_shape", default=[]), "output_shape")
    if axes := call.get("attention_axes"):
        rank = len(call.axes(query))
        if [call.position(at, rank) for at in call.integers(axes, "axes")] != [*range(rank - 1)]:
            raise Inexact
    if units[1:] or call.flag("use_gate"):
        raise Inexact
    inputs = [query, key, value] if key != value else [query, value] if query != value else [query]
    part = "part1" if given.get("return_attention_scores") else ""
    row = call.add(
        "attention",
        *inputs,
        part=part,
        heads=call["num_heads"],
        key_dim=call["key_dim"],
        value_dim=call.get("value_dim") if call.get("value_dim") != call["key_dim"] else None,
        units=units[0] if units else None,
        bias=call.flag("use_bias", True) and None,
        causal=bool(given.get("use_causal_mask")) or None,
        dropout=call.get("dropout") or None,
    )
    if "attention_mask" in given or call.get("sliding_window"):
        masks = tensors_in(given.get("attention_mask"))
        row = _as_custom_row(call, call.axes(row), [*inputs, *masks], part)
    if not part:
        return [row]
    scores = [call["num_heads"], *call.axes(query)[:-1], *call.axes(key)[:-1]]
    return _with_extras(call, row, [scores], "scores")


def _axis(call: LayerCall, x: Tensor) -> Any:
    return call.axis(x, call.get("axis", default=-1))


def _norm(call: LayerCall, x: Tensor) -> Tensor:
    scale, bias = (None if call.flag(key, True) else False for key in ("scale", "center"))
    affine = {"eps": call.get("epsilon"), "scale": scale, "bias": bias}
    match call.kind.removesuffix("Normalization"):
        case "Batch" | "SyncBatch":
            statistics = {"momentum": call.get("momentum"), "renorm": call.flag("renorm") or None}
            return call.add("batchnorm", x, axis=_axis(call, x), **statistics, **affine)
        case "Layer" if not call.flag("rms_scaling"):
            return call.add("layernorm", x, axis=_axis(call, x), **affine)
        case "Group" if _axis(call, x) is None:  # it is along the channels
            if (groups := call.get("groups")) == -1 and len(call.axes(x)) > 1:
                return call.add("instancenorm", x, **affine)
            count = call.axes(x)[0] if groups == -1 else groups
            return call.add("groupnorm", x, groups=count, **affine)
        case "Unit":
            return operators.unit_length(call, x)
        case "RMS":
            given = call.integers(call.get("axis", default=-1), "axis")
            axes = [call.position(axis, len(call.axes(x))) + 1 for axis in given]
            divided = call.by_root_mean_square(x, axes, call.get("epsilon", default=1e-6))
            return call.add("scale", divided, axis=call.axis(x, given))
        case "" if not call.flag("invert"):
            axis = call.axis(x, call.get("axis", default=[]) if "axis" in call.settings else -1)
            fixed = {"mean": call.get("mean"), "variance": call.get("variance")}
            return call.add("normalize", x, axis=axis, **fixed)
    raise Inexact


def _rescaling(call: LayerCall, x: Tensor) -> Tensor:
    """Add a Rescaling. Its factors may be nested lists, which broadcast from the right."""
    keys = {"factor": call["scale"], "offset": call.get("offset") or None}
    try:
        arrays = {key: numbers(value) for key, value in keys.items() if isinstance(value, list)}
    except ValueError:
        raise Inexact from None
    shapes = {each.shape for each in arrays.values()}
    if all(len(shape) == 1 for shape in shapes):
        return call.add("rescale", x, **keys)
    shape = shapes.pop()
    axes = [at for at in range(-len(shape), 0) if shape[at] > 1] or [-1]
    if shapes or len(shape) > len(call.axes(x)) + 1:
        raise Inexact
    keys |= {key: list(each.flat) for key, each in arrays.items()}
    return call.add("rescale", x, axis=call.axis(x, axes), **keys)


def _with_one_input(call: LayerCall, x: Tensor) -> Tensor:
    match kind := call.kind:
        case "UpSampling2D" if call.get("interpolation") not in (None, "nearest", "bilinear"):
            return _upsampled_image(call, x)
        case _ if (found := _SPATIAL.fullmatch(kind)) and found[1] + found[3] in _SPATIAL_TYPES:
            return _spatial(_SPATIAL_TYPES[found[1] + found[3]], int(found[2]), call, x)
        case "Resizing":
            return operators.resize(call, x)
        case "CenterCrop" | "RandomCrop":
            return _crop_to_size(call, x)
        case "Dense":
            bias = call.flag("use_bias", True) and None
            dense = {"type": "dense", "units": call["units"], "bias": bias}
            return operators.add_steps(call, x, [dense, *operators.activation_of(call)])
        case "Embedding":
            return call.add("embedding", x, units=call["output_dim"], vocabulary=call["input_dim"])
        case "Activation":
            return operators.add_steps(call, x, operators.activation_of(call))
        case "ReLU" | "LeakyReLU" | "ELU" | "PReLU" | "Softmax" | "ThresholdedReLU":
            return operators.add_steps(call, x, operators.steps_of(call, kind) or [])
        case "Rescaling":
            return _rescaling(call, x)
        case _ if _DROPOUTS.fullmatch(kind):
            if call.get("noise_shape") or kind.startswith(("Gaussian", "Alpha")):
                return call.custom(call.axes(x), x, cellwise=True)
            whole = kind.startswith("Spatial") or None
            return call.add("dropout", x, rate=call["rate"], whole_channels=whole)
        case _ if kind in AUGMENTATIONS:
            return call.add("identity", x)
        case "Flatten":
            if call.get("data_format") == "channels_first" and (rank := len(call.axes(x))) > 1:
                x = call.add("permute", x, part="in", axes=[*range(2, rank + 1), 1])
            return call.add("flatten", x)
        case "Reshape":
            return call.add("reshape", x, shape=call["target_shape"])
        case "Permute":
            return call.add("permute", x, axes=call["dims"])
        case "RepeatVector":
            step = call.add("reshape", x, part="step", shape=[1, -1])
            return call.in_layout(step, 1, partial(call.add, "upsample", scale=call["n"], dims=1))
        # ConvNeXt has these two. Someone else's class of that name has other settings.
        case "LayerScale" if call.get("projection_dim") is not None:
            return call.add("scale", x, axis=call.axis(x, -1), in_channels=call["projection_dim"])
        case "StochasticDepth" if call.get("drop_path_rate") is not None:
            return call.add("dropout", x, rate=call["drop_path_rate"])
        case _ if kind.endswith("Normalization"):
            return _norm(call, x)
    raise Inexact


def add_layer(call: LayerCall, arguments: Arguments) -> list[Tensor]:
    if not (inputs := tensors_in(list(arguments))):
        raise call.malformed("is called without a tensor")
    match kind := call.kind:
        case "SimpleRNN" | "GRU" | "LSTM" | "Bidirectional":
            return _recurrent(call, inputs)
        case "ConvLSTM1D" | "ConvLSTM2D" | "ConvLSTM3D":
            return _conv_lstm(call, inputs, dims=int(kind[-2]))
        case "MultiHeadAttention":
            return _attention(call, arguments)
        case "Concatenate":
            return [operators.concatenate(call, inputs, call.get("axis", default=-1))]
        case "Dot":
            return [operators.dot(call, inputs)]
        case _ if kind in MERGES:
            return [operators.arithmetic(call, kind.lower(), inputs)]
        case "CustomScaleLayer" if len(inputs) == 2:  # InceptionResNetV2 has it
            scaled = call.add("rescale", inputs[1], part="scaled", factor=call["scale"])
            return [call.add("add", inputs[0], scaled)]
        case _ if kind.startswith(EXPORTED) and kind.removeprefix(EXPORTED) in TYPES:
            return [_exported_helper(call, kind.removeprefix(EXPORTED), inputs)]
    if len(inputs) > 1:
        raise Inexact
    return [_with_one_input(call, inputs[0])]


def varies_training(kind: str, settings: dict[str, Any]) -> bool:
    """Return whether the layer does something in training that its rows leave out."""
    rates = "recurrent_dropout", "drop_path_rate", "" if "Attention" in kind else "dropout"
    return (kind in AUGMENTATIONS and kind != "Identity") or any(map(settings.get, rates))


def _exported_helper(call: LayerCall, kind: str, inputs: list[Tensor]) -> Tensor:
    if kind == "max_unpool":  # it is called on what the pool read, too
        pool = call.add("maxpool", inputs[-1], part="pool", kernel=call["kernel"])
        return call.add(kind, inputs[0], like=pool)
    # A parameter is called on a tensor only to learn the batch size.
    return call.add(kind, *([] if kind == "parameter" else inputs), **call.computing_settings)
