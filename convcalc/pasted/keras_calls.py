"""A pasted call of a Keras layer, which the reader of Keras models translates."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from convcalc.core.layers import Layer, Shape
from convcalc.core.layers.catalog import TYPES
from convcalc.core.layers.values import normalized
from convcalc.core.spec import convention
from convcalc.core.spec.document import RawLayer, Text
from convcalc.diagnostics import Source, SpecError, refuse
from convcalc.importers.builder import Tensor, Unread, custom_keys
from convcalc.importers.keras.layers import MERGES
from convcalc.importers.keras.rows import KerasBuilder, Keys, LayerCall, digest
from convcalc.importers.keras.signatures import given_batch_shape
from convcalc.importers.keras.structure import Arguments, LayerConfig
from convcalc.importers.keras.translation import run_call
from convcalc.pasted.snippet import AS_A_SCRIPT, Spans, as_typed, input_keys

# It holds a call's place until the shapes are known, and fits no input.
_PLACEHOLDER: Keys = {"type": "custom", "operation": "layer", "receives": [[1, 1, 1, 1, 1]]}


def keras_layer(kind: str, settings: Keys, spans: Spans) -> RawLayer:
    """Return the call's row. If its meaning depends on its input's shape, that is settled later."""
    inner = settings["layer"]["config"] if "layer" in settings else {}
    batch_shape = given_batch_shape(settings) or given_batch_shape(inner)
    shape = input_keys(batch_shape[1:]) if isinstance(batch_shape, list) else None
    if kind in ("Input", "InputLayer"):
        return _raw({"type": "input", **(shape or {}), "name": settings.get("name")}, spans)
    rows, outputs = _translated(kind, settings, [None] * (2 if kind in MERGES else 1))
    first: Keys = next(iter(rows.layers.values()), _PLACEHOLDER)
    is_whole = outputs and len(rows.layers) == 1
    # A recurrent row also tells that the input is a sequence.
    keys = first if is_whole or first["type"] in ("rnn", "gru", "lstm") else _PLACEHOLDER
    raw = _raw({**keys, "name": settings.get("name"), "input_shape": shape}, spans)
    if is_whole and not kind.endswith("Crop"):  # Keras enlarges an image that is too small to crop
        return raw
    return raw._replace(for_shapes=partial(_for_shapes, kind, settings, spans))


def _translated(
    kind: str, settings: Keys, shapes: Sequence[Shape | None]
) -> tuple[KerasBuilder, list[Tensor]]:
    """Return a builder with the rows of this call alone, and its outputs if it got that far."""
    channels_first = any(shape and shape.channels_first for shape in shapes)
    builder = KerasBuilder(Source(""), kind, channels_first=channels_first)

    def config(kind: str, settings: Keys) -> LayerConfig:
        if channels_first and "data_format" in settings and not settings["data_format"]:
            settings = {**settings, "data_format": "channels_first"}  # as keras.json would
        inner = [config(*settings["layer"].values())] if kind == "TimeDistributed" else None
        return LayerConfig(kind, kind, settings, "keras.layers", layers=inner)

    inputs: list[Any] = [Tensor(str(at), shape) for at, shape in enumerate(shapes)]
    if kind == "MultiHeadAttention":
        inputs = [inputs[0], inputs[-1]]
    arguments, layer = Arguments([inputs] if kind in MERGES else inputs, {}), config(kind, settings)
    is_trainable = bool(layer.layers or settings.get("trainable", True))
    try:
        return builder, run_call(LayerCall(builder, layer, kind, trainable=is_trainable), arguments)
    except (Unread, SpecError):
        return builder, []


def _for_shapes(kind: str, settings: Keys, spans: Spans, shapes: Sequence[Shape]) -> RawLayer:
    """Return the call's row for these inputs. Several rows become one with all their figures."""
    rows, outputs = _translated(kind, settings, shapes)
    if len(outputs) == len(rows.layers) == 1:
        return _raw({**rows.layers[outputs[0].name], "name": None}, spans)
    if len(outputs) != 1 or not outputs[0].shape:
        message = f"this call of {kind} cannot be read from pasted code, or does not fit its input"
        raise refuse("unsupported-operation", message, spans[""], AS_A_SCRIPT)
    params, trainable, biases, macs = rows.figures_since(0)
    figures = {"params": params, "frozen": params - trainable, "biases": biases, "macs": macs}
    keys = custom_keys(kind, shapes, outputs[0].shape.axes, arguments=digest(settings), **figures)
    return _raw({"type": "custom", **keys}, spans)


def _raw(keys: Keys, spans: Spans) -> RawLayer:
    """Return the row with Keras's defaults written out, and each value at its argument's place."""
    kind, span = keys["type"], spans[""]
    defaults = convention.defaults("keras", kind, keys, fused=False)
    keys = {key: defaults[key] for key in defaults if key not in Layer.internal} | keys
    if "padding" in spans and kind.endswith("conv"):  # so that a spec's own `padding` is not taken
        keys.setdefault("padding", "valid")
    spellings = TYPES[kind].spellings()
    places = {spellings.get(normalized(name)): place for name, place in spans.items()}
    pairs = [
        (key, as_typed(value, places.get(key, span)))
        for key, value in keys.items()
        if key not in ("type", "from") and value is not None
    ]
    # With the number of axes in its type, a layer also tells how the input is to be read.
    suffix = f"{keys['dims']}d" if keys.get("dims") and kind != "input" else ""
    return RawLayer(Text.at(kind + suffix, span), pairs, span, framework="keras")
