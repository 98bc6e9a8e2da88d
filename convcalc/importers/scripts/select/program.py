"""A script and the user's modules that it imports, with what their text says of each name."""

import ast
import builtins
import re
import sys
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from convcalc.importers.scripts.parse import Files, Module, syntax
from convcalc.importers.scripts.parse.cells import WRITE, Cell, read_cells
from convcalc.importers.scripts.parse.syntax import last_name, own_nodes, path_of, walk
from convcalc.importers.scripts.select import known


class Program:
    """A name counts as one here, whichever scope or module it stands in."""

    def __init__(self, path: Path, folders: list[str]) -> None:
        self.home = path.parent if path.suffix.lower() == ".ipynb" else Path.cwd()
        self.files, self._folders = Files(), [*folders, *sys.path]
        self.cells: dict[Module, list[Cell]] = {}
        """A module comes after those that it imports."""
        self.definitions: dict[str, list[Any]] = defaultdict(list)
        self.classes: dict[ast.AST, ast.ClassDef] = {}
        """Each statement of a class has that class here."""
        self.assigned: dict[str, dict[str, ast.expr]] = defaultdict(dict)
        """By name or attribute, the values that it is given: one for each name that they call."""
        self.words: set[str] = set()
        """These are the attributes and the libraries that are mentioned."""
        self.options: set[str] = set()
        self.models = {"model"}
        """These names are given a model, or are used as one."""
        self.copies: set[str] = set()
        """These are made as a copy of a model, or take saved weights."""
        self.hooks: list[ast.expr] = []
        """These functions are handed to a layer, which calls them as it runs."""
        self._libraries: dict[str, str] = {}
        self._variables, self._stars = set[str](), list[str]()
        self.dotted, self.called = cache(self._dotted), cache(self._called)
        self.entry = self.files.entry(path)
        self.load(self.entry)
        self._follow(self.entry.name.rpartition(".")[0])

    def body(self, module: Module) -> list[ast.stmt]:
        return [node for cell in self.cells[module] for node in cell.body]

    def load(self, module: Module) -> None:
        if module in self.cells:
            return
        path = module.path
        self.cells[module] = [*read_cells(path, self.files.written.get(path))] if path else []
        for node in (each for statement in self.body(module) for each in walk(statement)):
            self._note(node, module)
        self.cells[module] = self.cells.pop(module)
        self.dotted.cache_clear()
        self.called.cache_clear()
        for name, values in self.assigned.items():
            if any(self.makes(known.MODELS, each) for each in values.values()):
                self.models.add(name)
        self.models -= {"", "self", *self.definitions}

    def is_own(self, package: str) -> bool:
        is_loaded = any(each.name == package for each in self.cells)
        return is_loaded or bool(self.files.find(package, sys.path))

    def _note(self, node: ast.AST, module: Module) -> None:
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                self._variables.add(name)
            case ast.Attribute(owner, name):
                self.words.add(name)
                if known.ONLY_OF_MODELS.fullmatch(name) and not self.dotted(owner):
                    self.models.add(last_name(owner))
                if name in ("load_state_dict", "load_weights"):
                    self.copies.add(last_name(owner))
            case ast.Assign([ast.Name(name)], value) if self._is_of_layers(value):
                self._libraries[name] = self.dotted(value)  # as in `L = keras.layers`
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                calls = (last_name(each) for each in walk(value) if isinstance(each, ast.Call))
                key = " ".join(calls) or last_name(value) or type(value).__name__
                self.assigned[last_name(target)][key] = value
                self.copies.update([last_name(target)] if known.COPIES.search(key) else [])
            case ast.FunctionDef(name) | ast.ClassDef(name):
                self.definitions[name].append(node)
                if isinstance(node, ast.ClassDef):
                    self.classes |= dict.fromkeys(node.body, node)
            case ast.Import(aliases):
                for each in aliases:
                    root = each.name.partition(".")[0]
                    self._import(each.name, each.asname or root, each.name if each.asname else root)
            case ast.ImportFrom(origin, aliases, level):
                package = [*module.name.split("."), *(["__init__"] if module.folders else [])]
                for each in aliases:
                    dotted = ".".join(filter(None, [*package[:-level], origin, each.name]))
                    self._import(dotted, each.asname or each.name, dotted)
            case ast.Call(func, arguments) if known.TAKES_LAYER_CODE.fullmatch(last_name(node)):
                self.hooks += arguments
                self.models.update(() if self.dotted(func) else path_of(func)[-2:-1])
            case ast.Call(ast.Attribute(_, "add_argument"), flags):
                texts = (str(getattr(each, "value", "")) for each in flags)
                self.options.update(each.lstrip("-").replace("-", "_") for each in texts)
            case ast.Call(ast.Name(name), arguments) if name == WRITE:
                file, text, is_appended = map(ast.literal_eval, arguments)
                self.files.write((self.home / file).resolve(), text, is_appended)
            case ast.Call(func) if known.SEARCH_PATHS.fullmatch(self.dotted(func)):
                # This forecasts the search path. A module that it misses is read on its import.
                parts = (each.value for each in walk(node) if isinstance(each, ast.Constant))
                folder = self.home.joinpath(*(each for each in parts if isinstance(each, str)))
                self._folders += [str(folder), str(self.home.parent)]

    def _is_of_layers(self, node: ast.expr) -> bool:
        dotted = self.dotted(node) if isinstance(node, ast.Attribute) else ""
        return any(known.LAYERS.fullmatch(dotted + each) for each in ("", ".Any"))

    def _import(self, imported: str, bound: str, dotted: str) -> None:
        if self._follow(imported):
            self._variables.add(bound)
        else:
            self._libraries[bound] = dotted
            self.words.update(imported.split("."))
            self._stars += [dotted.removesuffix(".*")] if bound == "*" else []

    def _follow(self, name: str) -> bool:
        """Load the user's modules along a dotted name, and return whether there are any."""
        modules = self.files.along(name, self._folders)
        for each in modules:
            with suppress(SyntaxError):  # it is raised again when the module is imported
                self.load(each)
        return bool(modules)

    def _dotted(self, node: ast.AST) -> str:
        """Return what an expression names in a library, such as `torch.nn.Linear`, or else ""."""
        match node:
            case ast.Name(name) if name not in self.definitions:
                return self._libraries.get(name) or min(self.meanings(name), key=_rank, default="")
            case ast.Call(ast.Name("getattr"), [owner, *_]) | ast.Subscript(ast.Attribute(owner)):
                return (dotted := self.dotted(owner)) and f"{dotted}.Any"
            # `layers` may be Keras's in one place, and a list in another.
            case ast.Attribute(ast.Name(name), method) if name in self._variables:
                is_list = hasattr(list, method) or name not in self._libraries
                return "" if is_list else f"{self._libraries[name]}.{method}"
            case ast.Attribute(owner, name):
                return (dotted := self.dotted(owner)) and f"{dotted}.{name}"
        return ""

    def meanings(self, name: str) -> list[str]:
        """Return what a name that nothing binds may be: a built-in, or from an `import *`."""
        modules = ["builtins"] if hasattr(builtins, name) else self._stars
        return [f"{each}.{name}" for each in modules if name not in self._variables]

    def _called(self, call: ast.AST) -> list[Any]:
        """Return the user's functions that a call may run."""
        if not isinstance(call, ast.Call) or self.dotted(call.func) or last_name(call) == "forward":
            return []
        found = self.definitions.get(last_name(call), [])
        functions = [each for each in found if isinstance(each, ast.FunctionDef)]
        functions += self._methods(found, "__init__")
        return functions or self.methods_of(call.func, "__call__")

    def methods_of(self, instance: ast.AST, name: str) -> list[Any]:
        """Return the methods of a name that a variable may have, by the classes that it is made of."""
        makers = map(last_name, self.assigned.get(last_name(instance), {}).values())
        return self._methods([e for each in makers for e in self.definitions.get(each, ())], name)

    def _methods(self, definitions: list[Any], name: str) -> list[Any]:
        classes = (each for each in self._ancestors(*definitions) if isinstance(each, ast.ClassDef))
        return [e for each in classes for e in each.body if getattr(e, "name", "") == name]

    def _ancestors(self, *classes: Any) -> list[Any]:
        for each in (found := [*classes]):
            for base in getattr(each, "bases", ()):
                found += (e for e in self.definitions.get(last_name(base), ()) if e not in found)
        return found

    def is_loaded(self, value: ast.AST) -> bool:
        name = self.dotted(getattr(value, "func", value)) or last_name(value)
        return bool(known.LOADS.fullmatch(name))

    def is_layer_class(self, node: ast.AST | None) -> bool:
        bases = (base for each in self._ancestors(node) for base in getattr(each, "bases", ()))
        return any(known.LAYERS.fullmatch(self.dotted(each)) for each in bases)

    def must_not_fail(self, function: Any) -> bool:
        """Return whether a method is a layer's own code, or one that Python calls by itself."""
        if function.name in ("__init__", "__call__", "forward", "call", "build"):
            return self.is_layer_class(self.classes.get(function))
        return bool(re.fullmatch("__.+__", function.name))

    def makes(self, kinds: re.Pattern[str], node: ast.AST) -> bool:
        """Return whether an expression, a class or a function gives a new model of these kinds."""
        for each in (pending := [node]):
            parts: list[Any] = []
            match each:
                case ast.ClassDef(name) if not known.LOSSES.search(name):
                    if self.is_layer_class(each):
                        return True
                case ast.Call(func) if kinds.fullmatch(self.dotted(func)):
                    return True
                case ast.Call(ast.Attribute(owner, name)) if known.GIVES_PART.fullmatch(name):
                    parts = [owner]
                case ast.Call():
                    parts = self.definitions.get(last_name(each), [])
                case ast.FunctionDef(_, _, body):
                    parts = _returned(each)
                    names = {*map(last_name, parts)} - {""}
                    assignments = (e for e in own_nodes(*body) if isinstance(e, ast.Assign))
                    parts += (e.value for e in assignments if last_name(e.targets[0]) in names)
            pending += (part for part in parts if part not in pending)
        return False

    def outermost_definitions(self) -> dict[str, Any]:
        """Return the classes and functions that make a model, and that no other one uses. If the
        script has none, its single layers and what it imports count."""
        body = self.body(self.entry)
        own = (each for each in body if isinstance(each, syntax.DEFINITIONS))
        found = {each.name: each for each in own if self.makes(known.MODELS, each)}
        bound = syntax.bound_names(*body)
        others = (each for name in bound for each in self.definitions.get(name, ()))
        found = found or {each.name: each for each in others if self.makes(known.LAYERS, each)}
        found = {name: each for name, each in found.items() if not _only_picks(each, found)}
        parts = self.parts_of([*found.values()], with_bases=True)
        return {name: each for name, each in found.items() if name not in parts}

    def parts_of(self, wholes: list[Any], *, with_bases: bool) -> set[str]:
        """Return the names of the other definitions that these mention, directly or in turn."""
        parts: set[str] = set()
        for whole in (pending := [*wholes]):
            roots = [whole] if with_bases or whole.name in parts else whole.body
            names = {e.id for root in roots for e in walk(root) if isinstance(e, ast.Name)}
            for name in names - parts - {whole.name}:
                pending += self.definitions.get(name, ())
                parts.add(name)
        return parts

    def is_given_arguments(self, name: str) -> bool:
        """Return whether some line keeps what a class or a function makes from arguments."""
        values = (value for each in self.assigned.values() for value in each.values())
        calls = (each for value in values for each in walk(value) if isinstance(each, ast.Call))
        return any(last_name(each) == name and (each.args or each.keywords) for each in calls)


def _returned(function: ast.FunctionDef) -> list[ast.expr]:
    return [e.value for e in own_nodes(*function.body) if isinstance(e, ast.Return) and e.value]


def _only_picks(function: Any, models: dict[str, Any]) -> bool:
    """Return whether a function must be told which of the file's models to return."""
    if isinstance(function, ast.ClassDef) or len(function.args.args) == len(function.args.defaults):
        return False
    called = {*map(last_name, _returned(function))}
    return len(called) > 1 and called.issubset(models)


def _rank(dotted: str) -> tuple[bool, bool]:
    """Return a key that puts first the likeliest of the names that an `import *` may have given."""
    return not known.MODELS.fullmatch(dotted), not known.LAYERS.fullmatch(dotted)
