"""What a drawing shows: stages, folded until they are few enough to read, and where each goes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby, pairwise
from typing import NamedTuple

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.table.rows import ReportRow, describe, report_rows
from convcalc.wording import counted, format_shape

COLOURS = {
    "plain": "#6b7788",
    "conv": "#2f74c9",
    "pool": "#d4553f",
    "grow": "#14917e",
    "dense": "#7d56c2",
    "skip": "#b87708",
    "sequence": "#bf4a8e",
    "custom": "#66792a",
}
_DEEPEST = 16
_MOST_LISTED = 4


def _is_trailing(row: Row) -> bool:
    """Return whether the row is a norm, an activation or the like on the layer before it."""
    return (
        row.layer.family.color == "plain"
        and row.node.inputs == (row.position - 1,)
        and row.arriving[0] == row.output
    )


@dataclass
class Stage:
    """Neighbouring rows of the report, drawn as one."""

    rows: list[ReportRow]

    @cached_property
    def members(self) -> list[Row]:
        return [member for row in self.rows for member in row.members]

    @property
    def output(self) -> layers.Shape:
        return self.rows[-1].last.output

    @property
    def params(self) -> int:
        return sum(row.total("params") for row in self.rows)

    @property
    def name(self) -> str:
        first, *rest = self.rows
        if not rest or (not first.is_folded and all(map(_is_trailing, self.members[1:]))):
            return first.title
        return f"{first.title} … {rest[-1].title}"

    @property
    def kind(self) -> str:
        """Return the key in COLOURS of the layer that matters most."""
        if self.members[0].layer.family.color == "grow":
            return "grow"
        main = max(self.members, key=lambda row: (row.layer.family.color != "plain", row.params))
        return main.layer.family.color

    @property
    def operation(self) -> list[str]:
        """Return what the stage is, and then its settings or its parts, one to an item."""
        first, *rest = members = self.members
        if not rest:
            about = describe(first.layer).words if self.rows[0].settings else []
            return about + self.rows[0].ties
        if all(describe(row.layer) == describe(first.layer) for row in rest):
            kind, *settings = describe(first.layer).words
            return [f"{len(members):,} × {kind}", *settings]
        if len(members) > _MOST_LISTED:
            kinds = Counter(row.layer.type for row in members if row.is_weight_layer)
            parts = (f"{count:,} × {kind}" for kind, count in kinds.items())
            return [counted(len(members), "layer"), *parts]
        if all(map(_is_trailing, rest)):
            return [item for row in members for item in describe(row.layer).words]
        runs = ((kind, len([*run])) for kind, run in groupby(row.layer.type for row in members))
        return [kind if count == 1 else f"{count} × {kind}" for kind, count in runs]

    @cached_property
    def inner_skips(self) -> list[str]:
        """Return labels for the paths that part and meet inside the stage, which no link shows."""
        start = self.members[0].position
        reads = Counter(source for row in self.members for source in set(row.node.inputs))
        merges = Counter(
            row.layer.type
            for row in self.members[1:]
            if len({at for at in row.node.inputs if at >= start or reads[at] > 1}) > 1
        )
        return [
            counted(count, "skip") if kind == "add" else f"{count:,} × {kind}"
            for kind, count in merges.items()
        ]


class Link(NamedTuple):
    """Values that go from one stage to another, each named by its index."""

    source: int
    target: int
    shape: str
    is_output: bool
    """Whether it is the source's own output, and not that of a layer inside it."""


def links_between(stages: Sequence[Stage]) -> list[Link]:
    places = {row.position: (at, row) for at, stage in enumerate(stages) for row in stage.members}
    links = []
    for target, stage in enumerate(stages):
        for source, row in (places[at] for member in stage.members for at in member.node.inputs):
            if source != target:
                is_output = row is stages[source].members[-1]
                links.append(Link(source, target, format_shape(row.shape), is_output))
    return list(dict.fromkeys(links))


def choose_stages(analysis: Analysis, depth: int | None, most: int) -> list[Stage]:
    """Return the rows at `depth`, or else the finest folding with at most `most` stages."""
    if depth is not None or len(analysis.rows) <= most:
        return [Stage([row]) for row in report_rows(analysis, depth)]
    named: list[Stage] = []
    for level in (*range(1, _DEEPEST), None):
        finer = [Stage([row]) for row in report_rows(analysis, level)]
        if len(finer) > most:
            break
        named = finer
    if len(named) >= most // 3:
        return _with_trailing_layers(named)
    # The names give no blocks, or only a few huge ones, such as `features` and `classifier`.
    by_structure = next(stages for stages in _coarser(finer, most) if len(stages) <= most)
    return max(named, by_structure, key=len)


def _with_trailing_layers(stages: Sequence[Stage]) -> list[Stage]:
    return _joined(stages, lambda _, stage: all(map(_is_trailing, stage.members)))


def _has_maps(stage: Stage) -> bool:
    return max(stage.output.spatial, default=1) > 1


