"""One call of a layer: whose it is, what its arguments are, and what PyTorch's arguments mean."""

import ast
import re
from functools import cache
from typing import Any

from convcalc.core.layers.catalog import TYPES, spelling_of
from convcalc.core.layers.values import normalized
from convcalc.core.spec.document import RawLayer, Text
from convcalc.core.spec.notations import LETTER
from convcalc.diagnostics import Span, SpecError, refuse
from convcalc.importers.keras import signatures
from convcalc.importers.keras.signatures import Signature
from convcalc.importers.keras.wiring import as_saved
from convcalc.pasted.snippet import AS_A_SCRIPT, Snippet, Spans, as_typed, dotted_name
from convcalc.wording import excerpt, nearest

_PLACE = "device=None dtype=None"
_CONV = f"""out_channels kernel_size stride=1 padding=0 dilation=1 groups=1 bias=True
    padding_mode='zeros' {_PLACE}"""
_TRANSPOSED = f"""out_channels kernel_size stride=1 padding=0 output_padding=0 groups=1 bias=True
    dilation=1 padding_mode='zeros' {_PLACE}"""
_NORM = f"eps=1e-5 momentum=0.1 affine=True track_running_stats=True {_PLACE} bias=True"
_AVERAGE = "kernel_size stride=None padding=0 ceil_mode=False count_include_pad=True"

_ARGUMENTS = {
    "Conv#d": f"in_channels {_CONV}",
    "LazyConv#d": _CONV,
    "ConvTranspose#d": f"in_channels {_TRANSPOSED}",
    "LazyConvTranspose#d": _TRANSPOSED,
    "Linear": f"in_features out_features bias=True {_PLACE}",
    "LazyLinear": f"out_features bias=True {_PLACE}",
    "MaxPool#d": "kernel_size stride=None padding=0 dilation=1 return_indices=False ceil_mode=False",
    "AvgPool1d": _AVERAGE,
    "AvgPool2d AvgPool3d": f"{_AVERAGE} divisor_override=None",
    "AdaptiveAvgPool#d": "output_size",
    "AdaptiveMaxPool#d": "output_size return_indices=False",
    "BatchNorm#d": f"num_features {_NORM}",
    "LazyBatchNorm#d": _NORM,
    "InstanceNorm#d": f"""num_features eps=1e-5 momentum=0.1 affine=False
        track_running_stats=False {_PLACE} bias=True""",
    "GroupNorm": f"num_groups num_channels eps=1e-5 affine=True {_PLACE} bias=True",
    "LayerNorm": f"normalized_shape eps=1e-5 elementwise_affine=True bias=True {_PLACE}",
    "LocalResponseNorm": "size alpha=1e-4 beta=0.75 k=1.0",
    "ReLU ReLU6 SELU SiLU Mish Hardswish Hardsigmoid": "inplace=False",
    "Sigmoid Tanh Softsign Identity": "",
    "LeakyReLU": "negative_slope=0.01 inplace=False",
    "ELU": "alpha=1.0 inplace=False",
    "GELU": "approximate='none'",
    "PReLU": f"num_parameters=1 init=0.25 {_PLACE}",
    "Softplus": "beta=1.0 threshold=20.0",
    "Hardtanh": "min_val=-1.0 max_val=1.0 inplace=False",
    "Softmax LogSoftmax": "dim=None",
    "Dropout Dropout#d AlphaDropout": "p=0.5 inplace=False",
    "Flatten": "start_dim=1 end_dim=-1",
    "Unflatten": "dim unflattened_size",
    "ChannelShuffle": "groups",
    "ZeroPad#d ReflectionPad#d ReplicationPad#d CircularPad#d": "padding",
    "ConstantPad#d": "padding value",
    "Upsample": """size=None scale_factor=None mode='nearest' align_corners=None
        recompute_scale_factor=None""",
    "UpsamplingNearest2d UpsamplingBilinear2d": "size=None scale_factor=None",
    "Embedding": """num_embeddings embedding_dim padding_idx=None max_norm=None norm_type=2.0
        scale_grad_by_freq=False sparse=False""",
}
PYTORCH_CLASSES = signatures.by_class(_ARGUMENTS)
# A spec with the keras convention has other defaults for these.
_OWN_DEFAULTS = ("eps", "affine", "num_parameters", "negative_slope")


