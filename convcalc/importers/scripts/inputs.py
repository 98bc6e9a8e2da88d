"""What a script says of its model's input, found by following its data. Nothing is run.

A data set, its loader and its batches are all one `InputClue`. Whatever is not known to keep their
shape makes the clue unsure, and the user is never blamed for an unsure one.
"""

import ast
import re
from collections import ChainMap, Counter
from collections.abc import MutableMapping
from contextlib import suppress
from math import prod
from typing import Any

from convcalc.importers import InputClue
from convcalc.importers.datasets import LibraryCall, data_shape
from convcalc.importers.scripts.parse.syntax import is_main_block, last_name
from convcalc.importers.scripts.select import Selection
from convcalc.importers.scripts.select.program import Program

Names = MutableMapping[str, Any]
"""A name from a library stands for its own last word, and an unknown value is None."""
_MODEL, _MOST_VISITS = object(), 20
_KEEPS_SHAPE = re.compile(
    "to|cuda|cpu|float|type|astype|cast|Variable|(as_?)?(tensor|array)|normalize|DataParallel"
    "|DataLoader|Subset|random_split|train_test_split|enumerate|iter|next|tqdm"
    "|from_tensor_slices|shuffle|batch|cache|prefetch|take|skip|flow"
)
_MAKES_EXAMPLE = re.compile("randn?|zeros|ones|empty|(Float)?Tensor|random|normal|uniform|Input")
_FEEDS = re.compile("forward|fit(_generator)?|predict|evaluate")


def input_clues(selection: Selection | None, model: str, source: str) -> list[InputClue]:
    """Return the likely inputs of the script's `model`, the best first."""
    if not selection:
        return []
    program, words = selection.program, selection.program.words | selection.keys
    flow = _DataFlow(model, program)
    with suppress(RecursionError):
        for module in program.cells:
            body = program.body(module)
            imported = [each for each in body if not is_main_block(each)]
            flow.follow(body if module == program.entry else imported, flow.globals)
        own = {*program.body(program.entry), *program.classes}
        for function in [] if flow.fed else [each for each in flow.visits if each in own]:
            flow.follow(function.body, ChainMap({}, flow.globals))
    fed = [each for each in flow.fed if isinstance(each, InputClue)]
    # A model that is never called may be just a part, if the user had to name it.
    is_for_data = not (flow.fed or source.endswith(f":{model}")) and "torchvision" in words
    sure = [each for each in (flow.data if is_for_data else fed) if each.is_sure]
    best = [each for each in sure if any(each.origin == data.origin for data in flow.data)]
    best = best or sure[:1]
    if len({each.axes for each in best}) == 1 and "channels_first" not in words:
        # A training loop that we cannot see may flatten its batches.
        return [best[0], _reshaped(best[0], (-1, -1))] if is_for_data else best[:1]
    return [*map(_unsure, (*best, *fed, *flow.data))]


def _unsure(value: Any) -> Any:
    if isinstance(value, InputClue):
        return value._replace(is_sure=False)
    return LibraryCall("Compose", ((value, None),), {}) if isinstance(value, LibraryCall) else None


def _clue(axes: tuple[Any, ...], is_sure: bool, call: ast.Call) -> InputClue | None:
    is_shape = axes and all(type(each) is int and each > 0 for each in axes)
    return InputClue(axes, ast.unparse(call), is_sure) if is_shape else None


def _reshaped(clue: InputClue, sizes: tuple[Any, ...]) -> InputClue:
    """Return the clue after its batch is given these sizes, of which the first is the batch's."""
    if sizes[1:] and all(type(each) is int and each for each in sizes[1:]):
        rest = prod(clue.axes) // abs(prod(sizes[1:]))
        axes = tuple(rest if each < 0 else each for each in sizes[1:])
        if prod(axes) == prod(clue.axes):
            return clue._replace(axes=axes)
    return clue._replace(is_sure=False)


def _item(whole: Any, key: Any) -> Any:
    """Return `whole[key]`. An unknown key gives the first item, unsure if the items differ."""
    if type(whole) is not tuple or not whole:
        return whole if isinstance(whole, InputClue) else None
    with suppress(IndexError, TypeError):
        return whole[key]
    return whole[0] if whole.count(whole[0]) == len(whole) else _unsure(whole[0])


