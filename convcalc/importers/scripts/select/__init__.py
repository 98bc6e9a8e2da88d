"""Which lines the model needs, found by following names back from its layers.

A line is needed if it makes or freezes a layer, changes a setting, or binds or changes a name that a
needed line reads. Every other line runs too, unless it takes time or touches a file. What is left out
becomes unknown as the script runs, so a line that is missed here gives an error, and no other model.
"""

import ast
from collections import defaultdict
from functools import cache
from typing import Any

from convcalc.importers.scripts.parse import syntax
from convcalc.importers.scripts.parse.syntax import Path, bound_names, last_name, path_of, walk
from convcalc.importers.scripts.select import known
from convcalc.importers.scripts.select.changes import Change, Changes
from convcalc.importers.scripts.select.program import Program

_Names = set[str]
_NO_PARTS = ast.stmt | ast.expr_context


class Selection:
    """It reads each block backwards, and `live` has the names that the later lines need.

    A line is a simple statement, the header of a block, or one of its `separate_parts`.
    """

    def __init__(self, program: Program, wanted: str) -> None:
        self.program, self.changes, self._wanted = program, Changes(program), wanted
        self.needed: set[ast.AST] = set()
        self.globals = {wanted} - {""}
        """These names are needed wherever they are bound, as a function or a module reads them."""
        self.keys: _Names = set()
        """These are the attributes and the texts that needed lines mention."""
        self.libraries: _Names = set()
        self.makers: _Names = set()
        """These functions make or freeze layers, or change a setting."""
        self._whole: _Names = set()
        """A layer may call these functions, so all their lines are needed."""
        self._at_start: dict[ast.AST, _Names] = defaultdict(set)
        """These names are needed at the start of a loop's turn, or of a function."""
        self._kept: set[ast.AST] = set()
        """A needed function runs these too, although no size comes from them."""
        self._local, self._arguments = set[str](), set[str]()
        """The function that is being read has these locals, and its changes to these count."""
        self._seeds = 0
        """This counts the lines so far that shape a model themselves, or call a maker."""
        self._nodes = cache(self._nodes_of)
        self.update()

    def update(self) -> None:
        program, size = self.program, None
        self.models = (program.models | {self._wanted}) - {"", *program.definitions}
        """The lines that make these are needed anyway, so reading one of them needs nothing."""
        self._whole.update(map(last_name, program.hooks))
        while size != (size := self._size()):
            for module in program.cells:
                body, live = program.body(module), set[str]()
                if module != program.entry:  # as in `config.WIDTH`
                    self.globals |= self.keys.intersection(bound_names(*body))
                self._block(body, live, returns=False)
                self.globals |= live

    @property
    def layer_packages(self) -> _Names:
        """Return the packages, such as `torch`, whose layers the needed lines use."""
        return {each.partition(".")[0] for each in filter(known.LAYERS.fullmatch, self.libraries)}

    def _size(self) -> int:
        sets: list[set[Any]] = [self.needed, self.globals, self.keys, self.makers, self._whole]
        return sum(map(len, [*sets, *self._at_start.values()]))

    def separate_parts(self, node: ast.AST) -> list[ast.expr]:
        """Return the parts of a node that may be left out or fail while the rest of its line runs."""
        match node:
            case ast.Call() if self.program.called(node):
                return [*syntax.arguments_of(node).values()]
            case ast.withitem(manager):
                return [manager]
            case ast.Assign([ast.Tuple()], ast.Tuple(parts)) | ast.Return(ast.Tuple(parts)):
                return [each for each in parts if not isinstance(each, ast.Starred)]
            case ast.Return(ast.Dict(_, parts)):
                return parts
            case ast.Return(ast.expr() as value):
                return [value]
        return []

    def _nodes_of(self, line: ast.AST) -> list[ast.AST]:
        separate = set()
        for node in (nodes := [line]):
            separate.update(self.separate_parts(node))
            children = ast.iter_child_nodes(node)
            nodes += (e for e in children if e not in separate and not isinstance(e, _NO_PARTS))
        return nodes

    def is_left_out(self, line: ast.AST) -> bool:
        """Return whether a line or a loop is not needed, and takes time or touches a file."""
        is_loop = isinstance(line, ast.For | ast.While)
        nodes = walk(line) if is_loop else self._nodes(line)
        calls = [each for each in nodes if isinstance(each, ast.Call)]
        if line in self.needed or line in self._kept or any(map(self._calls_maker, calls)):
            return False
        if is_loop:
            is_endless = isinstance(getattr(line, "test", None), ast.Constant)
            calls = [each for each in calls if last_name(each) != "print"]
            if is_endless or Change("weights") in self.changes.of(line):
                return True
        return any(map(self._is_slow, calls))

    def _is_slow(self, call: ast.Call) -> bool:
        name, dotted = last_name(call), self.program.dotted(call.func)
        if dotted == "builtins.open":  # the guard must learn that the file on disk is out of date
            return not any(ast.unparse(each).startswith(("'w", "'a")) for each in call.args[1:2])
        if dotted or self.program.called(call):
            return bool(dotted) and not known.PLAIN.fullmatch(dotted)
        return name in self.models or name == "forward" or known.is_passed_over(name)

    def is_output(self, line: ast.AST) -> bool:
        call = line.value if isinstance(line, ast.Expr | ast.Assign) else line
        is_library_call = isinstance(call, ast.Call) and not self.program.called(call)
        return is_library_call and bool(known.OUTPUT.fullmatch(last_name(call)))

    def _calls_maker(self, node: ast.AST) -> bool:
        return last_name(node) in self.makers and bool(self.program.called(node))

    def may_make_layer(self, node: ast.AST) -> bool:
        calls = [each for each in walk(node) if isinstance(each, ast.Call)]
        names = filter(None, (self.program.dotted(each.func) for each in calls))
        is_of_library = any(known.LAYERS.fullmatch(e) or not known.only_reads(e) for e in names)
        return is_of_library or any(map(self._calls_maker, calls))

    def gives_model(self, value: ast.expr) -> bool:
        """Return whether a value that is assigned may be a new model, or one that is loaded."""
        is_unseen = isinstance(value, ast.Call) and not self.program.dotted(value.func)
        is_unseen |= self.program.is_loaded(value)
        return (is_unseen and value in self.needed) or self.may_make_layer(value)

    def trains(self, nodes: list[ast.AST]) -> bool:
        """Return whether some code trains or evaluates a model, and not an encoder of labels."""
        methods = (each for each in nodes if isinstance(each, ast.Attribute))
        trainers = (each for each in methods if known.TRAINS.fullmatch(each.attr))
        return any(e.attr == "backward" or last_name(e.value) in self.models for e in trainers)

    def is_alike_each_turn(self, loop: ast.For) -> bool:
        """Return whether a loop, such as one over folds, only builds the same model anew."""
        bound, live = {*bound_names(*loop.body)}, self._at_start[loop]
        changed = {each.path[0] for each in self.changes.of(loop) if each.is_direct} - bound
        carried = (bound & live) | (changed & (live | self.globals | self.models))
        return loop in self.needed and bool(bound & self.models) and not carried

    def _is_live(self, path: Path, live: _Names) -> bool:
        *owner, name = [each for each in path if each] or ["."]
        if owner:
            return name in self.keys or f"**{owner[-1]}" in self.keys
        return name in live or (name in self.globals and name not in self._local)

    def _block(self, body: list[ast.stmt], live: _Names, returns: bool) -> bool:
        """Return whether any statement is needed. `returns` says whether a `return` is."""
        return sum(self._statement(each, live, returns) for each in reversed(body)) > 0

    def _statement(self, node: Any, live: _Names, returns: bool) -> bool:
        if isinstance(node, syntax.DEFINITIONS):
            self._definition(node)
            return False
        if isinstance(node, ast.Import | ast.ImportFrom):
            for each in node.names:
                is_read = self._is_live((*bound_names(each),), live)
                self._line(each, is_read or each.name == "*", live)
            return not self.needed.isdisjoint(node.names)
        is_print = isinstance(node, ast.Expr) and last_name(node.value) == "print"
        if returns and (is_print or isinstance(node, ast.While)):
            self._kept.add(node)
        names = bound_names(*syntax.targets_of(node))
        if syntax.blocks(node):
            return self._compound(node, names, live, returns)
        is_needed = any(self._is_live((each,), live) for each in names)
        is_needed |= returns and isinstance(node, ast.Return | ast.Raise | ast.Assert)
        live.difference_update(names)
        return self._line(node, is_needed, live)

    def _compound(self, node: Any, names: list[str], live: _Names, returns: bool) -> bool:
        """A header is needed if a line under it is, or one of the `names` that it binds."""
        is_loop, after = isinstance(node, ast.For | ast.While), live | self._at_start[node]
        if is_loop and self.trains(walk(node)):
            after, returns = set(), False  # no size comes from a loss, so its data stays unread
        found = []
        for block in syntax.blocks(node):
            found.append(self._block(block, inner := {*after}, returns))
            live |= inner
            self._at_start[node] |= inner if is_loop and found[0] else set()
        if handlers := getattr(node, "handlers", ()):  # a failure may decide what else runs
            for line in syntax.own_nodes(*node.body):
                if isinstance(line, ast.stmt | ast.alias) and not self.trains(walk(line)):
                    is_loading = found[0] and any(map(self.program.is_loaded, self._nodes(line)))
                    self._line(line, is_loading or any(found[1 : len(handlers) + 1]), live)
        live.difference_update(names)
        return self._line(node, any(found) or not after.isdisjoint(names), live)

    def _definition(self, node: Any) -> None:
        program, live = self.program, set[str]()
        owner = program.classes.get(node)
        name = owner.name if owner and node.name.startswith("__") else node.name
        is_wanted = name in self.globals or name in self.keys
        if isinstance(node, ast.ClassDef):
            for each in (*node.bases, *node.keywords, *node.body):
                if isinstance(each, syntax.DEFINITIONS):
                    self._definition(each)
                elif is_wanted or program.is_layer_class(node):
                    self._note_needed(walk(each), live)
        else:
            live = self._function(node, name, is_wanted)
            self._line(node.args, is_wanted or name in self.makers, live)
        for each in node.decorator_list:
            dotted = program.dotted(getattr(each, "func", each))
            self._line(each, not known.COMPILERS.fullmatch(dotted), live)
        self.globals |= live

    def _function(self, node: Any, name: str, is_wanted: bool) -> _Names:
        """Read a function as if it were called, and return the outer names that it needs."""
        program, live, seeds = self.program, self._at_start[node], self._seeds
        outer, parameters = (self._local, self._arguments), {*syntax.parameters_of(node)}
        local = {*parameters, *bound_names(*node.body)} - syntax.outer_names(*node.body)
        self._local = local
        self._arguments = parameters if is_wanted else set()
        is_of_layer = program.is_layer_class(program.classes.get(node))
        if name in self._whole or ((is_wanted or is_of_layer) and program.must_not_fail(node)):
            self.needed.update(nodes := walk(node))
            self._note_needed([e for e in nodes if path_of(e)[:-1] != ("self",)], live)
            names = (program.definitions.keys() - local) & {*map(last_name, nodes)}
            self._whole.update(each for each in names if not known.leaves_layers_alone(each))
            self._seeds += (is_of_layer and name != node.name) or self.may_make_layer(node)
        else:
            is_builder = program.makes(known.MODELS, node) and not self.trains(walk(node))
            self._block(node.body, found := set[str](), is_wanted or is_builder)
            live |= found
        self.makers.update([name] if self._seeds > seeds else [])
        self._local, self._arguments = outer
        return live - local

    def _line(self, line: ast.AST, is_needed: bool, live: _Names) -> bool:
        """Take in a line, and return whether it is needed or has a part or a call that is."""
        nodes = self._nodes(line)
        is_seed = any(map(self._shapes_model, nodes))
        calls_maker = any(map(self._calls_maker, nodes))
        self._seeds += is_seed or calls_maker
        is_needed = is_needed or is_seed or line in self.needed
        is_needed = is_needed or any(self._matters(each, live) for each in self.changes.of(line))
        if is_needed := is_needed and not self.trains(nodes):  # no size is worth training for
            self._note_needed(nodes, live)
        found = [is_needed, calls_maker]
        for node in nodes:
            for part in self.separate_parts(node):
                is_taken = is_needed or self._calls_maker(node)
                is_taken = is_taken and (not isinstance(node, ast.Call) or self._takes(node, part))
                found.append(self._line(part, is_taken, live))
        return any(found)

    def _takes(self, call: ast.Call, argument: ast.expr) -> bool:
        """Return whether the needed lines of the user's function read an argument."""
        [key] = (key for key, each in syntax.arguments_of(call).items() if each is argument)
        for function in self.program.called(call):
            parameters = syntax.parameters_of(function)[function in self.program.classes :]
            name = parameters[key] if isinstance(key, int) and key < len(parameters) else key
            if self._at_start[function].intersection([name] if name in parameters else parameters):
                return True
        return False

    def _note_needed(self, nodes: list[ast.AST], live: _Names) -> None:
        self.needed.update(nodes)
        inner = {each.value for each in nodes if isinstance(each, ast.Attribute)}
        for node in nodes:
            match node:
                case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
                    is_defined = name in self.program.definitions and name not in self._local
                    names = self.globals if is_defined else live
                    names.update({name} - self.models)
                case ast.alias(name):
                    self.globals.add(name)
                case ast.Attribute(owner, key) if last_name(owner) not in ("weight", "bias"):
                    self.keys.add(key)
                case ast.Constant(str(key)):
                    self.keys.add(key)
                case ast.keyword(None, value):
                    self.keys.add(f"**{last_name(value)}")
            if node not in inner and path_of(node)[0] and (dotted := self.program.dotted(node)):
                self.libraries.add(dotted)

    def _matters(self, change: Change, live: _Names) -> bool:
        """Return whether a change is to a model's layers, or to something that a needed line reads."""
        kind, path, name, is_direct = change
        is_to_weights = known.FREEZES.fullmatch(name) or name in ("weight", "bias", "data")
        owners = path if is_to_weights or kind in ("layers", "anything") else ()
        owners = path[-1:] if kind == "grows" and is_direct else owners
        if kind == "settings" or not self.models.isdisjoint(owners):
            return True
        is_constant = self.program.assigned.get(path[-1], {}).keys() == {"Constant"}
        path = (*path, name) if kind == "sets" and name else path
        is_live = self._is_live(path, live) or "".join(path) in self._arguments
        return is_live and is_direct and not is_constant and kind not in ("layers", "is")

    def _shapes_model(self, node: ast.AST) -> bool:
        """Return whether a node makes or freezes a layer, or changes a library that a model needs."""
        program = self.program
        match node:
            case ast.Assign([target, *_], value):
                path = path_of(target)
                if known.FREEZES.fullmatch(path[-1]):  # images are thawed too, for their gradients
                    return not known.INPUTS.fullmatch(path[0])
                if path[-1] in self.models and isinstance(value, ast.Call):
                    is_unknown = not (program.called(value) or program.dotted(value.func))
                    is_unknown &= not known.leaves_layers_alone(last_name(value))
                    is_data = path[0] == "self" and known.only_reads(program.dotted(value.func))
                    is_moved = any(map(self._calls_maker, walk(value.func)))
                    return is_unknown or is_moved or (self._is_slow(value) and not is_data)
                if path[1:] and (library := program.dotted(ast.Name(path[0]))):
                    return library in ("os", "sys") or not known.only_reads(library)
                return path[0] in self.models and self.may_make_layer(value)
            case ast.Expr(ast.Call(func)) if not known.only_reads(program.dotted(func) or "os"):
                return any(each.startswith(f"{path_of(func)[0]}.") for each in self.libraries)
            case ast.Call(func) if "random" in path_of(func):
                return "random" in self.keys  # one draw changes the next
        is_hook = isinstance(node, ast.Call) and known.TAKES_LAYER_CODE.fullmatch(last_name(node))
        return bool(is_hook or known.ALWAYS_NEEDED.fullmatch(program.dotted(node)))
