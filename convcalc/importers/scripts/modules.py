"""Telling the user's own modules from installed libraries."""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from convcalc.importers.scripts.places import is_library
from convcalc.importers.scripts.things import Module


def package_root(path: Path) -> Path:
    """The folder from which the file at `path` is imported."""
    return next((each for each in path.parents if not (each / "__init__.py").exists()), path.parent)


def entry_module(path: Path) -> Module:
    """The file that the user named, under the name that its neighbours know it by."""
    parts = [*path.parent.relative_to(package_root(path)).parts, path.stem]
    if path.suffix != ".py" or "." in path.stem or _is_taken(".".join(parts)):
        parts[-1] = "__script__"
    if parts[-1] == "__init__":
        return Module(".".join(parts[:-1]), path, [str(path.parent)])
    return Module(".".join(parts), path, None)


def _is_taken(name: str) -> bool:
    return name in sys.modules or name in sys.stdlib_module_names


def find_own(name: str, folders: Sequence[str]) -> Module | None:
    """The module that importing `name` from `folders` would load, if it is the user's own."""
    spec: ModuleSpec | None = PathFinder.find_spec(name.rpartition(".")[2], list(folders))
    if spec is None or _is_taken(name):
        return None
    inside = spec.submodule_search_locations
    # Iterating over a bare folder's own path object would search `sys.path` again.
    places = None if inside is None else list(getattr(inside, "_path", inside))
    if spec.origin is None:
        return Module(name, None, places) if places and not is_library(places[0]) else None
    is_own = spec.origin.endswith(".py") and not is_library(spec.origin)
    return Module(name, Path(spec.origin), places) if is_own else None