class _DataFlow:
    def __init__(self, model: str, program: Program) -> None:
        self.model, self.summary_takes_batch = model, "torchsummary" not in program.words
        self.modules = [e.name.rpartition(".")[2] for e in program.cells if e != program.entry]
        self.globals: Names = {}
        self.attributes: Names = {}
        """Options and attributes by their bare names, whichever object has them."""
        self.visits: Counter[ast.FunctionDef] = Counter()
        self.data: list[InputClue] = []
        self.fed: list[Any] = []
        """What the model is called on."""

    def follow(self, body: list[Any], names: Names, *, in_branch: bool = False) -> Any:
        """Follow the statements in order, and return what they return."""
        results = []
        for node in body:
            match node:
                case ast.FunctionDef(name):
                    names[name], self.visits[node] = node, self.visits[node]
                case ast.ClassDef(name):
                    names[name], self.fed = None, [] if name == self.model else self.fed
                    self.follow(node.body, ChainMap(self.attributes, names), in_branch=True)
                case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value):
                    self._bind(target, self._value(value, names), names, in_branch)
                case ast.AugAssign(target, sign, value):
                    self.follow([ast.Assign([target], ast.BinOp(target, sign, value))], names)
                case ast.Expr(value):
                    self._value(value, names)
                case ast.Return(value):
                    results.append(self._value(value, names))
                case _:
                    if isinstance(node, ast.For):
                        self._bind(node.target, _item(self._value(node.iter, names), None), names)
                    inner = [*getattr(node, "body", ()), *getattr(node, "orelse", ())]
                    is_if = isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test)
                    results.append(self.follow(inner, names, in_branch=in_branch or is_if))
        return _item(tuple(filter(None, results)), None)

    def _bind(self, target: ast.expr, value: Any, names: Names, in_branch: bool = False) -> None:
        match target:
            case ast.Tuple(parts):
                for at, part in enumerate(parts):
                    self._bind(part, _item(value, at), names, in_branch)
            case ast.Name(self.model):
                names[self.model], self.fed = _MODEL, self.fed if value is _MODEL else []
            case ast.Name(name) | ast.Attribute(_, name):
                owner = names if isinstance(target, ast.Name) else self.attributes
                is_either = in_branch and owner.get(name, value) != value
                owner[name] = _unsure(value) if is_either else value

    def _value(self, node: ast.AST | None, names: Names) -> Any:
        if node is None or isinstance(node, ast.Call):
            return node and self._call(node, names)
        parts = tuple(self._value(each, names) for each in ast.iter_child_nodes(node))
        match node, parts:
            case ast.Constant(value), _:
                return value
            case ast.Name(name), _:
                return names.get(name, name)
            case ast.Attribute(ast.Name(owner), name), _ if owner in self.modules:
                return self.globals.get(name, name)
            case ast.Attribute(_, name), _:
                return self.attributes.get(name, name)
            case ast.Tuple() | ast.List(), _:
                return parts[:-1]  # the last child says whether it is read or written
            case ast.Dict(), _:
                return parts[len(parts) // 2 :]
            case ast.DictComp(), [_, value, *_]:
                return value
            case ast.Subscript(_, ast.Tuple()), [InputClue() as clue, key, _]:
                adds_axis = key in ((..., None), (..., "newaxis"))
                return _reshaped(clue, (-1, *clue.axes, 1) if adds_axis else ())
            case ast.Subscript(), [whole, key, _]:
                return _item(whole, key)
            case ast.UnaryOp(ast.USub()), [_, 1]:
                return -1
            case ast.BinOp(_, ast.Mult()), [int(left), _, int(right)] if left * right < 2**40:
                return left * right
            case ast.BinOp(), [InputClue() as clue, *_]:
                return clue
        return None

    def _call(self, call: ast.Call, names: Names) -> Any:
        owner = self._value(call.func.value, names) if isinstance(call.func, ast.Attribute) else ""
        is_method = isinstance(call.func, ast.Attribute) and owner not in self.modules
        callee = last_name(call) if is_method else self._value(call.func, names)
        args = tuple(self._value(each, names) for each in call.args)
        keywords = {each.arg: self._value(each.value, names) for each in call.keywords}
        if callee is _MODEL or (owner is _MODEL and _FEEDS.fullmatch(callee)):
            self.fed += [*args, *keywords.values()][:1]
        elif getattr(call.func, "id", None) == self.model:
            return _MODEL
        elif isinstance(callee, ast.FunctionDef) and self.visits[callee] < _MOST_VISITS:
            self.visits[callee] += 1
            parameters = [each.arg for each in callee.args.args]
            defaults = [self._value(each, names) for each in callee.args.defaults]
            local: Any = dict(zip(reversed(parameters), reversed(defaults), strict=False))
            local |= dict(zip(parameters, args, strict=False)) | keywords
            return self.follow(callee.body, ChainMap(local, self.globals))
        elif isinstance(callee, str):
            return self._library_call(call, owner, LibraryCall(callee, args, keywords))
        return None

    def _library_call(self, call: ast.Call, owner: Any, called: LibraryCall) -> Any:
        name, args, keywords = called
        operands = [*([] if isinstance(owner, str | None) else [owner]), *args, *keywords.values()]
        subject, *rest = operands or [None]
        sizes = next((each for each in operands if type(each) is tuple), args)
        if clue := _clue(*data_shape(owner, called), call):
            self.data.append(clue)
            return called if name == "Compose" else clue
        if name == "add_argument" and args:
            self.attributes[str(args[-1]).lstrip("-").replace("-", "_")] = keywords.get("default")
        elif name == "summary" and subject is _MODEL and rest:
            self.fed.append(_clue(sizes[self.summary_takes_batch :], True, call) or rest[0])
        elif _MAKES_EXAMPLE.fullmatch(name):
            # PyTorch also takes one image without a batch axis.
            if owner == "torch" and len(sizes) == 3 and sizes[0] in (1, 3) and sizes[1] == sizes[2]:
                return _clue(sizes, sizes[0] == 1, call)
            return _clue(sizes if name == "Input" else sizes[1:], True, call)
        elif _KEEPS_SHAPE.fullmatch(name):
            return _item(subject, 0) if name == "from_tensor_slices" else subject
        elif isinstance(subject, InputClue):
            if name == "expand_dims" and rest in ([-1], [len(subject.axes) + 1]):
                return _reshaped(subject, (-1, *subject.axes, 1))
            forms = {"view": sizes, "reshape": sizes, "flatten": (-1, -1)}
            return _reshaped(subject, forms.get(name, ()))
        return called
