"""The writer of a network as a Keras module."""

import re
from collections.abc import Container
from functools import partial

from convcalc.core.engine.analysis import Analysis
from convcalc.exporters import code
from convcalc.exporters.blocks import Part
from convcalc.exporters.code import Brackets, Code, call, line, list_of, literal, one_line
from convcalc.exporters.keras import windows  # noqa: F401  (it registers its layers)
from convcalc.exporters.keras.helpers import HELPERS
from convcalc.exporters.keras.layers import Keras
from convcalc.exporters.translator import CodeStep
from convcalc.exporters.writer import Body, Lines, Writer


def keras_module(analysis: Analysis) -> str:
    return _KerasWriter(analysis).write()


def _named(layer: Brackets, name: Code) -> Brackets:
    return call(layer.head, *layer.items, name=name)


def _full_name(body: Body, name: str) -> str:
    """Return the code for a layer's name. No identifier has a `-`, so joined names are unique."""
    if body.use:
        name = f"{{name}}-{name}"
    return f'f"{name}"' if "{" in name else f'"{name}"'


class _OperationNames:
    """Contains the names that Keras gives to operations, which no layer may take."""

    _KINDS = (
        "abs|absolute|add|clip|divide|gelu|get_item|log|log_softmax|max|maximum|mean|multiply|pad|"
        "matmul|minimum|power|reshape|roll|sqrt|square|subtract|sum|transpose|true_divide"
    )

    def __contains__(self, name: object) -> bool:
        return bool(re.fullmatch(rf"({self._KINDS})(_[0-9]+)?", str(name)))


class _KerasWriter(Writer):
    translator = Keras
    globals = frozenset({"keras", "layers", "np", "CLASSES", "build"})
    helpers = HELPERS
    imports = {
        "": "import keras",
        r"\bnp\.": "import numpy as np",
        r"\blayers\.": "from keras import layers",
    }
    block_name = staticmethod(partial(code.identifier, fallback="block"))
    sole_input = "inputs"
    nests_calls = False

    def reserved_members(self, use: Part | None) -> Container[str]:
        has_operations = not use and any(step.function for row in self.steps for step in row)
        return _OperationNames() if has_operations else ()

    def write(self) -> str:
        name = literal(code.identifier(self.network.name, "net"))
        if members := self._sequence():
            model = call("keras.Sequential", list_of(members, is_tall=True), name=name)
            return self.module([], model)
        body = self.body(None)
        names = list(body.inputs.values())
        entries = zip(names, self.entries, strict=True)
        lines = [line(f"{each} = ", self._input(body, part)) for each, part in entries]
        inputs = list_of(names) if names[1:] else names[0]
        lines += body.ending("outputs = ", "[]")
        return self.module(lines, call("keras.Model", inputs, "outputs", name=name))

    def _input(self, body: Body, part: Part) -> Code:
        shape = self.layers.sizes(self.layers.rows[part.rows[0]].output)
        name = body.member(body.name_of(part))
        return call("keras.Input", shape=literal(shape), name=literal(name))

    def _sequence(self) -> list[Code]:
        """Return the members of a keras.Sequential, or none if the network cannot be one."""
        if len(self.parts) == 1 or not self.is_chain():
            return []
        body = self.new_body(None)
        members = [self._input(body, self.parts[0])]
        for part in self.parts[1:]:
            for step in self.steps[part.rows[0]]:
                if part.children or not step.layer:
                    return []
                name = literal(body.member(body.name_of(part), step.suffix))
                members += [*step.comments, _named(step.layer, name)]
        return members

    def can_loop(self, step: CodeStep) -> bool:
        return step.tensor is None

    def text(self, body: Body) -> Lines:
        return code.indented(body.ending("return ", "[]"))

    def definition(self, name: str, parameters: list[Code], body: Body, text: Lines) -> Lines:
        return [code.def_line(name, *body.inputs.values(), "name", *parameters), *text]

    def stored(self, body: Body, row: int, name: str, step: CodeStep, made: Brackets) -> Code:
        if owned := self.shared_step(body, row, step):
            rows = self.layers.rows
            owner = rows[self.plan.owners[row]]
            takes_any_rank = made.head in ("layers.Dense", "layers.Embedding")
            if len(rows[row].shape) != len(owner.shape) and not takes_any_rank:
                raise self.cannot_share(row, "has another number of axes, which Keras refuses")
            if one_line(owned[1]) != one_line(made):
                problem = "has other settings, and Keras shares only whole layers"
                raise self.cannot_share(row, problem)
            return owned[0]
        name = body.member(name, step.suffix)
        layer = _named(made, _full_name(body, name))
        if not (step.has_weights and row in self.plan.last_sharer):
            return layer
        variable = body.variables.claim(f"{name[:18]}_layer")
        body.assign(variable, layer)
        body.reused[row, step.suffix] = variable, made
        return variable

    def _called(self, use: Part, inputs: list[Code], name: str) -> Code:
        block = self.calls[use]
        return call(block.head, *inputs, name, *block.items)

    def write_use(self, body: Body, part: Part, inputs: list[Code], target: str) -> None:
        member = body.member(body.name_of(part))
        if part.is_repeat:
            body.assign(target, inputs[0])
            self._write_repeat(body, part, member, target)
        else:
            body.assign(target, self._called(part, inputs, _full_name(body, member)))

    def _write_repeat(self, body: Body, part: Part, member: str, target: str) -> None:
        def once(child: Part, number: str) -> list[Code]:
            name = f"{member}-{number}"
            if child.block:
                return [self._called(child, [target], _full_name(body, name))]
            values = []
            for step in self.steps[child.rows[0]]:
                own = _full_name(body, f"{name}_{step.suffix}".rstrip("_"))
                values.append(step.applied_to([target], step.layer and _named(step.layer, own)))
            return values

        texts = [" ".join(map(one_line, once(child, ""))) for child in part.children]
        for first, numbers in self.runs(part, texts, 2):
            if numbers:
                body.lines.append(line("for i in ", numbers, ":"))
            for value in once(part.children[first], "{i + 1}" if numbers else str(first + 1)):
                body.assign(target, value, depth=bool(numbers))
