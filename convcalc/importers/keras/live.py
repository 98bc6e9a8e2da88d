"""Live models of Keras 3. Layers that convcalc knows are read from their settings. Of the others,
`call` is followed on symbolic tensors, and Keras itself gives the shapes of what remains."""

import inspect
import json
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import keras
from keras.src.models import Functional

from convcalc.diagnostics import Diagnostic, Source
from convcalc.importers.builder import Tensor
from convcalc.importers.keras.config import (
    EXPORTED,
    Config,
    Saved,
    SavedCall,
    Weight,
    is_keras_own,
    leaves,
    mapped,
    snake_case,
)
from convcalc.importers.keras.files import unwrapped
from convcalc.importers.keras.site import Unread
from convcalc.importers.keras.translation import translate
from convcalc.importers.keras.wiring import functional, plain, sources_of, symbols_in
from convcalc.importers.keras.witness import Witness, failed_call
from convcalc.spec.document import Document


def read_live(
    witness: Witness, model: Any, name: str, input: Any, stated: Mapping[str, Any]
) -> Document:
    """`model` may also be the exception that cut its building short."""
    with witness.watching(model):
        reading = _Reading(witness, model)
        if not isinstance(model, BaseException):
            saved = reading.describe(model)
        else:
            end = failed_call(model)
            saved = functional(
                Saved(name, "Functional", {}), sources_of(end), end, reading.describe
            )
            saved.failure = witness.failure(model, f"while building {name}")
        saved.name = name
        config = Config(saved, False, "Keras", reading.unused)
        return translate(config, witness.source, input, stated)


class _Reading:
    def __init__(self, witness: Witness, model: Any) -> None:
        self.witness, self.model = witness, model
        self._operands: dict[int, Any] = {}
        """For each weight that an operator reads, the first that does."""

    def describe(self, layer: Any) -> Saved:
        kind, module = type(layer).__name__, type(layer).__module__
        saved = Saved(
            layer.name, kind, {}, module, span=self.witness.span_of(layer), identity=layer
        )
        saved.is_foreign, saved.asked = not is_keras_own(module), self.witness.asked[layer]
        if (registered := keras.saving.get_registered_name(type(layer))).startswith(EXPORTED):
            saved.kind, saved.is_foreign = registered, False
        stock = "" if saved.is_foreign else kind
        if stock == "InputLayer":
            saved.batch_shape = list(layer.batch_shape)
        elif type(layer).call is keras.Sequential.call or stock == "Pipeline":
            first = (
                each for each in layer._layers[:1] if isinstance(each, keras.layers.InputLayer)
            )
            saved.layers = [*map(self.describe, [*first, *layer.layers])]
            saved.batch_shape = saved.layers[0].batch_shape if saved.layers else None
        elif type(layer).call is Functional.call:
            functional(saved, layer._inputs_struct, layer._outputs_struct, self.describe)
        elif stock == "TimeDistributed":
            saved.layers = [self.describe(layer.layer)]
        else:
            self._describe_single(layer, saved)
        saved.config["trainable"] = getattr(layer, "trainable", True)
        return saved

    def _describe_single(self, layer: Any, saved: Saved) -> None:
        saved.config, saved.measure = _settings(layer), partial(self.measure, layer, saved)
        if not isinstance(layer, keras.Layer):
            arguments = layer._inbound_nodes[0].arguments
            operands = keras.tree.flatten([arguments.args, arguments.kwargs])
            variables = (each for each in operands if isinstance(each, keras.Variable))
            own = (
                each for each in variables if self._operands.setdefault(id(each), layer) is layer
            )
            saved.weights = [*map(_weight, own)]
            return
        saved.weights = [*map(_weight, layer.weights)] if layer.built else None
        if shapes := [*(layer._build_shapes_dict or {}).values()]:
            saved.batch_shape = plain(shapes if shapes[1:] else shapes[0])
        if saved.is_foreign or saved.kind == "Lambda":
            saved.trace = partial(self._trace, layer, saved)
            saved.parts = [
                Saved("", type(each).__name__, {"data_format": vars(each).get("data_format")}, None)
                for each in _in_order_made(layer)
            ]

    def measure(self, layer: Any, saved: Saved, call: SavedCall) -> list[Any]:
        """Calling a layer builds it, too."""
        # A size shows whether the layer keeps the batch, which None would hide.
        batch = next(leaves(saved.batch_shape)) or 2
        args, kwargs, _ = _symbolic(layer, call, batch)
        try:
            outputs = symbols_in(layer(*args, **kwargs))
        except Exception as error:
            raise Unread(self.witness.failure(error, f"in `{saved.name}` ({saved.kind})")) from None
        if isinstance(layer, keras.Layer):
            saved.weights = [*map(_weight, layer.weights)]
        shapes = [list(each.shape) for each in outputs]
        return [[None, *shape[1:]] if shape[:1] == [batch] else shape for shape in shapes]

    def _trace(self, layer: Any, saved: Saved, call: SavedCall) -> Saved | None:
        model = Saved(saved.name, saved.kind, {})
        try:
            if any(shape[:1] != [None] or 0 in shape for shape in self.measure(layer, saved, call)):
                message = f"`{saved.name}` changes the batch axis, or gives nothing"
                model.failure = Diagnostic("unsupported-operation", message, saved.span)
        except Unread as stop:
            model.failure = stop.why
        # What a layer does with weights of its own is not all done by symbolic calls.
        has_own = layer._trainable_variables or layer._non_trainable_variables
        if has_own and layer is not self.model and not model.failure:
            return None
        args, kwargs, inputs = _symbolic(layer, call)
        if "training" in inspect.signature(layer.call).parameters and len(args) == 1:
            kwargs.setdefault("training", False)
        try:
            return functional(model, inputs, symbols_in(layer.call(*args, **kwargs)), self.describe)
        except Exception as error:
            if not model.failure:
                return None  # it needs values, or its backend's own functions
            # Followed call by call, the error is free of Keras's words around it.
            model.failure = self.witness.failure(error, f"in `{saved.name}` ({saved.kind})")
            if (end := failed_call(error)) is None:
                raise Unread(model.failure) from None
            return functional(model, inputs, end, self.describe)

    def unused(self, done: Set[Saved]) -> list[Weight]:
        """The weights that no row has."""
        used = {id(each) for saved in done for each in getattr(saved.identity, "weights", ())}
        readers = {saved.identity for saved in done}
        used |= {key for key, reader in self._operands.items() if reader in readers}
        return [
            _weight(each) for each in getattr(self.model, "weights", ()) if id(each) not in used
        ]


