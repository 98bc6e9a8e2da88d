"""Both dialects of Keras's JSON as one structure: models, their layers, and the layers' calls."""

import re
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from convcalc.diagnostics import Diagnostic, Span, SpecError, refuse
from convcalc.importers.keras.files import Output, as_output
from convcalc.spec.document import MOST_LAYERS, MOST_NESTING
from convcalc.wording import shown

EXPORTED = "convcalc>"
"""Before a layer type, it names a class that `convert` wrote, whose settings are the spec's keys."""
_KEEP_SHAPE = ("Activation", "ReLU", "LeakyReLU", "Softmax", "Dropout", "SpatialDropout2D")


class SavedCall(NamedTuple):
    """What a layer was called with: constants and Outputs, in lists and mappings."""

    args: list[Any]
    kwargs: dict[str, Any]


class Weight(NamedTuple):
    """A tensor that a file stores or a live layer holds."""

    size: int
    dtype: str
    is_trained: bool = True
    """False for a statistic, or for a live weight that is frozen."""


@dataclass(slots=True, eq=False)
class Saved:
    """A layer, an operator or a model, as it was saved."""

    name: str
    kind: str
    """The name of its class."""
    config: dict[str, Any]
    module: str | None = None
    """None in an .h5 file, which leaves it out."""
    shared_id: int | None = None
    """Equal in the copies of a layer that belongs to several models."""
    batch_shape: Any = None
    calls: list[SavedCall] = field(default_factory=list)
    layers: "list[Saved] | None" = None
    """A model's layers."""
    inputs: Any = None
    outputs: Any = None
    """A functional model's Outputs, alone or in lists and mappings."""
    size: int = 1
    """The calls that one call of it makes, itself included."""
    weights: list[Weight] | None = None
    """None where they are not known."""
    is_foreign: bool = False
    """Whether it is someone's own class, whatever it is called."""
    arriving: dict[int, list[Any]] = field(default_factory=dict)
    """For each call, the batch shapes that it was saved for."""
    leaving: dict[int, dict[int, Any]] = field(default_factory=dict)
    """For each call, the outputs that are used, with their batch shapes where those are told."""

    # Only code and live models have the rest.
    span: Span | None = None
    identity: Hashable = None
    trace: "Callable[[SavedCall], Saved | None] | None" = None
    """The model that its own code amounts to for a call, if that can be followed."""
    measure: Callable[[SavedCall], list[Any]] | None = None
    """Asks Keras for the batch shapes of a call's outputs, and fills in `weights`."""
    parts: "list[Saved]" = field(default_factory=list)
    """The layers that one with its own code holds."""
    failure: Diagnostic | None = None
    """Why a model that was being built stops short."""

    def walk(self) -> "Iterator[Saved]":
        yield self
        for layer in self.layers or ():
            yield from layer.walk()

    def tell(self, call: int, position: int, shape: Any) -> None:
        """Notes an output's shape, here and in the layer within that gives it."""
        told = self.leaving.setdefault(call, {})
        told[position] = shape = told.get(position) or shape
        if self.outputs is not None:
            for end in list(leaves(self.outputs))[position : position + 1]:
                for layer in (each for each in self.layers or () if each.name == end.layer):
                    layer.tell(end.call, end.position, shape)
        elif self.layers:
            is_framed = self.kind == "TimeDistributed" and isinstance(shape, list)
            self.layers[-1].tell(0, position, shape[:1] + shape[2:] if is_framed else shape)


class Config(NamedTuple):
    model: Saved
    is_keras2: bool
    stated_by: str = "the Keras file"
    unused: Callable[[Set[Saved]], list[Weight]] | None = None
    """Of a live model: the weights that none of these layers has."""


def leaves(value: Any) -> Iterator[Any]:
    """What lists and mappings hold, in Keras's order: a mapping's is that of its sorted keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """The same lists and mappings, with `change` applied to what they hold."""
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    return [mapped(item, change) for item in value] if isinstance(value, list) else change(value)


def snake_case(kind: str) -> str:
    """As Keras names a layer after its class."""
    parted = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", kind))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", parted).lower()


def malformed(what: str, span: Span) -> SpecError:
    return refuse("bad-model", f"the model's configuration is malformed: {what}", span)


def read_config(root: Any, span: Span) -> Config:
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
        raise refuse(
            "unsupported-operation",
            f"`{shown(model.kind)}` is not a Sequential or functional model, "
            "so the file does not say how its layers are connected",
            span,
            "give the script that defines it, as in model.py:Net, or call convcalc.summary(model)",
        )
    _mark_first_copies(model)
    # Keras 3 never writes the first two, and writes `trainable` for every model.
    is_keras2 = any(
        "batch_input_shape" in layer.config
        or (layer.kind == "Sequential" and "trainable" not in layer.config)
        for layer in model.walk()
    )
    return Config(model, is_keras2 and not str(root.get("keras_version")).startswith("3"))


def _is_keras1(layer: Saved) -> bool:
    is_old_dense = layer.kind == "Dense" and "output_dim" in layer.config
    return is_old_dense or (layer.module is None and "border_mode" in layer.config)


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
    elif kind == "TimeDistributed":
        layer.layers = [_read_layer(config.get("layer"), f"the layer of {name}", span, depth + 1)]
        layer.size += layer.layers[0].size
    if layer.module is not None:
        layer.is_foreign = not is_keras_own(layer.module)
    if str(registered := entry.get("registered_name")).startswith(EXPORTED):
        layer.kind, layer.is_foreign = registered, False
    match entry:
        case {"build_config": {"input_shape": [[*_], *_] as shapes}}:
            layer.arriving[0] = shapes
        case {"build_config": {"input_shape": [_, *_] as shape}}:
            layer.arriving[0] = [shape]
    return layer


def is_keras_own(module: str) -> bool:
    return module.partition(".")[0] in ("keras", "tf_keras", "tensorflow")


def _tell_in_sequence(layers: list[Saved]) -> None:
    """A layer gives the shape that the next one was built for."""
    shape = None
    for layer in reversed(layers):
        layer.tell(0, 0, shape)
        if 0 in layer.arriving and layer.shared_id is None:
            shape = layer.arriving[0][0]
        elif layer.is_foreign or layer.kind not in _KEEP_SHAPE:
            shape = None


def tell_in_graph(model: Saved) -> None:
    """A call gives the shape that its readers were saved with."""
    named = {layer.name: layer for layer in model.layers or ()}
    used = list(leaves(model.outputs))
    for layer in named.values():
        built = layer.arriving.pop(0, [])
        for number, call in enumerate(layer.calls):
            reads = [leaf for leaf in leaves(list(call)) if isinstance(leaf, Output)]
            is_built_so = len(layer.calls) == 1 and layer.shared_id is None
            if is_built_so and len(built) == len(reads):  # all that Keras 2 tells
                reads = [
                    read._replace(shape=read.shape or shape)
                    for read, shape in zip(reads, built, strict=True)
                ]
            if all(read.shape for read in reads):
                layer.arriving[number] = [read.shape for read in reads]
            used += reads
    for output in used:
        if output.layer in named:
            named[output.layer].tell(output.call, output.position, output.shape)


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
        _tell_in_sequence(model.layers)
        built = entry.get("build_config")
        model.batch_shape = (
            (model.layers and model.layers[0].batch_shape)
            or model.config.get("build_input_shape")
            or (built.get("input_shape") if isinstance(built, dict) else None)
        )
    else:
        _read_graph(model, model.layers, entries, span)
        tell_in_graph(model)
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