def _coarser(stages: list[Stage], most: int) -> Iterator[list[Stage]]:
    """Yield ever fewer stages, by the network's structure, and at last no more than `most`."""
    stages = _with_trailing_layers(stages)
    yield stages
    yield _joined(stages, lambda head, each: (head.output, head.kind) == (each.output, each.kind))
    maps = [stage.members[0].position for stage in stages if _has_maps(stage)]

    def in_stage(head: Stage, stage: Stage) -> bool:
        if not maps or stage.members[0].position > maps[-1]:
            return head.output == stage.output
        # A squeeze to one value per channel is a side path, not a new stage.
        return not _has_maps(stage) or head.output.spatial == stage.output.spatial

    stages = _joined(stages, in_stage)
    yield stages
    cuts = [0, *(1 + (len(stages) - 1) * part // (most - 1) for part in range(most))]
    yield [_merged(stages[start:stop]) for start, stop in pairwise(cuts)]


def _joined(stages: Sequence[Stage], belongs: Callable[[Stage, Stage], bool]) -> list[Stage]:
    """Join each stage to the run whose first stage it `belongs` with. An input stays apart."""
    inputs = [all(isinstance(row.layer, layers.Input) for row in each.members) for each in stages]
    runs: list[list[Stage]] = []
    for at, stage in enumerate(stages):
        if runs and not (inputs[at - 1] or inputs[at]) and belongs(runs[-1][0], stage):
            runs[-1].append(stage)
        else:
            runs.append([stage])
    return [_merged(run) for run in runs]


def _merged(stages: Sequence[Stage]) -> Stage:
    return Stage([row for stage in stages for row in stage.rows])


class Wire(NamedTuple):
    """A link, and the lane along which it passes the columns between its ends."""

    source: int
    target: int
    lane: int


class Layout:
    """The column and lane of each stage, by its index. Lane 0 holds the longest path."""

    def __init__(self, stage_count: int, links: Sequence[Link]) -> None:
        self._readers: dict[int, list[int]] = defaultdict(list)
        self.columns = [0] * stage_count
        for link in sorted(links):
            self._readers[link.source].append(link.target)
            after = self.columns[link.source] + 1
            self.columns[link.target] = max(self.columns[link.target], after)
        # A class token or a second input goes just before its first reader.
        for stage in set(self._readers) - {link.target for link in links}:
            self.columns[stage] = min(self.columns[each] for each in self._readers[stage]) - 1

        self.lanes: dict[int, int] = {}
        self._carried: dict[tuple[int, int], int] = {}
        """By lane and column, the stage whose values are there."""
        while len(self.lanes) < stage_count:
            self._give_lane(self._longest_path())

        self.wires: list[Wire] = []
        self.arcs: list[tuple[int, int]] = []
        """Skips over stages of the top lane."""
        for link in sorted(links, key=lambda link: not link.is_output):
            self._route(link)
        self.wires, self.arcs = list(dict.fromkeys(self.wires)), sorted(set(self.arcs))

    def _longest_path(self) -> list[int]:
        """Return a longest path of stages with no lane. Below the top lane it starts at the first."""
        paths: dict[int, list[int]] = {}
        for stage in reversed(range(len(self.columns))):
            if stage not in self.lanes:
                onward = (paths.get(reader, []) for reader in self._readers[stage])
                paths[stage] = [stage, *max(onward, key=len, default=[])]
        starts = sorted(paths)
        return paths[starts[0]] if self.lanes else max(map(paths.__getitem__, starts), key=len)

    def _give_lane(self, path: list[int]) -> None:
        """Put the path in the first lane that is free until its last values are read."""
        last = path[-1]
        read = max((self.columns[each] for each in self._readers[last]), default=0)
        stops = [*(self.columns[each] for each in path[1:]), max(read, self.columns[last] + 1)]
        spans = zip(path, stops, strict=True)
        cells = {at: stage for stage, stop in spans for at in range(self.columns[stage], stop)}
        lane = next(lane for lane in count(bool(self.lanes)) if self._is_free(lane, cells))
        self.lanes |= dict.fromkeys(path, lane)
        self._carried |= {(lane, column): stage for column, stage in cells.items()}

    def _is_free(self, lane: int, columns: Iterable[int], source: int | None = None) -> bool:
        return all(self._carried.get((lane, column), source) == source for column in columns)

    def _route(self, link: Link) -> None:
        source, target = link.source, link.target
        between = range(self.columns[source] + 1, self.columns[target])
        ends = self.lanes[source], self.lanes[target]
        if ends == (0, 0) and not (link.is_output and self._is_free(0, between, source)):
            self.arcs.append((source, target))
            return
        lanes = (lane for some in (ends, count(1)) for lane in some)
        lane = next(lane for lane in lanes if self._is_free(lane, between, source))
        self._carried |= {(lane, column): source for column in between}
        self.wires.append(Wire(source, target, lane))
