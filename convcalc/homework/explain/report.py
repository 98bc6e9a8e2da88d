"""What `explain` says of a network, with its lessons, for a terminal, Markdown, LaTeX and JSON."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers.facts import INPUT, TRANSPOSED
from convcalc.core.table.grid import escape_latex, escape_markdown, latex_math
from convcalc.core.table.rows import report_rows, shape_text
from convcalc.core.table.styled import Line, labelled, padded, paragraph, width_of, wrapped
from convcalc.homework.explain import arithmetic
from convcalc.homework.explain.arithmetic import Equation, Step
from convcalc.wording import byte_size, counted, format_shape, listed

Paragraph = tuple[str, str]
"""A heading and its text."""

_STATE_PER_PARAMETER = {"momentum": 1, "RMSProp": 1, "Adam": 2}
_TERMS = {
    "MACs": "A MAC is one multiplication and its addition. Most courses call that two FLOPs, "
    "as here; if yours calls it one, your FLOPs are the MACs.",
    "receptive field": "r is how many cells of the network's input one output sees, along an axis.",
    "jump": "j is how far apart on that input two neighbouring outputs lie. Both start at 1.",
}


class Section(NamedTuple):
    title: str
    about: str = ""
    lines: Sequence[Step] = ()
    lessons: Sequence[Paragraph] = ()

    @property
    def equations(self) -> list[Equation]:
        return [line for line in self.lines if isinstance(line, Equation)]


def _sections(analysis: Analysis, layer: str | None, *, with_lessons: bool) -> list[Section]:
    network = analysis.network
    wanted = network.find(layer).rows if layer else range(len(network.nodes))
    rows = [row for row in report_rows(analysis) if row.last.position in wanted]
    if not layer and len(network.nodes) > 1:
        rows = [row for row in rows if row.last.layer.family is not INPUT]
    sections = []
    for row in rows:
        arriving = listed(shape_text(shape.axes, network.convention) for shape in row.last.arriving)
        about = f"{row.settings}: {arriving} → {row.shape_text}" if arriving else row.shape_text
        steps = [
            *arithmetic.shape_steps(row.last),
            *arithmetic.size_steps(row.last),
            *arithmetic.count_steps(row.last),
        ]
        sections.append(
            Section(row.title, about, [*steps, *arithmetic.field_steps(analysis, row.last)])
        )
    is_single = len(rows) == 1 and (layer or len(network.nodes) == 2)
    if with_lessons and is_single and (lessons := [*_why_convolutions(analysis, rows[0].last)]):
        sections.append(Section("Why convolutions?", lessons=lessons))
    if not layer and analysis.totals and (totals := [*_totals(analysis)]):
        sections.append(Section("Total", lines=totals))
    if not layer and analysis.totals and with_lessons:
        sections.append(Section("What training updates", lessons=[*_gradient_descent(analysis)]))
    return sections


def _formula_alone(analysis: Analysis) -> list[Section]:
    """Explain `n=7 f=3 s=2`, which asks for one size."""
    lines = [
        line._replace(label="") if isinstance(line, Equation) and len(line.axes) > 1 else line
        for row in analysis.rows[1:]
        for line in arithmetic.shape_steps(row)
    ]
    return [Section("Output size", lines=lines)] if lines else []


def _totals(analysis: Analysis) -> Iterator[Equation]:
    for label, figure in ("parameters", "params"), ("MACs", "macs"):
        counts = [count for row in analysis.rows if (count := getattr(row, figure)) != 0]
        if len(counts) > 1 and None not in counts:
            yield Equation(label, "", " + ".join(f"{count:,}" for count in counts), sum(counts))
            if figure == "macs":
                yield arithmetic.flops_equation(sum(counts))


def _count_in_words(count: int) -> str:
    for size, word in (10**12, "trillion"), (10**9, "billion"), (10**6, "million"):
        if size <= count < 1000 * size:
            return f"about {count / size:.{int(count < 10 * size)}f} {word} ({count:,})"
    return f"{count:,}"


def _why_convolutions(analysis: Analysis, row: Row) -> Iterator[Paragraph]:
    layer = row.layer
    if isinstance(layer, layers.Dense):
        units = counted(layer.units, "unit")
        inputs = counted(layer.features(row.arriving[0]), "input")
        yield "no sharing", f"Each of its {units} has its own weight for each of {inputs}."
    if isinstance(layer, layers.Convolution):
        yield "parameter sharing", _weight_sharing(layer, row)
    if not isinstance(layer, layers.Sliding):
        return
    shape, field = row.arriving[0], analysis.receptive_fields[row.position]
    depth = shape.channels // getattr(layer.canonical(shape)[-1], "groups", shape.channels)
    is_transposed = layer.family is TRANSPOSED
    cells = [
        min(-(-window.extent // window.stride), window.kernel) if is_transposed else window.kernel
        for window in layer.windows(shape)
    ]
    read = depth * prod(map(min, cells, shape.spatial))
    at_most = "at most " if is_transposed or read < depth * prod(cells) else ""
    sees = f" Its receptive field on the network's input is {format_shape(field)}." if field else ""
    reads = f"One output reads {at_most}{read:,} of {counted(shape.size, 'input')}."
    yield "sparse connections", reads + sees
    if reaches := analysis.dependences[row.position]:
        shift = _cells_text([reach.shift for reach in reaches])
        moved = _cells_text([len(reach.windows) for reach in reaches])
        text = f"Shifting the input by {shift} shifts this map by {moved}, away from the edges."
        yield "translation", text


def _cells_text(counts: list[int]) -> str:
    if len(set(counts)) > 1:
        return f"{format_shape(counts)} cells"
    return "one cell" if counts[0] == 1 else f"{counts[0]:,} cells"


def _weight_sharing(layer: layers.Convolution, row: Row) -> str:
    shape = row.arriving[0]
    params = sum(prod(tensor.shape) for tensor in layer.parameters(*row.arriving))
    count, *one = layer.filter_bank(shape)
    each = counted(prod(one), "weight") + (" and a bias" if layer.bias else "")
    filters = f"{counted(count, 'filter')} of {each}, {params or count * prod(one):,} in all"
    if isinstance(layer, layers.SeparableConv):
        filters = f"Its two sets of filters have {params:,} parameters"
    positions = prod(shape.spatial if layer.family is TRANSPOSED else row.output.spatial)
    dense = _count_in_words((shape.size + bool(layer.bias)) * row.size)
    return (
        f"{filters}, reused at {counted(positions, 'position')}. "
        f"A dense layer from {shape.size:,} to {counted(row.size, 'unit')} would need {dense}."
    )


def _gradient_descent(analysis: Analysis) -> Iterator[Paragraph]:
    trained = [row for row in analysis.rows if row.trainable]
    if not trained:
        yield "gradient descent", "Nothing: no layer has trainable parameters."
        return
    count = sum(row.trainable for row in trained)
    names = listed(f"{row.name} ({row.trainable:,})" for row in trained)
    where = f"{counted(len(trained), 'layer')}: {names}"
    yield "gradient descent", f"{counted(count, 'number')} in {where}."
    for optimiser, copies in _STATE_PER_PARAMETER.items():
        state = copies * count
        each = "one running average" if copies == 1 else "two running averages"
        memory = byte_size(state * analysis.value_bytes)
        yield optimiser, f"Keeps {each} for each: {state:,} more numbers ({memory})."


def _sides(line: Equation) -> list[str]:
    """Return the formula and the numbers, without any that only repeats what follows it."""
    result = f"{line.result:,}"
    return [step for step in dict.fromkeys([line.formula, line.numbers]) if step and step != result]


def _equation_lines(line: Equation, margin: int, width: int) -> Iterator[Line]:
    lead, result = padded(f"  {line.label}", margin), f"{line.result:,}"
    steps = _sides(line)
    left = "".join(f"{step} = " for step in steps)
    if margin + len(left) + len(result) > width and len(steps) == 2:
        yield [(lead, "dim"), (steps[0], "")]
        lead, left = " " * margin, f"= {steps[1]} = "
    *whole, last = wrapped(left + result, width - margin)
    for part in whole:
        yield [(lead, "dim"), (part, "")]
        lead = " " * margin
    yield [(lead, "dim"), (last.removesuffix(result), ""), (result, "bold")]


def _label_prefix(line: Equation) -> str:
    return f"{line.label}: " if line.label else ""


def _in_markdown(line: Step) -> str:
    if isinstance(line, str):
        return line
    sides = "".join(f"`{side}` = " for side in _sides(line))
    return f"{_label_prefix(line)}{sides}**{line.result:,}**"


class Explanation:
    """A section for each layer. With `letters` there are no remarks, as they need numbers."""

    def __init__(self, analysis: Analysis, layer: str | None = None, letters: bool = False) -> None:
        if analysis.network.document.one_formula:
            self.sections = _formula_alone(analysis)
        else:
            self.sections = _sections(analysis, layer, with_lessons=not letters)
        if letters:
            self.sections = [each._replace(lines=each.equations) for each in self.sections]
        self.labels = {line.label for each in self.sections for line in each.equations}
        used = (term for term in _TERMS if any(label.startswith(term) for label in self.labels))
        if lessons := [(term, _TERMS[term]) for term in used]:
            self.sections.append(Section("Terms", lessons=lessons))

    def to_lines(self, width: int) -> Iterator[Line]:
        margin = max((len(label) + 4 for label in self.labels if label), default=2)
        for number, section in enumerate(self.sections):
            if number:
                yield []
            first, *rest = wrapped(section.about, max(width - width_of(section.title) - 2, 20))
            yield [(section.title, "bold"), (f"  {first}", "blue")]
            yield from ([(f"  {part}", "blue")] for part in rest)
            for line in section.lines:
                if isinstance(line, str):
                    yield from paragraph(line, width, "italic", indent=margin)
                else:
                    yield from _equation_lines(line, margin, width)
            if section.lessons:
                yield from labelled(
                    [(topic, text, "") for topic, text in section.lessons], width, "  "
                )

    def to_markdown(self) -> str:
        parts = []
        for section in self.sections:
            parts.append(f"### {escape_markdown(section.title)}")
            parts.append(escape_markdown(section.about))
            items = [f"- {_in_markdown(line)}" for line in section.lines]
            items += [f"- **{topic}**: {escape_markdown(text)}" for topic, text in section.lessons]
            parts.append("\n".join(items))
        return "\n\n".join(filter(None, parts)) + "\n"

    def to_latex(self) -> str:
        lines = []
        for section in self.sections:
            title, about, items = escape_latex(section.title), escape_latex(section.about), []
            lines.append(rf"\paragraph{{{title}}} {about}\mbox{{}}")
            for line in section.lines:
                if isinstance(line, str):
                    items.append(escape_latex(line.replace("`", "")))
                else:
                    equation = " = ".join([*_sides(line), f"{line.result:,}"])
                    items.append(_label_prefix(line) + latex_math(equation))
            items += [
                rf"\textbf{{{topic}}}: {escape_latex(text)}" for topic, text in section.lessons
            ]
            if items:  # An empty list does not compile.
                listing = (rf"\item {item}" for item in items)
                lines += [r"\begin{itemize}", *listing, r"\end{itemize}"]
        return "\n".join([*lines, ""])

    def to_json(self) -> dict[str, Any]:
        items = []
        for section in self.sections:
            sums = [line.to_json() for line in section.equations]
            remarks = [line for line in section.lines if isinstance(line, str)]
            remarks += [f"{topic}: {text}" for topic, text in section.lessons]
            items.append({"title": section.title, "sums": sums, "remarks": remarks})
        return {"sections": items}
