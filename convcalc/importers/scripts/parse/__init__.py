"""Finding the user's own modules. `cells` parses each, and `program` joins them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from itertools import accumulate
from pathlib import Path

from convcalc.importers.scripts.parse.cells import RUN
from convcalc.importers.scripts.places import is_library


@dataclass(unsafe_hash=True)
class Module:
    name: str
    path: Path | None
    """It is None for a folder with no `__init__.py`."""
    folders: list[str] | None = field(default=None, compare=False)
    """Where a package's modules lie."""
    argv: list[str] | None = field(default=None, compare=False)
    """The command line of a module that is run as `__main__`."""

    def __post_init__(self) -> None:
        if self.path and self.path.stem == "__init__":
            self.folders = [str(self.path.parent)]


def package_root(path: Path) -> Path:
    """Return the folder from which the file at `path` is imported."""
    return next((each for each in path.parents if not (each / "__init__.py").exists()), path.parent)


class Files:
    """The user's modules: those on disk, and those that a notebook's `%%writefile` stands for."""

    def __init__(self) -> None:
        self.written: dict[Path, str] = {}

    def write(self, path: Path, text: str, is_appended: bool) -> None:
        on_disk = path.read_text("utf-8") if is_appended and path.is_file() else ""
        self.written[path] = (self.written.get(path, on_disk) if is_appended else "") + text

    def entry(self, path: Path) -> Module:
        """Return the file that the user named, under the name that its neighbours know it by."""
        parts = [*path.parent.relative_to(package_root(path)).parts, path.stem]
        if path.suffix != ".py" or "." in path.stem or _is_taken(".".join(parts)):
            parts[-1] = "__script__"
        return Module(".".join(parts).removesuffix(".__init__"), path)

    def find(self, name: str, folders: Sequence[str]) -> Module | None:
        """Return the module that importing `name` from `folders` loads, if it is the user's."""
        if name.startswith(RUN) and "." not in name:
            argv = bytes.fromhex(name.removeprefix(RUN)).decode().split()
            file = Path(argv[0].strip("'\""))
            file = file.with_suffix(file.suffix or ".py")
            paths = (Path(each, file).resolve() for each in folders)
            found = next((each for each in paths if each.is_file() or each in self.written), None)
            return Module(name, found, argv=argv) if found else None
        last = name.rpartition(".")[2]
        for stem in (Path(each, last).resolve() for each in folders if self.written):
            for path in (stem / "__init__.py", stem.with_suffix(".py")):
                if path in self.written:
                    return Module(name, path)
            if any(stem in each.parents for each in self.written) and not stem.exists():
                return Module(name, None, [str(stem)])
        if _is_taken(name) or not (spec := PathFinder.find_spec(last, list(folders))):
            return None
        if spec.origin:
            is_own = spec.origin.endswith(".py") and not is_library(spec.origin)
            return Module(name, Path(spec.origin).resolve()) if is_own else None
        inside = [str(Path(each, last)) for each in folders if Path(each, last).is_dir()]
        return None if is_library(inside[0]) else Module(name, None, inside)

    def along(self, name: str, folders: Sequence[str]) -> list[Module]:
        """Return the user's modules along a dotted name, such as a package and a module in it."""
        modules: list[Module] = []
        for prefix in accumulate(name.split("."), "{}.{}".format) if name else ():
            if not (module := self.find(prefix, folders)):
                break
            modules.append(module)
            folders = module.folders or []
        return modules


def _is_taken(name: str) -> bool:
    return name in sys.modules or name in sys.stdlib_module_names
