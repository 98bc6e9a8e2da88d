"""Lines of styled text for the terminal. Nothing here is markup, so names stay text."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache

from rich.cells import cell_len

from convcalc.wording import printable

Piece = tuple[str, str]
"""Text, and its style: bold, dim, italic and one of the tones."""
Line = list[Piece]

UNLIMITED = 10**9

# The terminal's own cyan, green and yellow fade on white; these mid-tones read on light and dark.
_TONES = {"blue": 32, "purple": 133, "green": 35, "amber": 172, "red": 167}


def width_of(text: str) -> int:
    return len(text) if text.isascii() and text.isprintable() else cell_len(printable(text))


def padded(text: str, width: int, *, right: bool = False) -> str:
    space = " " * (width - width_of(text))
    return space + text if right else text + space


def wrapped(text: str, width: int) -> list[str]:
    """Break `text` at spaces only, so that no number or name is ever cut."""
    if width_of(text) <= width:
        return [text]
    lines: list[str] = []
    for word in text.split(" "):
        if lines and width_of(lines[-1]) + 1 + width_of(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def paragraph(text: str, width: int, style: str = "", indent: int = 0) -> Iterator[Line]:
    return ([(" " * indent + part, style)] for part in wrapped(text, width - indent) if part)


def line_width(line: Line) -> int:
    return sum(width_of(text) for text, _ in line)


def labelled(
    items: Sequence[tuple[str, str, str]], width: int, indent: str = "", label_style: str = "dim"
) -> Iterator[Line]:
    """Yield the labels in a column, each with its text and style wrapped beside it."""
    margin = max((width_of(label) for label, _, _ in items), default=0) + 2
    for label, text, style in items:
        for number, part in enumerate(wrapped(text, width - margin - len(indent))):
            yield [(indent + padded("" if number else label, margin), label_style), (part, style)]


def segments(lines: Iterable[Line]) -> object:
    """Return the lines for rich to print, without their trailing spaces."""
    from rich.segment import Segment, Segments  # plain text needs neither
    from rich.style import Style

    @cache
    def style_of(words: str) -> Style | None:
        parts = (f"color({_TONES[word]})" if word in _TONES else word for word in words.split())
        return Style.parse(" ".join(parts)) if words else None

    made = []
    for line in lines:
        pieces = list(line)
        while pieces and not pieces[-1][0].strip():
            pieces.pop()
        if pieces:
            pieces[-1] = (pieces[-1][0].rstrip(" "), pieces[-1][1])
        made += [Segment(printable(text), style_of(style)) for text, style in pieces]
        made.append(Segment.line())
    return Segments(made)
