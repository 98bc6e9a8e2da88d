"""The walk through a model's calls, nested models included, that writes the spec."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from convcalc.diagnostics import Diagnostic, Span
from convcalc.importers.builder import Tensor
from convcalc.importers.keras.config import Config, Saved, SavedCall, leaves, malformed
from convcalc.importers.keras.files import Output
from convcalc.importers.keras.inputs import input_shapes
from convcalc.importers.keras.layers import add_layer, dtype_of, unknown
from convcalc.importers.keras.operators import add_operator
from convcalc.importers.keras.site import KerasBuilder, NoShape, Site
from convcalc.spec.document import Document

_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")
_TF_OPERATORS = ("TFOpLambda", "SlicingOpLambda")

Results = dict[tuple[str, int], list[Any]]
"""What each call of each layer gave."""


class Nesting(NamedTuple):
    """Where a call stands among the models around it."""

    name: str
    identities: tuple[Hashable, ...]
    trainable: bool


def translate(config: Config, input: Any, span: Span) -> Document:
    model = config.model
    builder = KerasBuilder(
        span.source, model.name, "keras", channels_first=_is_channels_first(model)
    )
    builder.is_keras2 = config.is_keras2
    shapes = input_shapes(builder, _batch_shapes(model, span), input)
    inputs = [builder.input(name, axes) for name, axes in shapes.items()]
    try:
        top = Nesting("", (None,), model.config.get("trainable") is not False)
        outputs = _run_model(builder, model, inputs, top)
    except NoShape as stop:
        message = f"`{stop}` and the layers after it were not read, as its input had no shape"
        return replace(builder.document(), unfinished=Diagnostic("bad-model", message, span))
    builder.end_with([each.name for each in outputs if isinstance(each, Tensor)])
    dtypes = {dtype_of(layer.config) for layer in model.walk() if "use_bias" in layer.config}
    builder.take_dtype(dtypes)
    return builder.document()


def _is_channels_first(model: Saved) -> bool:
    """The layout of most convolutions and pools; other layers only repeat Keras's default."""
    votes = Counter(
        layer.config.get("data_format") == "channels_first"
        for layer in model.walk()
        if layer.kind[-2:] in ("1D", "2D", "3D") or layer.kind.endswith("DTranspose")
        if "data_format" in layer.config
    )
    return votes[True] > votes[False]


def _batch_shapes(model: Saved, span: Span) -> dict[str, Any]:
    layers = model.layers or []
    if model.inputs is None:
        if layers and layers[0].kind == "InputLayer":
            return {layers[0].name: model.batch_shape}
        taken = any(layer.name == "input" for layer in layers)
        return {"model_input" if taken else "input": model.batch_shape}
    shapes = {layer.name: layer.batch_shape for layer in layers if layer.kind == "InputLayer"}
    names = [end.layer for end in leaves(model.inputs)]
    if not shapes.keys() >= set(names):
        raise malformed(f"an input of {model.name} is not an InputLayer", span)
    return {name: shapes[name] for name in names}


def _run_model(builder: KerasBuilder, model: Saved, inputs: Any, place: Nesting) -> list[Any]:
    if model.inputs is not None:
        return _run_graph(builder, model, inputs, place)
    for position, layer in enumerate(model.layers or ()):
        if layer.kind != "InputLayer":
            inner = _within(builder, place, layer, position, 0)
            inputs = _run_call(builder, layer, SavedCall([inputs], {}), inner)
    return list(leaves(inputs))


