"""Stopping a write, a removal, a connection or a new process before it happens.

This is a guard against accidents. Code that means to get round it can.
"""

import os
import sys
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from convcalc.importers.scripts.failures import Refusal
from convcalc.importers.scripts.places import callers, is_library, own_files_read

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
_LISTINGS = ("os.listdir", "os.scandir")
_OUR_EVENTS = ("convcalc.save", "convcalc.weights")
_EVENTS = {*_FILE_EVENTS, *_CONNECTIONS, *_PROCESSES, *_TEMPORARY, *_LISTINGS, *_OUR_EVENTS}
_NO_FILES = (os.devnull, ":memory:", "", "/dev/stdout", "/dev/stderr")
_SYSTEM_FOLDERS = ("/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share")
_MOVE_IT = "move that out of the code that builds the model"
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "TORCH_HOME", "HF_HOME", "KERAS_HOME")


class Stopped(Refusal):
    def __init__(self, code: str, deed: str, *advice: str) -> None:
        super().__init__(code, f"the model's code {deed}, which convcalc never allows", *advice)


on_duty: "Guard | None" = None
"""It watches while the user's code runs."""


def audit_hook(event: str, arguments: tuple[Any, ...]) -> None:
    """A hook cannot be removed, so this one serves every guard."""
    if on_duty and event in _EVENTS:
        on_duty.judge(event, arguments, sys._getframe().f_back)


class Guard:
    """`folders` hold the user's project, where not even a library may write."""

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = [Path(each).resolve() for each in folders]
        self.files_read: list[Path] = []
        """The user's data files and folders that the code has read."""
        self._unwritten: set[Path] = set()
        """The files that the code went on without writing, and so must not read."""
        self.skipped_weights = False
        """Whether some training or loading of weights was left out."""
        self._made: set[Path] = set()
        homes = [os.path.expanduser(f"~/{name}") for name in (".cache", ".config", ".keras")]
        named = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        caches = (Path(each).resolve() for each in (*homes, *named))
        self._caches = [e for e in caches if not any(f.is_relative_to(e) for f in self.folders)]

    @staticmethod
    def refuse_weights() -> NoReturn:
        message = "the model's shape depends on weights that convcalc neither loads nor trains"
        raise Refusal("model-error", message, "build the model, and give it to convcalc.summary")

    def judge(self, event: str, arguments: tuple[Any, ...], frame: FrameType | None) -> None:
        if event == "convcalc.weights":
            self.skipped_weights = True
        elif event in _LISTINGS or (event == "open" and not arguments[2] & _WRITING):
            self._judge_reading(arguments[0], frame)
        elif event in _TEMPORARY:
            path = Path(os.fsdecode(arguments[0])).resolve()
            if _is_temporary(path):
                self._made.add(path)
        elif event in _FILE_EVENTS:
            for at in _FILE_EVENTS[event]:
                self._judge_change(event, arguments[at], frame)
        elif _is_importing(frame):
            raise PermissionError("convcalc allows no connection and no new process")
        elif event in _CONNECTIONS:
            advice = "no figure depends on the weights or the data, so build the model without them"
            raise Stopped("download-refused", "opens a network connection", advice)
        else:
            deed = "saves to a file" if event == "convcalc.save" else "starts a program or a thread"
            raise Stopped("effect-refused", deed, _MOVE_IT)

    def _judge_reading(self, name: Any, frame: FrameType | None) -> None:
        # `is_library` reads files too, which must not lead back to it.
        is_ours = any(code.co_name == "_installed_in" for code, _ in islice(callers(frame), 9))
        if name is None or isinstance(name, int) or is_ours or _is_importing(frame):
            return
        if (path := Path(os.fsdecode(name)).resolve()) in self._unwritten:
            raise Stopped("effect-refused", f"reads {name} after trying to change it", _MOVE_IT)
        others: list[Path | str] = [*self.files_read, *self._made, *self._caches, *_SYSTEM_FOLDERS]
        is_code = path.suffix in (".py", ".pyc") or str(path) in sys.path or is_library(str(path))
        if not is_code and path.exists() and not any(map(path.is_relative_to, others)):
            self.files_read.append(path)
            own_files_read.add(path)

    def _judge_change(self, event: str, name: Any, frame: FrameType | None) -> None:
        # A descriptor was judged when it was opened.
        if isinstance(name, int) or (name := os.fsdecode(name)) in _NO_FILES:
            return
        path = Path(name).resolve()
        if event in ("os.mkdir", "open") and path.is_dir() and path not in self._unwritten:
            return  # NamedTemporaryFile opens its folder in name, and its file through an opener
        if not self._may_change(path, frame):
            verb = "removes" if event in ("os.remove", "os.rmdir", "shutil.rmtree") else "writes"
            self._unwritten.add(path)
            raise Stopped("effect-refused", f"{verb} {name}", _MOVE_IT)

    def _may_change(self, path: Path, frame: FrameType | None) -> bool:
        if not self._made.isdisjoint([path, *path.parents]):
            return True
        caller = next((code for code, _ in callers(frame)), None)
        # `rmtree` was judged as a whole, and `tempfile` only tries a new file out and removes it.
        if caller and caller.co_name.startswith(("_rmtree_safe_fd", "_get_default_tempdir")):
            return True
        is_cache = any(path.is_relative_to(cache) for cache in self._caches)
        if _is_importing(frame):
            in_project = any(path.is_relative_to(folder) for folder in self.folders)
            return is_cache or is_library(str(path)) or not in_project or _is_temporary(path)
        if is_cache and not path.exists() and caller and is_library(caller.co_filename):
            self._made.add(path)
            return True
        return False


def _is_temporary(path: Path) -> bool:
    folder = getattr(sys.modules.get("tempfile"), "tempdir", None)
    return folder is not None and path.parent == Path(os.fsdecode(folder)).resolve()


def _is_importing(frame: FrameType | None) -> bool:
    """Return whether a library is being imported, and so acts for itself and not for the user."""
    for code, _ in callers(frame):
        if code.co_filename.startswith("<frozen importlib"):
            return True
        if not is_library(code.co_filename):
            break
    return False
