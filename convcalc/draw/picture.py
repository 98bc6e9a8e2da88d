"""The textbook picture: volumes, their labels, and bars of activation size and parameters."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import pairwise
from math import exp, log, sqrt
from typing import NamedTuple

from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers import Shape, Spatial
from convcalc.core.table.view import convention_text, footer
from convcalc.diagnostics import UsageError
from convcalc.draw.canvas import Canvas, Point, TextStyle, open_canvas, tint
from convcalc.draw.stages import COLOURS, Layout, Stage, Wire, choose_stages, links_between
from convcalc.wording import format_shape

_TALLEST = 96
_THICKEST = 46
_PERSPECTIVE = (0.42, 0.34)
"""How far right and up the far edge lies, for each point of a map's width."""
_FRAME_OFFSET = 3.5
_UNIT_PITCH = 9
_MOST_UNITS = 12


class Box(NamedTuple):
    """Feature maps, as thick as their channels. A sequence has no breadth; a video has frames."""

    thickness: float
    height: float
    breadth: float
    frames: int

    @property
    def extent(self) -> tuple[float, float]:
        stack = _FRAME_OFFSET * (self.frames - 1)
        right, up = (self.breadth * part for part in _PERSPECTIVE)
        return self.thickness + right + stack, self.height + up + stack

    def draw(self, canvas: Canvas, centre: Point, colour: str) -> None:
        right, up = (self.breadth * part for part in _PERSPECTIVE)
        width, height = self.extent
        for frame in reversed(range(self.frames)):
            shift = _FRAME_OFFSET * frame
            x0 = centre[0] + width / 2 - right - self.thickness - shift
            y0 = centre[1] + shift - height / 2
            x1, y1 = x0 + self.thickness, y0 + self.height
            faces = [([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], 0.62)]
            if self.breadth:
                faces += [
                    ([(x0, y1), (x1, y1), (x1 + right, y1 + up), (x0 + right, y1 + up)], 0.18),
                    ([(x1, y0), (x1 + right, y0 + up), (x1 + right, y1 + up), (x1, y1)], 0.36),
                ]
            for corners, strength in faces:
                canvas.polygon(corners, tint(colour, strength), colour)


class UnitColumn(NamedTuple):
    places: int
    has_more: bool
    """Whether there are more units than places; the middle place then holds dots."""

    @property
    def extent(self) -> tuple[float, float]:
        return _UNIT_PITCH + 4, _UNIT_PITCH * self.places + 4

    def draw(self, canvas: Canvas, centre: Point, colour: str) -> None:
        width, height = self.extent
        corner = centre[0] - width / 2, centre[1] - height / 2
        canvas.box(corner, self.extent, width / 2, tint(colour, 0.12), colour)
        for place in range(self.places):
            y = centre[1] + _UNIT_PITCH * (place - (self.places - 1) / 2)
            if self.has_more and place == self.places // 2:
                for dot in (-2.8, 0, 2.8):
                    canvas.circle((centre[0], y + dot), 0.75, colour)
            else:
                canvas.circle((centre[0], y), 3.2, tint(colour, 0.62), colour)


Volume = Box | UnitColumn


def _relative_size(size: int, largest: int, power: float) -> float:
    """Return `(size / largest) ** power`, for sizes that may be too large for a float."""
    return exp(power * (log(size) - log(largest)))


def _channels_last(analysis: Analysis, row: Row, has_steps: bool) -> Shape:
    """Return the row's output with its channels last, whatever they are to the layers around it."""
    axes = [max(size, 1) for size in row.shape]
    readers = analysis.rows_in(analysis.network.readers[row.position])
    frames = max(each.layer.per_frame for each in (row, *readers))
    is_steps = has_steps and len(axes) == 2 and not isinstance(row.layer, Spatial)
    if row.output.channels_first and not is_steps and frames < len(axes):
        axes.append(axes.pop(frames))
    if frames and len(axes) - frames == 2:
        axes.insert(-1, 1)  # frames of a sequence are no image
    return Shape(tuple(axes))


