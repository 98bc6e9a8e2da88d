"""A network as a Keras module."""

import re
from dataclasses import replace

from convcalc.engine.analysis import Analysis
from convcalc.exporters.codegen.code import (
    Brackets,
    Code,
    CodeLine,
    Comment,
    Keyword,
    Value,
    call,
    flat,
    indented,
    listing,
    literal,
    source,
    words,
)
from convcalc.exporters.codegen.names import LONGEST_ATTRIBUTE, Names, identifier
from convcalc.exporters.codegen.steps import Step
from convcalc.exporters.codegen.writer import Body, Writer
from convcalc.exporters.keras import convolutions, layers, pooling  # noqa: F401  (they register)
from convcalc.exporters.keras.translator import Keras
from convcalc.exporters.outline import Part

_HELPERS = {
    "Scale": '''
@keras.saving.register_keras_serializable()
class Scale(layers.Layer):
    """A learned factor and offset."""

    def __init__(self, shape, center=False, scale=True, **options):
        super().__init__(**options)
        self.gamma = self.add_weight(tuple(shape), "ones") if scale else 1.0
        self.beta = self.add_weight(tuple(shape), "zeros") if center else 0.0
        self.built = True

    def call(self, x):
        return x * self.gamma + self.beta
''',
    "grouped": '''
def grouped(kind, filters, *settings, groups, name, kernel=(), bias=(), **options):
    """Keras's transposed convolutions have no groups, so each group is a layer."""
    parts = []
    for i in range(groups):
        if kernel:
            options["kernel_initializer"] = keras.initializers.Constant(kernel[i])
        if bias:
            options["bias_initializer"] = keras.initializers.Constant(bias[i])
        parts.append(kind(filters // groups, *settings, name=f"{name}-{i}", **options))
    join = layers.Concatenate(name=name)

    def apply(x):
        n = x.shape[-1] // groups
        return join([part(x[..., i * n : (i + 1) * n]) for i, part in enumerate(parts)])

    return apply
''',
    "dilated_max_pool": '''
def dilated_max_pool(x, kernel, stride, dilation):
    """Keras's pooling has no dilation, so this takes the maximum of shifted slices."""
    for axis, (k, s, d) in enumerate(zip(kernel, stride, dilation), start=1):
        span = x.shape[axis] - (k - 1) * d
        before = (slice(None),) * axis
        cells = [x[(*before, slice(i * d, i * d + span, s))] for i in range(k)]
        x = layers.Maximum()(cells) if k > 1 else cells[0]
    return x
''',
    "local_response_norm": '''
def local_response_norm(x, size, alpha, beta, k):
    """Divides each value by the mean square of the channels around it."""
    margins = [(0, 0)] * (len(x.shape) - 1) + [(size // 2, (size - 1) // 2)]
    squares = keras.ops.pad(x * x, margins)
    total = sum(squares[..., i : i + x.shape[-1]] for i in range(size))
    return x / (k + alpha * total / size) ** beta
''',
}


def keras_module(analysis: Analysis) -> str:
    return _KerasWriter(analysis).write()


def _named(layer: Brackets, name: Code) -> Brackets:
    return replace(layer, items=(*layer.items, Keyword("name", name)))


def _full_name(body: Body, name: str) -> str:
    """No cleaned name has a `-`, so the names that it joins never collide."""
    if body.use:
        name = f"{{name}}-{name}"
    return f'f"{name}"' if "{" in name else f'"{name}"'


class _OperationNames:
    """What Keras may call the operations that are not layers; no layer may have such a name."""

    _KINDS = (
        "abs|absolute|add|clip|divide|gelu|get_item|log|log_softmax|max|maximum|mean|multiply|pad|"
        "power|sqrt|square|subtract|sum|true_divide"
    )

    def __contains__(self, name: object) -> bool:
        return bool(re.fullmatch(rf"({self._KINDS})(_[0-9]+)?", str(name)))


