"""Watching Keras 3 while it builds or calls layers, and leaving it as it was."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import keras
from keras.src.backend.common.variables import Variable
from keras.src.ops.node import Node

from convcalc.diagnostics import Diagnostic, Source, Span
from convcalc.importers.keras.asked import Asked, Sizes
from convcalc.importers.keras.restoring import restored
from convcalc.importers.keras.wiring import is_symbol, symbols_in
from convcalc.importers.scripts.failures import explained
from convcalc.importers.scripts.patching import patched
from convcalc.importers.scripts.places import Place, Places, callers, is_library

_END = "_convcalc_end"


def failed_call(error: object) -> Any:
    """The output of the call on symbolic tensors that raised this, or None if none did."""
    return getattr(error, _END, None)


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
            if not is_symbol(x):
                return x._shape
            in_keras = [*takewhile(lambda code: is_library(code.co_filename), calls)]
            if in_keras and in_keras[-1].co_name not in ("input_shape", "output_shape"):
                return x._shape
            if any(code.co_name == "watched" for code in calls):
                return x._shape
            layer, _, position = x._keras_history
            span = self.places.span(self.places.here())
            self.asked[layer].append(Asked(position, sizes := Sizes(x._shape), span))
            return sizes

        with patched(keras.KerasTensor, "shape", property(shape)):
            yield

    def failure(self, error: BaseException, doing: str) -> Diagnostic:
        [found] = explained(error, doing, self.places, self.source).diagnostics
        return found

    def span_of(self, layer: Any) -> Span | None:
        return self.places.span(self._made.get(layer))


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
