"""Shapes and parameters of convolutional networks, exactly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

from convcalc.diagnostics import Diagnostic, Fix, SpecError, UsageError

if TYPE_CHECKING:
    from convcalc.api import analyze, load
    from convcalc.interactive import summary

__version__ = "0.3.0"
__all__ = ["Diagnostic", "Fix", "SpecError", "UsageError", "analyze", "load", "summary"]


@contextmanager
def _without_collecting() -> Iterator[bool]:
    """Pause garbage collection, which with a framework loaded takes as long as the whole call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield was_enabled
    finally:
        if was_enabled:
            gc.enable()


def __getattr__(name: str) -> Any:
    # On demand, so that `convcalc --help` does not pay for the layers.
    if name not in ("analyze", "load", "summary"):
        raise AttributeError(f"module 'convcalc' has no attribute {name!r}")
    with _without_collecting() as was_collecting:
        module = import_module("convcalc.interactive" if name == "summary" else "convcalc.api")
        if was_collecting:  # otherwise a later call would have to go through all the new objects
            gc.collect(1)
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
