"""Following an expression through the user's own functions, without running it."""

import ast
from collections.abc import Callable, Hashable

from convcalc.importers.scripts import vocabulary
from convcalc.importers.scripts.calls import Arguments, call_function, call_method
from convcalc.importers.scripts.objects import Objects
from convcalc.importers.scripts.things import (
    CONSTANTS,
    NOTHING,
    UNBOUND,
    Binding,
    Module,
    Scope,
    Thing,
    Things,
    union,
)

# Past these, one of the user's functions is taken to change whatever it is given.
_MOST_CALLS = 3000
_DEEPEST_CALL = 16


class Expressions:
    """`follow` goes through the statements of a function's body."""

    def __init__(self, objects: Objects, follow: Callable[[list[ast.stmt], Scope], None]) -> None:
        self.objects = objects
        self.follow = follow
        self.results: dict[Hashable, Things] = {}
        """Of the calls that the present clause has made."""
        self._running: list[ast.AST] = []

    def look_up(self, name: str, scope: Scope) -> Things:
        while scope.outer and name not in scope.names:
            scope = scope.outer
        if scope.outer:
            return scope.names[name].things
        return self.member(scope.module, name) or self.objects.library(f"builtins.{name}")

    def member(self, module: Module, name: str) -> Things:
        clause, binding = self.objects.clause, module.scope.names.get(name, UNBOUND)
        clause.needs |= binding.clauses
        last = max((each.time for each in binding.clauses), default=-1)
        stars = [star for star in module.stars if star.time > last]
        clause.needs.update(stars)
        if binding.things or not stars or name in __builtins__:  # type: ignore[operator]
            return binding.things
        origins = (getattr(star.node, "module", "") for star in stars)
        return union(self.objects.library(f"{origin}.{name}") for origin in origins)

    def bind(self, name: str, things: Things, scope: Scope) -> None:
        clause, is_sure = self.objects.clause, name not in scope.declared_outside
        while not is_sure and scope.outer:
            scope = scope.outer
            if name in scope.names:
                break
        old, new = scope.names.get(name, UNBOUND), Binding(frozenset({clause}), things)
        if not scope.outer:
            is_outside_main = any(not each.statement.is_under_main for each in old.clauses)
            if clause.statement.is_under_main and is_outside_main and not self.objects.obeys_main:
                return
            if (scope.module, name) not in clause.binds:
                scope.module.history[name].append(clause)
            clause.binds[scope.module, name] = (
                clause.binds.get((scope.module, name), NOTHING) | things
            )
        scope.names[name] = new if is_sure else old.joined(new)

    def assign(self, target: ast.expr, things: Things, scope: Scope) -> None:
        match target:
            case ast.Name(name):
                self.bind(name, things, scope)
            case ast.Starred(inner):
                self.assign(inner, self.objects.literal(things), scope)
            case ast.Tuple(items) | ast.List(items):
                is_fixed = not any(isinstance(item, ast.Starred) for item in items)
                for at, item in enumerate(items):
                    self.assign(item, self._item(things, at if is_fixed else None), scope)
            case ast.Attribute(owner) | ast.Subscript(owner):
                owners, key = self._unread(owner, scope), self._key(target, scope)
                for module in filter(None, (each.module for each in owners)):
                    if key:
                        self.bind(key, things, Scope(module, module.scope, {}, {key}))
                if key != "grad":
                    self.objects.store(owners, key, things)

    def _item(self, things: Things, at: int | None) -> Things:
        return union(
            each.attributes.get(f"at {at}") or self.objects.parts(frozenset({each}))
            for each in things
        )

    def _key(self, node: ast.expr, scope: Scope) -> str | None:
        match node:
            case ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
                return name
            case ast.Subscript(_, index):
                self.value(index, scope)
        return None

    def value(self, node: ast.AST | None, scope: Scope) -> Things:
        things = self._unread(node, scope)
        self.objects.read(things)
        return things

    def _unread(self, node: ast.AST | None, scope: Scope) -> Things:
        """What `node` gives, where only one attribute of that may be of use."""
        objects = self.objects
        match node:
            case None | ast.Constant():
                return CONSTANTS
            case ast.Name(name):
                return self.look_up(name, scope)
            case ast.Attribute(owner, "__dict__"):
                return objects.namespace(self._unread(owner, scope))
            case ast.Attribute(owner) | ast.Subscript(owner):
                owners = self._unread(owner, scope)
                if isinstance(node, ast.Subscript):  # looking a key up adds it
                    objects.change(frozenset(e for e in owners if e.maker.endswith("defaultdict")))
                return self._attribute(owners, self._key(node, scope))
            case ast.Call():
                return self.call(node, scope)
            case ast.Lambda():
                return self.function(node, scope)
            case ast.NamedExpr(target, inner):
                self.assign(target, things := self.value(inner, scope), scope)
                return things
            case ast.Starred(inner):
                return objects.parts(self.value(inner, scope))
            case ast.Tuple(items) if not any(isinstance(each, ast.Starred) for each in items):
                return objects.row(self.value(item, scope) for item in items)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return self.objects.literal(union(self.value(item, scope) for item in items))
            case ast.Dict(keys, values):
                found: dict[str | None, Things] = {}
                for key, inner in zip(keys, values, strict=True):
                    item = self.value(inner if key else ast.Starred(inner), scope)
                    label = self._key(ast.Subscript(inner, key or ast.Constant(0)), scope)
                    found[label] = found.get(label, NOTHING) | item
                return objects.new(kind="literal", attributes=found)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, Scope(scope.module, scope))
            case ast.IfExp(test, first, second):
                self.value(test, scope)
                return self.value(first, scope) | self.value(second, scope)
            case ast.BoolOp(_, values):
                return union(self.value(each, scope) for each in values)
            case ast.Yield(inner) | ast.YieldFrom(inner):
                things = self.value(inner, scope)
                scope.returns |= self.objects.literal(things | objects.parts(things))
                return CONSTANTS
        children = (each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr))
        operands = union(self.value(child, scope) for child in children)
        if isinstance(node, ast.BinOp) and any(
            each.kind == "literal" for each in operands - CONSTANTS
        ):
            return self.objects.literal(objects.parts(operands))
        return CONSTANTS if operands <= CONSTANTS else objects.new(operands, kind="result")

    def _attribute(self, owners: Things, name: str | None) -> Things:
        self.objects.read(owners, name)
        members = union(self.member(each.module, name) for each in owners if each.module and name)
        others = frozenset(each for each in owners if not (each.module and name))
        if name in vocabulary.VALUES and not any(e.library or name in e.attributes for e in others):
            self.objects.read(others)
            return members | self.objects.new(kind="result")
        return members | self.objects.parts(others, name)

    def _comprehension(
        self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp, scope: Scope
    ) -> Things:
        for loop in node.generators:
            self.assign(loop.target, self.objects.parts(self.value(loop.iter, scope)), scope)
            for test in loop.ifs:
                self.value(test, scope)
        if isinstance(node, ast.DictComp):
            return self.objects.literal(self.value(node.key, scope) | self.value(node.value, scope))
        return self.objects.literal(self.value(node.elt, scope))

    def function(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda, scope: Scope
    ) -> Things:
        given = node.args
        positional = [*given.posonlyargs, *given.args][::-1]
        defaults = [
            *zip(positional, given.defaults[::-1], strict=False),
            *zip(given.kwonlyargs, given.kw_defaults, strict=True),
        ]
        attributes = {each.arg: self.value(default, scope) for each, default in defaults}
        return self.objects.new(code=node, scope=scope, attributes=attributes)

    def call(self, node: ast.Call, scope: Scope, *, is_discarded: bool = False) -> Things:
        spread = next(
            (n for n, each in enumerate(node.args) if isinstance(each, ast.Starred)), None
        )
        values = [self.value(each, scope) for each in node.args]
        named = [(None, each) for each in values[spread:] if spread is not None] + [
            (each.arg, self.value(each.value if each.arg else ast.Starred(each.value), scope))
            for each in node.keywords
        ]
        arguments = Arguments(node, tuple(values[:spread]), tuple(named), is_discarded)
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                receiver = self.look_up("self", scope)
                bases = union(each.classes for each in self.look_up("__class__", scope))
                return self._call_method(receiver, name, arguments, bases)
            case ast.Attribute(owner, name):
                return union(
                    self._call_attribute(each, name, arguments)
                    for each in self._unread(owner, scope)
                )
            case ast.Name("globals" | "vars" | "locals") if not node.args:
                self.objects.namespace(frozenset({scope.module.thing}))
        return self.call_each(self.value(node.func, scope), arguments)

    def _call_attribute(self, owner: Thing, name: str, arguments: Arguments) -> Things:
        owners = frozenset({owner})
        if owner.module or owner.library or (name in owner.attributes and not owner.code):
            return self.call_each(self._attribute(owners, name), arguments)
        self.objects.read(owners)
        return self._call_method(owners, name, arguments, owners)

    def _call_method(
        self, receiver: Things, name: str, arguments: Arguments, classes: Things
    ) -> Things:
        found = (
            [method for method in each.attributes.get(name, ()) if method.code]
            for owner in classes
            for each in owner.lineage()
        )
        if not (methods := next(filter(None, found), None)):
            self._call_back(arguments, self.objects.parts(receiver))
            return call_method(self.objects, receiver, name, arguments)
        results = []
        for method in methods:
            marks = {getattr(each, "id", "") for each in getattr(method.code, "decorator_list", ())}
            is_class = any(each.code for each in receiver) and "classmethod" not in marks
            is_unbound = (
                is_class or "staticmethod" in marks or isinstance(method.code, ast.ClassDef)
            )
            results.append(
                self._call(method, arguments if is_unbound else arguments.after(receiver))
            )
        return union(results)

    def call_each(self, callees: Things, arguments: Arguments) -> Things:
        self.objects.read(callees)
        return union(self._call(callee, arguments) for callee in callees)

    def _call(self, callee: Thing, arguments: Arguments) -> Things:
        objects, callees = self.objects, frozenset({callee})
        if callee.library:
            self._call_back(arguments, NOTHING)
            return call_function(objects, callee.library, arguments)
        if isinstance(callee.code, ast.ClassDef):
            instance = objects.new(classes=callees)
            self._call_method(instance, "__init__", arguments._replace(is_discarded=True), callees)
            return instance
        if callee.code:
            return self._enter(callee, arguments)
        if any("__call__" in each.attributes for each in callee.lineage()):
            return self._call_method(callees, "__call__", arguments, callees)
        if callee.maker in ("operator.attrgetter", "operator.itemgetter"):
            return objects.parts(arguments.everything)
        # A model or a layer; or one of the user's functions, inside a `partial` or a decorator.
        wrapped = frozenset(each for each in callee.held if each.code and not callee.classes)
        given = Arguments(None, (), ((None, arguments.everything | frozenset(callee.held)),))
        results = union(self._call(each, given) for each in wrapped)
        return results or objects.new(callees | arguments.everything, kind="result")

    def _call_back(self, arguments: Arguments, inside: Things) -> None:
        """A library may call a function that it is given, as `model.apply(freeze)` does."""
        given = arguments.everything
        functions = {
            each for each in given if each.code and not isinstance(each.code, ast.ClassDef)
        }
        for function in functions:
            others = given - functions
            anything = inside | others | self.objects.parts(others)
            self._enter(function, Arguments(None, (), ((None, anything),)))

    def _enter(self, function: Thing, arguments: Arguments) -> Things:
        code, key = function.code, (function, arguments.positional, arguments.named)
        assert function.scope and code and not isinstance(code, ast.ClassDef)
        if key in self.results:
            return self.results[key]
        if self._running.count(code) > 1:
            return self.objects.new(arguments.everything, kind="unknown")
        if len(self.results) > _MOST_CALLS or len(self._running) > _DEEPEST_CALL:
            self.objects.change(arguments.everything, is_deep=True)
            return self.objects.new(arguments.everything, kind="unknown")
        scope = Scope(function.scope.module, function.scope)
        self._pass(function, code.args, arguments, scope)
        self._running.append(code)
        self.follow([ast.Return(code.body)] if isinstance(code, ast.Lambda) else code.body, scope)
        self._running.pop()
        self.results[key] = scope.returns or CONSTANTS
        return self.results[key]

    def _pass(
        self, function: Thing, parameters: ast.arguments, arguments: Arguments, scope: Scope
    ) -> None:
        spread = union(things for name, things in arguments.named if name is None)
        names = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        given = dict(arguments.named) | dict(zip(names, arguments.positional, strict=False))
        for name in (*names, *(each.arg for each in parameters.kwonlyargs)):
            things = given.pop(name, None) or function.attributes.get(name, NOTHING) | spread
            self.bind(name, things, scope)
        rest = union([*given.values(), *arguments.positional[len(names) :]])
        for each in filter(None, (parameters.vararg, parameters.kwarg)):
            self.bind(each.arg, self.objects.literal(rest), scope)
