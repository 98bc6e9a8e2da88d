"""What a drawing shows: steps, folded until they are few enough to read, and the links between."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from convcalc import layers
from convcalc.engine.analysis import Analysis, Row
from convcalc.report.rows import ReportRow, report_rows
from convcalc.report.settings import describe
from convcalc.wording import by, counted

COLOURS = {
    "plain": "#6b7788",
    "conv": "#2f74c9",
    "pool": "#d4553f",
    "grow": "#14917e",
    "dense": "#7d56c2",
    "skip": "#b87708",
}
_KINDS = (
    (layers.ConvTranspose | layers.Upsample, "grow"),
    (layers.Convolution, "conv"),
    (layers.Pool | layers.GlobalPool | layers.AdaptivePool, "pool"),
    (layers.Dense, "dense"),
    (layers.Merge, "skip"),
)
_DEEPEST = 16
_MOST_LISTED = 4


def _kind(row: Row) -> str:
    return next((kind for family, kind in _KINDS if isinstance(row.layer, family)), "plain")


def _trails(row: Row) -> bool:
    """A norm, an activation or the like, on the layer before it."""
    return (
        _kind(row) == "plain"
        and row.node.inputs == (row.position - 1,)
        and row.arriving[0] == row.output
    )


@dataclass
class Step:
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
        if not rest or (not first.is_folded and all(map(_trails, self.members[1:]))):
            return first.title
        return f"{first.title} … {rest[-1].title}"

    @property
    def is_input(self) -> bool:
        return not any(row.node.inputs for row in self.members)

    @property
    def kind(self) -> str:
        """A key of COLOURS: that of the layer that matters most."""
        kinds = [_kind(row) for row in self.members]
        if kinds[0] == "grow":
            return "grow"
        weights = [
            (kind != "plain", row.params) for kind, row in zip(kinds, self.members, strict=True)
        ]
        return kinds[weights.index(max(weights))]

    @property
    def operation(self) -> list[str]:
        """What the step is, and then its settings or its parts, one to an item."""
        first, *rest = members = self.members
        if not rest:
            return _items(self.rows[0].settings)
        if all(describe(row.layer) == describe(first.layer) for row in rest):
            kind, *settings = _items(describe(first.layer))
            return [_times(len(members), kind), *settings]
        if len(members) > _MOST_LISTED:
            kinds = Counter(row.layer.type for row in members if row.is_weight_layer)
            parts = (f"{count:,} × {kind}" for kind, count in kinds.items())
            return [counted(len(members), "layer"), *parts]
        if all(map(_trails, rest)):
            return [item for row in members for item in _items(describe(row.layer))]
        runs = groupby(row.layer.type for row in members)
        return [_times(len(list(run)), kind) for kind, run in runs]

    @property
    def inner_skips(self) -> list[str]:
        """The paths that part and meet again inside the step, where no link can show them."""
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


def _times(count: int, kind: str) -> str:
    return kind if count == 1 else f"{count:,} × {kind}"


def _items(description: str) -> list[str]:
    kind, _, settings = description.partition(" ")
    return [item for item in (kind.rstrip(","), *settings.split(", ")) if item]


class Link(NamedTuple):
    """Values that go from one step to another, each named by its index."""

    source: int
    target: int
    shape: str
    is_direct: bool
    """Whether it is the output of the step just before."""


def links_between(steps: Sequence[Step]) -> list[Link]:
    places = {row.position: (at, row) for at, step in enumerate(steps) for row in step.members}
    links = []
    for target, step in enumerate(steps):
        for source, row in (places[at] for member in step.members for at in member.node.inputs):
            if source != target:
                is_direct = row is steps[target - 1].members[-1]
                links.append(Link(source, target, by(row.shape), is_direct))
    return list(dict.fromkeys(links))


def choose_steps(analysis: Analysis, depth: int | None, most: int) -> list[Step]:
    """The rows at `depth`, or else the finest folding that gives no more than `most` steps."""
    fits = depth is not None or len(analysis.rows) <= most
    steps = _at_depth(analysis, depth) if fits else _folded(analysis, most)

    def place(step: Step) -> tuple[int, bool]:
        """An input goes just before its first reader, so that each branch is drawn in one piece."""
        readers = [at for row in step.members for at in analysis.network.readers[row.position]]
        if step.is_input and readers:
            return starts[min(readers)], False
        return step.members[0].position, True

    starts = {row.position: step.members[0].position for step in steps for row in step.members}
    return sorted(steps, key=place)


def _at_depth(analysis: Analysis, depth: int | None) -> list[Step]:
    return [Step([row]) for row in report_rows(analysis, depth)]


def _folded(analysis: Analysis, most: int) -> list[Step]:
    named: list[Step] = []
    for depth in (*range(1, _DEEPEST), None):
        finer = _at_depth(analysis, depth)
        if len(finer) > most:
            break
        named = finer
    if len(named) >= most // 3:
        return _with_trailers(named)
    # The names give no blocks, or only a few huge ones, such as `features` and `classifier`.
    return max(named, next(steps for steps in _coarser(finer, most) if len(steps) <= most), key=len)


def _with_trailers(steps: Sequence[Step]) -> list[Step]:
    return _joined(steps, lambda _, step: all(map(_trails, step.members)))


def _coarser(steps: list[Step], most: int) -> Iterator[list[Step]]:
    """Ever fewer steps, from the network's structure; the last are no more than `most`."""
    steps = _with_trailers(steps)
    yield steps
    yield _joined(steps, lambda head, step: (head.output, head.kind) == (step.output, step.kind))

    maps = [step.members[0].position for step in steps if max(step.output.spatial, default=1) > 1]

    def in_stage(head: Step, step: Step) -> bool:
        if not maps or step.members[0].position > maps[-1]:
            return head.output == step.output
        # A squeeze to one value per channel is a side path, not a new stage.
        return max(step.output.spatial, default=1) == 1 or (
            head.output.spatial == step.output.spatial
        )

    steps = _joined(steps, in_stage)
    yield steps
    cuts = [0, *(1 + (len(steps) - 1) * part // (most - 1) for part in range(most))]
    yield [_merged(steps[start:stop]) for start, stop in pairwise(cuts)]


def _joined(steps: Sequence[Step], belongs: Callable[[Step, Step], bool]) -> list[Step]:
    """Runs of steps that belong with the first of their run. An input stays by itself."""
    runs: list[list[Step]] = []
    for step in steps:
        if runs and not (runs[-1][0].is_input or step.is_input) and belongs(runs[-1][0], step):
            runs[-1].append(step)
        else:
            runs.append([step])
    return [_merged(run) for run in runs]


def _merged(steps: Sequence[Step]) -> Step:
    return Step([row for step in steps for row in step.rows])
