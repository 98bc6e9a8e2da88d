"""Watching Keras while it builds or calls layers, and leaving it as it was."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from convcalc.diagnostics import Diagnostic, Source, Span
from convcalc.importers.keras.asked import Asked, Sizes
from convcalc.importers.keras.restoring import restored
from convcalc.importers.keras.versions import version_of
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

    def __init__(self, source: Source, keras: Any) -> None:
        self.source, self.version = source, version_of(keras)
        self.places = Places(folder := Path(keras.__file__).parent, folder.with_name("tensorflow"))
        self.asked: dict[Any, list[Asked]] = defaultdict(list)
        self._made: dict[Any, Place | None] = {}

    @contextmanager
    def watching(self, *models: Any) -> Iterator[None]:
        """No weight gets its values meanwhile, and `models` are left as they were."""
        with ExitStack() as stack:
            stack.enter_context(restored(self.version, models))
            for owner, name in self.version.entrances():
                stack.enter_context(patched(owner, name, self._watched(getattr(owner, name))))
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(self.version.without_values())
            yield

    def _watched(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def watched(operation: Any, /, *args: Any, **kwargs: Any) -> Any:
            if operation not in self._made:
                self._made[operation] = self.places.here()
            try:
                return method(operation, *args, **kwargs)
            except Exception as error:
                if method.__name__ != "__init__" and symbols_in([args, kwargs]):
                    setattr(error, _END, self.version.note_call(operation, args, kwargs))
                raise

        return watched

    @contextmanager
    def noting_shapes(self) -> Iterator[None]:
        """Those that the user's code asks for. A layer's own `call` is followed anew for each input."""
        with restored(self.version, ()):
            symbol = type(self.version.keras.Input((1,)))
        own = vars(symbol)["shape"].fget

        def shape(x: Any) -> Any:
            calls = (code for code, _ in callers(sys._getframe(1)))
            if not is_symbol(x):
                return own(x)
            in_keras = [*takewhile(lambda code: is_library(code.co_filename), calls)]
            if in_keras and in_keras[-1].co_name not in ("input_shape", "output_shape"):
                return own(x)
            if any(code.co_name == "watched" for code in calls):
                return own(x)
            layer, _, position = x._keras_history
            span = self.places.span(self.places.here())
            self.asked[layer].append(Asked(position, sizes := Sizes(own(x)), span))
            return sizes

        with patched(symbol, "shape", property(shape)):
            yield

    def failure(self, error: BaseException, doing: str) -> Diagnostic:
        [found] = explained(error, doing, self.places, self.source).diagnostics
        return found

    def span_of(self, layer: Any) -> Span | None:
        return self.places.span(self._made.get(layer))
