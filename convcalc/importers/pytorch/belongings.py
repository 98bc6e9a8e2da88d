"""What a model holds beside its layers, which its `forward` or its hooks may change."""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from functools import lru_cache, partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from convcalc.importers.scripts.places import is_library

CONTAINERS = (dict, list, set, deque)
_PLAIN = {int, float, bool, str, bytes, type(None)}
_STATELESS_BASES = ("builtins", "abc", "typing")


def reached_from(attributes: list[Any]) -> list[Any]:
    """However deeply it is nested. A library's object is not entered: other threads may be using
    it, as they do a logger or a data loader."""
    found: dict[int, Any] = {}
    for held in attributes:
        if type(held) not in _PLAIN and id(held) not in found:
            found[id(held)] = held
            attributes += _parts(held)
    return list(found.values())


def items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def slots(held: Any) -> list[str]:
    """The attributes that are in no `__dict__`."""
    kind: type = type(held)
    if kind is CellType:
        return ["cell_contents"]
    if not hasattr(kind, "__slots__") or not _is_users(kind):
        return []
    members = (each for base in kind.__mro__[:-1] for each in vars(base).values())
    return [each.__name__ for each in members if isinstance(each, MemberDescriptorType)]


def slot_values(held: Any) -> dict[str, Any]:
    values = {}
    for name in slots(held):
        try:
            values[name] = getattr(held, name)
        except (AttributeError, ValueError):  # an empty slot or cell
            continue
    return values


def globals_of(function: FunctionType) -> dict[str, Any]:
    """Those that a function of the user's names, as a hook does the dict that it fills."""
    code, scope = function.__code__, function.__globals__
    names = () if is_library(code.co_filename) else code.co_names
    return {name: scope[name] for name in names if name in scope}


def _parts(held: Any) -> Iterable[Any]:
    kind: Any = type(held)
    if issubclass(kind, (*CONTAINERS, tuple)):
        return [*items(held)]
    if kind is MethodType:
        return held.__self__, held.__func__
    if kind is partial:
        return held.func, held.args, held.keywords
    if kind is FunctionType and not is_library(held.__code__.co_filename):
        return held.__closure__, held.__defaults__, *globals_of(held).values()
    if kind in (SimpleNamespace, Namespace, CellType) or _is_users(kind):
        return vars(held) if kind.__dictoffset__ else None, *slot_values(held).values()
    return ()


@lru_cache
def _is_users(kind: type) -> bool:
    """Whether the user wrote the class and its bases."""
    modules = {str(base.__module__) for base in kind.__mro__}.difference(_STATELESS_BASES)
    return bool(modules) and not any(
        name.partition(".")[0] in sys.stdlib_module_names
        or is_library(getattr(sys.modules.get(name), "__file__", None) or "")
        for name in modules
    )
