"""Keras 2's and Keras 3's JSON, read into the classes in `structure`."""

from typing import Any

from convcalc.core.spec.document import MOST_LAYERS, MOST_NESTING
from convcalc.diagnostics import Span, refuse
from convcalc.importers.keras import structure
from convcalc.importers.keras.structure import Arguments, LayerConfig, ModelConfig, Output
from convcalc.wording import excerpt

_KEEP_SHAPE = ("Activation", "ReLU", "LeakyReLU", "Softmax", "Dropout", "SpatialDropout2D")


def read_config(root: Any, span: Span) -> ModelConfig:
    match root:
        case {"modelTopology": {"node": _}}:
            message = "the file is a TensorFlow.js graph model, which no longer has layers"
            raise refuse("bad-model", message, span, "give the Keras model that it was made from")
        case {"modelTopology": {"model_config": inner} | inner}:  # TensorFlow.js
            root = inner
    model = _read_layer(root, "the model", span)
    if any(map(_is_keras1, model.walk())):
        message = "the model was saved by Keras 1, whose settings have other names and meanings"
        raise refuse("bad-model", message, span, "load it with Keras 2.2, and save it again")
    if model.layers is None:
        cause = f"`{excerpt(model.kind)}` is not a Sequential or functional model"
        message = f"{cause}, so the file does not say how its layers are connected"
        way = "give the script that defines it, as in model.py:Net, or call convcalc.summary(model)"
        raise refuse("unsupported-operation", message, span, way)
    _mark_first_copies(model)
    # Keras 3 never writes the first two, and writes `trainable` for every model.
    is_keras2 = any(
        "batch_input_shape" in layer.config
        or (layer.kind == "Sequential" and "trainable" not in layer.config)
        for layer in model.walk()
    )
    return ModelConfig(model, is_keras2 and not str(root.get("keras_version")).startswith("3"))


def _is_keras1(layer: LayerConfig) -> bool:
    is_old_dense = layer.kind == "Dense" and "output_dim" in layer.config
    return is_old_dense or (layer.module is None and "border_mode" in layer.config)


def _mark_first_copies(model: LayerConfig) -> None:
    """Keras gives a layer its `shared_object_id` on meeting it again, which is too late for a
    first copy inside a nested model."""
    unmarked: dict[str, LayerConfig] = {}
    seen = set()
    for layer in model.walk():
        if layer.shared_id is None:
            unmarked[layer.name] = layer
        elif layer.shared_id not in seen:
            seen.add(layer.shared_id)
            first = unmarked.pop(layer.name, None)
            if first and _plain_settings(first) == _plain_settings(layer):
                first.shared_id = layer.shared_id


def check_no_twins(model: LayerConfig, span: Span) -> None:
    """Refuse equal layers with weights that have one name, as JSON does not mark a shared layer."""
    seen = set()
    for layer in model.walk():
        has_weights = layer.kind == "Bidirectional" or "_initializer" in " ".join(layer.config)
        twin = repr([layer.name, _plain_settings(layer), layer.input_shapes])
        if has_weights and layer.shared_id is None and twin in seen:
            doubt = "JSON does not say whether that is one shared layer or two"
            message = f"the layer `{excerpt(layer.name)}` is in the model twice, and {doubt}"
            raise refuse("bad-model", message, span, "give the .keras file, or the script")
        seen.add(twin)


def _plain_settings(layer: LayerConfig) -> dict[str, Any]:
    """Return the settings without objects such as initializers, whose ids differ between copies."""
    settings = layer.config.items()
    return {key: each for key, each in settings if key != "layers" and not isinstance(each, dict)}


def _read_layer(entry: Any, where: str, span: Span, depth: int = 0) -> LayerConfig:
    match entry:
        case {"class_name": "Sequential" as kind, "config": list(layers)}:  # before Keras 2.2.3
            config: dict[str, Any] = {"layers": layers}
        case {"class_name": str(kind), "config": dict(config)}:
            pass
        case _:
            raise structure.malformed(f"{where} needs `class_name` and `config`", span)
    name = entry.get("name") or config.get("name") or kind.lower()
    if not isinstance(name, str) or not name.strip():
        raise structure.malformed(f"the name of {where} is {excerpt(name)}", span)
    layer = LayerConfig(name, kind, config)
    layer.batch_shape = config.get("batch_shape") or config.get("batch_input_shape")
    if isinstance(shared_id := entry.get("shared_object_id"), int):
        layer.shared_id = shared_id
    if kind in ("Sequential", "Pipeline", "Functional", "Model") or "input_layers" in config:
        _read_model(layer, entry, span, depth)
    elif kind == "TimeDistributed":
        layer.layers = [_read_layer(config.get("layer"), f"the layer of {name}", span, depth + 1)]
        layer.size += layer.layers[0].size
    if "module" in entry:
        layer.module = str(entry["module"])
        layer.is_custom = not structure.is_keras_own(layer.module)
    if str(registered := entry.get("registered_name")).startswith(structure.EXPORTED):
        layer.kind, layer.is_custom = registered, False
    match entry:
        case {"build_config": {"input_shape": [[*_], *_] as shapes}}:
            layer.input_shapes[0] = shapes
        case {"build_config": {"input_shape": [_, *_] as shape}}:
            layer.input_shapes[0] = [shape]
    return layer


