"""What is replaced in Python and in libraries, in the process that a script runs in."""

import atexit
import inspect
import os
import sys
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NamedTuple, NoReturn
from weakref import finalize

from convcalc.importers.scripts.failures import Refusal
from convcalc.importers.scripts.places import is_library
from convcalc.importers.scripts.run.guard import audit_hook


class Around(NamedTuple):
    """A stand-in that `wrap` makes from the original, which it may call."""

    wrap: Callable[[Any], Callable[..., Any]]


StandIn = Callable[..., Any] | Around
Patches = Mapping[str, Mapping[str, StandIn]]
"""By module, and then by dotted name within it, what stands in for a function."""
_ABSENT = object()
_PARSE_OPTIONS = ArgumentParser.parse_known_args


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _replace(owner: object, name: str, stand_in: StandIn) -> None:
    """Code imports functions by name, so only a change of a function's code reaches every copy.
    A stand-in then runs among that function's globals, and can use none of its own."""
    function = inspect.unwrap(getattr(owner, name))
    if isinstance(stand_in, Around):
        setattr(owner, name, stand_in.wrap(getattr(owner, name)))
    elif inspect.isfunction(function) and not function.__closure__:
        function.__code__ = stand_in.__code__
    else:
        setattr(owner, name, stand_in)


class AroundImports(NamedTuple):
    """An import finder that has each of the named modules run within a context."""

    names: Container[str]
    context: Callable[[str], AbstractContextManager[None]]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self.names else None
        if spec and (loader := spec.loader):
            run = loader.exec_module

            def run_within(module: ModuleType) -> None:
                del loader.exec_module
                with self.context(name):
                    run(module)

            loader.exec_module = run_within  # type: ignore[method-assign]
        return spec


@contextmanager
def finding_first(finder: Any) -> Iterator[None]:
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def install(patches: Patches) -> None:
    """Put the stand-ins in place for the rest of the process, also in what is imported later."""

    def patch(module_name: str) -> None:
        module = sys.modules.get(module_name)
        for path, stand_in in patches[module_name].items():
            kind, _, name = path.rpartition(".")
            owner = getattr(module, kind, None) if kind else module
            if hasattr(owner, name):  # libraries come and go with their versions
                _replace(owner, name, stand_in)

    @contextmanager
    def patched_afterwards(module_name: str) -> Iterator[None]:
        yield
        patch(module_name)

    sys.meta_path.insert(0, AroundImports(patches, patched_afterwards))
    for name in patches.keys() & sys.modules.keys():
        patch(name)


# These two run among the globals of the function that they replace, so they import `sys` anew.
def _saver(*args: Any, **kwargs: Any) -> None:
    __import__("sys").audit("convcalc.save")


def _launcher(*args: Any, **kwargs: Any) -> None:
    __import__("sys").audit("convcalc.process")


