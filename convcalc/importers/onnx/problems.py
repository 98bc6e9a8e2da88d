"""Why a file or a node cannot be translated. Each message goes on from its subject's name."""


class Malformed(ValueError):
    """It breaks ONNX's rules."""


class TooLarge(Exception):
    """It is past one of convcalc's limits."""


class Unsupported(Exception):
    """It is valid, but no layer does that. The message, if any, says which use of it."""


class Broken(Exception):
    """The last row cannot take its input. The engine says why; later shapes are unknown."""
