"""`custom` rows, whose figures come from the file, from Keras or from `--set`."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from convcalc.diagnostics import Diagnostic, Fix
from convcalc.importers.builder import Inexact, Tensor, Unread
from convcalc.importers.keras import structure
from convcalc.importers.keras.rows import Figures, Keys, LayerCall, digest, map_tensors, tensors_in
from convcalc.importers.keras.structure import Arguments, KerasWeight
from convcalc.importers.options import fits, stated_figure, unknown_shape
from convcalc.wording import excerpt

Axes = tuple[int, ...]
_MULTIPLIES = re.compile(
    r"lambda|attention|dot|matmul|einsum|conv(?!ert)|correlate|inner|outer|fft|spectrogram",
    re.IGNORECASE,
)


def with_stored_weights(
    call: LayerCall, arguments: Arguments, before: int, results: list[Any]
) -> list[Any]:
    """Return `results` if the rows after the first `before` hold the weights that the layer has.

    Otherwise those rows give way to a `custom` row with the right weights.
    """
    builder, layer = call.builder, call.layer
    is_quantized, rank = "_from_" in structure.policy_of(layer.config), call.get("lora_rank")
    weights = layer.weights if builder.has_own_input else None
    if is_quantized and not weights:
        raise Inexact
    if not (rank or (weights and all(x.shape for x in tensors_in(results)))):
        return results
    shape = call.axes(results[0])
    figures = builder.figures_since(before)
    if weights and (is_quantized or not rank):
        trained = sum(each.size for each in weights if each.is_trained and call.trainable)
        # Only a live layer tells which of its weights are trained.
        is_as_trained = not layer.measure or figures.trainable == trained
        if figures.params == sum(e.size for e in weights) and is_as_trained and not is_quantized:
            return results
        if (layer.module is None and not is_quantized) or len(results) > 1:
            layer.is_custom = True
            raise Inexact
    else:
        weights = _with_lora(call, figures)
    builder.forget_since(before)
    return [_with_weights(call, weights, shape, arguments, macs=figures.macs)]


def _with_lora(call: LayerCall, plain: Figures) -> list[KerasWeight]:
    """Return a frozen kernel and two thin factors, which a .keras file stores merged."""
    [rank, width] = call.sizes([call["lora_rank"], call.get("units", "filters", "output_dim")], 2)
    kernel, dtype = plain.params - plain.biases, structure.dtype_of(call.settings)
    factors = rank * (kernel // width + width)
    trained = KerasWeight(plain.biases + factors, dtype)
    return [KerasWeight(kernel, dtype, is_trained=False), trained]


def add_custom_rows(call: LayerCall, arguments: Arguments) -> list[Any]:
    layer, arriving = call.layer, [call.axes(x) for x in tensors_in(list(arguments))]
    shapes = layer.output_shapes.get(call.call_number) or {0: None}
    saved_for = layer.input_shapes.get(call.call_number)
    if not (_fits(saved_for, arriving) if saved_for else call.builder.has_own_input):
        shapes = dict.fromkeys(shapes)
    is_known = all(isinstance(shape, list) and None not in shape[1:] for shape in shapes.values())
    if layer.measure and not (is_known and layer.weights is not None):
        shapes = dict(enumerate(layer.measure(arguments)))
    if max(shapes) >= 4096 or min(shapes) < 0:
        raise call.malformed(f"has no output {max(shapes, key=abs)}")
    results: list[Any] = [None] * (max(shapes) + 1)
    weights = [] if layer.kind == "Lambda" and layer.weights is None else layer.weights
    multiplies = layer.is_custom or layer.module is None or _MULTIPLIES.search(call.kind)
    keys = {"macs": "unknown" if multiplies or weights != [] else None}
    for position, shape in sorted(shapes.items()):
        part = f"part{position + 1}" if results[1:] else ""
        name = f"{call.name}_{part}" if part else call.name
        axes = _shape(call, name, shape, arriving)
        if weights is None:
            weights = [KerasWeight(_params(call, name), structure.dtype_of(layer.config))]
        results[position] = _with_weights(call, weights, axes, arguments, part=part, **keys)
        if not weights and part:
            call.builder.spare.add(results[position].name)
        weights, keys = [], {}  # the first row has them all
    return results


def _fits(saved: Sequence[Any], arriving: list[Axes]) -> bool:
    return len(saved) == len(arriving) and all(
        isinstance(shape, list) and fits(shape[1:] or [1], axes)
        for shape, axes in zip(saved, arriving, strict=True)
    )


def _shape(call: LayerCall, name: str, known: Any, arriving: list[Axes]) -> Axes:
    if axes := stated_figure(call.builder.overrides, f"{name}.shape"):
        return tuple(axes)
    if call.kind == "Lambda" and not known and call.builder.has_own_input:
        known = [None, *own] if isinstance(own := call.get("output_shape"), list) else None
    if isinstance(known, list) and all(type(size) is int for size in known[1:]):
        if not known or known[0] not in (None, call.builder.batch):
            raise call.moves_batch()
        return tuple(known[1:] or [1])
    subject = f"`{name}` ({excerpt(call.kind)}) gives"
    subject += "" if call.builder.has_own_input else " for this input"
    example = arriving[0] if arriving else (8, 8, 16)
    raise unknown_shape(subject, call.span, name, example, "if it is its input's")


def _params(call: LayerCall, name: str) -> int:
    if (params := stated_figure(call.builder.overrides, key := f"{name}.params")) is not None:
        return int(params)
    message = f"nothing tells how many parameters `{name}` ({excerpt(call.kind)}) has"
    state = Fix(f"give their number; if it has none: --set {key}=0")
    save = Fix('give a file with the weights, from model.save("model.keras")')
    raise Unread(Diagnostic("unsupported-operation", message, call.span, fixes=(state, save)))


def _with_weights(
    call: LayerCall, weights: list[KerasWeight], shape: Axes, arguments: Arguments, **keys: Any
) -> Tensor:
    """Add a `custom` row. A row has one dtype, so weights of another get a row before it."""
    trainable = None if call.trainable and call.flag("trainable", True) else False
    counts: dict[str, Keys] = {}
    for dtype, params, frozen in structure.sizes_by_dtype(weights):
        said = None if dtype == call.builder.dtype else dtype
        counts[dtype] = {"params": params, "frozen": frozen or None, "dtype": said}
        counts[dtype]["trainable"] = trainable
    own = counts.pop(max(counts, key=lambda dtype: counts[dtype]["params"])) if counts else {}
    add_weights = partial(call.custom, [1], operation="weights", macs=0, batched=False)
    others = [add_weights(part=dtype, **figures) for dtype, figures in counts.items()]
    constants = map_tensors(list(arguments), lambda _: None)
    keys["arguments"] = digest([call.computing_settings, constants])
    inputs = [*tensors_in(list(arguments)), *others]
    return call.custom(shape, *inputs, **keys, **own)
