"""From `model.py:Net`, `lab.ipynb` or `package.module:factory` to the live model."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from convcalc.diagnostics import Source, UsageError
from convcalc.importers.pytorch.meta_device import without_weights
from convcalc.importers.scripts.failures import FAILURES, explained
from convcalc.importers.scripts.patching import patched
from convcalc.importers.scripts.places import Place, Places, callers, is_library
from convcalc.importers.scripts.session import Framework, Session

_MADE_AT = "_convcalc_made_at"
_MODELS = (
    r"^torch\.nn\.(\w+\.)*(Sequential|Transformer\w*)$|^torch\.hub\.load$|^timm\.(\w+\.)*create_model$"
    r"|^torchvision\.models\.(?!.*(Ownership|Predictor|Generator))|Model\w*\.from_(pretrained|config)$"
)
_LAYERS = r"^torch\.nn\.(\w+\.)*(?!Parameter|Buffer|Module[LD])[A-Z]\w*$|^torch\.compile$|LightningModule$"


def made_at(module: nn.Module) -> Place | None:
    return vars(module).get(_MADE_AT)


def is_stock(module: nn.Module) -> bool:
    """Whether its `forward` is a library's, so that the user's only line is where it was made."""
    code = getattr(module.forward, "__code__", None)
    return code is None or is_library(code.co_filename)


def open_session(source: str) -> Session:
    places = Places(Path(torch.__file__).parent)
    framework = Framework(
        "torch",
        re.compile(f"{_LAYERS}|{_MODELS}"),
        re.compile(_MODELS),
        lambda value: isinstance(value, nn.Module | nn.Parameter),
        partial(_building, places),
    )
    return Session(source, framework, places)


def load_model(session: Session, args: Mapping[str, Any]) -> nn.Module:
    """The model, in evaluation mode."""
    found = session.find()
    try:
        return session.call(lambda: _built(found, session.name, args))
    except UsageError:
        raise
    except FAILURES as error:
        doing = f"while building {session.name}"
        raise explained(error, doing, session.places, Source(session.source)) from None


@contextmanager
def _building(places: Places) -> Iterator[None]:
    """Each module remembers the call that constructed it."""
    original = nn.Module.__init__

    def noting(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
            frame = frame.f_back
        vars(module)[_MADE_AT] = places.among(callers(frame))

    with patched(nn.Module, "__init__", noting), without_weights():
        yield


def _built(found: object, name: str, args: Mapping[str, Any]) -> nn.Module:
    if isinstance(found, nn.Module):
        if args:
            raise UsageError(f"`{name}` is already built, so it takes no --arg")
    elif callable(found):
        _check_arguments(found, name, args)
        found = found(**args)
    if not isinstance(found, nn.Module):
        raise UsageError(f"`{name}` gives a {type(found).__name__}, not a torch.nn.Module")
    # torch.compile and DataParallel only wrap the model.
    while type(found).__name__ in ("OptimizedModule", "DataParallel"):
        found = next(found.children())
    found.eval()
    return found


def _check_arguments(factory: Callable[..., Any], name: str, args: Mapping[str, Any]) -> None:
    try:
        inspect.signature(factory).bind(**args)
    except ValueError:
        return  # a built-in, which has no signature
    except TypeError as error:
        raise UsageError(
            f"cannot call `{name}`: {error}; arguments are given as --arg NAME=VALUE"
        ) from None
