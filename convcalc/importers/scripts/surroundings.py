"""What the user's code finds around it: its own streams, no command line, and no exit handlers."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from convcalc.importers.scripts.patching import Around, Patches, patched, patching
from convcalc.importers.scripts.places import is_library


def _only_for_libraries(register: Callable[..., Any]) -> Callable[..., Any]:
    """What a script leaves for its exit would run unguarded, and is no part of the model."""

    def registering(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_library(sys._getframe(1).f_code.co_filename):
            return register(first, *args, **kwargs)
        return first if register.__name__ == "register" else None

    return registering


def _without_required(parse: Callable[..., Any]) -> Callable[..., Any]:
    """An option with no default is left out, so that only reading it is an error."""

    def parsing(parser: Any, *args: Any, **kwargs: Any) -> Any:
        for action in parser._actions:
            if action.required and action.default is None:
                action.default = sys.modules["argparse"].SUPPRESS
            action.required = False
        return parse(parser, *args, **kwargs)

    return parsing


_PATCHES: Patches = {
    "atexit": {"register": Around(_only_for_libraries)},
    "weakref": {"finalize.__init__": Around(_only_for_libraries)},
    "argparse": {"ArgumentParser.parse_known_args": Around(_without_required)},
}


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Python's prints, and those of native code."""
    ours = sys.stdout
    ours.flush()
    descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), redirect_stderr(sys.stderr):
            yield
    finally:
        ours.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)


@contextmanager
def surroundings(program: str, path: list[str]) -> Iterator[None]:
    import atexit  # noqa: F401  (built in, so no import finder would see it come)

    with (
        patched(sys, "path", path),
        patched(sys, "argv", [program]),
        patched(sys, "stdin", io.StringIO()),
        chdir(os.getcwd()),
        _printing_to_stderr(),
        warnings.catch_warnings(action="ignore"),
        patching(_PATCHES),
    ):
        yield
