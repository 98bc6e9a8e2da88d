"""One text for several uses of a block: the values in which they differ become parameters."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.exporters.codegen.code import Code, CodeLine, Keyword, Value, flat, with_values
from convcalc.exporters.codegen.names import Names
from convcalc.exporters.outline import Part

Column = tuple[Value, ...]
"""One place in the text, as each use fills it."""
IN_CHANNELS = "in_channels"


class Argument(NamedTuple):
    name: str
    column: Column
    default: Any = ...

    @property
    def declaration(self) -> Code:
        return self.name if self.default is ... else Keyword(self.name, Value(self.default, ""))

    def argument(self, use: int) -> Code:
        value = self.column[use]
        return value if self.name == IN_CHANNELS else Keyword(self.name, value, self.default)


def _values(lines: Sequence[CodeLine]) -> list[Value]:
    found: list[Value] = []

    def noted(value: Value) -> Value:
        found.append(value)
        return value

    for line in lines:
        with_values(line.code, noted)
    return found


def _texts(column: Column) -> tuple[str, ...]:
    return tuple(map(flat, column))


def _source(column: Column, uses: Sequence[Part]) -> str | None:
    """The block's argument, folded, that sets a place in every use; or the channels that arrive."""
    sources = {
        value.origin
        and (IN_CHANNELS if value.origin[0] < use.rows.start else use.arguments.get(value.origin))
        for value, use in zip(column, uses, strict=True)
    }
    return sources.pop() if len(sources) == 1 else None


def _multiple(column: Column, parameters: Sequence[Argument]) -> str | None:
    """`2 * filters`, for channels that are so in every use."""
    if column[0].role == "channels":
        for name, other, _ in parameters:
            if other[0].role in ("channels", "filters", "units"):
                times = column[0].held // other[0].held
                if all(a.held == times * b.held for a, b in zip(column, other, strict=True)):
                    return name if times == 1 else f"{times} * {name}"
    return None


def generalise(
    uses: Sequence[Part],
    texts: Sequence[Sequence[CodeLine]],
    names: Names,
    declared: Mapping[str, str],
) -> tuple[list[CodeLine], list[Argument]]:
    """`texts` are equal but for their values. `declared` has each argument's name in the code."""
    block = uses[0].block
    assert block
    columns: list[Column] = list(zip(*map(_values, texts), strict=True))
    sources = [_source(column, uses) for column in columns]
    found: dict[tuple[str, tuple[str, ...]], Argument] = {}
    rank = {source: place for place, source in enumerate(declared)}
    traced = [
        (source, column) for source, column in zip(sources, columns, strict=True) if source in rank
    ]
    unnamed = dict(declared)
    for source, column in sorted(traced, key=lambda pair: rank[pair[0]]):
        if (source, _texts(column)) not in found:
            typed = str(block.args.values.get(block.args.spellings.get(source, "")))
            default = next(
                (each.held for each in column if str(each.held).lower() == typed.lower()), ...
            )
            name = unnamed.pop(source, None) or names.claim(declared[source])
            found[source, _texts(column)] = Argument(name, column, default)

    def filled(column: Column, source: str | None) -> Code:
        key = _texts(column)
        if source in rank:
            return found[source, key].name
        if len(set(key)) == 1:
            return column[0]
        role = column[0].role
        if (role, key) not in found:
            if multiple := _multiple(column, list(found.values())):
                return multiple
            found[role, key] = Argument(names.claim(role), column)
        return found[role, key].name

    fillings = map(filled, columns, sources)
    lines = [
        CodeLine(depth, with_values(code, lambda _: next(fillings))) for depth, code in texts[0]
    ]
    return lines, sorted(found.values(), key=lambda parameter: parameter.default is not ...)
