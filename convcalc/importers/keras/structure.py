"""What files, code and live models all become: models, their layers, and the layers' calls."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from convcalc.diagnostics import Diagnostic, Span, SpecError, refuse
from convcalc.importers import KERAS_PACKAGES


class TrackedShape(tuple[Any, ...]):
    """A shape with its batch axis, which records the axes that code reads."""

    used: set[int]

    def __new__(cls, sizes: Iterable[Any]) -> Self:
        shape = super().__new__(cls, sizes)
        shape.used = set()
        return shape

    def __getitem__(self, key: Any) -> Any:
        found, axes = super().__getitem__(key), range(len(self))[key]
        self.used.update(axes if isinstance(axes, range) else [axes])
        return found

    def __iter__(self) -> Iterator[Any]:
        self.used.update(range(len(self)))
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        return bool(self[:] == other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    # TensorFlow's shapes have these too.
    def as_list(self) -> list[Any]:
        return list(self)

    @property
    def rank(self) -> int:
        return len(self)

    ndims = rank


class SizeUse(NamedTuple):
    position: int
    """Which of its layer's outputs has the shape."""
    sizes: TrackedShape
    span: Span | None

    def holds_for(self, axes: Sequence[int]) -> bool:
        """Return whether a sample of this shape has each size that the code used."""
        now = dict(enumerate(axes, 1))
        used = {at: self.sizes[at] for at in self.sizes.used - {0}}
        return all(now.get(at) == size for at, size in used.items() if type(size) is int)


EXPORTED = "convcalc>"
"""The prefix of a class that `convert` wrote. Its settings are the keys of a spec's layer."""
TF_OPERATORS = ("TFOpLambda", "SlicingOpLambda")


class Output(NamedTuple):
    """One output of one call of a layer, as the file refers to it."""

    layer: str
    call: int
    position: int
    shape: Any = None
    """The shape with its batch axis, if the file gives it."""


def as_output(value: Any) -> Output | None:
    match value:
        case [str(layer), int(call), int(position)]:
            return Output(layer, call, position)
    return None


def unwrapped(fields: dict[str, Any]) -> Any:
    """Return the Python value inside one of the wrappers that Keras writes into JSON."""
    if str(fields.get("class_name", ""))[:2] != "__":
        return fields
    match fields:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history} as tensor}:
            output = as_output(history)
            return output._replace(shape=tensor.get("shape")) if output else fields
        case {"class_name": "__slice__", "config": bounds}:
            return bounds
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"config": {"value": value}} | {"items": value}:  # tuples and arrays
            return value
    return fields


class Arguments(NamedTuple):
    """What a layer was called with: constants and Outputs, in lists and mappings."""

    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def reads(self) -> list[Output]:
        return [leaf for leaf in leaves(list(self)) if isinstance(leaf, Output)]


class KerasWeight(NamedTuple):
    """A tensor that a file stores or a live layer holds."""

    size: int
    dtype: str
    is_trained: bool = True
    """False for a statistic, or for a live weight that is frozen."""
    layer: str = ""
    """The name of the layer that holds it, if the weight is unused."""


