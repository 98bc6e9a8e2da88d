"""A plain grid of cells, in each of the table's formats."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convcalc.report import latex, markdown
from convcalc.report.styled import Line, padded, width_of
from convcalc.wording import printable

Cell = int | str


def cell_text(cell: Cell) -> str:
    return f"{cell:,}" if isinstance(cell, int) else cell


class Grid(NamedTuple):
    headings: Sequence[str]
    right: Sequence[bool]
    """For each column, whether it is aligned as numbers are."""
    rows: Sequence[Sequence[Cell]]

    def lines(self) -> Iterator[Line]:
        """The headings, a rule, a line for each row with a piece for each cell, and a rule."""
        texts = [self.headings, *([*map(cell_text, row)] for row in self.rows)]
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
        """Numbers are plain, and text that a spreadsheet would run as a formula gets a leading '."""
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [
                f"{cell}"
                if isinstance(cell, int)
                else "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)
                for cell in row
            ]
            for row in (self.headings, *self.rows)
        )
        return text.getvalue()

    def markdown(self) -> str:
        rows = ([markdown.escape(cell_text(cell)) for cell in row] for row in self.rows)
        return markdown.grid(self.headings, self.right, rows)

    def latex(self, write: Callable[[str], str] = latex.escape) -> str:
        """`write` turns each cell but a row's first into LaTeX."""
        kinds = "".join("r" if right else "l" for right in self.right)
        rows = [
            " & ".join([latex.escape(first), *map(write, rest)]) + r" \\"
            for first, *rest in (map(cell_text, row) for row in self.rows)
        ]
        head = " & ".join(map(latex.escape, self.headings)) + r" \\"
        lines = [rf"\begin{{tabular}}{{{kinds}}}", r"\hline", head, r"\hline", *rows, r"\hline"]
        return "\n".join([*lines, r"\end{tabular}", ""])