def volumes_of(analysis: Analysis, rows: Sequence[Row], lanes: int) -> list[Volume]:
    """Return each row's volume, on one scale, on which a larger size is never drawn smaller."""
    zoom = max(lanes**-0.5, 0.5)  # so that several lanes still fit a page
    has_steps = any(row.layer.reads_sequence for row in analysis.rows)
    shapes = [_channels_last(analysis, row, has_steps) for row in rows]
    maps = [shape for shape in shapes if shape.spatial]
    longest = max([6, *(size for shape in maps for size in shape.spatial[-2:])])
    deepest = max([32, *(shape.channels for shape in maps)])
    most_units = max([_MOST_UNITS, *(shape.size for shape in shapes if not shape.spatial)])

    def side(size: int) -> float:
        return 3 + zoom * _TALLEST * _relative_size(size, longest, 0.6)

    def volume(shape: Shape) -> Volume:
        thickness = 1.5 + zoom * _THICKEST * _relative_size(shape.channels, deepest, 0.55)
        match shape.spatial:
            case ():
                places = round(zoom * _MOST_UNITS * log(shape.size) / log(most_units))
                places = min(shape.size, max(places, 7))
                return UnitColumn(places, shape.size > places)
            case (length,):
                return Box(thickness, side(length), 0, 1)
            case spatial:
                *times, height, width = spatial
                frames = min(max(times, default=1).bit_length(), 5)
                return Box(thickness, side(height), side(width), frames)

    return [volume(shape) for shape in shapes]


_READABLE_STAGES = 24
_MOST_STAGES = 250
_MOST_ARCS = 1000

_INK, _FAINT, _RULE = "#1f2733", "#5b6675", "#d5dae1"
_TITLE = TextStyle(15, _INK, "bold")
_HEADING = TextStyle(9.5, _INK, "bold")
_SHAPE = TextStyle(9, _INK)
_NAME = TextStyle(8.5, _INK, "bold")
_DETAIL = TextStyle(8, _FAINT)

_MARGIN = 20
_LEADING = 11.5
_LABEL_GAP = 12
_ARROW_ROOM = 26
_BEND_ROOM = 6
_LANE_GAP = 18
_NARROWEST = 340
_BAR_HEIGHT = 52
_BAR_WIDTH = 26

Label = tuple[str, TextStyle]


class Placement(NamedTuple):
    """A stage's volume with its labels below, and where it stands on the page."""

    stage: Stage
    volume: Volume
    colour: str
    labels: tuple[list[Label], ...]
    """The lines of the shape, the name and the operation, which line up across a lane."""
    centre: float = 0
    level: float = 0

    def side(self, sign: int) -> float:
        return self.centre + sign * self.volume.extent[0] / 2

    @property
    def top(self) -> float:
        """Return how far the volume reaches above its level."""
        return self.volume.extent[1] / 2


def picture_file(analysis: Analysis, depth: int | None, format: str, *, bars: bool = True) -> bytes:
    """Return the picture as the bytes of an svg, png or pdf file."""
    stages = choose_stages(analysis, depth, _READABLE_STAGES)
    links = links_between(stages)
    skips = sum(link.target != link.source + 1 for link in links)
    for count, most, noun in (len(stages), _MOST_STAGES, "steps"), (skips, _MOST_ARCS, "skips"):
        if count > most:
            raise UsageError(
                f"--depth {depth} leaves {count:,} {noun}, and a picture holds {most:,}: "
                "leave out --depth to fold the network to fit"
            )
    names = [analysis.network.name, *(row.name for row in analysis.rows)]
    with open_canvas(format, names) as canvas:
        layout = Layout(len(stages), links)
        lasts = [stage.members[-1] for stage in stages]
        volumes = volumes_of(analysis, lasts, len(set(layout.lanes.values())))
        placements = [_with_labels(canvas, *pair) for pair in zip(stages, volumes, strict=True)]
        _Drawing(canvas, placements, layout).draw(_titles(canvas, analysis, stages), bars=bars)
        return canvas.file()


def _titles(canvas: Canvas, analysis: Analysis, stages: Sequence[Stage]) -> list[Label]:
    totals = analysis.totals
    assert totals
    network, unused = analysis.network, totals.unused_params
    lines = {label: text for label, text, _ in footer(analysis, totals, ())}
    params = "1 parameter" if totals.params == 1 else f"{_number(totals.params)} parameters"
    facts = [
        f"{params} ({_number(unused)} in no layer)" if unused else params,
        f"layers: {lines['Layers']}",
        convention_text(network),
        *(["folded"] if len(stages) < len(analysis.rows) else []),
    ]
    name = _wrapped(canvas.legible(network.name.strip()), 60)
    return [*((line, _TITLE) for line in name), ("  ·  ".join(facts), _DETAIL._replace(size=9))]


def _number(count: int) -> str:
    return f"{count:,}" if count < 10**15 else f"{Decimal(count):.2e}"


def _wrapped(text: str, width: int) -> list[str]:
    """Break `text` after separators where it can be. A text of many lines loses its middle."""
    if len(text) > 5 * width:
        text = f"{text[: 2 * width]}…{text[-2 * width :]}"
    lines = re.findall(rf".{{1,{width}}}$|.{{1,{width}}}(?<=[ ._/×-])|.{{{width}}}", text)
    return [line.strip() for line in lines]


