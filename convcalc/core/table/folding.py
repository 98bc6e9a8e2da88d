"""A large table as a tree of modules, folded until it fits a screen.

The tree comes from the dots in the rows' names. Neighbours that are alike share a row, and the
blocks that hold most of the network are opened for as long as there is room.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, takewhile
from string import digits

from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers.facts import ARRANGING, INPUT
from convcalc.core.spec.document import MOST_NESTING
from convcalc.core.table.rows import ReportRow, block_kind, describe, reads_text

_DOTTED_PART = r"[^.]*\.?"
# Keras names its blocks with underscores, as in `conv2_block1_1_relu`.
_UNDERSCORED_PART = r"[^.\d]*\d+[a-z]?_|[^._]*[._]?"
_CONTAINERS = ("", "Sequential", "ModuleList", "ModuleDict")
# A module of its own class is worth opening if it has this share of the parameters or MACs.
_LARGE_SHARE = 0.2
# A block with this share of the rows is opened in any case, as it is most of the network.
_DOMINANT_SHARE = 0.6
_LEAST_ROOM = 12
_FEW = 3


class TreeRow(ReportRow):
    """A layer, a block, or a run of neighbours that share a row."""

    prefix: str = ""
    """What the names of a block's members start with."""
    kind: str = ""
    """A block's class, if it has one."""
    pattern: str = _DOTTED_PART
    """Matches the next part of a member's name."""
    run: Sequence["TreeRow"] = ()
    """The neighbours that share this row."""

    def __init__(self, analysis: Analysis, name: str, members: list[Row], parent: str = "") -> None:
        """`parent` is what the full name has before `name`."""
        super().__init__(analysis, name, members)
        self.parent = parent

    @cached_property
    def reads(self) -> str:
        start = self.members[0].position
        outside = {at: 0 for row in self.members for at in row.node.inputs if at < start}
        if self.children or [*outside] == [start - 1]:
            return ""
        return reads_text([self._module_ending_at(at) for at in outside])

    def _module_ending_at(self, position: int) -> str:
        """Return the name of the outermost module whose last layer is at `position`."""
        nodes = self.analysis.network.nodes
        name, following = nodes[position].name, nodes[position + 1].name
        shared = _shared_prefix([name, following])
        return (shared + name[len(shared) :].partition(".")[0]).removeprefix(self.parent)