@cache
def pytorch_signature(name: str) -> Signature | None:
    arguments = PYTORCH_CLASSES.get(name)
    return None if arguments is None else Signature(name, signatures.parse_defaults(arguments))


def pytorch_layer(
    signature: Signature, given: dict[str, Any], spans: Spans, *, is_sure: bool
) -> RawLayer:
    """Return the call's row. If Keras takes the call too, the convention gives its defaults."""
    defaults, span = signature.defaults, spans[""]
    if is_sure:
        given = {key: defaults[key] for key in _OWN_DEFAULTS if key in defaults} | given
    kind, keys = _type_and_keys(signature.name, given, span)
    spelling = spelling_of(kind)
    assert spelling
    pairs = []
    for key, value in keys.items():
        if normalized(key) in TYPES[spelling.type].spellings():
            pairs.append((key, as_typed(value, spans.get(key, span))))
        elif value not in (None, defaults.get(key)):
            argument = f"`{key}={excerpt(value)}` of {signature.name}"
            message = f"{argument} cannot be read from pasted code"
            raise refuse("unsupported-operation", message, span, AS_A_SCRIPT)
    return RawLayer(Text.at(kind, span), pairs, span, framework="pytorch" if is_sure else None)


def _type_and_keys(
    name: str, given: dict[str, Any], span: Span | None
) -> tuple[str, dict[str, Any]]:
    name = name.removeprefix("Lazy")
    if name[:-2].endswith("Pad"):
        if isinstance(sides := given["padding"], tuple):
            given["padding"] = _sides_by_axis(name, sides, span)
        if name.startswith("Circular"):
            given["mode"] = "circular"
        return re.sub("Constant|Circular", "Zero", name), given
    match re.sub("[123]d$", "", name):
        case "Unflatten":
            given["shape"] = given.pop("unflattened_size")
            return "reshape", given
        case "InstanceNorm":
            given.pop("momentum", None)
            given.pop("track_running_stats", None)
        case "Hardtanh":
            return "clip", {"min_val": -1, "max_val": 1, **given}
        case "GELU":
            return name, {"approximate": given.get("approximate") == "tanh"}
        case "AlphaDropout":
            return "dropout", given
        case "UpsamplingNearest":
            return "upsample2d", given
        case "UpsamplingBilinear":
            return "upsample2d", {**given, "mode": "linear", "align_corners": True}
    return name, given


def _sides_by_axis(name: str, sides: tuple[Any, ...], span: Span | None) -> tuple[Any, ...]:
    """Return the sides by axis. PyTorch lists them from the last axis back: left, right, top,
    bottom."""
    needed = 2 * int(name[-2])
    # Only constant padding may leave the first axes out.
    if len(sides) % 2 or (len(sides) < needed and not name.startswith(("Zero", "Constant"))):
        raise refuse("bad-value", f"{name} takes one number or {needed}, not {len(sides)}", span)
    sides += (0,) * (needed - len(sides))
    return tuple(sides[at : at + 2] for at in range(0, len(sides), 2))[::-1]


Nodes = dict[str, ast.expr]

_SIGNATURES = {"PyTorch": pytorch_signature, "Keras": signatures.keras_signature}
# These arguments of PyTorch, and then of Keras, need no value, as they change no figure.
_IRRELEVANT = re.compile("device|init|inplace|padding_idx|recompute_scale_factor|divisor_override")
_OPTIONAL = re.compile(
    r"\w+_(initializer|regularizer|constraint)|seed|autocast|weights|noise_shape|batch_size"
    r"|mask_zero|input_length|(recurrent_)?dropout|unroll|stateful|synchronized"
)
# The values of these are words, which a printed model leaves unquoted.
_WORDS = ("padding", "padding_mode", "mode", "approximate", "interpolation", "data_format")


class NotItsSignature(SpecError):
    """The call is not one that the framework takes, though a spec's own words might."""


def frameworks_of(call: ast.Call) -> list[str]:
    """Return the frameworks that the call may be a layer of, by its name."""
    *owners, name = dotted_name(call.func).split(".")
    if "nn" in owners:
        return ["PyTorch"] if name[0].isupper() and not name.endswith("Loss") else []
    if "transforms" in owners:
        return []
    if owners[-1:] in (["layers"], ["preprocessing"]) or _is_augmentation(name):
        return ["Keras"]
    return [framework for framework, signature in _SIGNATURES.items() if signature(name)]


