"""Stopping a write, a removal, a connection or a new process before it happens.

This is a guard against accidents. Code that means to get round it can.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

from convcalc.importers.scripts.failures import Refusal
from convcalc.importers.scripts.patching import Around, Patches
from convcalc.importers.scripts.places import callers, is_library

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# By audit event, which of its arguments name what it changes.
_FILE_EVENTS = {
    **dict.fromkeys(["open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate"], (0,)),
    **dict.fromkeys(["os.chmod", "os.chown", "os.utime", "os.setxattr", "shutil.rmtree"], (0,)),
    **dict.fromkeys(["os.link", "os.symlink", "shutil.copyfile", "shutil.copytree"], (1,)),
    **dict.fromkeys(["os.rename", "shutil.move"], (0, 1)),
    **dict.fromkeys(["sqlite3.connect", "convcalc.write"], (0,)),
}
_CONNECTIONS = frozenset(
    f"socket.{name}"
    for name in ("connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr")
)
_PROCESSES = frozenset(
    ["subprocess.Popen", "webbrowser.open", "convcalc.process", "_winapi.CreateProcess"]
    + [f"os.{name}" for name in ("system", "exec", "fork", "forkpty", "posix_spawn", "spawn")]
    + ["os.startfile", "os.kill", "os.killpg"]
)
_TEMPORARY = ("tempfile.mkstemp", "tempfile.mkdtemp")
_EVENTS = frozenset([*_FILE_EVENTS, *_CONNECTIONS, *_PROCESSES, *_TEMPORARY, "convcalc.save"])
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TORCH_HOME", "HF_HOME", "KERAS_HOME")


def _saver(*args: Any, **kwargs: Any) -> None:
    __import__("sys").audit("convcalc.save")


def _launcher(*args: Any, **kwargs: Any) -> None:
    __import__("sys").audit("convcalc.process")


def _database_opener(original: Callable[..., Any]) -> Callable[..., Any]:
    def opener(file: Any, flag: str = "r", *args: Any, **kwargs: Any) -> Any:
        if flag != "r":
            sys.audit("convcalc.write", file)
        return original(file, flag, *args, **kwargs)

    return opener


def _hdf5_opener(original: Callable[..., None]) -> Callable[..., None]:
    def opener(file: object, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "r" and isinstance(name, str | bytes | os.PathLike):
            sys.audit("convcalc.write", name)
        original(file, name, mode, *args, **kwargs)

    return opener


def _thread_starter(start: Callable[..., None]) -> Callable[..., None]:
    """A thread of the user's could go on to write after the guard has ended."""

    def starter(thread: object) -> None:
        if not is_library(sys._getframe(1).f_code.co_filename):
            sys.audit("convcalc.process")
        start(thread)

    return starter


def _savers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _saver)


UNSEEN: Patches = {
    "torch.serialization": _savers("save"),
    "torch._C": _savers("""
        PyTorchFileWriter.__init__ ScriptModule.save ScriptFunction.save
        ScriptModule._save_for_mobile _save_jit_module _save_mobile_module
    """),
    "torch.jit._serialization": _savers("save save_jit_module_to_flatbuffer"),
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
    "h5py._hl.files": {"File.__init__": Around(_hdf5_opener)},
    "dbm": {"open": Around(_database_opener)},
    "threading": {"Thread.start": Around(_thread_starter)},
    "multiprocessing.process": {"BaseProcess.start": _launcher},
}
"""What no audit event tells of, mostly as it writes from native code."""


class Stopped(Refusal):
    """`path` is the file that was to be changed, if the event names one."""

    def __init__(self, code: str, deed: str, *advice: str, path: Path | None = None) -> None:
        super().__init__(code, f"the model's code {deed}, which convcalc never allows", *advice)
        self.path = path


_guards: list["Guard"] = []


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so one serves every guard."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if _guards and event in _EVENTS:
            _guards[-1].judge(event, arguments, sys._getframe().f_back)

    sys.addaudithook(hear)


