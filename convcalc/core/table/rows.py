"""The rows of a table: one per layer with its settings, or one per block when blocks are folded."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple, Self, TypeVar

from convcalc.core import layers
from convcalc.core.checks.claims import figure_data, figure_of
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers import KeyTag, Layer
from convcalc.core.layers.facts import CONVOLUTION, DENSE
from convcalc.core.layers.values import Numbers
from convcalc.core.spec.network import Network
from convcalc.wording import counted, format_shape

R = TypeVar("R", bound="ReportRow")

_LETTERS = {
    "kernel": "f",
    "stride": "s",
    "padding": "p",
    "dilation": "d",
    "groups": "g",
    "output_padding": "op",
    "multiplier": "m",
}
_WHEN_OFF = {
    "affine": "nothing learned",
    "track_running_stats": "no running statistics",
    "return_sequences": "last step only",
}
_MOST_SOURCES = 8


class Description(NamedTuple):
    """What the Settings column says of a layer, such as `conv f=3, s=1`."""

    kind: str
    settings: list[tuple[str, str]]
    """Each is a key and its value. A bare word has an empty key."""

    @property
    def words(self) -> list[str]:
        return [self.kind, *(f"{key}={value}" if key else value for key, value in self.settings)]

    def __str__(self) -> str:
        kind, *rest = self.words
        joint = " " if rest and self.settings[0][0] and " " not in kind else ", "
        return joint.join(filter(None, [kind, ", ".join(rest)]))


def _sizes(values: Sequence[Any]) -> str:
    def word(value: Any, brackets: str) -> str:
        if not isinstance(value, tuple):
            return _number(value)
        return str(value[0]) if value[0] == value[1] else brackets.format(f"{value[0]}{value[1]:+}")

    if len(set(values)) == 1:
        return word(values[0], "{}")
    return format_shape(word(each, "({})") for each in values)


def _number(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "·" if value is None else str(value)


def _setting(key: str, value: object) -> tuple[str, str]:
    if isinstance(value, bool):
        return "", key.removesuffix("_mode") if value else _WHEN_OFF.get(key, f"no {key}")
    if isinstance(value, str):
        return "", value
    if key in ("shape", "normalized_shape") and isinstance(value, tuple):
        return key, format_shape(-1 if size is None else size for size in value)
    if key in ("axis", "axes", "shared_axes", "channels") and isinstance(value, tuple):
        parts = ["" if each is None else str(each) for each in value]
        return key, (":" if key == "channels" else ",").join(parts) or "none"
    return _LETTERS.get(key, key), _sizes(value) if isinstance(value, tuple) else _number(value)


def _plain_kind(layer: Layer) -> tuple[str, set[str]]:
    """Return what a reader would call the layer, and the keys which that name already tells."""
    match layer:
        case layers.Scale(type="scale", affine=True) if layer.scale or layer.bias:
            parts = {"scale": layer.scale, "offset": layer.bias}
            return "learned " + " and ".join(filter(parts.get, parts)), {"scale", "bias"}
        case layers.LearnedTensor():
            return "constant tensor" if layer.constant else "learned tensor", {"constant"}
        case layers.Reduce():
            return "l2 norm" if layer.mode == "l2" else layer.mode, {"mode"}
        case layers.Slice():
            return f"slice {_setting('channels', layer.channels)[1]}", {"channels"}
    return layer.type, set()


def describe(layer: Layer, *, in_full: bool = False) -> Description:
    """Describe the layer by its kernel and stride, and by whatever else is not the default.

    `in_full` adds what a reader would otherwise see in the figures, such as the filters.
    """
    if layer.per_frame:
        kind, settings = describe(layer.frame_layer, in_full=in_full)
        return Description(kind, [*settings, ("", "per frame")])
    given_scale = layer.given.keys() & {"scale"} & layer.keys_tagged(KeyTag.PER_AXIS)
    always = layer.keys_tagged(KeyTag.ALWAYS_SHOWN) | given_scale
    kind, told = _plain_kind(layer)
    unsaid = layer.keys_tagged(KeyTag.HIDDEN) | layer.internal | told
    fields = layer.fields()
    if in_full:
        unsaid -= layer.keys_tagged(KeyTag.INFERABLE)
    settings = [
        _setting(fields[key].key, value)
        for key, value in layer.__dict__.items()
        if key not in unsaid
        and not isinstance(value, Numbers)
        and (key in always or (value != fields[key].default and value != "valid"))
        and (key != "padding" or value != ((0, 0),) * len(value))
        and (key != "dilation" or max(value) > 1)
    ]
    frozen = None if layer.trainable else "frozen"
    words = layer.activation and layer.activation.type, layer.dtype, frozen
    return Description(kind, settings + [("", word) for word in words if word])


def block_kind(network: Network, name: str) -> str:
    """Return the class of the model's module `name`, or the spec's block, if there is one."""
    placed = network.placed.get(name)
    if not (placed and placed.block):
        return network.document.model_facts.classes.get(name, "")
    first_copy = network.placed.get(f"{name}.1") if "repeat" in placed.keys.values else None
    if first_copy and len(placed.rows) > len(first_copy.rows):
        return f"{placed.block.name} × {len(placed.rows) // len(first_copy.rows):,}"
    return placed.block.name


def reads_text(names: Sequence[str]) -> str:
    if len(names) > _MOST_SOURCES:
        names = [*names[: _MOST_SOURCES - 2], f"{len(names) - _MOST_SOURCES + 2:,} more"]
    return "← " + ", ".join(names) if names else ""


def shape_text(axes: Sequence[int], convention: str) -> str:
    if len(axes) == 1:
        return f"({axes[0]}, 1)" if convention == "textbook" else f"({axes[0]},)"
    return f"({', '.join(map(format, axes))})"


class ReportRow:
    """A row of the table, which stands for one layer or for several that are folded."""

    sources: Sequence[str] = ()
    """The names of the table's rows that it reads."""
    reads_row_above = False
    label = ""
    """What a folded row holds, such as its module's class."""
    branch = ""
    """The lines that lead to its name in a tree."""
    children: Sequence[Self] = ()
    """The rows that are shown under it in a tree, if it is open."""

    def __init__(self, analysis: Analysis, name: str, members: list[Row]) -> None:
        self.analysis, self.name, self.members = analysis, name, members
        self.last, self.is_folded = members[-1], len(members) > 1
        self._sums: dict[str, int] = {}

    @property
    def title(self) -> str:
        return "Input" if self.name == "input" and not self.branch else self.name

    def total(self, figure: str) -> int:
        """Return the sum of a figure of `Row` over the members."""
        if figure not in self._sums:
            self._sums[figure] = sum(map(attrgetter(figure), self.members))
        return self._sums[figure]

    def figure(self, name: str) -> Any:
        """Return a figure as a count or a size for each axis, or None if it is unknown."""
        return figure_data(figure_of(self.analysis, name, self.members))

    @property
    def shape_text(self) -> str:
        return shape_text(self.last.shape, self.analysis.network.convention)

    @cached_property
    def settings(self) -> str:
        return self.described()

    def described(self, *, in_full: bool = False) -> str:
        node = self.last.node
        if self.is_folded:
            start = self.members[0].position
            owners = [row.node.shares for row in self.members if row.node.shares is not None]
            label = self.label or counted(len(self.members), "layer")
            return f"{label}, shared weights" if min(owners, default=start) < start else label
        notes = self.analysis.network.document.notes
        if not self.last.position and any(note.code == "assumed-input" for note in notes):
            return "assumed"
        if not node.inputs and self.name == "input":
            return ""
        text, ties = str(describe(node.layer, in_full=in_full)), ", ".join(self.ties)
        joint = " " if node.needs != node.inputs else ", "
        return text + joint + ties if ties else text

    @property
    def ties(self) -> list[str]:
        """Return the layers whose size or weights it takes."""
        node, nodes = self.last.node, self.analysis.network.nodes
        like = [f"like {nodes[other].name}" for other in node.needs[len(node.inputs) :][:1]]
        return like if node.shares is None else [*like, f"shares {nodes[node.shares].name}"]

    @cached_property
    def reads(self) -> str:
        """Return what the row reads, when that is anything but the row above."""
        # Inside a block its own layers go by their short names.
        block = self.name.rpartition(".")[0] + "."
        names = [name.removeprefix(block) for name in self.sources]
        return "" if self.reads_row_above else reads_text(names)

    @property
    def description(self) -> str:
        return f"{self.settings} {self.reads}".strip()