@dataclass(slots=True, eq=False)
class LayerConfig:
    """A layer, an operator or a model, in the form that Keras saves."""

    name: str
    kind: str
    """The name of its class."""
    config: dict[str, Any]
    module: str | None = None
    """It is None in an .h5 file, which leaves it out."""
    shared_id: int | None = None
    """It is equal in the copies of a layer that belongs to several models."""
    batch_shape: Any = None
    calls: list[Arguments] = field(default_factory=list)
    layers: "list[LayerConfig] | None" = None
    inputs: Any = None
    outputs: Any = None
    """A functional model's Outputs, alone or in lists and mappings."""
    size: int = 1
    """How many layer calls one call of it makes, itself included."""
    weights: list[KerasWeight] | None = None
    """They are None where they are not known."""
    is_custom: bool = False
    """Whether it is the user's own class, whatever it is called."""
    input_shapes: dict[int, list[Any]] = field(default_factory=dict)
    """For each call, the batch shapes that it was saved for."""
    output_shapes: dict[int, dict[int, Any]] = field(default_factory=dict)
    """For each call, the outputs that are used, with their batch shapes if the file gives them."""

    # Only code and live models have the rest.
    span: Span | None = None
    identity: Hashable = None
    trace: "Callable[[Arguments], LayerConfig | None] | None" = None
    """It follows the layer's own `call` for some arguments, and returns that as a model."""
    measure: Callable[[Arguments], list[Any]] | None = None
    """It asks Keras for the batch shapes of a call's outputs, and fills in `weights`."""
    sublayers: "list[LayerConfig]" = field(default_factory=list)
    """The layers inside a custom layer."""
    size_uses: list[SizeUse] = field(default_factory=list)
    """The shapes of its outputs that the code looked at."""
    failure: Diagnostic | None = None
    """Why a model that was being built stops short."""

    def walk(self) -> "Iterator[LayerConfig]":
        yield self
        for layer in self.layers or ():
            yield from layer.walk()

    def note_shape(self, call: int, position: int, shape: Any) -> None:
        """Record an output's shape, here and in the inner layer that gives it."""
        shapes = self.output_shapes.setdefault(call, {})
        shapes[position] = shape = shapes.get(position) or shape
        if self.outputs is not None:
            for end in list(leaves(self.outputs))[position : position + 1]:
                for layer in (each for each in self.layers or () if each.name == end.layer):
                    layer.note_shape(end.call, end.position, shape)
        elif self.layers:
            is_framed = self.kind == "TimeDistributed" and isinstance(shape, list)
            self.layers[-1].note_shape(0, position, shape[:1] + shape[2:] if is_framed else shape)


def policy_of(settings: dict[str, Any]) -> str:
    """Return the name of a layer's dtype policy, such as `mixed_float16` or `int8_from_float32`."""
    match settings.get("dtype"):
        case {"config": {"mode": mode, "source_name": source}}:
            return f"{mode}_from_{source}"
        case str(name) | {"config": {"name": str(name)}}:
            return name
    return "float32"


def dtype_of(settings: dict[str, Any]) -> str:
    """Return the dtype of a layer's weights, which a mixed policy keeps at full precision."""
    name = policy_of(settings).rpartition("_from_")[2]
    return name if name in ("float16", "bfloat16", "float64") else "float32"


def sizes_by_dtype(weights: Sequence[KerasWeight]) -> Iterator[tuple[str, int, int]]:
    """Yield each dtype with its number of weights, and of frozen weights."""
    for dtype in sorted({each.dtype for each in weights}):
        own = [each for each in weights if each.dtype == dtype]
        yield dtype, sum(e.size for e in own), sum(e.size for e in own if not e.is_trained)


class ModelConfig(NamedTuple):
    model: LayerConfig
    is_keras2: bool
    figures_from: str = "the Keras file"
    unused: Callable[[Set[LayerConfig]], list[KerasWeight]] | None = None
    """For a live model, it returns the weights that none of these layers has."""
    refused: Mapping[Hashable, Diagnostic] = {}
    """By their `identity`, the layers that Keras would not have made."""


def leaves(value: Any) -> Iterator[Any]:
    """Yield what nested lists and dicts hold. As in Keras, a dict goes by its sorted keys."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Return the same nested lists and dicts, with `change` applied to what they hold."""
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change) for item in value]
    return change(value)


def snake_case(kind: str) -> str:
    """Return the name that Keras gives a layer of this class."""
    parted = re.sub(r"(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", kind))
    return re.sub(r"([a-z])([A-Z])", r"\1_\2", parted).lower()


def malformed(what: str, span: Span) -> SpecError:
    return refuse("bad-model", f"the model's configuration is malformed: {what}", span)


def is_keras_own(module: str) -> bool:
    return module.partition(".")[0] in KERAS_PACKAGES


def infer_output_shapes(model: LayerConfig) -> None:
    """Give each call the output shape that the layers which read it were saved with."""
    named = {layer.name: layer for layer in model.layers or ()}
    used = list(leaves(model.outputs))
    for layer in named.values():
        built = layer.input_shapes.pop(0, [])
        is_built_so = len(layer.calls) == 1 and layer.shared_id is None
        for number, call in enumerate(layer.calls):
            reads = call.reads
            if is_built_so and len(built) == len(reads):  # Keras 2 saves no other shapes
                pairs = zip(reads, built, strict=True)
                reads = [read._replace(shape=read.shape or shape) for read, shape in pairs]
            if all(read.shape for read in reads):
                layer.input_shapes[number] = [read.shape for read in reads]
            used += reads
    for output in used:
        if output.layer in named:
            named[output.layer].note_shape(output.call, output.position, output.shape)