def _is_augmentation(name: str) -> bool:
    return name in signatures.AUGMENTATIONS and name not in signatures.KERAS_CLASSES


def read_layer(call: ast.Call, code: Snippet) -> RawLayer:
    frameworks, signature, nodes = _bound(call, code)
    spans = {key: code.span(node) for key, node in {**nodes, "": call}.items()}
    if frameworks != ["Keras"]:
        needed = (key for key in nodes if not _IRRELEVANT.fullmatch(key))
        given = {key: _value(key, nodes[key], code) for key in needed}
        return pytorch_layer(signature, given, spans, is_sure=frameworks == ["PyTorch"])
    from convcalc.pasted.keras_calls import keras_layer  # PyTorch's calls need not wait for it

    return keras_layer(signature.name, _keras_settings(call, code, signature, nodes), spans)


def _bound(call: ast.Call, code: Snippet) -> tuple[list[str], Signature, Nodes]:
    """Return the frameworks that take the call, and its arguments as the first of them does."""
    name = dotted_name(call.func).rpartition(".")[2]
    named = {each.arg: each.value for each in call.keywords if each.arg}
    if _is_augmentation(name):
        kept = {key: named[key] for key in named.keys() & {"name", "input_shape"}}
        return ["Keras"], Signature(name, {}), kept
    if len(named) < len(call.keywords) or any(isinstance(each, ast.Starred) for each in call.args):
        raise code.needs_running(call)
    frameworks, readings, problem = frameworks_of(call), {}, ""
    # ReLU(6) is Keras's ceiling, and ReLU(True) PyTorch's `inplace`.
    has_number = name == "ReLU" and call.args and type(code.value(call.args[0])) is not bool
    if has_number and frameworks[1:]:
        frameworks = ["Keras"]
    for framework in frameworks:
        if signature := _SIGNATURES[framework](name):
            try:
                readings[framework] = signature, signature.bind(call.args, named)
            except TypeError as error:
                problem = f"{framework}'s {error}"
    for reading in readings.values():
        return list(readings), *reading
    if problem:
        raise NotItsSignature(*refuse("bad-value", problem, code.span(call)).diagnostics)
    classes = {"PyTorch": PYTORCH_CLASSES, "Keras": signatures.KERAS_CLASSES}
    close = nearest(name, [each for framework in frameworks for each in classes[framework]])
    advice = [f"did you mean `{close}`?"] if close else []
    if not close or close.lower() != name.lower():
        advice.append(AS_A_SCRIPT)
    message = f"`{excerpt(name)}` is not among the layers that can be pasted"
    raise NotItsSignature(*refuse("unknown-type", message, code.span(call), *advice).diagnostics)


def _value(key: str, node: ast.expr, code: Snippet) -> Any:
    """Return an argument's value. It may be one of a spec's words or letters."""
    if (name := dotted_name(node)) and name not in code.constants:
        if name in ("true", "false"):
            return name == "true"
        if key.endswith(("activation", "dtype")) or (key in _WORDS and "." not in name):
            return name.rpartition(".")[2]
        if re.fullmatch(LETTER, name):
            return Text.at(name, code.span(node))
    return code.value(node)


def _keras_settings(
    call: ast.Call, code: Snippet, signature: Signature, nodes: Nodes
) -> dict[str, Any]:
    """Return the layer's settings as Keras would save them."""
    given: dict[str, Any] = {}
    for key, node in nodes.items():
        if isinstance(node, ast.Call) and key in ("activation", "layer", "backward_layer"):
            if not (frameworks_of(node) and (kind := dotted_name(node.func).rpartition(".")[2])):
                raise code.needs_running(node)
            node.func = ast.copy_location(ast.Attribute(ast.Name("layers"), kind), node.func)
            _, inner, arguments = _bound(node, code)
            settings = _keras_settings(node, code, inner, arguments)
            given[key] = {"class_name": inner.name, "config": settings}
        elif key == "layer":
            raise code.needs_running(node)
        else:
            try:
                given[key] = as_saved(_value(key, node, code))
            except SpecError:
                if not _OPTIONAL.fullmatch(key):
                    raise
    try:
        return as_saved(signatures.layer_settings(signature, given))  # type: ignore[no-any-return]
    except ValueError as error:
        raise refuse("bad-value", str(error), code.span(call)) from None