def _run_graph(builder: KerasBuilder, model: Saved, inputs: Any, place: Nesting) -> list[Any]:
    span = Span(builder.source)
    ends = list(leaves(model.inputs))
    if isinstance(inputs, dict) and not isinstance(model.inputs, dict):
        inputs = [inputs.get(end.layer) for end in ends]
    given = list(leaves(inputs))
    if len(given) != len(ends):
        raise malformed(f"{model.name} has {len(ends)} inputs, but gets {len(given)}", span)
    results: Results = {(end.layer, end.call): [x] for end, x in zip(ends, given, strict=True)}

    def resolved(value: Any) -> Any:
        if isinstance(value, Output):
            outputs = results.get((value.layer, value.call), [])
            if not 0 <= value.position < len(outputs):
                what = f"{model.name} reads an output of {value.layer} that does not exist"
                raise malformed(what, span)
            return outputs[value.position]
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        return [*map(resolved, value)] if isinstance(value, list) else value

    for position, layer, number in _in_order(model, span):
        call = SavedCall(*resolved(list(layer.calls[number])))
        inner = _within(builder, place, layer, position, number)
        results[layer.name, number] = _run_call(builder, layer, call, inner)
    return [resolved(end) for end in leaves(model.outputs)]


def _in_order(model: Saved, span: Span) -> Iterator[tuple[int, Saved, int]]:
    """Every call, in the file's order, except that a shared layer's call waits for its inputs."""
    calls = {
        (layer.name, number): (position, layer, number)
        for position, layer in enumerate(model.layers or ())
        for number in range(len(layer.calls))
    }
    waiting: dict[tuple[str, int], list[tuple[str, int]]] = {key: [] for key in calls}
    missing: Counter[tuple[str, int]] = Counter()
    for key, (_, layer, number) in calls.items():
        reads = (leaf for leaf in leaves(list(layer.calls[number])) if isinstance(leaf, Output))
        needs = {(output.layer, output.call) for output in reads} & waiting.keys()
        for need in needs:
            waiting[need].append(key)
        missing[key] = len(needs)
        ready = [] if needs else [key]
        while ready:
            done = ready.pop()
            yield calls[done]
            for other in reversed(waiting.pop(done)):
                missing[other] -= 1
                if not missing[other]:
                    ready.append(other)
    if waiting:
        raise malformed(f"{next(iter(waiting))[0]} depends on a loop of layers", span)


def _within(
    builder: KerasBuilder, outer: Nesting, layer: Saved, position: int, number: int
) -> Nesting:
    name = layer.name if number == 0 else f"{layer.name}_call{number + 1}"
    # The latest of a model's identities is enough: a shared one replaces those from around it.
    identities: tuple[Hashable, ...] = ((outer.identities[-1], position),)
    if layer.shared_id is not None:
        identities += (layer.shared_id,)
    # In Keras 3 a layer can be thawed inside a frozen nested model; in Keras 2 it cannot.
    passes_down = layer.layers is not None and not builder.is_keras2
    trainable = outer.trainable and (passes_down or layer.config.get("trainable") is not False)
    return Nesting(f"{outer.name}.{name}" if outer.name else name, identities, trainable)


def _run_call(builder: KerasBuilder, layer: Saved, call: SavedCall, place: Nesting) -> list[Any]:
    args = call.args or [call.kwargs.get("inputs", call.kwargs.get("x"))]
    if layer.layers is not None:
        return _run_model(builder, layer, args[0], place)
    site = Site(builder, place.name, layer.kind, layer.config, place.identities, place.trainable)
    if layer.module is not None and layer.module.partition(".")[0] not in _KERAS_PACKAGES:
        raise unknown(replace(site, kind=f"the custom layer {layer.kind}"))
    if layer.kind in _TF_OPERATORS:
        site.kind = f"tf.{site['function']}"
    elif not _is_operator(builder, layer):
        return [add_layer(site, [*args, *(call.kwargs.values() if call.args else ())])]
    site.settings = layer.config | call.kwargs
    result = add_operator(site, args)
    is_several = isinstance(result, list) and {type(each) for each in result} == {Tensor}
    return result if is_several else [result]


def _is_operator(builder: KerasBuilder, layer: Saved) -> bool:
    """Keras 3 has an Add layer and an Add operator. In .h5, only `trainable` tells them apart."""
    if layer.module is not None:
        return layer.module.startswith(("keras.src.ops", "keras.ops", "keras.src.activations"))
    # SpatialDropout is the one layer that leaves it out.
    is_layer = "trainable" in layer.config or layer.kind.startswith("SpatialDropout")
    return bool(layer.calls) and not (is_layer or builder.is_keras2)
