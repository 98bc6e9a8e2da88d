"""The writing of a module's variables, statements and blocks, for either framework."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from convcalc.core.engine.analysis import Analysis
from convcalc.diagnostics import Diagnostic, Fix, SpecError
from convcalc.diff.strides import kept_by_inputs
from convcalc.exporters import blocks, code
from convcalc.exporters.blocks import IN_CHANNELS, Part
from convcalc.exporters.code import Brackets, Code, CodeLine, Const, Names, call, identifier, line
from convcalc.exporters.translator import CodeStep, Translator
from convcalc.wording import counted, excerpt, format_shape, listed

Lines = list[CodeLine]
_SCRATCH = frozenset({"x", "y", "i", "name", "inputs", "outputs"})


@dataclass
class Body:
    """The code of the network, or of one use of a block."""

    use: Part | None
    members: Names
    variables: Names
    declared: dict[str, str] = field(default_factory=dict)
    """This maps the normalized name of each block argument to its name in the code."""
    inputs: dict[int, str] = field(default_factory=dict)
    setup: Lines = field(default_factory=list)
    lines: Lines = field(default_factory=list)
    results: list[str] = field(default_factory=list)
    reused: dict[tuple[int, str], tuple[str, Code]] = field(default_factory=dict)
    """By its row and suffix, each layer that may be shared has its name and its code here."""

    def name_of(self, part: Part) -> str:
        name = part.placed.name.removeprefix(f"{self.use.placed.name}." if self.use else "")
        return identifier(name, part.network.nodes[part.rows[-1]].layer.type)

    def member(self, name: str, suffix: str = "") -> str:
        stem = name[: code.LONGEST_ATTRIBUTE - len(suffix) - 1]
        return self.members.claim(f"{stem}_{suffix}" if suffix else name)

    def assign(self, target: str, value: Code, depth: int = 0) -> None:
        if value != target:
            self.lines.append(line(f"{target} = ", value, depth=depth))

    def ending(self, start: str, marks: str) -> Lines:
        """Return the statements, then `start` and the result. Several results go in `marks`."""
        if len(self.results) > 1:
            return [*self.lines, line(start, code.list_of(self.results, marks))]
        [result] = self.results
        match self.lines[-1:]:
            case [CodeLine(0, code.Joined((target, value)))] if target == f"{result} = ":
                return [*self.lines[:-1], line(start, value)]
        return [*self.lines, line(start, result)]


def _name_suffix(uses: Sequence[Part]) -> str:
    """Return a suffix for the block's name, such as `_relu` if all `uses` add a ReLU."""
    kinds = set()
    for use in uses:
        function = use.network.nodes[use.rows[-1]].layer.activation
        kinds.add(f"_{function.type}" if function and "activation" in use.typed else "")
    return kinds.pop() if len(kinds) == 1 else ""


def _with_pool_inputs(analysis: Analysis) -> Analysis:
    """Let each `max_unpool` read its pool's input, from which the code finds the indices."""
    network, rows = analysis.network, list(analysis.rows)
    for at, row in enumerate(rows):
        if row.one_frame.layer.undoes and row.node.needs[1:]:
            node = replace(row.node, inputs=row.node.needs[::2])
            rows[at] = replace(row, node=node, arriving=row.arriving[::2])
    nodes = tuple(row.node for row in rows)
    network = replace(network, nodes=nodes, named_outputs=network.outputs)
    return replace(analysis, network=network, rows=rows)


