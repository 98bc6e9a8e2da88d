"""PyTorch models: the user's `forward` is run on stand-ins, and each operation becomes a layer."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from convcalc.diagnostics import UsageError, missing_extra
from convcalc.spec.document import Document


def pytorch_reader(source: str, input: Any, args: Mapping[str, Any]) -> Callable[[Any], Document]:
    """Builds the model once, with `args`. What it returns reads the model for any input."""
    if input is None:
        raise UsageError(
            "a PyTorch model does not know its input: give one sample's shape, channels first, "
            f"as in `convcalc table {source} --input 3x224x224`"
        )
    if not find_spec("torch"):
        raise missing_extra("pytorch", "reading a PyTorch model")
    from convcalc.importers.pytorch.loading import load_model, open_session
    from convcalc.importers.pytorch.reading import read_model

    session = open_session(source)
    return partial(read_model, load_model(session, args), session)
