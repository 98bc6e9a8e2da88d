"""The blocks and repeats that rows came from: which stay whole in the code, with which arguments."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from convcalc.core.layers.values import normalized
from convcalc.core.spec.document import POSITIONAL
from convcalc.core.spec.entries import Block
from convcalc.core.spec.keys import Keys
from convcalc.core.spec.network import Network, PlacedItem
from convcalc.exporters.code import Code, CodeLine, Const, Keyword, Names, one_line, with_values
from convcalc.exporters.translator import CodeStep, Steps


@dataclass(eq=False)
class Part:
    """A part is a layer, a use of a block, or a repeat."""

    placed: PlacedItem
    children: list["Part"]
    network: Network

    @property
    def rows(self) -> range:
        return self.placed.rows

    @property
    def is_repeat(self) -> bool:
        return "repeat" in self.placed.keys.values

    @property
    def block(self) -> Block | None:
        return None if self.is_repeat else self.placed.block

    @cached_property
    def typed(self) -> dict[str, Any]:
        """Its keys under their canonical names, with the values as they were typed."""
        placed = self.placed
        if placed.block:
            main = next(iter(placed.block.args.spellings), POSITIONAL)
        else:
            main = self.network.nodes[self.rows[0]].entry.layer_class.main_key or POSITIONAL
        keys = Keys(placed.name, placed.keys.spellings, None)
        return keys.read((key or main, value) for key, value in placed.raw.pairs).values

    @cached_property
    def bound(self) -> dict[str, str]:
        """Return the normalized argument name for each of its keys whose value is a `$name`."""
        texts = {key: value.strip() for key, value in self.typed.items() if isinstance(value, str)}
        return {key: normalized(text[1:]) for key, text in texts.items() if text.startswith("$")}

    @cached_property
    def arguments(self) -> dict[tuple[int, str], str]:
        """Return the argument that sets each (row, key) inside this use of a block."""
        settings = ((child, *setting) for child in self.children for setting in child.settings())
        return {origin: name for child, origin, key in settings if (name := child.bound.get(key))}

    def settings(self) -> Iterator[tuple[tuple[int, str], str]]:
        """Yield each (row, key) inside it that one of its own keys sets, with that key."""
        if self.is_repeat:
            yield self.count_origin, "repeat"
            for child in self.children:
                yield from child.settings()
        elif block := self.block:
            spellings = block.args.spellings
            yield from ((at, spellings.get(name, "")) for at, name in self.arguments.items())
        else:
            yield from (((self.rows[0], key), key) for key in self.bound)

    @property
    def count_origin(self) -> tuple[int, str]:
        return self.rows[0], f"repeat {self.placed.name}"

    @cached_property
    def sources(self) -> dict[int, str]:
        """Return the outside rows that it reads, each with the argument that names it, if any."""
        nodes = self.network.nodes
        outside = [at for row in self.rows for at in nodes[row].inputs if at < self.rows.start]
        named = {}
        for name in self.block.args.spellings.values() if self.block else ():
            passed = self.placed.keys.values.get(name)
            prefix = getattr(getattr(passed, "scope", None), "prefix", "")
            if found := self.network.placed.get(f"{prefix}{passed}"):
                named[found.rows[-1]] = name
        return {at: named.get(at, "") for at in sorted(outside, key=named.__contains__)}


def outline(network: Network) -> list[Part]:
    """Return the top-level parts. `placed` lists a block after everything inside it."""
    parts: list[Part] = []
    for placed in network.placed.values():
        first = len(parts)
        while first and parts[first - 1].rows.start >= placed.rows.start:
            first -= 1
        parts[first:] = [Part(placed, parts[first:], network)]
    return parts


def descendants(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        yield part
        yield from descendants(part.children)


class BlockPlan:
    """Decides which uses of blocks, and which repeats, stay whole in the code.

    A block becomes a function with one result and its own weights. So a use is written out, layer
    by layer, if a layer outside it reads one of its inner layers or shares weights with it.
    """

    def __init__(
        self, network: Network, steps: Sequence[Steps], can_loop: Callable[[CodeStep], bool]
    ) -> None:
        self.nodes, self.steps, self.can_loop = network.nodes, steps, can_loop
        read = {at: row for row, node in enumerate(self.nodes) for at in node.inputs}
        read |= dict.fromkeys(network.outputs, len(self.nodes))
        self.last_reader = [read.get(row, row) for row in range(len(self.nodes))]
        self.owners = {
            row: node.shares
            for row, node in enumerate(self.nodes)
            if node.shares is not None and any(step.has_weights for step in steps[row])
        }
        self.last_sharer = {owner: row for row, owner in self.owners.items()}

    def kept(self, parts: list[Part]) -> Iterator[Part]:
        """Yield the parts, with each one that cannot stay whole replaced by what is inside it."""
        for part in parts:
            if not part.children or self._stays_whole(part):
                yield part
            else:
                yield from self.kept(part.children)

    def _stays_whole(self, part: Part) -> bool:
        if not part.is_repeat:
            return bool(part.sources) and self._is_self_contained(part)
        return all(
            self._is_self_contained(child)
            and len(child.sources) == 1
            and (child is part.children[0] or child.rows.start - 1 in child.sources)
            and (child is part.children[-1] or self.last_reader[child.rows[-1]] < part.rows.stop)
            and (child.block or self._is_plain(child.rows[0]))
            for child in part.children
        )

    def _is_plain(self, row: int) -> bool:
        return len(self.nodes[row].inputs) == 1 and all(map(self.can_loop, self.steps[row]))

    def _is_self_contained(self, part: Part) -> bool:
        """Return whether nothing outside the part reads an inner row, or shares weights with it."""
        rows = part.rows
        if any(self.last_reader[row] not in rows for row in rows[:-1]):
            return False
        sharing = (each.get(row, row) for row in rows for each in (self.owners, self.last_sharer))
        return all(row in rows for row in sharing)


Slot = tuple[Const, ...]
"""A slot is one place in a block's code, with the value that each use has there."""
IN_CHANNELS = "in_channels"


