"""A table with an entry for each kind of layer, for the knowledge that stays outside `layers/`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from convcalc.layers.base import Layer

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class ByLayer(Generic[R]):
    """Its entries are functions that return R. One for a class serves its subclasses too."""

    def __init__(self, start: "ByLayer[R] | None" = None) -> None:
        self._entries: dict[type[Layer], Callable[..., R]] = dict(start._entries) if start else {}

    def of(self, *classes: type[Layer]) -> Callable[[F], F]:
        def enter(function: F) -> F:
            self._entries.update(dict.fromkeys(classes, function))
            return function

        return enter

    def __contains__(self, kind: type[Layer]) -> bool:
        return any(each in self._entries for each in kind.__mro__)

    def __getitem__(self, layer: Layer) -> Callable[..., R]:
        for kind in type(layer).__mro__:
            if kind in self._entries:
                return self._entries[kind]
        raise LookupError(f"the table has no entry for {layer.type}")
