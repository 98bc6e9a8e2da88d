"""A grid of cells in the terminal, CSV, Markdown and LaTeX, and how each keeps text as text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from convcalc.core.table.styled import Line, padded, width_of
from convcalc.wording import printable

Cell = int | str
Rows = Sequence[Sequence[Cell]]

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_MARKDOWN = str.maketrans(_ENTITIES | {symbol: f"\\{symbol}" for symbol in "\\`*_[]|~$#!"})
_MATH = {
    "×": r"\times",
    "·": r"\cdot",
    "−": "-",
    "²": "^2",
    "³": "^3",
    "←": r"\leftarrow",
    "→": r"\rightarrow",
    "⌊": r"\lfloor",
    "⌋": r"\rfloor",
    "⌈": r"\lceil",
    "⌉": r"\rceil",
}
_TEXT = {
    **{symbol: f"${command}$" for symbol, command in _MATH.items()},
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    # After a row's end, [ and * would be read as its options.
    **{symbol: f"{{{symbol}}}" for symbol in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "–": "--",
    "ß": r"\ss{}",
}
_ACCENTS = {
    "\u0300": "`",
    "\u0301": "'",
    "\u0302": "^",
    "\u0303": "~",
    "\u0308": '"',
    "\u030a": "r",
    "\u030c": "v",
    "\u0327": "c",
}


def _latex_character(symbol: str) -> str:
    if symbol in _TEXT or symbol.isascii():
        return _TEXT.get(symbol, symbol)
    letter, *accents = list(unicodedata.normalize("NFD", symbol))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(symbol):04X}{{]}}"  # pdflatex has no glyph for it


def escape_latex(text: str) -> str:
    """Return `text` as LaTeX that compiles with pdflatex and no packages."""
    return "".join(map(_latex_character, printable(text)))


def latex_math(expression: str) -> str:
    """Return one of our own formulas in math mode. A user's text would not be safe here."""
    words = re.sub(r"\bn_c_prev\b", r"n_c^{\\mathrm{prev}}", expression)
    words = re.sub(r"_([a-z]{2,})", r"_{\\mathrm{\1}}", words)
    words = re.sub(r"(?<![\\{\w])[a-z]{2,}(?: [a-z]+)*(?![\w{])", r"\\mbox{\g<0>}", words)
    words = words.replace("{mod}", "{ mod }")
    words = re.sub(r"(?<=\d),(?=\d)", "{,}", words)
    words = re.sub("[^\x00-\x7f]", lambda found: _MATH[found[0]] + " ", words)
    return f"${words.replace('  ', ' ')}$"


def escape_markdown(text: str) -> str:
    """Return Markdown that GitHub renders as `text`."""
    return printable(text).translate(_MARKDOWN)


def markdown_table(
    headings: Sequence[str], right: Sequence[bool], rows: Iterable[Sequence[str]]
) -> str:
    """Return a table of cells that are Markdown already."""
    rule = ["---:" if is_right else ":---" for is_right in right]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, rule, *rows))


def _text(cell: Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else cell


def _csv_text(cell: Cell) -> str:
    if isinstance(cell, int):
        return f"{cell}"
    # A spreadsheet would run a cell that starts like a formula.
    quote = "'" if cell.lstrip().startswith(("=", "+", "-", "@")) else ""
    return quote + printable(cell)


class Grid(NamedTuple):
    """Headings and rows of plain text and numbers, which each format escapes in its own way."""

    headings: Sequence[str]
    right: Sequence[bool]
    """For each column, whether it is aligned to the right, as numbers are."""
    rows: Rows

    def lines(self) -> Iterator[Line]:
        """Yield the headings, a rule, each row with a piece for each cell, and a rule."""
        texts = [self.headings, *([*map(_text, row)] for row in self.rows)]
        widths = [max(map(width_of, column)) for column in zip(*texts, strict=True)]
        rule = [("─" * (sum(widths) + 2 * len(widths) - 2), "dim")]
        for number, row in enumerate(texts):
            cells = zip(row, widths, self.right, strict=True)
            style = "" if number else "bold"
            yield [(padded(text, width, right=right) + "  ", style) for text, width, right in cells]
            if number == 0:
                yield rule
        yield rule

    def csv(self) -> str:
        text = io.StringIO()
        rows = (map(_csv_text, row) for row in (self.headings, *self.rows))
        csv.writer(text, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def markdown(self, totals: Rows = ()) -> str:
        """Return the table with `totals` below its rows, the last of them in bold."""
        headings, *rows = (
            [escape_markdown(_text(cell)) for cell in row]
            for row in (self.headings, *self.rows, *totals)
        )
        if totals:
            rows[-1] = [text and f"**{text}**" for text in rows[-1]]
        return markdown_table(headings, self.right, rows)

    def latex(self, totals: Rows = (), escape: Callable[[str], str] = escape_latex) -> str:
        """Return a `tabular` with `totals` under a rule. `escape` writes all but the names."""
        alignment = "".join("r" if is_right else "l" for is_right in self.right)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
        lines += [" & ".join(map(escape_latex, self.headings)) + r" \\", r"\hline"]
        for rows in (self.rows, totals) if totals else (self.rows,):
            for name, *rest in (map(_text, row) for row in rows):
                lines.append(" & ".join([escape_latex(name), *map(escape, rest)]) + r" \\")
            lines.append(r"\hline")
        return "\n".join([*lines, r"\end{tabular}", ""])
