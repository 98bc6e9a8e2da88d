"""The textbook picture: volumes, their labels, and bars of activation size and parameters."""

import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import NamedTuple

from convcalc.diagnostics import UsageError
from convcalc.engine.analysis import Analysis
from convcalc.report.footer import conventions
from convcalc.report.picture.canvas import Canvas, Lettering, open_canvas, tint
from convcalc.report.picture.stages import COLOURS, Link, Stage, choose_stages, links_between
from convcalc.report.picture.volumes import Volume, volumes_of
from convcalc.wording import by, counted

_READABLE_STAGES = 24
_MOST_STAGES = 250
_MOST_ARCS = 1000

_INK, _FAINT, _RULE = "#1f2733", "#5b6675", "#d5dae1"
_TITLE = Lettering(15, _INK, "bold")
_HEADING = Lettering(9.5, _INK, "bold")
_SHAPE = Lettering(9, _INK)
_NAME = Lettering(8.5, _INK, "bold")
_DETAIL = Lettering(8, _FAINT)

_MARGIN = 20
_LEADING = 11.5
_LABEL_GAP = 12
_ARROW_ROOM = 26
_NARROWEST = 340
_BAR_HEIGHT = 52
_BAR_WIDTH = 26

Label = tuple[str, Lettering]


class Column(NamedTuple):
    """A stage, with all that is drawn for it, one thing above another."""

    stage: Stage
    volume: Volume
    colour: str
    labels: tuple[list[Label], ...]
    """The shape, the name and the operation: each starts level with its like."""
    has_inner_skips: bool
    centre: float = 0

    def side(self, sign: int) -> float:
        return self.centre + sign * self.volume.extent[0] / 2

    @property
    def top(self) -> float:
        return self.volume.extent[1] / 2


def picture_file(analysis: Analysis, depth: int | None, format: str) -> bytes:
    """`format` is svg, png or pdf."""
    stages = choose_stages(analysis, depth, _READABLE_STAGES)
    links = links_between(stages)
    for count, most, noun in (
        (len(stages), _MOST_STAGES, "steps"),
        (len(_arcs(links)), _MOST_ARCS, "skips"),
    ):
        if count > most:
            raise UsageError(
                f"--depth {depth} leaves {count:,} {noun}, and a picture holds {most:,}: "
                "leave out --depth to fold the network to fit"
            )
    names = [analysis.network.name, *(row.name for row in analysis.rows)]
    with open_canvas(format, names) as canvas:
        _draw(canvas, analysis, stages, links)
        return canvas.file()


def _arcs(links: Sequence[Link]) -> list[tuple[int, int]]:
    return sorted({(link.source, link.target) for link in links if not link.is_direct})


def _draw(
    canvas: Canvas, analysis: Analysis, stages: Sequence[Stage], links: Sequence[Link]
) -> None:
    titles = _titles(canvas, analysis, stages)
    least = max(_NARROWEST, *(canvas.width(*title) for title in titles))
    columns, width = _columns(canvas, stages, least)
    for column in columns:
        column.volume.draw(canvas, column.centre, column.colour)
    top = _draw_links(canvas, columns, links) + 10
    for text, lettering in reversed(titles):
        canvas.text((0, top + 6), text, lettering, "left")
        top += lettering.size + 6

    y = _draw_labels(canvas, columns)
    sizes, params = [stage.output.size for stage in stages], [stage.params for stage in stages]
    y = _draw_bars(canvas, columns, width, y, "Activation size", sizes)
    y = _draw_bars(canvas, columns, width, y, "Parameters", params)
    canvas.frame((-_MARGIN, y - _MARGIN), (width + 2 * _MARGIN, top - y + 2 * _MARGIN))


def _titles(canvas: Canvas, analysis: Analysis, stages: Sequence[Stage]) -> list[Label]:
    assert analysis.totals
    network, unused = analysis.network, analysis.totals.unused_params
    facts = [
        f"{_number(analysis.totals.params)} parameter{'s' * (analysis.totals.params != 1)}"
        + (f" ({_number(unused)} in no layer)" if unused else ""),
        conventions(network),
    ]
    if len(stages) < len(analysis.rows):
        count = sum(bool(row.node.inputs) for row in analysis.rows)
        facts.append(f"{counted(count, 'layer')}, folded")
    lines = _wrapped(canvas.legible(network.name.strip()), 60)
    return [*((line, _TITLE) for line in lines), ("  ·  ".join(facts), _DETAIL._replace(size=9))]


def _number(count: int) -> str:
    return f"{count:,}" if count < 10**15 else f"{Decimal(count):.2e}"


def _wrapped(text: str, width: int) -> list[str]:
    """Broken after a separator where there is one. A text of many lines loses its middle."""
    if len(text) > 5 * width:
        text = f"{text[: 2 * width]}…{text[-2 * width :]}"
    lines = re.findall(rf".{{1,{width}}}$|.{{1,{width}}}(?<=[ ._/×-])|.{{{width}}}", text)
    return [line.strip() for line in lines]


