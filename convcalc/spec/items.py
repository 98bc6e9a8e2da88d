"""One item of `layers`, as a layer or the use of a block, with its arguments and settings put in."""

from collections.abc import Mapping
from dataclasses import dataclass

from convcalc.diagnostics import SpecError, refuse
from convcalc.layers.values import folded
from convcalc.spec.blocks import EVERY_USE, Block, Scope
from convcalc.spec.entries import Entry, read_entry, unreadable
from convcalc.spec.keys import Keys
from convcalc.spec.overrides import Pairs
from convcalc.spec.words import MAIN, Typed


@dataclass(frozen=True)
class Use:
    """A block with the keys of one of its uses."""

    block: Block
    keys: Keys


Item = Entry | Use


@dataclass(frozen=True)
class ItemReader:
    blocks: Mapping[str, Block]
    keeps_claims: bool

    def read(self, typed: Typed, scope: Scope) -> Item:
        """What cannot be read comes back as a layer that has only its name and its problems."""
        try:
            if typed.problems:
                raise SpecError(*typed.problems)
            item = self._unfilled(typed._replace(type=scope.fill(typed.type)))
            values, is_use = item.keys.values, isinstance(item, Use)
            if not self.keeps_claims:
                values.pop("expect", None)
            filled = ((key, scope.fill(value, passing=is_use)) for key, value in values.items())
            item.keys.values = {key: value for key, value in filled if value is not None}
        except SpecError as error:
            item = unreadable(typed.span, error.diagnostics)
            item.keys.values.update(
                ("name", value) for key, value in typed.pairs if folded(key) == "name"
            )
        return item

    def _unfilled(self, typed: Typed) -> Item:
        block = self.blocks.get(folded(typed.type)) if isinstance(typed.type, str) else None
        if block is None:
            return read_entry(typed, self.blocks)
        first = next(iter(block.args.spellings), MAIN)
        keys = Keys(block.name, {**block.args.spellings, **EVERY_USE}, typed.span)
        return Use(block, keys.read((key or first, value) for key, value in typed.pairs))

    def with_settings(self, item: Item, settings: Pairs, typed: Typed, scope: Scope) -> Item:
        """A setting that changes the type has the item read again, as the type names its keys."""
        retyping = ("type", "mode") if folded(str(typed.type)) == "pool" else ("type",)
        for key, value in settings:
            if folded(key) in retyping:
                pairs = [pair for pair in typed.pairs if folded(pair[0]) not in retyping]
                is_type = folded(key) == "type"
                retyped = (
                    Typed(value, pairs, typed.span)
                    if is_type
                    else typed._replace(pairs=[*pairs, (key, value)])
                )
                item = self.read(retyped, scope)
        item.keys.override(pair for pair in settings if folded(pair[0]) not in retyping)
        if any(folded(key) == "name" for key, _ in settings):
            item.keys.complain("bad-value", "--set cannot rename a layer", item.keys.place("name"))
        return item


def arguments(use: Use, top: Scope) -> dict[str, object]:
    """What `$name` means inside the block: the use's values, the defaults, and the spec's own."""
    block, keys, args = use.block, use.keys, dict(top.args)
    for short, name in block.args.spellings.items():
        if name in keys.values:
            args[short] = keys.values[name]
        elif name in block.args.values:
            args[short] = top.fill(block.args.values[name])
        else:
            message = f"{keys.owner} needs `{name}`, an argument of block `{block.name}`"
            raise refuse("missing-key", message, keys.span)
    return args
