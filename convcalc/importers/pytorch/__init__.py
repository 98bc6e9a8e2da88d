"""PyTorch models: the user's `forward` is run on stand-ins, and each operation becomes a layer."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from convcalc.diagnostics import UsageError, missing_extra
from convcalc.spec.document import Document


def read_pytorch(source: str, input: Any, args: Mapping[str, Any]) -> Document:
    """`source` is `model.py:Net` or `package.module:factory`; `args` go to what it names."""
    if input is None:
        raise UsageError(
            "a PyTorch model does not know its input: give one sample's shape, channels first, "
            f"as in `convcalc table {source} --input 3x224x224`"
        )
    if not find_spec("torch"):
        raise missing_extra("pytorch", "reading a PyTorch model")
    from convcalc.importers.pytorch.reading import read_model

    return read_model(source, input, args)