def _packed(items: Iterable[str], width: int) -> list[str]:
    """As many whole items to a line as fit."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= width:
            lines[-1] += f", {item}"
        else:
            lines += _wrapped(item, 20)
    return lines


def _column(canvas: Canvas, stage: Stage, volume: Volume) -> Column:
    colour, skips = COLOURS[stage.kind], stage.inner_skips
    operation = [canvas.legible(item) for item in stage.operation]
    labels = (
        [(line, _SHAPE) for line in _wrapped(by(stage.output.axes), 20)],
        [(line, _NAME) for line in _wrapped(canvas.legible(stage.name), 20)],
        [
            *((line, _DETAIL._replace(colour=colour)) for line in operation[:1]),
            *((line, _DETAIL) for line in _packed(operation[1:], 13)),
            *((line, _DETAIL._replace(colour=COLOURS["skip"], weight="bold")) for line in skips),
        ],
    )
    return Column(stage, volume, colour, labels, bool(skips))


def _columns(canvas: Canvas, stages: Sequence[Stage], least: float) -> tuple[list[Column], float]:
    """Each as wide as its widest part, and their width in all."""
    volumes = volumes_of([stage.output for stage in stages])
    columns = [_column(canvas, *pair) for pair in zip(stages, volumes, strict=True)]
    widths = []
    for column in columns:
        figures = column.stage.output.size, column.stage.params
        labels = [label for part in column.labels for label in part]
        labels += [(_number(figure), _DETAIL) for figure in figures]
        text = max(canvas.width(*label) for label in labels) + _LABEL_GAP
        solid = column.volume.extent[0] + _ARROW_ROOM * (1.5 if column.has_inner_skips else 1)
        widths.append(max(text, solid))
    spare = max(least - sum(widths), 0) / len(widths)
    x = 0.0
    for at, width in enumerate(widths):
        columns[at] = columns[at]._replace(centre=x + (width + spare) / 2)
        x += width + spare
    return columns, x


def _draw_links(canvas: Canvas, columns: Sequence[Column], links: Sequence[Link]) -> float:
    """Gives the height of the highest thing drawn, volumes included."""

    def skip(start: tuple[float, float], end: tuple[float, float], clear: float) -> float:
        x, y = end
        rise = min(2.6 * (x - start[0]) ** 0.5, 80) - 8
        canvas.arch(start, (x, y + 4), clear, rise, COLOURS["skip"])
        canvas.circle(start, 1.7, COLOURS["skip"])
        canvas.polygon([end, (x - 2.8, y + 6), (x + 2.8, y + 6)], COLOURS["skip"])
        return clear + rise

    for link in links:
        if link.is_direct:
            start, tip = columns[link.source].side(1) + 4, columns[link.target].side(-1) - 4
            canvas.line([(start, 0), (tip - 4, 0)], tint(_FAINT, 0.7), 1)
            canvas.polygon([(tip, 0), (tip - 5.5, 2.6), (tip - 5.5, -2.6)], tint(_FAINT, 0.7))
    tops = [
        skip((column.side(-1) - 13, 0), (column.side(1) + 9, 1), max(column.top - 2, 10))
        if column.has_inner_skips
        else column.top
        for column in columns
    ]
    highest = max(tops)
    for source, target in _arcs(links):
        first, last = columns[source], columns[target]
        ends = (first.centre + 3, first.top + 4), (last.centre - 3, last.top + 3)
        highest = max(highest, skip(*ends, max(tops[source : target + 1]) + 10))
    return highest


def _draw_labels(canvas: Canvas, columns: Sequence[Column]) -> float:
    """Gives the last baseline."""
    y = -max(column.top for column in columns) - 2
    for part, gap in enumerate((5, 5, 0)):
        y -= gap
        for column in columns:
            for line, label in enumerate(column.labels[part], 1):
                canvas.text((column.centre, y - line * _LEADING), *label)
        y -= _LEADING * max(len(column.labels[part]) for column in columns)
    return y


def _draw_bars(
    canvas: Canvas,
    columns: Sequence[Column],
    width: float,
    y: float,
    heading: str,
    values: Sequence[int],
) -> float:
    """A chart under `y`, on a linear scale. Gives the height of its base."""
    canvas.text((0, y - 24), heading, _HEADING, "left")
    largest = max(values)
    base = y - 44 - (_BAR_HEIGHT if largest else 0)
    canvas.line([(0, base), (width, base)], _RULE, 0.8)
    for column, value in zip(columns, values, strict=True):
        height = max(_BAR_HEIGHT * (value / largest), 0.8) if value else 0
        if value:
            corner = column.centre - _BAR_WIDTH / 2, base
            canvas.box(corner, (_BAR_WIDTH, height), 0, tint(column.colour, 0.78))
        lettering = _DETAIL._replace(colour=_INK) if value else _DETAIL
        canvas.text((column.centre, base + height + 4), _number(value), lettering)
    return base
