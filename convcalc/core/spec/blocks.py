"""Block definitions, and the `$name` arguments of blocks and of the spec."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from convcalc.core.layers.catalog import spelling_of
from convcalc.core.layers.values import argument, normalized
from convcalc.core.spec import document
from convcalc.core.spec.declarations import Wiring
from convcalc.core.spec.document import CallReader, Fields, RawLayer, Text, span_of
from convcalc.core.spec.entries import Block
from convcalc.core.spec.keys import Keys, Override, read_keys, require_mapping
from convcalc.core.spec.notations import read_layers, too_many_layers
from convcalc.diagnostics import Span, refuse
from convcalc.wording import excerpt, listed, nearest

# Types whose names a designer may well give to a block, which then takes their place.
_ALSO_BLOCKS = {
    *("attention", "embedding", "parameter", "rnn", "gru", "lstm"),
    *("custom", "matmul", "minimum", "roll", "max_unpool"),
}
EVERY_USE = {
    **{name: name for name in ("type", "activation", "trainable")},
    **{name: key for name, key in Wiring.spellings().items() if name == key != "like"},
}
_ARGUMENT = re.compile(r"\$([^\W\d][\w-]*)")


@dataclass
class Scope:
    """What names and `$arguments` mean in one use of a block, or at the top level."""

    prefix: str = ""
    args: Mapping[str, Any] = field(default_factory=dict)
    input: tuple[int, ...] = ()
    uses: tuple[Span, ...] = ()
    depth: int = 0
    frozen: bool = False
    shared_prefix: str | None = None
    """The prefix of the use whose weights this one shares."""

    def fill(self, value: Any, *, passing: bool = False) -> Any:
        """Return `value` with its `$arguments` put in. With `passing`, text keeps this scope."""
        if isinstance(value, str):
            if "$" in value and (found := _ARGUMENT.search(value)):
                return self._argument(value, found)
            if passing and not isinstance(value, PassedArgument):
                value = PassedArgument.at(value, span_of(value))
                value.scope = self
        elif isinstance(value, list) and self.args:
            return [self.fill(item, passing=passing) for item in value]
        elif isinstance(value, list) and passing:
            return [self.fill(one, passing=True) if isinstance(one, str) else one for one in value]
        elif isinstance(value, dict):
            filled = {key: self.fill(item) for key, item in value.items()}
            return Fields.at(filled, span_of(value))
        return value

    def _argument(self, value: str, found: re.Match[str]) -> Any:
        name = normalized(found[1])
        if found[0] != value.strip():
            if name not in self.args:
                return value
            rule = f"`{found[0]}` can only be a whole value"
            message = f"`{excerpt(value)}` is an expression, but {rule}"
            raise refuse("bad-value", message, span_of(value), "add an argument for the result")
        if name not in self.args:
            close = nearest(name, list(self.args))
            advice = f"did you mean `${close}`?" if close else "declare it under `args`"
            message = f"there is no argument `{excerpt(value)}`"
            raise refuse("unknown-argument", message, span_of(value), advice)
        return self.args[name]


class PassedArgument(Text):
    """An argument's text. As a layer's name, it is looked up where it was written."""

    __slots__ = ("scope",)
    scope: Scope


def read_args(value: Any, owner: str, span: Span | None) -> Keys:
    declared = require_mapping(value or {}, f"`args` of {owner}", span)
    names = {normalized(name): str(name) for name in declared if not isinstance(name, Override)}
    keys = read_keys(declared, names, f"`args` of {owner}", span).checked()
    keys.values = {name: value for name, value in keys.values.items() if value != ""}
    return keys


def read_blocks(
    definitions: Any, span: Span | None, call_reader: CallReader | None
) -> dict[str, Block]:
    """Return the spec's blocks by their normalized names."""
    definitions = require_mapping(definitions or {}, "`blocks`", span)
    names = {normalized(name) for name in definitions}
    blocks: dict[str, Block] = {}
    for name, definition in definitions.items():
        place, owner = span_of(name), f"block `{excerpt(name)}`"
        if (found := spelling_of(name)) and found.type not in _ALSO_BLOCKS:
            message = f"{owner} is named like the layer type `{found.type}`"
            raise refuse("name-taken", message, place, f"call it `{name}_block`")
        if normalized(name) in blocks:
            raise refuse("repeated-key", f"{owner} is defined twice", place)
        known = {key: key for key in ("args", "layers", "description")}
        body = definition if isinstance(definition, dict) else {"layers": definition}
        keys = read_keys(body, known, owner, place).checked()
        args = read_args(keys.values.get("args"), owner, place)
        for taken in args.spellings.keys() & EVERY_USE.keys():
            message = f"{owner} has an argument `{taken}`, which is a key that every layer takes"
            where = args.place(args.spellings[taken])
            raise refuse("name-taken", message, where, "rename the argument")
        layers = read_layers(keys.values.get("layers"), names, place, call_reader)
        blocks[normalized(name)] = Block(str(name), args, layers)
    return blocks


def check_size(layers: list[RawLayer], blocks: Mapping[str, Block], *, repeats: bool) -> None:
    """Refuse blocks that use themselves or multiply past the limit, before any is expanded.

    The caller sets `repeats` to count `repeat` keys, unless a setting could lower them.
    """
    sizes: dict[str, int] = {}

    def count(items: list[RawLayer], within: list[str]) -> int:
        total = 0
        for item in items:
            name = normalized(item.type) if isinstance(item.type, str) else ""
            if name in within:
                through = [f"`{blocks[other].name}`" for other in within[within.index(name) + 1 :]]
                way = f", through {listed(through)}" if through else ""
                raise refuse("limit", f"block `{blocks[name].name}` uses itself{way}", item.span)
            if name in blocks and name not in sizes:
                check_depth(len(within), item.span)
                sizes[name] = count(blocks[name].layers, [*within, name])
            total += sizes.get(name, 1) * (_typed_repeat(item) if repeats else 1)
            if total > document.MOST_LAYERS:
                raise too_many_layers(item.span)
        return total

    count(layers, [])


def _typed_repeat(item: RawLayer) -> int:
    for key, value in item.pairs:
        if normalized(key) == "repeat":
            with suppress(ValueError):  # an argument, or a mistake that expansion will report
                return argument(value)
    return 1


def check_depth(depth: int, span: Span | None) -> None:
    if depth >= document.MOST_NESTING:
        raise refuse("limit", f"blocks nest more than {document.MOST_NESTING} levels deep", span)
