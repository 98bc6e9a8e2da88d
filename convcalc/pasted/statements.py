"""Pasted lines of PyTorch or Keras, or a printed model, followed line by line and never run."""

import ast
import re
from typing import Any

from convcalc.core.layers.catalog import spelling_of
from convcalc.core.spec.document import MOST_LAYERS, Document, Fields, RawLayer
from convcalc.core.spec.expansion import Namer
from convcalc.core.spec.notations import too_many_layers
from convcalc.diagnostics import Source, Span, SpecError, refuse
from convcalc.pasted.calls import frameworks_of, read_layer
from convcalc.pasted.snippet import AS_A_SCRIPT, Snippet, as_typed, dotted_name, input_keys
from convcalc.wording import excerpt, listed

_LABEL = re.compile(r"\(([\w-]+)\): *")
_OPENING = re.compile(r"([\w.]+)\(\s*")
_IN_ORDER = re.compile(r"Sequential|Conv\w*(NormActivation|BNReLU)")
_AS_A_SEQUENTIAL = (
    "or, if each runs once and in this order, paste the calls alone: `nn.ReLU()` for "
    "`self.relu = nn.ReLU()`, with `nn.Flatten()` where `forward` flattens"
)


def _check_not_a_summary(code: Snippet) -> None:
    for number, line in enumerate(code.lines, 1):
        if found := re.match(r"[┃│| ]*(Layer \(type)", line):
            raise refuse(
                "missing-key",
                "a model's summary gives no kernel sizes, strides or padding",
                code.place(number, found.start(1), len(found[1])),
                "give the code that builds the model, pasted or as a .py file",
                "or give the saved model: model.keras, model.h5 or model.onnx",
            )


def _lacks_forward(unknown: str, span: Span | None, *advice: str) -> SpecError:
    message = f"the text does not say {unknown}: only the model's `forward` does"
    return refuse("bad-wiring", message, span, AS_A_SCRIPT, _AS_A_SEQUENTIAL, *advice)


def _read_printed(code: Snippet) -> list[RawLayer]:
    layers: list[RawLayer] = []
    within: list[str] = []
    for number, line in enumerate(code.lines, 1):
        label = _LABEL.match(line)
        name, start = (label[1], label.end()) if label else ("", 0)
        span = code.place(number, start, len(line) - start)
        if opening := _OPENING.fullmatch(line, start):
            if not _IN_ORDER.fullmatch(opening[1]):
                unknown = f"in which order {excerpt(opening[1])} calls its layers, or how often"
                library = "for a library's model, give its name, as in torchvision:resnet18"
                raise _lacks_forward(unknown, span, library)
            within.append(name)
        elif line.strip() == ")":
            within = within[:-1]
        elif label:
            if layers and not within and not name.isdecimal():
                raise _lacks_forward("in which order these layers are called, or how often", span)
            layer = _layer(line[start:], span)
            if not (path := ".".join(filter(None, [*within, name]))).isdecimal():
                layer.pairs.append(("name", path))
            layers.append(layer)
        elif line.strip() and not re.match(r"#|print\(|\w+\s*$", line):
            raise refuse("bad-value", "this line is not part of a printed model", span)
    return layers


def _layer(text: str, span: Span | None) -> RawLayer:
    code = Snippet([text], [span])
    match code.parse():
        case [ast.Expr(value=ast.Call(func=ast.Name(id=name)) as call)]:
            call.func = ast.copy_location(ast.Attribute(ast.Name("nn"), name), call.func)
            if name.startswith("Upsampling"):  # it prints a `mode` that it does not take
                call.keywords = [each for each in call.keywords if each.arg != "mode"]
            with code.within_depth():
                return read_layer(call, code)
    raise refuse("bad-value", "this line is not a layer as PyTorch prints it", span)


Chain = list[RawLayer]
"""Layers that follow one another, and have not been called on anything."""
Tensor = int
"""A tensor is the position of the layer that gives it."""

