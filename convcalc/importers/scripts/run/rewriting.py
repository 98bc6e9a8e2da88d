"""Rewriting a script so that it can go on without any one of its lines, as `unknowns` describes.

For that, `n = len(names)` becomes `n = len(·tracker.known(names))` within a `try`, whose handler is
`[n] = ·tracker.bindings(7, ·tracker.failed(7))`. That name is a built-in, and holds the `Tracker`.
"""

import ast
import sys
from copy import copy
from typing import Any

from convcalc.importers.scripts.parse import syntax
from convcalc.importers.scripts.parse.syntax import last_name, own_nodes, walk
from convcalc.importers.scripts.places import Place
from convcalc.importers.scripts.run.unknowns import Tracker
from convcalc.importers.scripts.select import known

SIGN = "·"
"""No Python name starts with this, so none of the user's can clash with ours."""
_YIELDS = ast.Yield | ast.YieldFrom
_MOST_DEPTH = 5
"""Python allows 20 nested blocks, so a deeper one fails together with the one around it."""
_Body = list[ast.stmt]


class Rewriter:
    def __init__(self, tracker: Tracker, file: str) -> None:
        self._lines, self._selection, self._file = tracker.lines, tracker.selection, file
        self._program = tracker.selection.program
        self._scope: Any = None
        self._current: Any = None
        self._depth = 0
        self._separate: set[ast.AST] = set()

    def rewritten(self, node: Any) -> Any:
        """Return a new node or list of them, as the old ones are still asked what they may change."""
        if isinstance(node, list):
            parts = map(self.rewritten, node)
            return [e for part in parts for e in (part if isinstance(part, list) else [part])]
        if isinstance(node, ast.stmt):
            self._current = node
            return [ast.copy_location(each, node) for each in self._statement(node)]
        if isinstance(node, ast.expr):
            return ast.copy_location(self._expression(node), node)
        return self._with_parts(node) if getattr(node, "_fields", ()) else node

    def _with_parts(self, node: Any) -> Any:
        self._separate.update(self._selection.separate_parts(node))
        new = copy(node)
        for name, part in ast.iter_fields(node):
            if name not in ("pattern", "annotation", "returns"):
                setattr(new, name, self.rewritten(part))
        if isinstance(node, ast.withitem):
            new.context_expr = _hook("entered", new.context_expr)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            new.value = _hook("assigned", self._line(node), new.value)
        elif isinstance(node, ast.arg) and node not in self._selection.needed:
            new.annotation = None  # it may name a library that is left out
        return new

    def _expression(self, node: Any) -> ast.expr:
        if node in self._separate and self._selection.is_left_out(node):
            return _hook("left_out", self._line(node))
        new = self._with_parts(node)
        if isinstance(node, ast.Call) and last_name(node) in ("exists", "isfile") and node.args:
            new = _hook("unless_saved", self._line(node), new)
        is_read = isinstance(getattr(node, "ctx", None), ast.Load) and syntax.path_of(node) != ("",)
        is_passed_on = node in self._separate or node is getattr(self._current, "value", None)
        if is_read or (self._program.called(node) and not is_passed_on):
            new = _hook("known", new)
        if node not in self._separate or isinstance(node, ast.Constant) or not self._may_move(node):
            return new  # type: ignore[no-any-return]
        new = _hook("assigned", self._line(node), new) if isinstance(node, ast.Call) else new
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        return _hook("maybe", self._line(node), ast.Lambda(no_parameters, new))

    def _may_move(self, node: ast.expr) -> bool:
        """Return whether an expression means the same within a lambda."""
        for each in walk(node):
            is_reflection = getattr(each, "id", "") in ("super", "locals", "vars", "eval")
            if is_reflection or isinstance(each, ast.NamedExpr | ast.Await | _YIELDS):
                return False
        return not isinstance(self._scope, ast.ClassDef)

    def _line(self, node: Any) -> ast.expr:
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        self._lines.append((node, Place(self._file, node.lineno, node.col_offset, end)))
        return ast.Constant(len(self._lines) - 1)

    def _statement(self, node: Any) -> _Body:
        match node:
            case ast.ImportFrom("__future__") | ast.FunctionDef("__del__"):
                return [ast.Pass()]
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                return [each for alias in aliases for each in self._import(node, alias)]
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                return [self._tolerant(node, self._definition(node))]
        is_left_out = self._selection.is_left_out(node)
        if self._jumps_out(node):  # so its failure must end the loop or the function around it
            failing = ast.Expr(_hook("known", _hook("left_out", self._line(node))))
            return [failing if is_left_out else self._with_blocks(node)]
        if is_left_out:
            return [self._going_on(node, "left_out")]
        if self._depth >= _MOST_DEPTH and syntax.blocks(node):
            return [self._with_blocks(node)]
        tolerant = self._tolerant(node, self._with_blocks(node))
        if isinstance(node, ast.For) and self._selection.is_alike_each_turn(node):
            header = ast.copy_location(ast.Assign([node.target], node.iter), node)
            body = self.rewritten(node.body)
            once = ast.For(_name(SIGN, ast.Store()), ast.Constant("1"), body, [])
            tolerant.handlers[0].body = [self._going_on(header), self._tolerant(node, once)]
        return [tolerant]

    def _with_blocks(self, node: Any) -> Any:
        self._depth += 1
        new = self._with_parts(node)
        self._depth -= 1
        match node:
            case ast.Try(_, [_, *_] as handlers):
                kinds = self.rewritten([each.type for each in handlers])
                new.body = [_catching([each or _name("Exception") for each in kinds], new.body)]
                # Not even a bare `except` may swallow a refusal.
                new.handlers.insert(0, _handler("Refusal", ast.Raise()))
            case ast.With([ast.withitem(ast.Call(func, kinds))]) if last_name(func) == "suppress":
                new.body = [_catching(kinds, new.body)]
        return new

    def _jumps_out(self, node: ast.stmt) -> bool:
        """Return whether a statement may decide that the ones after it do not run."""
        selection, nodes = self._selection, own_nodes(node)
        loops = [each for each in nodes if isinstance(each, ast.For | ast.While)]
        if node in loops and selection.trains(walk(node)):
            return False
        is_main = getattr(self._scope, "name", "") in selection.makers
        in_loops = {*own_nodes(*loops)}
        for each in nodes:
            match each:
                case ast.Return(None | ast.Constant()) if is_main and each not in selection.needed:
                    pass  # it only gives up, as where its data is absent
                case ast.Return() | ast.Yield() | ast.YieldFrom():
                    return True
                case ast.Raise() | ast.Assert() if each in selection.needed:
                    return True
                case ast.Break() | ast.Continue() if each not in in_loops:
                    return True
        return False

    def _going_on(self, node: ast.stmt, hook: str = "failed") -> ast.stmt:
        """Return the statement that takes the place of one that has failed or is left out."""
        line, names = self._line(node), syntax.bound_names(node)
        targets = ast.List([_name(each, ast.Store()) for each in names], ast.Store())
        return ast.Assign([targets], _hook("bindings", line, _hook(hook, line)))

    def _tolerant(self, node: ast.stmt, new: ast.stmt) -> ast.Try:
        return ast.Try([new], [_handler("FAILURES", self._going_on(node))], [], [])

    def _import(self, node: Any, alias: ast.alias) -> _Body:
        """Return the import of one name, which runs if it is needed or costs nothing."""
        is_needed, statements = alias in self._selection.needed, list[ast.stmt]()
        aliases = {alias: is_needed}
        if isinstance(node, ast.Import) and "." in alias.name and not alias.asname:
            package, *_, last = alias.name.split(".")
            aliases = {ast.alias(package): is_needed}
            aliases[ast.alias(alias.name, f"_{SIGN}")] = is_needed and last in self._selection.keys
        for each, is_needed in aliases.items():
            single, name = copy(node), getattr(node, "module", each.name) or ""
            single.names = [each]
            is_own = getattr(node, "level", 0) or self._program.is_own(name.partition(".")[0])
            runs = is_needed or is_own or name in sys.modules or known.PLAIN.fullmatch(name)
            statement = single if runs else self._going_on(single, "left_out")
            statements.append(self._tolerant(single, statement))
        return statements

    def _definition(self, node: Any) -> Any:
        header, inner = copy(node), copy(self)
        header.decorator_list = [e for e in node.decorator_list if e in self._selection.needed]
        header.body, header.returns, inner._scope, inner._depth = [], None, node, 0
        new, body = self._with_parts(header), inner.rewritten(node.body)
        is_generator = any(isinstance(each, _YIELDS) for each in own_nodes(*node.body))
        if isinstance(node, ast.ClassDef) or is_generator:
            new.body = body
        elif self._program.must_not_fail(node):
            new.body = [_catching([_name("BaseException")], body)]
        else:
            leaving = ast.Return(_hook("failed", self._line(node)))
            new.body = [ast.Try(body, [_handler("FAILURES", leaving)], [], [])]
        return new


def _name(name: str, context: ast.expr_context | None = None) -> ast.Name:
    return ast.Name(name, context or ast.Load())


def _hook(name: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(_name(SIGN + "tracker"), name, ast.Load()), [*arguments], [])


def _handler(kinds: str, handling: ast.stmt) -> ast.ExceptHandler:
    return ast.ExceptHandler(_name(SIGN + kinds), None, [handling])


def _catching(kinds: list[Any], body: _Body) -> ast.stmt:
    return ast.With([ast.withitem(_hook("catching", *kinds))], body)
