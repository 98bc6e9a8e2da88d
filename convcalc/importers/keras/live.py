"""Live models of Keras 3. Layers that convcalc knows are read from their settings. Of the others,
`call` is followed on symbolic tensors, and Keras itself gives the shapes of what remains."""

import inspect
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import keras
from keras.src.backend.common.variables import Variable
from keras.src.models import Functional
from keras.src.ops.node import Node

from convcalc.diagnostics import Diagnostic, Source, Span
from convcalc.importers.builder import Tensor
from convcalc.importers.keras.asked import Asked, Sizes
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
from convcalc.importers.keras.restoring import restored
from convcalc.importers.keras.site import Unread
from convcalc.importers.keras.translation import translate
from convcalc.importers.keras.wiring import functional, is_symbol, plain, sources_of, symbols_in
from convcalc.importers.scripts.failures import explained
from convcalc.importers.scripts.patching import patched
from convcalc.importers.scripts.places import Place, Places, callers, is_library
from convcalc.spec.document import Document

_END = "_convcalc_end"


class Witness:
    """Sees where layers are made or first called, and which call an exception comes from."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.places = Places(Path(keras.__file__).parent)
        self.asked: dict[Any, list[Asked]] = defaultdict(list)
        self._made: dict[Any, Place | None] = {}

    @contextmanager
    def watching(self, *models: Any) -> Iterator[None]:
        """No weight gets its values meanwhile, and `models` are left as they were."""
        with ExitStack() as stack:
            stack.enter_context(restored(models))
            keras.config.disable_traceback_filtering()  # which puts escape codes into errors
            for owner, name in (
                (keras.Operation, "__init__"),
                (keras.Operation, "symbolic_call"),
                (keras.Layer, "__call__"),
            ):
                stack.enter_context(patched(owner, name, self._watched(getattr(owner, name))))
            stack.enter_context(patched(Variable, "__init__", _deferred(Variable.__init__)))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(keras.StatelessScope(initialize_variables=False))
            yield

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def watched(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
            if operation not in self._made:
                self._made[operation] = self.places.here()
            try:
                return method(operation, *args, **kwargs)
            except Exception as error:
                if method.__name__ != "__init__" and symbols_in([args, kwargs]):
                    setattr(error, _END, end := keras.KerasTensor(()))
                    Node(operation, args, kwargs, end)  # the failed call ends the graph
                raise

        return watched

    @contextmanager
    def noting_shapes(self) -> Iterator[None]:
        """Those that the user's code asks for. A layer's own `call` is followed anew for each input."""

        def shape(x: Any) -> Any:
            calls = (code for code, _ in callers(sys._getframe(1)))
            if not is_symbol(x) or is_library(next(calls).co_filename):
                return x._shape
            if any(code.co_name == "watched" for code in calls):
                return x._shape
            layer, _, position = x._keras_history
            span = self.places.span(self.places.here())
            self.asked[layer].append(Asked(position, sizes := Sizes(x._shape), span))
            return sizes

        with patched(keras.KerasTensor, "shape", property(shape)):
            yield

    def read(self, model: Any, name: str, input: Any, stated: Mapping[str, Any]) -> Document:
        """`model` may also be the exception that cut its building short."""
        with self.watching(model):
            reading = _Reading(self, model)
            if isinstance(model, BaseException):
                saved = Saved(name, "Functional", {})
                saved.failure = self.failure(model, f"while building {name}")
                end = getattr(model, _END)
                functional(saved, sources_of(end), end, reading.describe)
            else:
                saved = reading.describe(model)
            saved.name = name
            return translate(
                Config(saved, False, "Keras", reading.unused), self.source, input, stated
            )

    def failure(self, error: BaseException, doing: str) -> Diagnostic:
        [found] = explained(error, doing, self.places, self.source).diagnostics
        return found

    def span_of(self, layer: Any) -> Span | None:
        return self.places.span(self._made.get(layer))

    def saw_fail(self, error: object) -> bool:
        """Whether the error came from a call on symbolic tensors."""
        return hasattr(error, _END)


def _deferred(make: Callable[..., None]) -> Callable[..., None]:
    """A StatelessScope refuses a variable that is given its value, and not an initializer."""

    def making(
        variable: Any, initializer: Any, shape: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if not (callable(initializer) or isinstance(initializer, str)):
            value = keras.ops.convert_to_tensor(initializer)
            initializer, shape = lambda *_, **__: value, tuple(value.shape)
        make(variable, initializer, shape, *args, **kwargs)

    return making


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
            if not self.witness.saw_fail(error):
                raise Unread(model.failure) from None
            return functional(model, inputs, getattr(error, _END), self.describe)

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