_COMPOUND = re.compile(r"(class|def) |(for|while|if|with|try)\b[^#]*:\s*(#|$)")
_CHANGES_NOTHING = re.compile(
    r"(.*\.)?(print|display|summary|compile|fit\w*|evaluate|predict|save\w*|plot_model|to|cuda|eval|train"
    r"|(manual|set|set_random)_seed|seed|clear_session|parameters)|.*\boptim(izers)?\.\w+"
)
_EXAMPLES = re.compile(r"torch\.(randn?|zeros|ones|empty)")
_MERGES = ("add", "subtract", "multiply", "average", "maximum", "minimum", "concatenate")


def read_pasted(source: Source) -> Document:
    starts = [Span(source, number, 1) for number in range(1, len(source.lines) + 1)]
    code = Snippet(source.lines, starts)
    _check_not_a_summary(code)
    is_printed = any(map(_LABEL.match, code.lines))
    root = {"layers": _read_printed(code)} if is_printed else read_code(code)
    return Document(Fields.at(root, Span(source)), source)


def read_code(code: Snippet) -> dict[str, Any]:
    """Return the `layers` of a spec, and its `outputs` if the code names several."""
    return _StatementReader(code).read()


class _StatementReader:
    def __init__(self, code: Snippet) -> None:
        self.code = code
        self.variables: dict[str, Chain | Tensor | None] = {}
        """A variable is None if it cannot be known, or if its layers have been used."""
        self.unassigned: Chain = []
        self.called: list[tuple[RawLayer, list[Tensor]]] = []
        self.outputs: list[Tensor] = []
        self.copies = 0

    def read(self) -> dict[str, Any]:
        for number, line in enumerate(self.code.lines, 1):
            if found := _COMPOUND.match(line):
                word = found[1] or found[2]
                message = f"pasted code is never run, and this `{word}` needs running"
                span = self.code.place(number, 0, len(word))
                raise refuse("unsupported-operation", message, span, AS_A_SCRIPT)
        with self.code.within_depth():
            for statement in self.code.parse():
                self._follow(statement)
        return self._network()

    def _follow(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Import() | ast.ImportFrom() | ast.Expr(value=ast.Constant() | ast.Name()):
                pass
            case ast.Assign(targets=[target], value=value):
                self._assign(target, value)
            case ast.Expr(value=ast.Call(func=ast.Attribute(attr=method)) as call) if (
                method in ("add", "append", "add_module", "build") and call.args
            ):
                self._extend(call, method)
            case ast.Expr(value=value) | ast.Return(value=ast.expr() as value):
                if not _changes_nothing(value) and isinstance(made := self._evaluate(value), list):
                    self.unassigned += made
            case _:
                raise self.code.needs_running(statement)

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        name = dotted_name(target)
        if self._is_of_layers(value) and re.fullmatch(r"(self\.)?\w+", name):
            self.variables[name] = self._evaluate(value)
            self.code.constants.pop(name, None)
            return
        inner = [*ast.walk(target), *([] if _changes_nothing(value) else ast.walk(value))]
        if name.startswith("self.") or any(map(self._holds_layers, inner)):
            raise self.code.needs_running(target if "." in name else value)
        names = [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
        known = {}
        try:
            found = self.code.value(value)
            if isinstance(target, ast.Name):
                known = {name: found}
            elif isinstance(target, ast.Tuple) and isinstance(found, tuple):
                known = dict(zip(names, found, strict=True)) if len(found) == len(names) else {}
        except SpecError as error:
            # What no layer reads, such as the data, need not be known.
            if error.diagnostics[0].code == "limit" and not isinstance(value, ast.List):
                raise
        for each in names:
            self.variables[each] = None
            self.code.constants.pop(each, None)
        self.code.constants |= known

    def _extend(self, call: ast.Call, method: str) -> None:
        """Follow `model.add(...)`, `append`, `add_module` or `build`."""
        chain = self.variables.setdefault(dotted_name(call.func).rpartition(".")[0], [])
        if not isinstance(chain, list):
            raise self.code.needs_running(call)
        if method == "build":
            chain.insert(0, self._input(call.args, call, "keras"))
        else:
            chain += self._chain(call.args[-1])

    def _holds_layers(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return bool(frameworks_of(node))
        is_name = isinstance(node, ast.Name | ast.Attribute)
        return is_name and self.variables.get(dotted_name(node)) is not None  # type: ignore[arg-type]

    def _is_of_layers(self, node: ast.expr) -> bool:
        match node:
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return not parts or any(map(self._is_of_layers, parts))
            case ast.BinOp():
                return self._is_of_layers(node.left) or self._is_of_layers(node.right)
            case ast.Call(func=ast.Attribute(attr="to" | "cuda" | "eval", value=inner)):
                return self._is_of_layers(inner)
            case ast.Call(func=function):
                name = dotted_name(function)
                is_maker = name.rpartition(".")[2] in ("Sequential", "Model", *_MERGES)
                is_layer = bool(frameworks_of(node) or _EXAMPLES.fullmatch(name))
                return is_maker or is_layer or self._is_of_layers(function)
        return self._holds_layers(node)

    def _evaluate(self, node: ast.expr) -> Chain | Tensor:
        match node:
            case ast.Name() | ast.Attribute() if self._holds_layers(node):
                made = self.variables[name := dotted_name(node)]
                if isinstance(made, list):
                    self.variables[name] = None  # a second use would share its weights
                return made  # type: ignore[return-value]
            case ast.Tuple(elts=[ast.Constant(value=str(name)), layer]):
                chain = self._chain(layer)
                return [_named(chain[0], name)] if len(chain) == 1 else chain
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return [layer for part in parts for layer in self._chain(part)]
            case (
                ast.Starred(value=inner)
                | ast.Call(func=ast.Attribute(attr="to" | "cuda" | "eval", value=inner))
            ):
                return self._evaluate(inner)
            case (
                ast.BinOp(op=ast.Mult(), left=ast.List() as group, right=times)
                | ast.BinOp(op=ast.Mult(), left=times, right=ast.List() as group)
            ):
                return self._repeated(self._chain(group), self.code.value(times), node)
            case ast.BinOp(op=ast.Add()) if _has_list_term(node):
                return self._chain(node.left) + self._chain(node.right)
            case ast.BinOp(op=ast.Add()):
                sides = [self._tensor(node.left), self._tensor(node.right)]
                return self._call([RawLayer("add", [], self.code.span(node))], sides)
            case ast.Call():
                return self._evaluate_call(node)
        raise self.code.needs_running(node)

    def _repeated(self, chain: Chain, times: object, node: ast.expr) -> Chain:
        """Python repeats the very same layers, so they share their weights. Keras refuses that."""
        if not isinstance(times, int) or any(layer.framework == "keras" for layer in chain):
            raise self.code.needs_running(node)
        self.copies += len(chain) * max(times, 0)
        if self.copies > MOST_LAYERS:
            raise too_many_layers(self.code.span(node))
        return chain * times

    def _evaluate_call(self, call: ast.Call) -> Chain | Tensor:
        whole = dotted_name(call.func)
        name = whole.rpartition(".")[2]
        named = {each.arg: each.value for each in call.keywords}
        if name in ("Sequential", "OrderedDict") and named.keys() <= {"name", "layers"}:
            parts = [*call.args, *filter(None, [named.get("layers")])]
            return [layer for part in parts for layer in self._chain(part)]
        if name == "Model" and (outputs := named.get("outputs") or next(iter(call.args[1:]), None)):
            if self.outputs:
                raise self.code.needs_running(call, "a second model")
            self.outputs = self._tensors(outputs)
            return self.outputs[-1]
        if name in _MERGES and call.args:
            layer = ast.Call(ast.Name(name.capitalize()), call.args[1:], call.keywords)
            ast.fix_missing_locations(ast.copy_location(layer, call))
            return self._call([read_layer(layer, self.code)], self._tensors(call.args[0]))
        if _EXAMPLES.fullmatch(whole):
            return self._call([self._input(call.args, call, "pytorch")], [])
        if frameworks_of(call):
            chain = [read_layer(call, self.code)]
            return self._call(chain, []) if name == "Input" else chain
        if call.args and self._is_of_layers(call.func) and named.keys() <= {"training", "mask"}:
            chain = self._chain(call.func)
            if len(call.args) == 1 or (len(call.args) == 2 and chain[0].type == "attention"):
                return self._call(chain, [x for each in call.args for x in self._tensors(each)])
        raise self.code.needs_running(call)

    def _input(self, sizes: list[ast.expr], call: ast.Call, framework: str) -> RawLayer:
        """Return the input for a whole batch's shape, given as one argument or several."""
        shape, span = tuple(map(self.code.value, sizes)), self.code.span(call)
        shape = shape[0] if shape and isinstance(shape[0], tuple) else shape
        pairs = [(key, as_typed(value, span)) for key, value in input_keys(shape[1:]).items()]
        return RawLayer("input", pairs, span, framework=framework)

    def _chain(self, node: ast.expr) -> Chain:
        made = self._evaluate(node)
        if isinstance(made, list):
            return made
        if made == len(self.called) - 1 and not self.called[made][1]:
            return [self.called.pop()[0]]  # the Input that starts a Sequential
        raise self.code.needs_running(node)

    def _tensors(self, node: ast.expr) -> list[Tensor]:
        parts = node.elts if isinstance(node, ast.List | ast.Tuple) and node.elts else [node]
        return list(map(self._tensor, parts))

    def _tensor(self, node: ast.expr) -> Tensor:
        if isinstance(node, ast.Name) and node.id not in self.variables and not self.called:
            self.variables[node.id] = self._call([RawLayer("input", [], self.code.span(node))], [])
        if isinstance(made := self._evaluate(node), list) or made >= len(self.called):
            raise self.code.needs_running(node)
        return made

    def _call(self, chain: Chain, inputs: list[Tensor]) -> Tensor:
        for layer in chain:
            if not (inputs and layer.type == "input"):
                self.called.append((layer, inputs))
                inputs = [len(self.called) - 1]
        return inputs[0]

    def _network(self) -> dict[str, Any]:
        unused = {name: made for name, made in self.variables.items() if isinstance(made, list)}
        chains = [chain for chain in (self.unassigned, *unused.values()) if chain]
        if len(chains) + (len(self.called) > 1) > 1:
            names = listed((f"`{name}`" for name in unused if unused[name]), most=4)
            raise _lacks_forward(f"how {names} are joined to the rest", chains[-1][0].span)
        if chains:
            self._call(chains[0], [0] if self.called else [])
        if not self.called:
            message = "the pasted code makes no layer"
            raise refuse("empty-spec", message, self.code.starts[0], AS_A_SCRIPT)
        return _wired(self.called, self.outputs)


def _changes_nothing(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return node.attr == "shape"
    return isinstance(node, ast.Call) and bool(_CHANGES_NOTHING.fullmatch(dotted_name(node.func)))


def _has_list_term(node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp):
        return _has_list_term(node.left) or _has_list_term(node.right)
    return isinstance(node, ast.List)


def _named(layer: RawLayer, name: str) -> RawLayer:
    return layer._replace(pairs=[*(dict(layer.pairs) | {"name": name}).items()])


def _wired(called: list[tuple[RawLayer, list[Tensor]]], outputs: list[Tensor]) -> dict[str, Any]:
    """Return the layers that the outputs need, with `from` where one does not read the one before."""
    needed = set(outputs or range(len(called)))
    for at in reversed(range(len(called))):
        needed.update(called[at][1] if at in needed else ())
    layers: dict[Tensor, RawLayer] = {}
    names: dict[Tensor, str] = {}
    namer = Namer([called[at][0] for at in needed])
    first_calls: dict[int, Tensor] = {}
    for at in sorted(needed):
        layer, inputs = called[at]
        if (first := first_calls.setdefault(id(layer), at)) != at:
            layers[first] = _named(layers[first], names[first])
            pairs = [pair for pair in layer.pairs if pair[0] != "name"]
            layer = layer._replace(pairs=[*pairs, ("shares", names[first])])
        spelling = spelling_of(layer.type)
        names[at] = namer.name(spelling.type if spelling else "", dict(layer.pairs).get("name"))
        if inputs and inputs != [next(reversed(layers))]:
            layers |= {each: _named(layers[each], names[each]) for each in inputs}
            layer = layer._replace(pairs=[*layer.pairs, ("from", [names[each] for each in inputs])])
        layers[at] = layer
    several = [names[at] for at in dict.fromkeys(outputs)] if len(outputs) > 1 else None
    return {"layers": list(layers.values()), "outputs": several}