class Guard:
    """`folders` hold the user's project, where not even a library may write."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = [Path(each).resolve() for each in folders]
        self.stops: list[Stopped] = []
        """Those that nothing has excused. They count even if the code has swallowed them."""
        self._made: set[Path] = set()
        self._untouched: set[Path] = set()
        homes = [os.path.expanduser(f"~/{name}") for name in (".cache", ".config", ".keras")]
        named = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        caches = (Path(each).resolve() for each in (*homes, *named))
        self._caches = [e for e in caches if not any(f.is_relative_to(e) for f in self.folders)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        _listen()
        _guards.append(self)
        try:
            yield
        finally:
            _guards.pop()

    def excuse(self, stop: Stopped) -> None:
        """The code goes on without the deed, so it must not read what it meant to write."""
        self.stops = [each for each in self.stops if each is not stop]
        self._untouched.update(filter(None, [stop.path]))

    def judge(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if event in _TEMPORARY:
            path = Path(os.fsdecode(arguments[0])).resolve()
            if _is_temporary(path):
                self._made.add(path)
        elif event in _FILE_EVENTS:
            for at in _FILE_EVENTS[event]:
                self._judge_file(event, arguments, arguments[at], frame)
        elif _is_importing(frame):
            raise PermissionError("convcalc allows no connection and no new process")
        elif event in _CONNECTIONS:
            advice = "no figure depends on the weights or the data, so build the model without them"
            self._stop(Stopped("download-refused", "opens a network connection", advice))
        else:
            deed = "saves to a file" if event == "convcalc.save" else "starts a program or a thread"
            self._stop(Stopped("effect-refused", deed, _APART))

    def _judge_file(
        self, event: str, arguments: tuple[Any, ...], name: Any, frame: FrameType | None
    ) -> None:
        is_reading = event == "open" and not arguments[2] & _WRITING
        if isinstance(name, int) or (is_reading and not self._untouched):
            return  # a descriptor was judged when it was opened
        if (name := os.fsdecode(name)) in (
            os.devnull,
            ":memory:",
            "",
            "/dev/stdout",
            "/dev/stderr",
        ):
            return
        path = Path(name).resolve()
        if is_reading:
            if path in self._untouched:
                deed = f"reads {name} after trying to change it"
                self._stop(Stopped("effect-refused", deed, _APART))
        elif event in ("os.mkdir", "open") and path.is_dir():
            return  # NamedTemporaryFile opens its folder in name, and its file through an opener
        elif not self._may_change(path, frame):
            verb = "removes" if event in ("os.remove", "os.rmdir", "shutil.rmtree") else "writes"
            self._stop(Stopped("effect-refused", f"{verb} {name}", _APART, path=path))

    def _may_change(self, path: Path, frame: FrameType | None) -> bool:
        if not self._made.isdisjoint([path, *path.parents]):
            return True
        calls = [code for code, _ in callers(frame)]
        if any(code.co_name in ("_rmtree_safe_fd", "_rmtree_safe_fd_step") for code in calls[:1]):
            return True  # its names are relative, and `shutil.rmtree` itself was judged
        if calls and calls[0].co_name == "_get_default_tempdir":
            return True  # it tries a new file out, and removes it
        is_cache = any(path.is_relative_to(cache) for cache in self._caches)
        if _is_importing(frame):
            in_project = any(path.is_relative_to(folder) for folder in self.folders)
            return is_cache or is_library(str(path)) or not in_project or _is_temporary(path)
        if is_cache and not path.exists() and calls and is_library(calls[0].co_filename):
            self._made.add(path)
            return True
        return False

    def _stop(self, stop: Stopped) -> None:
        self.stops.append(stop)
        raise stop


_APART = "move that out of the code that builds the model"


def _is_temporary(path: Path) -> bool:
    folder = getattr(sys.modules.get("tempfile"), "tempdir", None)
    return bool(folder) and path.parent == Path(os.fsdecode(folder or "")).resolve()


def _is_importing(frame: FrameType | None) -> bool:
    """Whether a library is being imported, and so acts for itself and not for the user's code."""
    for code, _ in callers(frame):
        if code.co_filename.startswith("<frozen importlib"):
            return True
        if not is_library(code.co_filename):
            break
    return False