def measure_recorded(saved: Saved, call: SavedCall) -> list[Any]:
    """For a call that the stand-in recorded, Keras's own layer or function is made anew."""
    # Settings that are None are left to Keras, unless None means something of its own.
    settings = {k: v for k, v in saved.config.items() if v is not None or k == "merge_mode"}
    witness = Witness(Source(saved.name))
    with witness.watching(), suppress(Exception):  # the shape then stays unknown
        if saved.module == "keras.ops":
            args = mapped(call.args, partial(_as_input, None))
            results = getattr(keras.ops, snake_case(saved.kind))(*args, **settings)
            return [list(each.shape) for each in symbols_in(results)]
        layer = getattr(keras.layers, saved.kind).from_config(settings)
        return _Reading(witness, layer).measure(layer, saved, call)
    return [None]


def _in_order_made(layer: Any) -> Iterator[Any]:
    for each in layer._layers:
        yield each
        yield from _in_order_made(each)


def _weight(variable: Any) -> Weight:
    return Weight(prod(variable.shape), str(variable.dtype), variable.trainable)


def _settings(layer: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    with suppress(Exception):  # a class of the user's need not have any
        text = json.dumps(plain(layer.get_config()), default=lambda each: type(each).__name__)
        settings = json.loads(text, object_hook=unwrapped)
    function = getattr(layer, "activation", None)
    if inspect.isfunction(function) and not is_keras_own(str(function.__module__)):
        settings["activation"] = {"class_name": "own function", "config": function.__name__}
    return settings


def _as_input(batch: int | None, x: Any) -> Any:
    return keras.Input(x.shape.axes, batch) if isinstance(x, Tensor) and x.shape else x


def _symbolic(
    layer: Any, call: SavedCall, batch: int | None = None
) -> tuple[list[Any], dict[str, Any], list[Any]]:
    """The call with an Input in place of each tensor, and those."""
    args, kwargs = mapped(list(call), partial(_as_input, batch))
    required = [
        e
        for e in inspect.signature(layer.call).parameters.values()
        if e.default is e.empty and e.kind == e.POSITIONAL_OR_KEYWORD
    ]
    if len(args) == 1 and isinstance(args[0], list) and len(required) == len(args[0]) > 1:
        args = args[0]  # the model's inputs, for `call(self, left, right)`
    return args, kwargs, symbols_in([args, kwargs])
