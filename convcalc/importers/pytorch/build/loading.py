"""From `model.py:Net`, `lab.ipynb` or `package.module:factory` to what reads its model."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import FrameType
from typing import Any

from torch import nn

from convcalc.core.spec.document import Document
from convcalc.diagnostics import Source, UsageError
from convcalc.importers import Reader
from convcalc.importers.datasets import WITHOUT_DATA
from convcalc.importers.pytorch.build.libraries import defer_the_compiler, listed_model, usual_input
from convcalc.importers.pytorch.build.meta_device import WITHOUT_WEIGHTS, MetaWeights
from convcalc.importers.pytorch.graph.values import MADE_AT
from convcalc.importers.pytorch.inputs import forward_parameters
from convcalc.importers.pytorch.modules import WROTE_STRIDE, Build, Built, new_places, unwrapped
from convcalc.importers.pytorch.reading import ModelReader
from convcalc.importers.scripts.inputs import input_clues
from convcalc.importers.scripts.places import callers
from convcalc.importers.scripts.run.patches import install
from convcalc.importers.scripts.session import Script, Session, check_arguments


def script_reader(script: Script, args: Mapping[str, Any]) -> Reader:
    """Build the model once, with `args`, and return what reads it for any input."""
    session = Session(script, new_places())
    make, name, source = _model_maker(session, args), session.name, script.source
    model = ModelReader(name, Source(source), session.places, session.call, make, args, make(args))
    usual = usual_input(script.where, name, model.built[0])

    def read(input: Any) -> Document:
        if input is None and usual is None:
            needs = model.needs_input(f"convcalc table {source} --input 3x224x224")
            needs.clues = input_clues(script.selection, name, source)
            raise needs
        return model.read(usual if input is None else input)

    return partial(session.with_data_files, read)


def _model_maker(session: Session, args: Mapping[str, Any]) -> Build:
    """Run the script's statements once, and return what makes its model for any arguments."""
    _prepare_pytorch()
    with MetaWeights(session.guard):
        named = session.call(partial(listed_model, session.script.where, session.name))
        found = named or session.find(args)

    def build(args: Mapping[str, Any]) -> Built:
        making = partial(with_arguments, found, session.name, session.options.others(args))
        with MetaWeights(session.guard):
            return session.run(making, session.building)

    return build


@cache
def _prepare_pytorch() -> None:
    """Keep weights from being loaded, and have each module remember the call that made it."""
    original, places = nn.Module.__init__, new_places()

    def init_with_place(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        if frame and "Pool" in type(module).__name__:
            vars(module)[WROTE_STRIDE] = frame.f_locals.get("stride") is not None
        while frame and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
            frame = frame.f_back
        vars(module)[MADE_AT] = places.among(callers(frame))

    nn.Module.__init__ = init_with_place  # type: ignore[method-assign, assignment]
    install({**WITHOUT_WEIGHTS, **WITHOUT_DATA})
    defer_the_compiler()


def with_arguments(found: object, name: str, args: Mapping[str, Any]) -> Built:
    """Return the model, made with those of `args` that its constructor takes, and the rest."""
    rest = dict(args)
    if callable(found) and not isinstance(found, nn.Module):
        taken = _for_constructor(found, name, args)
        found, rest = found(**taken), {key: args[key] for key in args if key not in taken}
    if not isinstance(found, nn.Module):
        raise UsageError(f"`{name}` gives a {type(found).__name__}, not a torch.nn.Module")
    return unwrapped(found, name, rest)


def _for_constructor(
    factory: Callable[..., Any], name: str, args: Mapping[str, Any]
) -> Mapping[str, Any]:
    try:
        signature = inspect.signature(factory)
    except ValueError:
        return args  # a built-in, which has no signature
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    later = forward_parameters(getattr(factory, "forward", None))
    taken = {
        key: value
        for key, value in args.items()
        if key in signature.parameters or (takes_any and key not in later)
    }
    check_arguments(factory, name, taken)
    return taken
