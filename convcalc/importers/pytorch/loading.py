"""From `model.py:Net` or `package.module:factory` to the model."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from torch import nn

from convcalc.diagnostics import Source, UsageError
from convcalc.importers.pytorch.failures import FAILURES, explained
from convcalc.importers.pytorch.places import Place, Places, callers
from convcalc.importers.pytorch.weightless import Download, patched, sheltered
from convcalc.wording import listed, nearest

_MADE_AT = "_convcalc_made_at"


def made_at(module: nn.Module) -> Place | None:
    return vars(module).get(_MADE_AT)


@contextmanager
def importable(source: str) -> Iterator[None]:
    """Lets the model import its neighbours, and forgets them afterwards, as they may be edited."""
    where = source.rpartition(":")[0]
    folders = [Path.cwd()]
    if where.endswith(".py"):
        if not Path(where).is_file():
            raise UsageError(f"there is no file {where}")
        path = Path(where).resolve()
        folders = [path.parent, _package_root(path), *folders]
    known = set(sys.modules)
    invalidate_caches()
    with patched(sys, "path", [*map(str, folders), *sys.path]), chdir(Path.cwd()):
        try:
            yield
        finally:
            for name in sys.modules.keys() - known:
                top = name.partition(".")[0]
                file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
                homes = tuple(
                    f"{folder / top}{end}" for folder in folders for end in (os.sep, ".py")
                )
                if top not in known and file.startswith(homes):
                    del sys.modules[name]


def _package_root(path: Path) -> Path:
    return next(
        (folder for folder in path.parents if not (folder / "__init__.py").exists()), path.parent
    )


def load_model(
    source: str, args: Mapping[str, Any], places: Places, *, on_meta: bool = True
) -> tuple[nn.Module, bool]:
    """The model in evaluation mode, and whether its weights are on the meta device."""
    where, _, name = source.rpartition(":")
    doing = f"while importing {where}"
    had_timm = "timm" in sys.modules
    try:
        with _noting_places(places):
            with sheltered(on_meta=on_meta):
                found = _attribute(_import(where), where, name)
            doing = f"while building {name}"
            with sheltered(on_meta=on_meta):
                model = _built(found, name, args)
                model.eval()
        return model, on_meta
    except UsageError:
        raise
    except FAILURES as error:
        if isinstance(error, Download) and not had_timm and "timm" in sys.modules:
            return load_model(source, args, places, on_meta=on_meta)  # its loader is now known
        if on_meta and (isinstance(error, RuntimeError) or "meta" in str(error).lower()):
            return load_model(source, args, places, on_meta=False)  # it may need real weights
        if isinstance(error, ModuleNotFoundError) and f"{where}.".startswith(f"{error.name}."):
            raise UsageError(
                f"there is no module {error.name}; install it, or name a file, as in model.py:Net"
            ) from None
        raise explained(error, doing, places, Source(source)) from None


@contextmanager
def _noting_places(places: Places) -> Iterator[None]:
    """Each module remembers the call that constructed it."""
    original = nn.Module.__init__

    def noting(module: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_locals.get("self") is module:
            frame = frame.f_back
        vars(module)[_MADE_AT] = places.among(callers(frame))

    with patched(nn.Module, "__init__", noting):
        yield


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        return import_module(where)
    path = Path(where).resolve()
    package = ".".join(path.parent.relative_to(_package_root(path)).parts)
    module = ModuleType(f"{package}.{path.stem}".lstrip("."))
    module.__file__, module.__package__ = str(path), package
    sys.modules.setdefault(module.__name__, module)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _attribute(module: ModuleType, where: str, name: str) -> object:
    found: object = module
    for part in name.split("."):
        if not hasattr(found, part):
            names = {key.lower(): key for key in dir(found)}
            close = nearest(part.lower(), list(names))
            models = [key for key, value in vars(module).items() if _is_own_model(value, module)]
            hint = f"; did you mean `{names[close]}`?" if close else ""
            hint = hint or (f"; it has {listed(models)}" if models else "")
            raise UsageError(f"{where} has no `{name}`{hint}")
        found = getattr(found, part)
    return found


def _is_own_model(value: object, module: ModuleType) -> bool:
    if isinstance(value, type):
        return issubclass(value, nn.Module) and value.__module__ == module.__name__
    return isinstance(value, nn.Module)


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
