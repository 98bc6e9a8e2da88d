"""Why a file or a node cannot be translated. Each message goes on from its subject's name."""

from collections.abc import Sequence


class Malformed(ValueError):
    """It breaks ONNX's rules."""


class TooLarge(Exception):
    """It is past one of convcalc's limits."""


class Unsupported(Exception):
    """It is valid, but no layer does exactly that. `shape` is its output's, if that is known."""

    def __init__(self, shape: Sequence[int] | None = None) -> None:
        self.shape = shape


class Unfollowable(Exception):
    """It is valid, but one sample's shape after it cannot be known."""


class NoBatch(Exception):
    """The first axis of the input does not count samples: a node works along it."""