def _packed_lines(items: Iterable[str], width: int) -> list[str]:
    """Return lines with as many whole items as fit."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) + 2 <= width:
            lines[-1] += f", {item}"
        else:
            lines += _wrapped(item, 20)
    return lines


def _with_labels(canvas: Canvas, stage: Stage, volume: Volume) -> Placement:
    colour, skips = COLOURS[stage.kind], stage.inner_skips
    operation = [canvas.legible(item) for item in stage.operation]
    shape = [(line, _SHAPE) for line in _wrapped(format_shape(stage.output.axes), 20)]
    name = [(line, _NAME) for line in _wrapped(canvas.legible(stage.name), 20)]
    details = [(line, _DETAIL._replace(colour=colour)) for line in operation[:1]]
    details += [(line, _DETAIL) for line in _packed_lines(operation[1:], 13)]
    details += [(line, _DETAIL._replace(colour=COLOURS["skip"], weight="bold")) for line in skips]
    return Placement(stage, volume, colour, (shape, name, details))


class _Drawing:
    def __init__(self, canvas: Canvas, placements: list[Placement], layout: Layout) -> None:
        self.canvas, self.placements, self.layout = canvas, placements, layout
        self.columns: list[list[int]] = [[] for _ in range(max(layout.columns) + 1)]
        for at in sorted(layout.lanes, key=layout.lanes.__getitem__):
            self.columns[layout.columns[at]].append(at)
        self.bends: dict[int, dict[tuple[str, int], float]] = defaultdict(dict)
        """Before each column, where the wires that leave or reach one stage change lanes."""
        for wire in layout.wires:
            for column, owner, _ in self._bends(wire):
                self.bends[column][owner] = 0
        self.levels: list[float] = []
        self.width = 0.0

    def draw(self, titles: Sequence[Label], *, bars: bool) -> None:
        self._place_columns(max(_NARROWEST, *(self.canvas.width(*title) for title in titles)))
        y = self._draw_lanes()
        for wire in self.layout.wires:
            self._draw_wire(wire)
        top = self._draw_skips() + 10
        for text, style in reversed(titles):
            self.canvas.text((0, top + 6), text, style, "left")
            top += style.size + 6
        if bars:
            stages = [placed.stage for placed in self.placements]
            y = self._draw_bars(y, "Activation size", [stage.output.size for stage in stages])
            y = self._draw_bars(y, "Parameters", [stage.params for stage in stages])
        size = self.width + 2 * _MARGIN, top - y + 2 * _MARGIN
        self.canvas.frame((-_MARGIN, y - _MARGIN), size)

    def _bends(self, wire: Wire) -> Iterator[tuple[int, tuple[str, int], int]]:
        """Yield for each bend the column after it, the stage that it serves, and its new lane."""
        columns, lanes = self.layout.columns, self.layout.lanes
        is_join = sum(other.target == wire.target for other in self.layout.wires) > 1
        is_short = columns[wire.target] == columns[wire.source] + 1
        if wire.lane != lanes[wire.source]:
            yield columns[wire.source] + 1, ("leaves", wire.source), wire.lane
        if wire.lane != lanes[wire.target]:
            is_own = is_short and not is_join
            owner = ("leaves", wire.source) if is_own else ("reaches", wire.target)
            yield columns[wire.target], owner, lanes[wire.target]

    def _width(self, placed: Placement) -> float:
        labels = [label for part in placed.labels for label in part]
        labels += [(_number(n), _DETAIL) for n in (placed.stage.output.size, placed.stage.params)]
        text = max(self.canvas.width(*label) for label in labels) + _LABEL_GAP
        solid = placed.volume.extent[0] + _ARROW_ROOM * (1.5 if placed.stage.inner_skips else 1)
        return max(text, solid)

    def _place_columns(self, least: float) -> None:
        """Make each column as wide as its widest part, and all of them at least `least`."""
        needed = list(map(self._width, self.placements))
        widths = [max((needed[at] for at in column), default=0) for column in self.columns]
        spare = max(least - sum(widths), 0) / len(widths)
        for number, (column, width) in enumerate(zip(self.columns, widths, strict=True)):
            for owner in sorted(self.bends[number]):
                self.bends[number][owner] = self.width + _BEND_ROOM / 2
                self.width += _BEND_ROOM
            for at in column:
                centre = self.width + (width + spare) / 2
                self.placements[at] = self.placements[at]._replace(centre=centre)
            self.width += width + spare

    def _draw_lanes(self) -> float:
        """Draw the lanes downwards from level 0, and return the last baseline."""
        lanes, y = self.layout.lanes, 0.0
        for lane in range(max([*lanes.values(), *(wire.lane for wire in self.layout.wires)]) + 1):
            members = [at for at in lanes if lanes[at] == lane]
            rise = max((_height_over(self.placements[at]) for at in members), default=0)
            y -= (rise + (_LANE_GAP if members else 8)) if lane else 0
            self.levels.append(y)
            for at in members:
                placed = self.placements[at] = self.placements[at]._replace(level=y)
                placed.volume.draw(self.canvas, (placed.centre, y), placed.colour)
            if members:
                y = self._draw_labels([self.placements[at] for at in members])
        return y

    def _draw_labels(self, placements: Sequence[Placement]) -> float:
        """Draw the labels of one lane, and return the last baseline."""
        y = placements[0].level - max(placed.top for placed in placements) - 2
        for part, gap in enumerate((5, 5, 0)):
            y -= gap
            for placed in placements:
                for line, label in enumerate(placed.labels[part], 1):
                    self.canvas.text((placed.centre, y - line * _LEADING), *label)
            y -= _LEADING * max(len(placed.labels[part]) for placed in placements)
        return y

    def _draw_wire(self, wire: Wire) -> None:
        first, last = self.placements[wire.source], self.placements[wire.target]
        points, colour = [(first.side(1) + 4, first.level)], tint(_FAINT, 0.7)
        for column, owner, lane in self._bends(wire):
            x = self.bends[column][owner]
            points += [(x, points[-1][1]), (x, self.levels[lane])]
        tip, y = last.side(-1) - 4, last.level
        for stretch in pairwise([*points, (tip - 4, y)]):
            self.canvas.line(stretch, colour, 1)
        self.canvas.polygon([(tip, y), (tip - 5.5, y + 2.6), (tip - 5.5, y - 2.6)], colour)

    def _draw_skip(self, start: Point, end: Point, clear: float) -> float:
        """Draw an arc that clears the height `clear`, and return its own height."""
        (x, y), rise, colour = end, _arc_height(end[0] - start[0]), COLOURS["skip"]
        self.canvas.arch(start, (x, y + 4), clear, rise, colour)
        self.canvas.circle(start, 1.7, colour)
        self.canvas.polygon([end, (x - 2.8, y + 6), (x + 2.8, y + 6)], colour)
        return clear + rise

    def _draw_skips(self) -> float:
        """Draw the arcs, and return the height of the highest arc or volume."""
        for placed in self.placements:
            if placed.stage.inner_skips:
                ends = (placed.side(-1) - 13, placed.level), (placed.side(1) + 9, placed.level + 1)
                self._draw_skip(*ends, placed.level + max(placed.top - 2, 10))
        heights = [each.level + _height_over(each) for each in self.placements]
        tops = [max((heights[at] for at in column), default=0) for column in self.columns]
        highest, columns = max(tops), self.layout.columns
        for source, target in self.layout.arcs:
            first, last = self.placements[source], self.placements[target]
            ends = (first.centre + 3, first.top + 4), (last.centre - 3, last.top + 3)
            clear = max(tops[columns[source] : columns[target] + 1]) + 10
            highest = max(highest, self._draw_skip(*ends, clear))
        return highest

    def _draw_bars(self, y: float, heading: str, values: Sequence[int]) -> float:
        """Draw a bar for each column under `y`, with its stages piled up, and return the base."""
        self.canvas.text((0, y - 24), heading, _HEADING, "left")
        largest = max(sum(values[at] for at in column) for column in self.columns)
        base = y - 44 - (_BAR_HEIGHT if largest else 0)
        base -= _LEADING * (max(map(len, self.columns)) - 1)
        self.canvas.line([(0, base), (self.width, base)], _RULE, 0.8)
        for column in self.columns:
            top = base
            for at in reversed(column):
                if values[at]:
                    placed, height = self.placements[at], _BAR_HEIGHT * (values[at] / largest)
                    corner, height = (placed.centre - _BAR_WIDTH / 2, top), max(height, 0.8)
                    self.canvas.box(corner, (_BAR_WIDTH, height), 0, tint(placed.colour, 0.78))
                    top += height + 0.8
            for line, at in enumerate(reversed(column)):
                style = _DETAIL._replace(colour=_INK) if values[at] else _DETAIL
                place = self.placements[at].centre, top + 4 + line * _LEADING
                self.canvas.text(place, _number(values[at]), style)
        return base


def _arc_height(span: float) -> float:
    """Return the height of the curve of an arc over `span`."""
    return min(2.6 * sqrt(span), 80) - 8


def _height_over(placed: Placement) -> float:
    """Return how far a stage reaches above its level, with the arc of its inner skips."""
    if not placed.stage.inner_skips:
        return placed.top
    return max(placed.top - 2, 10) + _arc_height(placed.volume.extent[0] + 22)