class Writer:
    """Writes a module. A subclass says how its framework makes and calls layers and blocks."""

    translator: type[Translator]
    globals: frozenset[str]
    helpers: Mapping[str, str]
    imports: Mapping[str, str]
    """This maps a pattern in the code to the import line that it needs."""
    block_name: Callable[[str], str]
    sole_input = "x"
    nests_calls = True

    def __init__(self, analysis: Analysis) -> None:
        analysis = _with_pool_inputs(analysis)
        self.analysis, self.network = analysis, analysis.network
        if self.network.header.incomplete:
            message = f"only the first layers of {self.network.name} could be read"
            raise SpecError(Diagnostic("cannot-export", message))
        parts = blocks.outline(self.network)
        layers = (part for part in blocks.descendants(parts) if not part.children)
        bound = {part.rows[0]: part.bound for part in layers if part.placed.uses}
        self.layers = self.translator(analysis, bound)
        self.steps = [self.layers.translate(row) for row in self.layers.rows]
        self.plan = blocks.BlockPlan(self.network, self.steps, self.can_loop)
        self.names = Names(code.TAKEN_BY_PYTHON, _SCRATCH, self.globals, self.helpers)
        self.calls: dict[Part, Brackets] = {}
        """For each use of a block, this holds the call of its class or function."""
        self.definitions: list[str] = []
        self.parts = list(self.plan.kept(parts))
        inputs = kept_by_inputs(analysis)
        self.entries = [part for part in self.parts if not part.children and part.rows[0] in inputs]
        self._define_blocks()

    def can_loop(self, step: CodeStep) -> bool:
        raise NotImplementedError

    def reserved_members(self, use: Part | None) -> Container[str]:
        raise NotImplementedError

    def text(self, body: Body) -> Lines:
        """Return the lines of a block's definition, without its name and parameters."""
        raise NotImplementedError

    def definition(self, name: str, parameters: list[Code], body: Body, text: Lines) -> Lines:
        raise NotImplementedError

    def stored(self, body: Body, row: int, name: str, step: CodeStep, made: Brackets) -> Code:
        """Return how the code refers to the step's layer or tensor, which `made` makes."""
        raise NotImplementedError

    def write_use(self, body: Body, part: Part, inputs: list[Code], target: str) -> None:
        """Write a use of a block, or a repeat."""
        raise NotImplementedError

    def _define_blocks(self) -> None:
        """Write the blocks' definitions, inner ones first, as the outer ones call them."""
        uses: dict[tuple[int, str], list[Part]] = defaultdict(list)

        def height(parts: Iterable[Part]) -> int:
            most = 0
            for part in parts:
                if part.children:
                    inner = part.children if part.is_repeat else self.plan.kept(part.children)
                    own = height(inner) + bool(part.block)
                    most = max(most, own)
                    if part.block:
                        uses[own, part.block.name].append(part)
            return most

        height(self.parts)
        for (_, name), parts in sorted(uses.items(), key=lambda pair: pair[0][0]):
            variants = defaultdict(list)
            for part in parts:
                body = self.body(part)
                variants[tuple(self.text(body)), *body.inputs.values()].append((part, body))
            for alike in variants.values():
                title = self.block_name(name + _name_suffix([part for part, _ in alike]))
                self._define(self.names.claim(title), alike)

    def _define(self, name: str, alike: Sequence[tuple[Part, Body]]) -> None:
        uses, first = [part for part, _ in alike], alike[0][1]
        texts = [self.text(body) for _, body in alike]
        text, parameters = blocks.parameterize(uses, texts, first.variables, first.declared)
        declarations = [parameter.declaration for parameter in parameters]
        self.definitions.append(code.source(self.definition(name, declarations, first, text)))
        for number, use in enumerate(uses):
            self.calls[use] = call(name, *(each.argument(number) for each in parameters))

    def new_body(self, use: Part | None) -> Body:
        members = Names(self.reserved_members(use), longest=code.LONGEST_ATTRIBUTE)
        return Body(use, members, Names(code.TAKEN_BY_PYTHON, _SCRATCH, self.names))

    def body(self, use: Part | None) -> Body:
        """Write a body. Values go in `x`, in `y` while `x` is needed, or in a name of their own."""
        body = self.new_body(use)
        parts = self._with_inputs(body)
        outputs = (use.rows[-1],) if use else self.network.outputs
        last_read = {at: place for place, part in enumerate(parts) for at in part.sources}
        last_read |= dict.fromkeys(outputs, len(parts))
        holding = dict(body.inputs)
        x_needed_until = max([0, *(last_read.get(at, 0) for at in holding if holding[at] == "x")])
        for place, part in enumerate(parts):
            row = part.rows[-1]
            at_hand = holding.get(row) or next(reversed(holding.values()))
            is_kept = last_read.get(row, 0) > place + 1 or (row in outputs and len(outputs) > 1)
            if is_kept or not part.sources:
                holding[row] = body.variables.claim(body.name_of(part))
            else:
                holding[row] = "x" if x_needed_until <= place else "y"
            sources = part.sources if part.children else self.network.nodes[row].inputs
            write = self.write_use if part.children else self._write_layer
            # A parameter reads nothing, and takes the size of the batch from any tensor at hand.
            write(body, part, [holding[at] for at in sources] or [at_hand], holding[row])
        body.results = [holding[row] for row in outputs]
        return body

    def _write_layer(self, body: Body, part: Part, inputs: list[Code], target: str) -> None:
        [row], name = part.rows, body.name_of(part)
        for number, step in enumerate(self.steps[row]):
            if number and not (step.can_nest and self.nests_calls):
                body.assign(target, inputs[0])
                inputs = [target]
            body.lines += map(line, step.comments)
            made = step.tensor if step.function else step.layer
            inputs = [step.applied_to(inputs, made and self.stored(body, row, name, step, made))]
        body.assign(target, inputs[0])

    def _with_inputs(self, body: Body) -> list[Part]:
        """Name the body's inputs and arguments, and return the parts that are left to write."""
        if not (body.use and body.use.block):
            for part in self.entries:
                is_alone = len(self.entries) == 1
                name = self.sole_input if is_alone else body.variables.claim(body.name_of(part))
                body.inputs[part.rows[0]] = name
            bare = [part for part in self.entries if not self.steps[part.rows[0]]]
            return [part for part in self.parts if part not in bare]
        arguments = body.use.block.args.spellings
        body.declared = {IN_CHANNELS: body.variables.claim(IN_CHANNELS)}
        names = {name: body.variables.claim(identifier(name, "arg")) for name in arguments.values()}
        body.declared |= {short: names[name] for short, name in arguments.items()}
        for at, (row, name) in enumerate(body.use.sources.items()):
            body.inputs[row] = (names.get(name) or body.variables.claim("other")) if at else "x"
        return list(self.plan.kept(body.use.children))

    def is_chain(self) -> bool:
        """Return whether the network is a plain sequence of layers that share no weights."""
        nodes = self.network.nodes
        if self.plan.owners or self.steps[0] or self.network.outputs != (len(nodes) - 1,):
            return False
        return all(
            nodes[part.rows[0]].inputs == (part.rows.start - 1,) and len(part.sources) == 1
            for part in self.parts[1:]
        )

    def runs(self, repeat: Part, texts: list[str], least: int) -> Iterator[tuple[int, Code | None]]:
        """Yield the start and `range` of each run of equal `texts`, or each item of a short run."""
        start = 0
        for _, run in groupby(texts):
            stop = start + len(list(run))
            origin = repeat.count_origin if stop == len(texts) else None
            numbers = call("range", str(start) if start else None, Const(stop, "count", origin))
            is_counted = origin and "repeat" in repeat.bound and repeat.placed.uses
            if is_counted or stop - start >= least:
                yield start, numbers
            else:
                yield from ((each, None) for each in range(start, stop))
            start = stop

    def shared_step(self, body: Body, row: int, step: CodeStep) -> tuple[str, Code] | None:
        """Return the name and code of this step in the row whose weights `row` shares, if any."""
        if not (step.has_weights and row in self.plan.owners):
            return None
        if found := body.reused.get((self.plan.owners[row], step.suffix)):
            return found
        raise self.cannot_share(row, "uses them in another way")

    def cannot_share(self, row: int, problem: str) -> SpecError:
        node, owner = self.network.nodes[row], self.network.nodes[self.plan.owners[row]]
        message = f"{node.name} shares the weights of {owner.name}, but {problem}"
        advice = Fix("give it weights of its own, or the same settings")
        return SpecError(node.diagnostic("cannot-export", message, "shares", fixes=(advice,)))

    def module(self, lines: Lines, model: Code, *standard_imports: str) -> str:
        """Return the module's text, whose `build()` runs `lines` and returns `model`."""
        helpers = [text for name, text in self.helpers.items() if name in self.layers.helpers]
        build = [code.def_line("build"), *code.indented([*lines, line("return ", model)])]
        program = "\n\n\n".join([*map(str.strip, helpers), *self.definitions, code.source(build)])
        imports = (text for used, text in self.imports.items() if re.search(used, program))
        top = [self._docstring(), *standard_imports, "\n".join(imports)]
        if classes := self.network.header.classes:
            top.append(code.source([line("CLASSES = ", code.literal(list(classes)))]))
        return "\n\n".join(top) + f"\n\n\n{program}\n"

    def _docstring(self) -> str:
        header, rows, totals = self.network.header, self.layers.rows, self.analysis.totals
        assert totals

        def batches(positions: Iterable[int]) -> str:
            shapes = (self.layers.sizes(rows[at].output) for at in positions)
            return listed(format_shape(["N", *sizes]) for sizes in shapes)

        inputs = [part.rows[0] for part in self.entries]
        layout = f", channels {'first' if self.layers.channels_first else 'last'},"
        leading = kept_by_inputs(self.analysis).items()
        if all(kept and kept + 1 >= len(rows[at].shape) for at, kept in leading):
            layout = ","
        count = sum(row.trainable for row in rows) + self.layers.extra_trainable
        about = f"It takes {batches(inputs)}{layout} gives {batches(self.network.outputs)}, "
        about += f"and has {counted(count, 'trainable parameter')}."
        if header.unused_params:
            about += f" The source's {header.unused_params:,} unused parameters are left out."
        return code.docstring(excerpt(self.network.name, 72), header.description or "", about)
