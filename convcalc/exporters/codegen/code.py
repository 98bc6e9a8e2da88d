"""Python source as a tree, laid out so that `ruff format` has nothing to change."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rich.cells import cell_len

from convcalc.exporters.codegen.names import quoted

WIDTH = 88
Origin = tuple[int, str]
"""A row, and the key of it that set a number."""


@dataclass(frozen=True)
class Value:
    """A literal that may become an argument of its block. Trees are equal whatever it holds."""

    held: Any = field(compare=False)
    role: str
    origin: Origin | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Keyword:
    """`name=value`, left out while the value is a literal equal to `default`."""

    name: str
    value: "Code"
    default: Any = ...

    @property
    def is_needless(self) -> bool:
        return isinstance(self.value, Value) and self.value.held == self.default


@dataclass(frozen=True)
class Comment:
    text: str


@dataclass(frozen=True)
class Brackets:
    """A call, a list or a subscript: `head`, then `items` between `marks`."""

    head: "Code"
    items: tuple["Code", ...]
    marks: str | tuple[str, str] = "()"
    is_tall: bool = False
    """One item a line, even if they would fit on one."""


@dataclass(frozen=True)
class Words:
    """Parts with nothing between them. Only the last may be broken over lines."""

    parts: tuple["Code", ...]


@dataclass(frozen=True)
class Infix:
    """Parts with a space or a line break between them; each but the first has its operator."""

    parts: tuple["Code", ...]


Code = str | Value | Keyword | Comment | Brackets | Words | Infix


class CodeLine(NamedTuple):
    depth: int
    code: Code


def words(*parts: Code) -> Words:
    return Words(parts)


def call(head: Code, *items: Code | None, **keywords: Code | None) -> Brackets:
    """Arguments that are None are left out."""
    named = [Keyword(name, value) for name, value in keywords.items() if value is not None]
    return Brackets(head, (*filter(None, items), *named))


def listing(items: Iterable[Code], marks: str = "[]", *, is_tall: bool = False) -> Brackets:
    return Brackets("", tuple(items), marks, is_tall)


def infix(operator: str, first: Code, *others: Code) -> Infix:
    return Infix((first, *(words(f"{operator} ", other) for other in others)))


def literal(value: Any) -> Code:
    if isinstance(value, list | tuple):
        return listing(map(literal, value), "[]" if isinstance(value, list) else "()")
    return quoted(value) if isinstance(value, str) else repr(value).replace("e+", "e")


def with_values(code: Code, change: Callable[[Value], Code]) -> Code:
    """`code` with each of its values changed, from left to right."""
    match code:
        case Value():
            return change(code)
        case Keyword():
            return replace(code, value=with_values(code.value, change))
        case Brackets():
            head = with_values(code.head, change)
            items = tuple(with_values(item, change) for item in code.items)
            return Brackets(head, items, code.marks, code.is_tall)
        case Words() | Infix():
            return type(code)(tuple(with_values(part, change) for part in code.parts))
    return code


def _items(code: Brackets) -> list[Code]:
    return [item for item in code.items if not (isinstance(item, Keyword) and item.is_needless)]


def flat(code: Code) -> str:
    """On one line; the text has a line break in it if it must not be."""
    match code:
        case str():
            return code
        case Value():
            return flat(literal(code.held))
        case Keyword():
            return f"{code.name}={flat(code.value)}"
        case Comment():
            return f"# {code.text}\n"
        case Words():
            return "".join(map(flat, code.parts))
        case Infix():
            return " ".join(map(flat, code.parts))
    items = _items(code)
    is_lone = not code.head and code.marks == "()" and len(items) == 1
    inside = ", ".join(map(flat, items)) + "," * is_lone + "\n" * code.is_tall
    return f"{flat(code.head)}{code.marks[0]}{inside}{code.marks[1]}"


def _fits(text: str) -> bool:
    return "\n" not in text and cell_len(text) <= WIDTH


def _laid_out(code: Code, indent: str, before: str = "", after: str = "") -> Iterator[str]:
    if isinstance(code, Comment):
        yield f"{indent}# {code.text}"
    elif _fits(line := f"{indent}{before}{flat(code)}{after}") or isinstance(code, str):
        yield line
    elif isinstance(code, Value):
        yield from _laid_out(literal(code.held), indent, before, after)
    elif isinstance(code, Keyword):
        yield from _laid_out(code.value, indent, f"{before}{code.name}=", after)
    elif isinstance(code, Words):
        yield from _laid_out(code.parts[-1], indent, before + flat(Words(code.parts[:-1])), after)
    elif isinstance(code, Brackets):
        yield from _broken(code, indent, before, after)
    elif before:
        yield f"{indent}{before}("
        yield from _laid_out(code, indent + "    ")
        yield f"{indent}){after}"
    else:
        for number, part in enumerate(code.parts, start=1):
            yield from _laid_out(part, indent, "", after * (number == len(code.parts)))


def _broken(code: Brackets, indent: str, before: str, after: str) -> Iterator[str]:
    """A trailing comma pins the layout, so only the forms without one must be ruff's own."""
    opening, closing = code.marks[0], code.marks[1]
    items = _items(code)
    inside = ", ".join(map(flat, items))
    start = f"{indent}{before}{flat(code.head)}{opening}"
    if isinstance(code.head, Brackets):
        # layer(settings)(x): the settings are broken, unless x is a list that needs it more.
        rest = f"{opening}{inside}{closing}{after}"
        if isinstance(items[0], str) or not _fits(start):
            head = replace(code.head, is_tall=_fits(start))
            if _fits(f"{indent}){rest}"):
                yield from _broken(head, indent, before, rest)
                return
            *lines, start = _broken(head, indent, before, opening)
            yield from lines
    yield start
    inner = indent + "    "
    if code.marks == "[]" and len(items) == 1 and isinstance(items[0], Infix):
        yield from _laid_out(items[0], inner)  # a comprehension takes no comma
    elif code.head and not code.is_tall and _fits(inner + inside):
        yield inner + inside
    else:
        for item in items:
            yield from _laid_out(item, inner, "", ",")
    yield f"{indent}{closing}{after}"


def indented(lines: Iterable[CodeLine], by: int = 1) -> list[CodeLine]:
    return [CodeLine(depth + by, code) for depth, code in lines]


def source(lines: Iterable[CodeLine]) -> str:
    return "\n".join(text for depth, code in lines for text in _laid_out(code, "    " * depth))
