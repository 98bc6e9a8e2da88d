"""Shapes and parameters of convolutional networks, exactly."""

from typing import TYPE_CHECKING, Any

from convcalc.diagnostics import Diagnostic, Fix, SpecError, UsageError

if TYPE_CHECKING:
    from convcalc.api import analyze, load
    from convcalc.cli.in_python import summary

__version__ = "0.2.0"
__all__ = ["Diagnostic", "Fix", "SpecError", "UsageError", "analyze", "load", "summary"]


def __getattr__(name: str) -> Any:
    # On demand, so that `convcalc --help` does not pay for the layers.
    if name in ("analyze", "load"):
        from convcalc import api

        return getattr(api, name)
    if name == "summary":
        from convcalc.cli import in_python

        return in_python.summary
    raise AttributeError(f"module 'convcalc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