def report_rows(analysis: Analysis, depth: int | None = None) -> list[ReportRow]:
    """Return a row for each layer, or for each run whose names have the same `depth` first parts."""

    def group_of(row: Row) -> str:
        return row.name if depth is None else ".".join(row.name.split(".")[: max(depth, 1)])

    names: dict[int, str] = {}
    rows: list[ReportRow] = []
    seen: dict[str, int] = {}
    for group, grouped in groupby(analysis.rows, group_of):
        members = list(grouped)
        seen[group] = seen.get(group, 0) + 1
        # Traced code can leave a module and come back to it.
        name = group if seen[group] == 1 else f"{group} ({seen[group]})"
        outside = [at for row in members for at in row.node.inputs if at < members[0].position]
        made = ReportRow(analysis, name, members)
        made.sources = [names[at] for at in (dict.fromkeys(outside) if members[1:] else outside)]
        made.reads_row_above = bool(rows) and made.sources == [rows[-1].name]
        made.label = block_kind(analysis.network, group) if members[1:] else ""
        rows.append(made)
        names.update((row.position, name) for row in members)
    return rows


def sections(rows: Sequence[R]) -> Iterator[tuple[str, Sequence[R]]]:
    """Yield the rows that extract features and those that classify, each under its title."""
    others = [(at, row.last) for at, row in enumerate(rows) if row.last.layer.family is not DENSE]
    maps = [at for at, last in others if last.output.spatial or last.layer.reads_sequence]
    split = maps[-1] + 1 if maps else 1
    tail = [member.layer for row in rows[split:] for member in row.members]
    classifies = any(each.family is DENSE or isinstance(each, layers.Softmax) for each in tail)
    # A folded row that ends in a vector may hold the whole network.
    is_mixed = split == 1 and any(each.family is CONVOLUTION for each in tail)
    if is_mixed or not (classifies and maps):
        yield "", rows
        return
    yield "", rows[:1]
    if rows[1:split]:
        yield "Feature extraction", rows[1:split]
    yield "Classification", rows[split:]
