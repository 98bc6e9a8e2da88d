"""A network's rows, nested again in the blocks and repeats that they came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from convcalc.core.layers.values import normalized
from convcalc.core.spec.document import POSITIONAL
from convcalc.core.spec.entries import Block
from convcalc.core.spec.keys import Keys
from convcalc.core.spec.network import Network, PlacedItem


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
