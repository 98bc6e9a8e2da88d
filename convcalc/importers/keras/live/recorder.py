"""Recording what the real Keras 2 or 3 does with a model, and leaving both as they were."""

import inspect
import random
import sys
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from functools import cache
from importlib import import_module
from itertools import takewhile
from math import prod
from operator import is_
from pathlib import Path
from traceback import walk_tb
from typing import Any

from convcalc.diagnostics import Diagnostic, Source, Span
from convcalc.importers.keras.standin.symbols import Misspellings
from convcalc.importers.keras.structure import KerasWeight, SizeUse, TrackedShape, is_keras_own
from convcalc.importers.keras.wiring import is_symbol, symbols_in
from convcalc.importers.scripts.failures import explained
from convcalc.importers.scripts.places import Place, Places, callers, is_library
from convcalc.importers.scripts.run.patches import patched

_CONTAINERS = OrderedDict, dict, list, set
_STATEFUL_CLASSES = ("Operation", "Tracker", "Layer", "TrackableDataStructure")
_LOCK = threading.RLock()
_FAILED_OUTPUT = "_convcalc_failed_output"

Replacement = tuple[Any, str, Callable[..., Any]]
"""A class or module, the name of one of its functions, and what to call in its place."""


class Keras3:
    def __init__(self, keras: Any) -> None:
        self.keras = keras

    def internal(self, module: str) -> Any:
        return import_module(f"{self.keras.__name__}.src.{module}")

    def entry_points(self) -> list[tuple[type, str]]:
        """Return the methods that make and call layers and operators."""
        operation, layer = self.keras.Operation, self.keras.layers.Layer
        return [(operation, "__init__"), (operation, "symbolic_call"), (layer, "__call__")]

    def symbol_class(self) -> Any:
        return self.keras.KerasTensor

    def global_state(self) -> Any:
        """Return the containers with this thread's name counters and scopes."""
        return vars(self.internal("backend.common.global_state").GLOBAL_STATE_TRACKER)

    def replacements(self) -> list[Replacement]:
        """A StatelessScope refuses a variable that is given a value, so that gets an initializer."""
        variables = self.internal("backend.common.variables")
        variable = getattr(variables, "Variable", None) or variables.KerasVariable  # until 3.6
        original = variable.__init__

        def init(made: Any, initializer: Any, shape: Any = None, *args: Any, **kwargs: Any) -> None:
            if not (callable(initializer) or isinstance(initializer, str)):
                value = self.keras.ops.convert_to_tensor(initializer)
                initializer, shape = lambda *_, **__: value, tuple(value.shape)
            original(made, initializer, shape, *args, **kwargs)

        return [(variable, "__init__", init)]

    def without_values(self) -> AbstractContextManager[Any]:
        """Return a context in which new weights get no values. It may change `global_state`."""
        self.keras.config.disable_traceback_filtering()  # it puts escape codes into errors
        return self.keras.StatelessScope(initialize_variables=False)  # type: ignore[no-any-return]

    def add_node(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Record a call without making it, and return its output."""
        self.internal("ops.node").Node(operation, args, kwargs, end := self.keras.KerasTensor(()))
        return end

    def inputs_and_outputs(self, model: Any) -> tuple[Any, Any]:
        return model._inputs_struct, model._outputs_struct

    def build_shape(self, layer: Any) -> Any:
        """Return the batch shape, or the shapes, that the layer was built for."""
        shapes = [*(layer._build_shapes_dict or {}).values()]
        return shapes if shapes[1:] else next(iter(shapes), getattr(layer, "batch_shape", None))

    def has_own_weights(self, layer: Any) -> bool:
        return bool(layer._trainable_variables or layer._non_trainable_variables)

    def weights(self, layer: Any) -> dict[int, KerasWeight]:
        """Return the layer's weights, by the ids of their variables."""
        return {id(w): KerasWeight(prod(w.shape), str(w.dtype), w.trainable) for w in layer.weights}


class Keras2(Keras3):
    def internal(self, module: str) -> Any:
        package = self.keras.layers.Layer.__module__.removesuffix(".engine.base_layer")
        return import_module(f"{package}.{module}")

    def entry_points(self) -> list[tuple[type, str]]:
        return [(self.keras.layers.Layer, "__init__"), (self.keras.layers.Layer, "__call__")]

    def symbol_class(self) -> Any:
        return self.internal("engine.keras_tensor").KerasTensor

    def global_state(self) -> Any:
        backend = self.internal("backend")
        seeds = vars(backend._SEED_GENERATOR)
        return backend.get_default_graph_uid_map(), backend.OBSERVED_NAMES, seeds

    def replacements(self) -> list[Replacement]:
        return []

    def without_values(self) -> AbstractContextManager[Any]:
        """Keras 2 cannot put values off. They are drawn from a copy of its generator of seeds."""
        seeds = self.internal("backend")._SEED_GENERATOR
        seeds.generator = copy(getattr(seeds, "generator", None))
        return nullcontext()

    def add_node(self, operation: Any, args: Any, kwargs: Any) -> Any:
        self.internal("engine.node").Node(operation, args, kwargs, end := self.keras.Input(()))
        return end

    def inputs_and_outputs(self, model: Any) -> tuple[Any, Any]:
        return model._nested_inputs, model._nested_outputs

    def build_shape(self, layer: Any) -> Any:
        return getattr(layer, "_batch_input_shape", None) or layer._build_input_shape

    def has_own_weights(self, layer: Any) -> bool:
        return bool(layer._trainable_weights or layer._non_trainable_weights)

    def weights(self, layer: Any) -> dict[int, KerasWeight]:
        if not layer.built:  # a model then refuses to list them
            return {}
        # Freezing a layer does not mark its variables.
        trained = {*map(id, layer.trainable_weights)}
        return {
            id(w): KerasWeight(prod(w.shape), w.dtype.name, id(w) in trained) for w in layer.weights
        }


@contextmanager
def isolated(objects: Iterable[Any], replacements: Iterable[Replacement]) -> Iterator[None]:
    """Undo whatever the block does to `objects`, and replace some functions within it.

    Threads take turns at this. Other threads keep the real functions, their warnings and
    Python's random state.
    """
    with _LOCK:
        snapshot = [(each, kind, kind(each), _content(each)) for each, kind in _containers(objects)]
        replacements = [*replacements, *_private_random(), (warnings, "warn", lambda *_, **__: 0)]
        originals = [(owner, name, vars(owner)[name]) for owner, name, _ in replacements]
        # A module that is imported meanwhile may keep a replacement, so `undo` empties this.
        threads = {threading.get_ident()}

        def undo() -> None:
            threads.clear()
            for owner, name, original in originals:
                setattr(owner, name, original)
            for each in snapshot:
                _restore(*each)

        try:
            for owner, name, replacement in replacements:
                setattr(owner, name, _by_thread(threads, replacement, vars(owner)[name]))
            yield
        finally:
            try:
                undo()
            except KeyboardInterrupt:
                undo()
                raise


def _by_thread(threads: set[int], ours: Callable[..., Any], original: Callable[..., Any]) -> Any:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (ours if threading.get_ident() in threads else original)(*args, **kwargs)

    if inspect.isfunction(original):  # Keras looks at the parameters of its methods
        vars(dispatch)["__signature__"] = inspect.signature(original)
    return dispatch


def _private_random() -> list[Replacement]:
    """Send draws from `random` to a copy of its generator, as Keras seeds initializers from it."""
    copy = random.Random()
    copy.setstate(random.getstate())
    return [(random, name, getattr(copy, name)) for name in random.__all__ if hasattr(copy, name)]


@cache
def _holds_state(kind: type) -> bool:
    """Tell whether a class is a layer, a tracker of a layer's parts, or a PyTorch module."""
    bases = (each.__name__ for each in kind.__mro__ if is_keras_own(each.__module__))
    return hasattr(kind, "named_parameters") or any(name in _STATEFUL_CLASSES for name in bases)


def _containers(objects: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each container that layers hold, their attributes included, with its built-in type."""
    pending, seen = list(objects), set()
    while pending:
        each = pending.pop()
        if isinstance(each, tuple):
            pending += each
        elif id(each) not in seen:
            seen.add(id(each))
            kind: type = type(each)
            if builtin := next((base for base in _CONTAINERS if issubclass(kind, base)), None):
                yield each, builtin
                pending += _content(each)
            if _holds_state(kind):
                # Keras 2 puts a proxy around a dict.
                pending.append(each.__wrapped__ if kind.__name__ == "_DictWrapper" else vars(each))


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _restore(container: Any, builtin: Any, copy: Any, before: list[Any]) -> None:
    """Use the built-in type's methods, since Keras's own would track what they are given.

    The container is never emptied on the way, as another thread may be using the model.
    """
    now = _content(container)
    if len(now) == len(before) and all(map(is_, now, before)):
        return
    if builtin is list:
        list.__setitem__(container, slice(None), copy)
        return
    for key in [key for key in container if key not in copy]:
        (set.remove if builtin is set else builtin.__delitem__)(container, key)
    builtin.update(container, copy)


def failed_call(error: object) -> Any:
    """Return the output of the call on symbolic tensors that raised `error`, or None."""
    return getattr(error, _FAILED_OUTPUT, None)


def _place_before_autograph(error: BaseException) -> Place | None:
    """Return the place in the user's own `call`, of which Keras 2 runs a rewritten copy."""
    origins: dict[tuple[str, int], Any] = {}
    place = None
    for frame, line in walk_tb(error.__traceback__):
        origins |= getattr(frame.f_locals.get("converted_f"), "ag_source_map", {})
        if origin := origins.get((frame.f_code.co_filename, line)):
            place = Place(origin.loc.filename, origin.loc.lineno)
    return place


class Recorder:
    def __init__(self, source: Source, keras: Any) -> None:
        self.source = source
        self.version = Keras3(keras) if hasattr(keras, "Operation") else Keras2(keras)
        self.places = Places(folder := Path(keras.__file__).parent, folder.with_name("tensorflow"))
        self.size_uses: dict[Any, list[SizeUse]] = defaultdict(list)
        self.misspellings = Misspellings(self.places)
        self._made_at: dict[Any, Place | None] = {}

    @contextmanager
    def recording(self, *models: Any) -> Iterator[None]:
        """Record the layers that the block makes and calls, and leave `models` as they were."""
        version = self.version
        replacements = version.replacements()
        for owner, name in version.entry_points():
            replacements.append((owner, name, self._recorded(name, vars(owner)[name])))
        with isolated([*models, version.global_state()], replacements), version.without_values():
            yield

    def _recorded(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def recorded_method(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
            if operation not in self._made_at:
                self._made_at[operation] = self.places.here()
            try:
                return method(operation, *args, **kwargs)
            except Exception as error:
                if name != "__init__" and symbols_in([args, kwargs]):
                    setattr(error, _FAILED_OUTPUT, self.version.add_node(operation, args, kwargs))
                raise

        return recorded_method

    @contextmanager
    def tracking_sizes(self) -> Iterator[None]:
        """Record the shapes that a script reads while it builds its model.

        Those read within a layer's `call` are left out, as that is followed anew for each input.
        """
        symbol = self.version.symbol_class()
        # In Keras 3.0, `shape` is a plain attribute.
        original: Any = vars(symbol).get("shape") or property(lambda x: vars(x)["shape"])

        def set_shape(x: Any, value: Any) -> None:
            vars(x)["shape"] = value

        def shape(x: Any) -> Any:
            calls = (code for code, _ in callers(sys._getframe(1)))
            if not is_symbol(x):
                return original.fget(x)
            in_keras = [*takewhile(lambda code: is_library(code.co_filename), calls)]
            if in_keras and in_keras[-1].co_name not in ("input_shape", "output_shape"):
                return original.fget(x)
            if any(code.co_name == "recorded_method" for code in calls):
                return original.fget(x)
            layer, _, position = x._keras_history
            sizes, span = TrackedShape(original.fget(x)), self.places.span(self.places.here())
            self.size_uses[layer].append(SizeUse(position, sizes, span))
            return sizes

        with patched(symbol, "shape", property(shape, set_shape)):
            yield

    def failure(self, error: BaseException, doing: str) -> Diagnostic:
        place = None if isinstance(error, Exception) else _place_before_autograph(error)
        [found] = explained(error, doing, self.places, self.source, place).diagnostics
        return found

    def span_of(self, layer: Any) -> Span | None:
        return self.places.span(self._made_at.get(layer))
