"""The table of translations from PyTorch's functions to layers.

A translation takes the graph, and then the function's arguments under PyTorch's names. A call with
an argument that it does not know therefore becomes a `custom` row. A repeated call is translated
only once, so a translation that reads an earlier row must follow `Graph.looks_into`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from convcalc.importers import operations

Translation = Callable[..., Any]
T = TypeVar("T", bound=Translation)

TRANSLATIONS: dict[str, Translation] = {}
# PyTorch's `exponential_` draws random numbers, unlike the activation of that name.
FUNCTIONS = [name for name in operations.FUNCTIONS if name != "exponential"]
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "ord": "p", "train": "training"}
# These choose no layer. The tracer sees what they do in the call's name, target and result.
_IGNORED = {"inplace", "return_indices", "dtype", "_stacklevel"}


def translates(names: str, **settings: Any) -> Callable[[T], T]:
    """Register a translation for `names`. A `#` stands for 1d, 2d and 3d, and sets `dims`."""

    def register(translation: T) -> T:
        for name in names.split():
            for dims in (1, 2, 3) if "#" in name else (0,):
                given = {**settings, "dims": dims} if dims else settings
                TRANSLATIONS[name.replace("#", f"{dims}d")] = partial(translation, **given)
        return translation

    return register


def translation_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of a call that its translation takes, each under its usual name."""
    return {
        _SYNONYMS.get(key, key): value
        for key, value in kwargs.items()
        if key not in _IGNORED and (value is not None or key not in ("out", "rounding_mode"))
    }


def unpacked(arguments: tuple[Any, ...]) -> list[Any]:
    """Return the numbers of `f(1, 2)` or of `f((1, 2))`."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], list | tuple)
    return list(arguments[0] if is_packed else arguments)


def per_axis(value: Any, dims: int) -> list[Any]:
    values = unpacked((value,))
    return values * dims if len(values) == 1 else values


def compact(value: Any) -> Any:
    """Return one number if every axis has the same, and a list otherwise."""
    if not isinstance(value, list | tuple):
        return value
    return value[0] if len(set(value)) == 1 else list(value)
