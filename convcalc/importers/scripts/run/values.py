"""The value of a line that did not run, and questions about a script's other values."""

import gc
from functools import cache
from numbers import Number
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

from convcalc.importers import KERAS_PACKAGES
from convcalc.importers.scripts.failures import FailedStatement

_LAYER_CLASSES = {"torch.Module", *(f"{each}.Layer" for each in ("convcalc", *KERAS_PACKAGES))}
_CONSTANTS = Number | str | bytes | PurePath | CodeType | FrameType | FunctionType | None


class Unknown:
    """What a line would have given. It may be passed around, but any use raises its `failure`."""

    def __init__(self, failure: FailedStatement, *sources: Any) -> None:
        self.failure, self.may_be_layer = failure, any(map(is_layer, sources))
        self.sources: list[Any] = [e for e in sources if not isinstance(e, _CONSTANTS | Unknown)]
        """It may be one of these objects, or a part of one."""
        for other in (each for each in sources if type(each) is Unknown):
            self.sources = [*{id(each): each for each in self.sources + other.sources}.values()]
            self.may_be_layer |= other.may_be_layer

    def fail(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.failure.with_traceback(None)

    def __deepcopy__(self, memo: Any) -> "Unknown":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else self.failure.with_traceback(None)

    __bool__ = __index__ = __int__ = __float__ = __len__ = __iter__ = __getitem__ = fail
    __call__ = __str__ = __repr__ = __eq__ = __lt__ = __gt__ = fail
    __hash__ = object.__hash__


@cache
def _base_names(kind: type) -> set[str]:
    """Return names such as `torch.Module`, so that no framework is imported to tell a class."""
    return {f"{each.__module__.partition('.')[0]}.{each.__name__}" for each in kind.__mro__}


def is_layer(value: Any) -> bool:
    return not _LAYER_CLASSES.isdisjoint(_base_names(value.__class__))


def is_pytorch(value: Any) -> bool:
    return _LAYER_CLASSES.intersection(_base_names(value.__class__)) == {"torch.Module"}


def is_weight(value: Any) -> bool:
    return "torch.Parameter" in _base_names(value.__class__)


def layers_in(layer: Any) -> list[Any]:
    """Return a layer and all the layers within it."""
    if is_pytorch(layer):
        return [*layer.modules()]
    for each in (found := [layer]):
        found += (part for part in getattr(each, "layers", ()) if part not in found)
    return found


def reachable(root: Any) -> list[Any]:
    """Return the objects that could be changed through one. A layer stands for its parts too."""
    found: dict[int, Any] = {}
    for each in (pending := [root]):
        if type(each) is Unknown:
            pending += each.sources
        elif id(each) not in found and not isinstance(each, _CONSTANTS):
            found[id(each)] = each
            is_whole = is_layer(each) or is_weight(each)
            parts = () if is_whole else gc.get_referents(each)
            pending += (part for part in parts if not isinstance(part, type | ModuleType))
    return [each for each in found.values() if type(each).__name__ not in ("tuple", "device")]
