"""Shapes and parameters of convolutional networks, exactly."""

from typing import TYPE_CHECKING, Any

from convcalc.diagnostics import Diagnostic, Fix, SpecError, UsageError

if TYPE_CHECKING:
    from convcalc.api import analyze, load

__version__ = "0.2.0"
__all__ = ["Diagnostic", "Fix", "SpecError", "UsageError", "analyze", "load"]


def __getattr__(name: str) -> Any:
    # On demand, so that `convcalc --help` does not pay for the layers.
    if name in ("analyze", "load"):
        from convcalc import api

        return getattr(api, name)
    raise AttributeError(f"module 'convcalc' has no attribute {name!r}")