def _infer_sequence_shapes(layers: list[LayerConfig]) -> None:
    """Give each layer the output shape that the next one was built for."""
    shape = None
    for layer in reversed(layers):
        layer.note_shape(0, 0, shape)
        if 0 in layer.input_shapes and layer.shared_id is None:
            shape = layer.input_shapes[0][0]
        elif layer.is_custom or layer.kind not in _KEEP_SHAPE:
            shape = None


def _read_model(model: LayerConfig, entry: dict[str, Any], span: Span, depth: int) -> None:
    if depth > MOST_NESTING:
        raise refuse("limit", f"models nest more than {MOST_NESTING} levels deep", span)
    entries = model.config.get("layers")
    if not isinstance(entries, list):
        raise structure.malformed(f"{model.name} needs a list of `layers`", span)
    _check_size(len(entries), span)
    model.layers = [
        _read_layer(each, f"layer {number} of {model.name}", span, depth + 1)
        for number, each in enumerate(entries, 1)
    ]
    if model.kind in ("Sequential", "Pipeline"):
        model.size += sum(layer.size for layer in model.layers)
        _infer_sequence_shapes(model.layers)
        built = entry.get("build_config")
        model.batch_shape = (
            (model.layers and model.layers[0].batch_shape)
            or model.config.get("build_input_shape")
            or (built.get("input_shape") if isinstance(built, dict) else None)
        )
    else:
        _read_graph(model, entries, span)
        structure.infer_output_shapes(model)
        model.size += sum(layer.size * len(layer.calls) for layer in model.layers)
    _check_size(model.size - 1, span)


def _check_size(layers: int, span: Span) -> None:
    if layers > MOST_LAYERS + 1:
        raise refuse("limit", f"the model has more than {MOST_LAYERS:,} layers", span)


def _read_graph(model: LayerConfig, entries: list[Any], span: Span) -> None:
    layers = model.layers or []
    if len({layer.name for layer in layers}) < len(layers):
        raise structure.malformed(f"two layers of {model.name} have one name", span)
    # A nested model's own graph counts as its call 0: throughout in Keras 2, and in Keras 3
    # only among the outputs, and only if it is functional.
    skipped: set[str] = set()
    skipped_in_outputs = {layer.name for layer in layers if layer.outputs is not None}
    for layer, entry in zip(layers, entries, strict=True):
        nodes = entry.get("inbound_nodes", [])
        if not isinstance(nodes, list):
            raise structure.malformed(f"`inbound_nodes` of {layer.name} must be a list", span)
        if layer.layers and nodes and not _is_keras3_call(nodes[0]) and layer.layers[0].batch_shape:
            skipped.add(layer.name)
    for layer, entry in zip(layers, entries, strict=True):
        for node in entry.get("inbound_nodes", []):
            call = Arguments(**node) if _is_keras3_call(node) else _old_call(node, skipped)
            if not (isinstance(call.args, list) and isinstance(call.kwargs, dict)):
                raise structure.malformed(f"a call of {layer.name} needs `args` and `kwargs`", span)
            layer.calls.append(call)
    model.inputs = _with_outputs(model.config.get("input_layers"), set())
    model.outputs = _with_outputs(model.config.get("output_layers"), skipped | skipped_in_outputs)
    for key, ends in ("input_layers", model.inputs), ("output_layers", model.outputs):
        if {type(end) for end in structure.leaves(ends)} != {Output}:
            what = f"`{key}` of {model.name} must hold [layer, call, output]"
            raise structure.malformed(what, span)


def _is_keras3_call(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == {"args", "kwargs"}


def _with_outputs(value: Any, skipped: set[str]) -> Any:
    """Return `value` with an Output for each [layer, call, output], its calls counted from 0."""
    if output := structure.as_output(value):
        return output._replace(call=output.call - (output.layer in skipped))
    if isinstance(value, dict):
        return {key: _with_outputs(item, skipped) for key, item in value.items()}
    return [_with_outputs(item, skipped) for item in value] if isinstance(value, list) else value


def _old_call(node: Any, skipped: set[str]) -> Arguments:
    """Read a call from Keras 2, which keeps the other arguments inside the first one's tensors."""
    kwargs: dict[str, Any] = {}

    def argument(value: Any) -> Any:
        match value:
            case [str(layer), int(call), third, *rest]:
                if rest and isinstance(rest[0], dict):
                    kwargs.update(_with_outputs(rest[0], skipped))
                if layer == "_CONSTANT_VALUE":
                    return third
                return _with_outputs([layer, call, third], skipped)
            case list():
                return [*map(argument, value)]
            case dict():
                return {key: argument(item) for key, item in value.items()}
        return value

    return Arguments([argument(node)], kwargs)
