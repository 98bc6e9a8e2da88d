"""What some code may change if it runs, as far as its text tells."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from convcalc.importers.scripts.parse import syntax
from convcalc.importers.scripts.parse.syntax import Path, arguments_of, last_name, path_of, walk
from convcalc.importers.scripts.select import known
from convcalc.importers.scripts.select.program import Program

Kind = Literal[
    "sets", "grows", "method", "layers", "anything", "rebinds", "weights", "settings", "saves", "is"
]
"""An object that is handed to an unknown method may have its "layers" changed, and one that is
handed to an unknown library "anything". "is" only follows a value back to where it comes from."""
_NEW_VALUES = (
    ast.BinOp | ast.UnaryOp | ast.Compare | ast.JoinedStr | ast.Lambda | syntax.DEFINITIONS
)
_BINDINGS = ast.stmt | ast.comprehension | ast.NamedExpr
_LONGEST_PATH = 4


class Change(NamedTuple):
    kind: Kind
    path: Path = ("",)
    """It names the object, as `self.losses` does."""
    name: str = ""
    """This is the attribute or the item that is set, or the method that is called."""
    is_direct: bool = True
    """If it is not, any part of that object may be the one that changes."""


class Changes:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._found: dict[ast.AST, set[Change]] = {}

    def of(self, node: Any) -> set[Change]:
        """Return the changes of a statement, an expression, or the call of a function."""
        if node in self._found:
            return self._found[node]
        self._found[node] = set()  # a function that calls itself changes nothing more by that
        body = node.body if isinstance(node, syntax.FUNCTIONS) else [node]
        nodes = [each for root in body for each in walk(root)]
        found = self._followed({change for each in nodes for change in self._of_node(each)}, nodes)
        if isinstance(node, syntax.FUNCTIONS):
            outer, bound = syntax.outer_names(*body), {*syntax.bound_names(*body)}
            local = bound - outer - {*syntax.parameters_of(node)}
            found = {each for each in found if each.path[0] not in local}
            found |= {Change("rebinds", (name,)) for name in outer & bound}
        self._found[node] = found
        return found

    def _followed(self, changes: set[Change], nodes: list[ast.AST]) -> set[Change]:
        """Return some changes, with what they mean for the objects that their names are bound to."""
        bindings = defaultdict(list)
        for each in (each for each in nodes if changes and isinstance(each, _BINDINGS)):
            for name in syntax.bound_names(*syntax.targets_of(each)):
                bindings[name].append(each)
        for change in (pending := [*changes]):
            new = {e for each in bindings[change.path[0]] for e in self._through(change, each)}
            pending += new - changes
            changes = changes | new
        return changes

    def sources_after(self, block: ast.stmt, name: str) -> set[Path]:
        """Return the sources of a name's value after a block that binds it."""
        return {each.path for each in self._followed({Change("is", (name,))}, walk(block))}

    def sources(self, node: Any) -> set[Path]:
        """Return the objects that a value may be, be a part of, or hold. For a statement, that is
        the value that it assigns."""
        is_target = isinstance(getattr(node, "ctx", None), ast.Store)
        if is_target or isinstance(node, _NEW_VALUES) or self._program.dotted(node):
            return set()
        if path_of(node)[0]:
            return {path_of(node)}
        parts = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.stmt)]
        if isinstance(node, ast.Call):
            called, dotted = self._program.called(node), self._program.dotted(node.func)
            if called and called[0].name != "__init__":
                cached = {(each.name,) for each in called if each.decorator_list}
                return cached | {e.path for e in self._of_own_functions(node) if e.kind == "is"}
            if not (called or dotted):
                method = last_name(node)
                is_part = known.GIVES_PART.fullmatch(method) or hasattr(list, method)
                parts = [getattr(node.func, "value", node.func)] if is_part else []
            elif known.only_reads(dotted) and not known.HOLDS_ARGUMENTS.fullmatch(dotted):
                parts = []
        return {path for each in parts for path in self.sources(each)}

    def _through(self, change: Change, node: Any) -> set[Change]:
        """Return what a change means for the sources of the value, or the assignment, that it is to."""
        is_alias = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
        same = path_of(node.value if is_alias else node)
        sources, whole = self.sources(node), same + change.path[1:]
        if sources == {same} and len(whole) <= _LONGEST_PATH:
            return {change._replace(path=whole)}
        return {change._replace(path=each, is_direct=False) for each in sources}

    def _to(self, node: ast.AST, kind: Kind, name: str = "") -> set[Change]:
        return self._through(Change(kind, name=name), node)

    def _of_node(self, node: ast.AST) -> set[Change]:
        match node:
            case ast.Assign([target]) | ast.AugAssign(target) if _updates_weights(target, node):
                return {Change("weights")}
            case ast.AugAssign(ast.Name(name)):
                return {Change("grows", (name,), "__iadd__")}
            case ast.Assign([ast.Attribute(owner, name)], ast.Constant(None)):
                return self._to(owner, "layers") | self._to(owner, "sets", name)
            case ast.Subscript(owner, _, ast.Load()) if self._grows_by_reading(owner):
                return self._to(owner, "grows", "__getitem__")
            case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
                return self._to(owner, "sets", "".join(path_of(node)[len(path_of(owner)) :]))
            case ast.Attribute(owner, _, ast.Del()) | ast.Subscript(owner, _, ast.Del()):
                return self._to(owner, "anything")
            case ast.Call():
                inner = {each for each in self._of_own_functions(node) if each.kind != "is"}
                return inner | self._of_call(node)
            case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
                return self._to(value, "is")
        return set()

    def _grows_by_reading(self, node: ast.expr) -> bool:
        """Return whether it may be a vocabulary, which gains the words that are looked up in it."""
        makers = map(last_name, self._program.assigned.get(last_name(node), {}).values())
        changes = map(self.of, self._program.methods_of(node, "__getitem__"))
        return "defaultdict" in makers or any(e.kind == "grows" for each in changes for e in each)

    def _of_call(self, call: ast.Call) -> set[Change]:
        name, dotted = last_name(call), self._program.dotted(call.func)
        owner = None if dotted else getattr(call.func, "value", None)
        if known.SETTINGS.fullmatch(dotted):
            return {Change("settings")}
        if owner and known.GROWS.fullmatch(name):
            return self._to(owner, "grows", name)
        is_own = self._program.called(call) and not hasattr(list, name)
        if is_own or name in self._program.models:
            return set()
        found = {Change("weights")} if known.CHANGES_WEIGHTS.fullmatch(name) else set()
        if name.startswith("save"):
            found |= {Change("saves", name=ast.unparse(each)) for each in call.args}
        if owner and self._training_shapes(owner, name):
            found |= self._to(owner, "anything", name)
        converts = name == "to" and known.DTYPES.search(ast.unparse(call).rpartition(".to(")[2])
        is_harmless = known.leaves_layers_alone(name) and not converts
        if owner and (not is_harmless or name.startswith("fit")):
            found |= self._to(owner, "method", name)
        given = arguments_of(call)
        if known.CHANGES_ARGUMENT.fullmatch(dotted) or "out" in given:
            changed = [given[key] for key in (0, "out") if key in given]
        else:
            changed = [] if is_harmless or known.only_reads(dotted) else [*given.values()]
        if not dotted:  # as in `make_optimizer(net.parameters())`
            changed = [each for each in changed if last_name(each) != "parameters"]
        kind: Kind = "anything" if dotted else "layers"
        return found.union(*(self._to(each, kind, name) for each in changed))

    def _training_shapes(self, layer: ast.expr, method: str) -> bool:
        """Return whether a layer learns a vocabulary by this, or a callback may freeze some."""
        if method == "adapt":
            return "Normalization" not in self._program.assigned.get(last_name(layer), ())
        definitions = self._program.definitions if method == "fit" else {}
        callbacks = (e for name in definitions if name.startswith("on_") for e in definitions[name])
        return any(e.name == "trainable" for each in callbacks for e in self.of(each))

    def _of_own_functions(self, call: ast.Call) -> Iterator[Change]:
        """Yield the changes of the user's functions that a call runs, or that it may."""
        program, given = self._program, arguments_of(call)
        owner = {-1: call.func.value} if isinstance(call.func, ast.Attribute) else {}
        called = program.called(call)
        values = [*given.values(), *program.assigned.get(last_name(call), {}).values()]
        names = [path_of(each)[-1] for each in values]
        if last_name(call) in program.models:
            values, names = program.hooks, [*map(last_name, program.hooks)]
        named = (each for name in names for each in program.definitions.get(name, ()))
        callbacks = [e for e in (*values, *named) if isinstance(e, ast.FunctionDef | ast.Lambda)]
        for function in called + callbacks:
            parameters = syntax.parameters_of(function)
            for change in self.of(function):
                if (name := change.path[0]) not in parameters:
                    yield change
                    continue
                at = parameters.index(name) - (function in program.classes)
                for key, argument in (given | owner).items():
                    if function not in called or str(key).startswith("*"):
                        yield from self._through(change._replace(is_direct=False), argument)
                    elif key in (at, name):
                        yield from self._through(change, argument)


def _updates_weights(target: ast.expr, node: Any) -> bool:
    """Return whether weights keep their shape, as in `p.data -= step` and `conv.weight[0] = 0`."""
    path = path_of(target)
    is_from_itself = isinstance(node, ast.AugAssign)
    is_from_itself |= isinstance(node.value, ast.BinOp) and path_of(node.value.left) == path
    is_in_weights = path[0] != "self" and not {"weight", "bias", "data"}.isdisjoint(path[1:])
    return "grad" in path[1:] or (is_in_weights and (is_from_itself or not path[-1]))
