"""Both dialects of Keras's JSON as one structure: models, their layers, and the layers' calls."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convcalc.diagnostics import Span, SpecError, refuse
from convcalc.importers.keras.files import Output, as_output
from convcalc.spec.document import MOST_LAYERS, MOST_NESTING
from convcalc.wording import shown


class SavedCall(NamedTuple):
    """What a layer was called with: constants and Outputs, in lists and mappings."""

    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(slots=True, eq=False)
class Saved:
    """A layer, an operator or a model, as it was saved."""

    name: str
    kind: str
    """The name of its class."""
    config: dict[str, Any]
    module: str | None
    """None in an .h5 file, which leaves it out."""
    shared_id: int | None
    """Equal in the copies of a layer that belongs to several models."""
    batch_shape: Any
    calls: list[SavedCall] = field(default_factory=list)
    layers: "list[Saved] | None" = None
    """A model's layers."""
    inputs: Any = None
    outputs: Any = None
    """A functional model's Outputs, alone or in lists and mappings."""
    size: int = 1
    """The calls that one call of it makes, itself included."""

    def walk(self) -> "Iterator[Saved]":
        yield self
        for layer in self.layers or ():
            yield from layer.walk()


class Config(NamedTuple):
    model: Saved
    is_keras2: bool


def leaves(value: Any) -> Iterator[Any]:
    """What lists and mappings hold, in Keras's order: a mapping's is that of its sorted keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def malformed(what: str, span: Span) -> SpecError:
    return refuse("bad-model", f"the model's configuration is malformed: {what}", span)


def read_config(root: Any, span: Span) -> Config:
    model = _read_layer(root, "the model", span)
    if model.layers is None:
        raise refuse(
            "unsupported-operation",
            f"`{shown(model.kind)}` is not a Sequential or functional model, "
            "so the file does not say how its layers are connected",
            span,
            "for a subclass of Model, save keras.Model(x, model.call(x)), where x is a keras.Input",
        )
    _mark_first_copies(model)
    # Keras 3 never writes the first two, and writes `trainable` for every model.
    is_keras2 = any(
        "batch_input_shape" in layer.config
        or (layer.kind == "Sequential" and "trainable" not in layer.config)
        for layer in model.walk()
    )
    return Config(model, is_keras2 and not str(root.get("keras_version")).startswith("3"))


def _mark_first_copies(model: Saved) -> None:
    """Keras gives a layer its `shared_object_id` on meeting it again, which is too late for a
    first copy inside a nested model."""
    unmarked: dict[str, Saved] = {}
    seen = set()
    for layer in model.walk():
        if layer.shared_id is None:
            unmarked[layer.name] = layer
        elif layer.shared_id not in seen:
            seen.add(layer.shared_id)
            first = unmarked.pop(layer.name, None)
            if first and _plain_settings(first) == _plain_settings(layer):
                first.shared_id = layer.shared_id


def _plain_settings(layer: Saved) -> dict[str, Any]:
    """Without the objects, such as initializers, whose own marks differ between copies."""
    return {
        key: value
        for key, value in layer.config.items()
        if key != "layers" and not isinstance(value, dict)
    }


def _read_layer(entry: Any, where: str, span: Span, depth: int = 0) -> Saved:
    match entry:
        case {"class_name": "Sequential" as kind, "config": list(layers)}:  # before Keras 2.2.3
            config: dict[str, Any] = {"layers": layers}
        case {"class_name": str(kind), "config": dict(config)}:
            pass
        case _:
            raise malformed(f"{where} needs `class_name` and `config`", span)
    name = entry.get("name") or config.get("name") or kind.lower()
    if not isinstance(name, str) or not name.strip():
        raise malformed(f"the name of {where} is {shown(name)}", span)
    shared_id = entry.get("shared_object_id")
    layer = Saved(
        name,
        kind,
        config,
        str(entry["module"]) if "module" in entry else None,
        shared_id if isinstance(shared_id, int) else None,
        config.get("batch_shape") or config.get("batch_input_shape"),
    )
    if kind in ("Sequential", "Pipeline", "Functional", "Model") or "input_layers" in config:
        _read_model(layer, entry, span, depth)
    return layer


def _read_model(model: Saved, entry: dict[str, Any], span: Span, depth: int) -> None:
    if depth > MOST_NESTING:
        raise refuse("limit", f"models nest more than {MOST_NESTING} levels deep", span)
    entries = model.config.get("layers")
    if not isinstance(entries, list):
        raise malformed(f"{model.name} needs a list of `layers`", span)
    _check_size(len(entries), span)
    model.layers = [
        _read_layer(each, f"layer {number} of {model.name}", span, depth + 1)
        for number, each in enumerate(entries, 1)
    ]
    if model.kind in ("Sequential", "Pipeline"):
        model.size += sum(layer.size for layer in model.layers)
        built = entry.get("build_config")
        model.batch_shape = (
            (model.layers and model.layers[0].batch_shape)
            or model.config.get("build_input_shape")
            or (built.get("input_shape") if isinstance(built, dict) else None)
        )
    else:
        _read_graph(model, model.layers, entries, span)
        model.size += sum(layer.size * len(layer.calls) for layer in model.layers)
    _check_size(model.size - 1, span)


def _check_size(layers: int, span: Span) -> None:
    if layers > MOST_LAYERS + 1:
        raise refuse("limit", f"the model has more than {MOST_LAYERS:,} layers", span)


def _read_graph(model: Saved, layers: list[Saved], entries: list[Any], span: Span) -> None:
    if len({layer.name for layer in layers}) < len(layers):
        raise malformed(f"two layers of {model.name} have one name", span)
    # A nested model's own graph counts as its call 0: throughout in Keras 2, and in Keras 3
    # only among the outputs, and only if it is functional.
    skipped: set[str] = set()
    skipped_in_outputs = {layer.name for layer in layers if layer.outputs is not None}
    for layer, entry in zip(layers, entries, strict=True):
        nodes = entry.get("inbound_nodes", [])
        if not isinstance(nodes, list):
            raise malformed(f"`inbound_nodes` of {layer.name} must be a list", span)
        if layer.layers and nodes and not _is_new(nodes[0]) and layer.layers[0].batch_shape:
            skipped.add(layer.name)
    for layer, entry in zip(layers, entries, strict=True):
        for node in entry.get("inbound_nodes", []):
            call = (
                SavedCall(node["args"], node["kwargs"])
                if _is_new(node)
                else _old_call(node, skipped)
            )
            if not (isinstance(call.args, list) and isinstance(call.kwargs, dict)):
                raise malformed(f"a call of {layer.name} needs `args` and `kwargs`", span)
            layer.calls.append(call)
    model.inputs = _with_outputs(model.config.get("input_layers"), set())
    model.outputs = _with_outputs(model.config.get("output_layers"), skipped | skipped_in_outputs)
    for key, ends in ("input_layers", model.inputs), ("output_layers", model.outputs):
        if {type(end) for end in leaves(ends)} != {Output}:
            raise malformed(f"`{key}` of {model.name} must hold [layer, call, output]", span)


def _is_new(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == {"args", "kwargs"}


def _with_outputs(value: Any, skipped: set[str]) -> Any:
    """`value` with an Output for each bare [layer, call, output], its calls counted from 0."""
    if output := as_output(value):
        return output._replace(call=output.call - (output.layer in skipped))
    if isinstance(value, dict):
        return {key: _with_outputs(item, skipped) for key, item in value.items()}
    return [_with_outputs(item, skipped) for item in value] if isinstance(value, list) else value


def _old_call(node: Any, skipped: set[str]) -> SavedCall:
    """Keras 2 writes the first argument, with the other arguments inside each of its tensors."""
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

    return SavedCall([argument(node)], kwargs)
