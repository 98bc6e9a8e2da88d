"""PyTorch, Keras and ONNX models, translated into Documents so that the engine counts them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from convcalc.diagnostics import UsageError

if TYPE_CHECKING:
    from convcalc.core.spec.document import Document

Reader = Callable[[Any], "Document"]
"""Translates a model for the input that --input gave, or for its own if that is None."""

KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow")
may_run_here: Literal["anything", "library models", "nothing"] = "nothing"
"""Only a process that is thrown away after the command may run a script, and only its first."""


class InputClue(NamedTuple):
    """A shape that a script gives its data, and the code that says so."""

    axes: tuple[int, ...]
    origin: str
    is_sure: bool = True


class NeedsInput(UsageError):
    """Asks for the input, with a proposal last, and holds what is known of it."""

    clues: Sequence[InputClue] = ()
    open_shapes: Sequence[Sequence[int | None]] = ()
    """What the first layer may take, with None for each size that it leaves open."""