def _opener(file_key: str, mode_key: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def opener(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        file, mode = given[file_key], given.get(mode_key, "r")
        if mode != "r" and isinstance(file, str | bytes | os.PathLike):
            sys.audit("convcalc.write", file)
        return original(*args, **kwargs)

    return opener


def _without_sharing(from_file: Callable[..., Any]) -> Callable[..., Any]:
    """A tensor that shares a file's memory would write every change to it."""
    return lambda filename, shared=None, *args, **rest: from_file(filename, False, *args, **rest)


def _thread_starter(start: Callable[..., Any]) -> Callable[..., Any]:
    """A thread of the user's could go on to write after the guard has ended."""

    def starter(*args: Any, **kwargs: Any) -> Any:
        if not is_library(sys._getframe(1).f_code.co_filename):
            sys.audit("convcalc.process")
        return start(*args, **kwargs)

    return starter


def _savers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _saver)


# These write or start a process with no audit event of their own, so the guard would miss them.
_UNSEEN: Patches = {
    "torch.serialization": _savers("save"),
    "torch._C": _savers("""
        PyTorchFileWriter.__init__ ScriptModule.save ScriptFunction.save
        ScriptModule._save_for_mobile _save_jit_module _save_mobile_module
    """),
    "torch.jit._serialization": _savers("save save_jit_module_to_flatbuffer"),
    "torch._C._autograd": _savers("_ProfilerResult.save"),
    "torch": {"from_file": Around(_without_sharing)},
    "torch.onnx": _savers("export dynamo_export"),
    "torch.onnx.utils": _savers("export"),
    "torch.export": _savers("save"),
    "torch.distributed.checkpoint.state_dict_saver": _savers("save async_save save_state_dict"),
    "torchvision.io.image": _savers("write_file"),
    "safetensors": _savers("serialize_file"),
    **{f"safetensors.{kind}": _savers("save_file save_model") for kind in ("torch", "numpy")},
    "keras.src.saving.saving_api": _savers("save_model save_weights"),
    "tensorflow.python.lib.io.file_io": _savers("FileIO._prewrite_check delete_file_v2"),
    "tensorflow.python.saved_model.save": _savers("save"),
    "tensorflow.python.checkpoint.checkpoint": _savers("Checkpoint.write Checkpoint.save"),
    "tensorflow.python.ops.gen_io_ops": _savers("write_file"),
    "cv2": _savers("imwrite VideoWriter"),
    "pyarrow.parquet.core": _savers("ParquetWriter.__init__"),
    "pyarrow.feather": _savers("write_feather"),
    "h5py._hl.files": {"File.__init__": Around(partial(_opener, "name", "mode"))},
    "dbm": {"open": Around(partial(_opener, "file", "flag"))},
    "threading": {"Thread.start": Around(_thread_starter)},
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit": Around(_thread_starter)},
    "multiprocessing.process": {"BaseProcess.start": _launcher},
}


def _only_for_libraries(register: Callable[..., Any]) -> Callable[..., Any]:
    """What a script leaves for its exit would run unguarded, and is no part of the model."""

    def registering(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_library(sys._getframe(1).f_code.co_filename):
            return register(first, *args, **kwargs)
        return first if register.__name__ == "register" else None

    return registering


class RequiredOptions:
    """A script's options that have no default. `--arg` gives them, and otherwise they are left
    out, so that only reading one is an error."""

    def __init__(self) -> None:
        self.given: Mapping[str, Any] = {}
        self._names: set[str] = set()

    def others(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `args` that the script has not taken as its options."""
        taken = [each for each in self.given.items() if each[0] in self._names]
        return dict(each for each in args.items() if each not in taken)

    def parse(self, parser: ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
        """Stand in for `ArgumentParser.parse_known_args`."""
        names = self._names

        class Options(Namespace):
            def __getattr__(self, name: str) -> NoReturn:
                if name not in names or is_library(sys._getframe(1).f_code.co_filename):
                    raise AttributeError(f"the script has no option {name!r}")
                message = f"the model needs the script's option `{name}`, which has no default"
                raise Refusal("model-error", message, f"give it as --arg {name}=VALUE")

        for action in parser._actions:
            may_be_empty = action.nargs == "*" and not action.option_strings
            if action.required and action.default is None and not may_be_empty:
                names.add(action.dest)
                action.default = self.given.get(action.dest, SUPPRESS)
            action.required = False
        return _PARSE_OPTIONS(parser, args, Options() if namespace is None else namespace)


@cache
def _guard_process() -> None:
    """This is done once, as one process may read a thousand of a library's models."""
    install(_UNSEEN)
    sys.addaudithook(audit_hook)
    # scikit-learn then starts no process, and Hydra finds its files beside the script.
    os.environ.update(LOKY_MAX_CPU_COUNT="1", HYDRA_MAIN_MODULE="__main__")
    atexit.register = _only_for_libraries(atexit.register)
    finalize.__init__ = _only_for_libraries(finalize.__init__)  # type: ignore[method-assign]


def prepare_process(program: str, options: RequiredOptions) -> None:
    """Give a script no command line, no exit handlers, and no way to save unseen."""
    _guard_process()
    sys.argv = [program]
    ArgumentParser.parse_known_args = lambda *args, **rest: options.parse(*args, **rest)  # type: ignore[method-assign]