class Argument(NamedTuple):
    name: str
    slot: Slot
    default: Any = ...

    @property
    def declaration(self) -> Code:
        return self.name if self.default is ... else Keyword(self.name, Const(self.default, ""))

    def argument(self, use: int) -> Code:
        value = self.slot[use]
        return value if self.name == IN_CHANNELS else Keyword(self.name, value, self.default)


def _values(lines: Sequence[CodeLine]) -> list[Const]:
    found: list[Const] = []

    def noted(value: Const) -> Const:
        found.append(value)
        return value

    for line in lines:
        with_values(line.code, noted)
    return found


def _texts(slot: Slot) -> tuple[str, ...]:
    return tuple(map(one_line, slot))


def _filling_argument(slot: Slot, uses: Sequence[Part]) -> str | None:
    """Return the argument that fills a slot in every use, which may be the input channels."""
    sources = {
        value.origin
        and (IN_CHANNELS if value.origin[0] < use.rows.start else use.arguments.get(value.origin))
        for value, use in zip(slot, uses, strict=True)
    }
    return sources.pop() if len(sources) == 1 else None


def _as_multiple(slot: Slot, parameters: Sequence[Argument]) -> str | None:
    """Return code such as `2 * filters`, if the channels are that multiple in every use."""
    if slot[0].role == "channels":
        for name, other, _ in parameters:
            if other[0].role in ("channels", "filters", "units"):
                times = slot[0].literal // other[0].literal
                if all(a.literal == times * b.literal for a, b in zip(slot, other, strict=True)):
                    return name if times == 1 else f"{times} * {name}"
    return None


def parameterize(
    uses: Sequence[Part],
    texts: Sequence[Sequence[CodeLine]],
    names: Names,
    declared: Mapping[str, str],
) -> tuple[list[CodeLine], list[Argument]]:
    """Merge the code of a block's uses into one, and return it with the arguments it needs.

    `texts` differ only in their values. `declared` has each argument's name in the code.
    """
    block = uses[0].block
    assert block
    slots: list[Slot] = list(zip(*map(_values, texts), strict=True))
    sources = [_filling_argument(slot, uses) for slot in slots]
    found: dict[tuple[str, tuple[str, ...]], Argument] = {}
    rank = {source: place for place, source in enumerate(declared)}
    traced = [(at, slot) for at, slot in zip(sources, slots, strict=True) if at in rank]
    unnamed = dict(declared)
    for source, slot in sorted(traced, key=lambda pair: rank[pair[0]]):
        if (source, _texts(slot)) not in found:
            typed = str(block.args.values.get(block.args.spellings.get(source, "")))
            default = next(
                (x.literal for x in slot if str(x.literal).lower() == typed.lower()), ...
            )
            name = unnamed.pop(source, None) or names.claim(declared[source])
            found[source, _texts(slot)] = Argument(name, slot, default)

    def filled(slot: Slot, source: str | None) -> Code:
        key = _texts(slot)
        if source in rank:
            return found[source, key].name
        if len(set(key)) == 1:
            return slot[0]
        role = slot[0].role
        if (role, key) not in found:
            if multiple := _as_multiple(slot, list(found.values())):
                return multiple
            found[role, key] = Argument(names.claim(role), slot)
        return found[role, key].name

    fillings = map(filled, slots, sources)
    lines = [CodeLine(at, with_values(code, lambda _: next(fillings))) for at, code in texts[0]]
    return lines, sorted(found.values(), key=lambda parameter: parameter.default is not ...)
