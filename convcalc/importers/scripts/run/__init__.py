"""Running the user's modules, as `rewriting` leaves them, one statement after the other."""

import __future__

import ast
import builtins
import io
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from convcalc.importers.scripts.failures import FAILURES, FailedStatement, Refusal
from convcalc.importers.scripts.parse import Module, syntax
from convcalc.importers.scripts.parse.cells import WRITE, Cell
from convcalc.importers.scripts.run.guard import Guard
from convcalc.importers.scripts.run.rewriting import SIGN, Rewriter
from convcalc.importers.scripts.run.unknowns import Tracker
from convcalc.importers.scripts.run.values import Unknown
from convcalc.importers.scripts.select import Selection


class Runner:
    """It is also the import finder and loader for the user's modules."""

    def __init__(self, selection: Selection, guard: Guard, name: str) -> None:
        """`name` is what the user asks for, if anything."""
        self.selection, self.program, self._name = selection, selection.program, name
        self.tracker = Tracker(selection, guard)
        self._live: dict[Module, ModuleType] = {}
        hooks = {"tracker": self.tracker, "Refusal": Refusal, "FAILURES": FAILURES}
        vars(builtins).update({SIGN + name: hooks[name] for name in hooks}, **{WRITE: self._write})
        self.program.files.written.clear()  # they are written again, each in its turn

    def load_entry(self) -> ModuleType:
        entry = self.program.entry
        if package := entry.name.rpartition(".")[0]:
            import_module(package)  # its `__init__.py` may import the file itself
        if entry not in self._live:
            self.exec_module(module_from_spec(self._spec(entry)))
        return self._live[entry]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        module = self.program.files.find(name, sys.path if path is None else path)
        return self._spec(module) if module else None

    def _spec(self, module: Module) -> ModuleSpec:
        spec = ModuleSpec(module.name, self, origin=str(module.path), loader_state=module)  # type: ignore[arg-type]
        spec.has_location, spec.submodule_search_locations = bool(module.path), module.folders
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, live: ModuleType) -> None:
        module: Module = live.__spec__.loader_state  # type: ignore[union-attr]
        if module not in self.program.cells:  # its name or folder was worked out, or it is broken
            self.program.load(module)
            self.selection.update()
        self._live[module] = sys.modules[module.name] = live
        if module.argv:
            live.__name__, sys.modules["__main__"], sys.argv = "__main__", live, module.argv
        self.tracker.namespaces.append(vars(live))
        with self.tracker.catching(only=BaseException in self.tracker.caught):
            for cell in self.program.cells[module]:
                for node in cell.body:
                    is_main = module == self.program.entry and syntax.is_main_block(node)
                    for each in self._of_main_block(node) if is_main else [node]:
                        self._run(each, cell, vars(live))

    def _of_main_block(self, block: Any) -> list[ast.stmt]:
        """For a class or a function, the block only supplies the names that nothing else sets."""
        outside = [each for each in self.program.body(self.program.entry) if each is not block]
        definitions = (e for e in outside if isinstance(e, syntax.DEFINITIONS | ast.ImportFrom))
        if self._name not in syntax.bound_names(*definitions):
            return [*block.body]
        protected, kept, count = {*syntax.bound_names(*outside)}, [], 0
        supplied = self.selection.globals.intersection(syntax.bound_names(block)) - protected
        for each in block.body:
            changed = (change.path[0] for change in self.selection.changes.of(each))
            if protected.isdisjoint(touched := {*syntax.bound_names(each), *changed}):
                kept.append(each)
                count = len(kept) if supplied & touched else count
        return kept[:count]

    def _run(self, node: ast.stmt, cell: Cell, names: dict[str, Any]) -> None:
        if cell.error:
            names |= dict.fromkeys(syntax.bound_names(node), Unknown(FailedStatement(cell.error)))
            return
        tree = ast.Module(Rewriter(self.tracker, cell.file).rewritten(node), [])
        is_lazy = "annotations" in self.program.words
        flags = __future__.annotations.compiler_flag if is_lazy else 0
        exec(compile(ast.fix_missing_locations(tree), cell.file, "exec", flags, True), names)

    def _write(self, file: str, text: str, is_appended: bool) -> None:
        """Do `%%writefile` in memory, so that imports and `open` find the text."""
        files, real = self.program.files, io.open
        files.write(Path(file).resolve(), text, is_appended)

        def open_written(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            text = files.written.get(Path(file).resolve()) if isinstance(file, str | Path) else None
            if text is None or mode not in ("r", "rt", "rb"):
                return real(file, mode, *args, **kwargs)
            return io.BytesIO(text.encode()) if "b" in mode else io.StringIO(text)

        builtins.open = io.open = open_written
