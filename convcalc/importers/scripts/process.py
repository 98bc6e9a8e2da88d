"""Giving each script a process that is thrown away, so that nothing it does needs undoing.

The command's own process serves its first script. Any other script gets a worker: a new Python
that answers calls over a pipe. A function in an answer stays in the worker, and the caller gets
a `_RemoteFunction` in its place.
"""

import io
import operator
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from queue import SimpleQueue
from types import FunctionType, MethodType
from typing import IO, Any

from convcalc import importers
from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.importers.scripts.places import own_files_read

Calls = tuple[tuple[int, bytes], ...]
"""Each step picks a function from the answer to the step before, and has its pickled arguments.
A request repeats all the steps, so a worker that was stopped can simply be started again."""

_MOST_WORKERS = 3  # each may hold a framework, of some hundred megabytes
_MOST_PRINTED_AT_ONCE = 1000  # this fits the pipe's buffer, so the time limit cannot cut it in two
_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_CANNOT_SEND = (
    "a script runs in a process of its own, and an argument cannot be sent there ({}); "
    "build the model yourself, and give convcalc that"
)
_recent: list["weakref.ref[_Worker]"] = []
_environment_before_script: dict[str, str] = {}


def isolated(open: Callable[[Any], importers.Reader], request: Any, name: str) -> importers.Reader:
    """Return `open(request)`, which runs the code of the SOURCE `name`, from a safe process."""
    is_library_model = name.startswith(("timm:", "torchvision:"))  # these can share a process
    allowed = ("anything", "library models") if is_library_model else ("anything",)
    if importers.may_run_here in allowed:
        # A library model that was read here may be read again, so no script may follow it.
        importers.may_run_here = "library models" if is_library_model else "nothing"
        _environment_before_script.update(os.environ)
        return open(request)
    environment = frozenset((_environment_before_script or os.environ).items())
    worker = (_library_worker if is_library_model else _Worker)(os.getcwd(), environment)
    reader: importers.Reader = _RemoteFunction(worker, name, (), 0)(open, request)
    return reader


def start_worker(folder: str, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    command, pipe = [sys.executable, "-c", _START, *map(str, sys.path)], subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=folder, env=environment)


class _Worker:
    """A process that starts on demand, and ends when this object or its owner's process does."""

    def __init__(self, folder: str, environment: frozenset[tuple[str, str]]) -> None:
        self._folder, self._environment = folder, dict(environment)
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._stop: Callable[[], object] = lambda: None
        self._versions_read: dict[Path, int | None] = {}

    def ask(self, calls: Calls) -> bytes:
        """Return the pickled answer. What is printed meanwhile goes to our `sys.stderr`."""
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._start()
            assert self._process and self._process.stdin and self._process.stdout
            try:
                _send(calls, self._process.stdin)
                while isinstance(message := pickle.load(self._process.stdout), str):
                    print(message, end="", file=sys.stderr, flush=True)
            except BaseException:
                self._stop()  # after an interrupt it would go on, and answer the wrong call
                raise
            answer, files = message
            self._versions_read |= {each: _version(each) for each in files - {*self._versions_read}}
            return bytes(answer)

    def _start(self) -> None:
        """A second start runs the script again, which must then give the same model."""
        for path, version in self._versions_read.items():
            if _version(path) != version:
                raise UsageError(f"{path} has changed since the model was read; load it again")
        others = [each for ref in _recent if (each := ref()) and each is not self]
        for other in others[: 1 - _MOST_WORKERS]:
            if other._lock.acquire(blocking=False):
                other._stop()
                other._lock.release()
                others.remove(other)
        _recent[:] = map(weakref.ref, [*others, self])
        self._process = start_worker(self._folder, self._environment)
        self._stop = weakref.finalize(self, _kill, self._process)


_library_worker = lru_cache(1)(_Worker)


def _version(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:
        process.kill()


def _send(message: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


@dataclass(frozen=True)
class _RemoteFunction:
    worker: _Worker
    source: str
    earlier: Calls
    index: int

    def __call__(self, *args: Any) -> Any:
        try:
            calls = (*self.earlier, (self.index, pickle.dumps(args)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(_CANNOT_SEND.format(error)) from None
        try:
            answer = self.worker.ask(calls)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            message = "the model's code ended the process that it ran in"
            raise refuse("model-error", message, Span(Source(self.source))) from None
        unpickler = _Unpickler(io.BytesIO(answer))
        unpickler.function_at = partial(_RemoteFunction, self.worker, self.source, calls)
        if not isinstance(result := unpickler.load(), Exception):
            return result
        try:
            raise result
        finally:
            del result, unpickler  # both hold the error, and that cycle would keep the worker alive


class _Unpickler(pickle.Unpickler):
    function_at: Callable[[int], _RemoteFunction]

    def persistent_load(self, index: int) -> _RemoteFunction:
        return self.function_at(index)


class _Answer(pickle.Pickler):
    """A pickled result, and the functions in it, which stay in the worker."""

    def __init__(self, result: object) -> None:
        super().__init__(data := io.BytesIO())
        self.functions: list[Callable[..., Any]] = []
        self.dump(result)
        self.clear_memo()
        self.data = data.getvalue()

    def persistent_id(self, value: Any) -> int | None:
        is_closure = isinstance(value, FunctionType) and "<" in value.__qualname__
        if not (is_closure or isinstance(value, partial | MethodType | _RemoteFunction)):
            return None
        self.functions.append(value)
        return len(self.functions) - 1

    def reducer_override(self, value: Any) -> Any:
        return (SpecError, value.diagnostics) if isinstance(value, SpecError) else NotImplemented


def serve() -> None:
    """Answer the calls on standard input until the caller closes it, or dies."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the caller's to handle
    pending: SimpleQueue[Calls] = SimpleQueue()

    class CallersStderr(io.TextIOWrapper):
        """A notebook shows what goes to its `sys.stderr`, which is not its file descriptor 2."""

        def write(self, text: str) -> int:
            for start in range(0, len(text), _MOST_PRINTED_AT_ONCE):
                _send(str(text[start : start + _MOST_PRINTED_AT_ONCE]), answers)
            return len(text)

    def listen() -> None:
        """A thread of its own sees the pipe close even while a script is running."""
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                pending.put(pickle.load(requests))
        os._exit(0)

    sys.stdout = sys.stderr = CallersStderr(io.FileIO(2, "w", closefd=False), "utf-8")
    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            answer = _answer(pending.get())
        except (SpecError, UsageError, OSError, MemoryError) as error:
            answer = _Answer(error)
        except BaseException:
            answer = _Answer(RuntimeError(traceback.format_exc()))
        _send((answer.data, own_files_read), answers)


@lru_cache(64)
def _answer(calls: Calls) -> _Answer:
    """Make the last call. An error is not cached, as the user may mend its cause and try again."""
    index, pickled = calls[-1]
    # Asking for every earlier answer keeps the first, which ran the script, in the cache.
    earlier = [_answer(calls[:count]) for count in range(1, len(calls))]
    function = earlier[-1].functions[index] if earlier else operator.call
    try:
        args = pickle.loads(pickled)
    except (AttributeError, ImportError) as error:  # such as a class from the caller's notebook
        raise UsageError(_CANNOT_SEND.format(error)) from None
    return _Answer(function(*args))