class _KerasWriter(Writer):
    translator = Keras
    globals = frozenset({"keras", "layers", "CLASSES", "build"})
    helpers = _HELPERS
    sole_input = "inputs"

    def new_body(self, use: Part | None) -> Body:
        body = super().new_body(use)
        if not use and (
            self.layers.helpers or any(step.function for row in self.steps for step in row)
        ):
            body.members = Names(_OperationNames(), longest=LONGEST_ATTRIBUTE)
        return body

    def write(self) -> str:
        name = literal(identifier(self.network.name, "net"))
        if members := self._sequence():
            model = call("keras.Sequential", listing(members, is_tall=True), name=name)
            lines = [CodeLine(0, words("return ", model))]
        else:
            body = self.body(None)
            entries = [part for part in self.parts if not part.sources]
            lines = [
                CodeLine(0, words(f"{body.inputs[part.rows[0]]} = ", self._input(body, part)))
                for part in entries
            ]
            first, *more = body.inputs.values()
            model = call(
                "keras.Model", listing([first, *more]) if more else first, "outputs", name=name
            )
            lines += [*body.ending("outputs = ", "[]"), CodeLine(0, words("return ", model))]
        build = source([CodeLine(0, "def build():"), *indented(lines)])
        helpers = [text for name, text in _HELPERS.items() if name in self.layers.helpers]
        uses_layers = any("layers." in text for text in (*helpers, *self.definitions, build))
        return self.module(["import keras" + "\nfrom keras import layers" * uses_layers], build)

    def _input(self, body: Body, part: Part) -> Code:
        shape = self.layers.sizes(self.analysis.rows[part.rows[0]].output)
        return call(
            "keras.Input", shape=literal(shape), name=literal(body.member(body.name_of(part)))
        )

    def _sequence(self) -> list[Code]:
        """The members of a keras.Sequential, if the network is one."""
        if len(self.parts) == 1 or not self.is_chain() or "grouped" in self.layers.helpers:
            return []
        body = self.new_body(None)
        members = [self._input(body, self.parts[0])]
        for part in self.parts[1:]:
            for step in self.steps[part.rows[0]]:
                if part.children or not step.layer:
                    return []
                name = literal(body.member(body.name_of(part), step.suffix))
                members += [*[Comment(step.note)] * bool(step.note), _named(step.layer, name)]
        return members

    def can_loop(self, step: Step) -> bool:
        return True

    def block_name(self, name: str) -> str:
        return identifier(name, "block")

    def text(self, body: Body) -> list[CodeLine]:
        return indented(body.ending("return ", "[]"))

    def definition(
        self, name: str, parameters: list[Code], body: Body, text: list[CodeLine]
    ) -> list[CodeLine]:
        signature = Brackets(name, (*body.inputs.values(), "name", *parameters), ("(", "):"))
        return [CodeLine(0, words("def ", signature)), *text]

    def write_layer(self, body: Body, part: Part, inputs: list[Code], target: str) -> None:
        [row], name = part.rows, body.name_of(part)
        for step in self.steps[row]:
            body.note(step.note)
            layer = self._layer(body, row, name, step) if step.layer else None
            body.assign(target, _applied(step, layer, inputs))
            inputs = [target]

    def _layer(self, body: Body, row: int, name: str, step: Step) -> Code:
        assert step.layer
        if owned := self.owned(body, row, step):
            rows = self.analysis.rows
            owner = rows[self.plan.owners[row]]
            takes_any_rank = step.layer.head in ("layers.Dense", "Scale")
            if len(rows[row].shape) != len(owner.shape) and not takes_any_rank:
                raise self.cannot_share(row, "has another number of axes, which Keras refuses")
            if flat(owned[1]) != flat(step.layer):
                raise self.cannot_share(
                    row, "has other settings, and Keras shares only whole layers"
                )
            return owned[0]
        name = body.member(name, step.suffix)
        layer = _named(step.layer, _full_name(body, name))
        if not (step.has_weights and row in self.plan.last_sharer):
            return layer
        variable = body.variables.claim(f"{name[:18]}_layer")
        body.assign(variable, layer)
        body.held[row, step.suffix] = variable, step.layer
        return variable

    def _called(self, use: Part, inputs: list[Code], name: str) -> Code:
        block = self.calls[use]
        return replace(block, items=(*inputs, name, *block.items))

    def write_use(self, body: Body, part: Part, inputs: list[Code], target: str) -> None:
        if owner := self.plan.twins.get(part):
            body.assign(target, call(body.held[owner][0], *inputs))
            return
        member = body.member(body.name_of(part))
        name = _full_name(body, member)
        if part not in self.plan.called_again:
            body.assign(target, self._called(part, inputs, name))
            return
        [row] = part.sources
        entry, model = (body.variables.claim(f"{member[:18]}_{end}") for end in ("input", "model"))
        shape = Value(self.layers.sizes(self.analysis.rows[row].output), "shape")
        body.assign(entry, call("keras.Input", shape=shape))
        made = call("keras.Model", entry, self._called(part, [entry], name), name=name)
        body.assign(model, made)
        body.held[part] = model, made
        body.assign(target, call(model, *inputs))

    def write_repeat(self, body: Body, part: Part, inputs: list[Code], target: str) -> None:
        member = body.member(body.name_of(part))

        def once(child: Part, number: str) -> list[Code]:
            name = f"{member}-{number}"
            if child.block:
                return [self._called(child, [target], _full_name(body, name))]
            return [
                _applied(
                    step,
                    step.layer
                    and _named(step.layer, _full_name(body, f"{name}_{step.suffix}".rstrip("_"))),
                    [target],
                )
                for step in self.steps[child.rows[0]]
            ]

        body.assign(target, inputs[0])
        texts = [" ".join(map(flat, once(child, ""))) for child in part.children]
        for first, cells in self.runs(part, texts):
            if cells:
                body.lines.append(CodeLine(0, words("for i in ", cells, ":")))
            for value in once(part.children[first], "{i + 1}" if cells else str(first + 1)):
                body.assign(target, value, depth=bool(cells))


def _applied(step: Step, layer: Code | None, inputs: list[Code]) -> Code:
    if layer:
        return call(layer, listing(inputs) if len(inputs) > 1 else inputs[0])
    assert step.function
    return step.function(*inputs)