def _shared_prefix(names: list[str]) -> str:
    """Return the dotted parts that all of `names` start with, up to and with the last dot."""
    pairs = zip(min(names).split(".")[:-1], max(names).split(".")[:-1], strict=False)
    return "".join(f"{part}." for part, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def shown_rows(rows: Sequence[TreeRow], stem: str | None = None) -> Iterator[TreeRow]:
    """Yield the rows and all that is open in them, each with the lines that lead to it."""
    for row in rows:
        is_last = row is rows[-1]
        if stem is not None:
            row.branch = stem + ("└─ " if is_last else "├─ ")
        yield row
        below = "" if stem is None else stem + ("   " if is_last else "│  ")
        yield from shown_rows(row.children, below)


class Tree:
    """Makes the rows of an analysis's tree, each only when it is asked for."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.root = TreeRow(analysis, "", analysis.rows)
        self.flagged = set(_flagged_positions(analysis))
        self._insides: dict[TreeRow, list[TreeRow]] = {}

    def inside(self, row: TreeRow) -> list[TreeRow]:
        """Return the rows one level below `row`, with no neighbours joined."""
        if not row.run and row not in self._insides:
            self._insides[row] = self._split(row.members, row.prefix, row.pattern)
        return [*row.run] or self._insides[row]

    def folded(self, room: int) -> list[TreeRow]:
        """Return the top rows, opened as far as fits `room` rows in all."""
        top = self._fitted(self.inside(self.root), room)
        for row in shown_rows(top):
            is_dominant = len(row.members) > _DOMINANT_SHARE * len(self.analysis.rows)
            if row.is_folded and not row.run and (is_dominant or self._is_flagged(row)):
                row.children = self._fitted(self.inside(row), room - len([*shown_rows(top)]))
        tried: set[TreeRow] = set()
        while blocks := self._next_to_open(shown := [*shown_rows(top)], tried):
            tried.update(blocks)
            # The rough rule is only for blocks that it sums up in a few rows, such as DenseNet's.
            for likeness, most in (_exact_likeness, room), (_rough_likeness, _FEW * len(blocks)):
                insides = [self._joined(self.inside(block), likeness) for block in blocks]
                if sum(map(len, insides)) <= min(most, room - len(shown)):
                    for block, inside in zip(blocks, insides, strict=True):
                        block.children = inside
                    break
        return top

    def _next_to_open(self, shown: list[TreeRow], tried: set[TreeRow]) -> list[TreeRow]:
        """Return the largest group of closed peers, which open together or not at all."""
        # A class that repeats is the network's building block, and its name says enough.
        repeated = {row.run[0].kind for row in shown if row.run}
        peers: dict[object, list[TreeRow]] = defaultdict(list)
        for row in shown:
            if not row.is_folded or row.run or row.children or row in tried:
                continue
            if row.kind in _CONTAINERS:
                peers[len(row.branch)].append(row)
            elif row.kind not in repeated:
                peers[row.kind].append(row)
        worthwhile = (
            blocks
            for blocks in peers.values()
            if blocks[0].kind in _CONTAINERS or max(map(self._share, blocks)) >= _LARGE_SHARE
        )
        return max(worthwhile, key=lambda blocks: sum(map(self._share, blocks)), default=[])

    def _share(self, row: TreeRow) -> float:
        figures = "params", "least_macs"
        return max(row.total(each) / (self.root.total(each) or 1) for each in figures)

    def _is_flagged(self, row: TreeRow) -> bool:
        return bool(self.flagged) and not self.flagged.isdisjoint(
            each.position for each in row.members
        )

    def _split(self, members: list[Row], parent: str, pattern: str) -> list[TreeRow]:
        """Return a row for each run of `members` whose names go on alike after `parent`."""
        next_part, start = re.compile(pattern).match, len(parent)
        runs = groupby(members, lambda row: next_part(row.name, start)[0])  # type: ignore[index]
        return [self._row([*run], parent, parent + part, pattern) for part, run in runs]

    def _row(self, members: list[Row], parent: str, prefix: str, pattern: str) -> TreeRow:
        if len(members) == 1:
            name = members[0].name
            return TreeRow(self.analysis, name[len(parent) :] or name, members, parent=parent)
        # A container that holds a single module shares its row, as in `layer3.0`.
        shared, network = _shared_prefix([row.name for row in members]), self.analysis.network
        while (kind := block_kind(network, prefix[:-1])) in _CONTAINERS and shared[len(prefix) :]:
            prefix = shared[: shared.index(".", len(prefix)) + 1]
        row = TreeRow(self.analysis, prefix[len(parent) : -1], members, parent=parent)
        row.prefix, row.pattern, row.label = prefix, pattern, kind
        # A spec's repeat is a container of its copies, though it goes by their block.
        row.kind = "" if " × " in kind else kind
        if row.kind in _CONTAINERS and prefix.count(".") < MOST_NESTING:
            first, *others = self._joined(self.inside(row), _exact_likeness)
            if first.run and not others:
                row.run, row.label = first.run, first.label
        row.label = row.label or _counted_layers(members)
        return row

    def _fitted(self, rows: list[TreeRow], room: int) -> list[TreeRow]:
        """Return `rows` joined by the strictest rule that leaves no more than `room` of them."""
        room = max(room, _LEAST_ROOM)
        for likeness in _exact_likeness, _rough_likeness:
            if len(joined := self._joined(rows, likeness)) <= room:
                return joined
        members = [member for row in rows for member in row.members]
        named = self._split(members, rows[0].parent, _UNDERSCORED_PART)
        if 2 * len(named) <= len(rows) and len(named) > 1:
            return self._fitted(named, room)
        stages = self._joined(rows, _map_sizes(rows).__getitem__)
        are_balanced = all(len(each.run) <= _DOMINANT_SHARE * len(rows) for each in stages)
        if len(stages) <= room and are_balanced:
            return stages
        # The largest blocks keep their rows. A list without blocks is cut into equal parts.
        blocks = sorted((row for row in rows if row.is_folded), key=lambda row: -len(row.members))
        parts = {row: at for at, row in enumerate(blocks[: room // 2 - 1])}
        parts = parts or {row: at * (room // 2) // len(rows) for at, row in enumerate(rows)}
        return self._joined(rows, parts.get)

    def _joined(self, rows: list[TreeRow], likeness: Callable[[TreeRow], object]) -> list[TreeRow]:
        """Join the neighbours of equal `likeness`. An input or a flagged row stays by itself."""

        def key(row: TreeRow) -> object:
            is_apart = row.last.layer.family is INPUT or self._is_flagged(row)
            return object() if is_apart else likeness(row)

        runs = ([*run] for _, run in groupby(rows, key))
        return [self._run_row(run) if run[1:] else run[0] for run in runs]

    def _run_row(self, run: list[TreeRow]) -> TreeRow:
        members = [member for row in run for member in row.members]
        row = TreeRow(self.analysis, _range_name(run), members, run[0].parent)
        row.run = run
        label = run[0].label or run[0].settings
        if all((each.label or each.settings) == label for each in run):
            row.label = f"{len(run):,} × {label}" if " " in label else f"{label} × {len(run):,}"
        elif len(members) <= _FEW:
            row.label = ", ".join(describe(member.layer).kind for member in members)
        else:
            classes = Counter(each.kind for each in run if each.kind not in _CONTAINERS)
            main = [f"{count} {kind}" for kind, count in classes.most_common(2)]
            row.label = _counted_layers(members, main)
        return row


def _flagged_positions(analysis: Analysis) -> Iterator[int]:
    """Yield the row of each error and warning, or else the last row before its layer."""
    for found in analysis.diagnostics:
        placed = analysis.network.placed.get(found.layer or "")
        if found.severity == "note" or not (placed or analysis.is_broken):
            continue
        position = placed.rows.stop - 1 if placed else len(analysis.network.nodes)
        yield next((at for at in range(position, 0, -1) if at in analysis.by_position), 0)


def _exact_likeness(row: TreeRow) -> object:
    """Blocks are alike by their class and figures, and so are all layers that only rearrange."""
    if not row.is_folded and row.last.layer.family is ARRANGING:
        return ARRANGING
    what = row.label if row.is_folded else row.last.layer
    return row.total("params"), row.total("least_macs"), row.last.size, what


def _rough_likeness(row: TreeRow) -> object:
    """Blocks of one class are alike by their outputs, and so are all layers without parameters."""
    if not (row.is_folded or row.last.params):
        return None
    return _exact_likeness(row) if row.kind in _CONTAINERS else (row.kind, row.last.output)


def _map_sizes(rows: list[TreeRow]) -> dict[TreeRow, object]:
    """Return the size of the maps that each row works on. Those after the last map all differ."""
    sizes: dict[TreeRow, object] = {}
    size = None
    for row in reversed(rows):
        # A squeeze to one value for each channel is a side path, and no new stage.
        if max(row.last.output.spatial, default=1) > 1:
            size = row.last.output.spatial
        sizes[row] = size or object()
    return sizes


def _range_name(run: list[TreeRow]) -> str:
    """Return a name such as `block1 to 5`."""
    first, last = run[0].name, run[-1].name
    stem = first.rstrip(digits)
    numbers = first[len(stem) :], last[len(stem) :]
    are_numbered = last.startswith(stem) and all(n.isdecimal() and len(n) < 10 for n in numbers)
    if are_numbered and int(numbers[0]) < int(numbers[1]):
        last = numbers[1]
    return f"{first} to {last}" if run[2:] else f"{first}, {last}"


def _counted_layers(members: list[Row], main: Sequence[str] = ()) -> str:
    """Return a text such as `12 layers: 4 conv`, or with the `main` parts after the colon."""
    kinds = Counter(filter(None, [row.layer.family.depth_noun for row in members]))
    counts = ", ".join(main or (f"{count:,} {kind}" for kind, count in kinds.most_common(2)))
    return f"{len(members):,} layers: {counts}" if counts else f"{len(members):,} layers"
