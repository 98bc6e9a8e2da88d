"""The table in a notebook: HTML with no script, which takes its colours from the page.

Jupyter drops the style sheet of a notebook that it does not trust. What is left is a plain table
with every block unfolded, which is why alignment and indentation are written on the cells.
"""

from collections.abc import Iterable, Iterator
from html import escape
from itertools import count

from convcalc.core.table.findings import findings_lines, fix_keywords
from convcalc.core.table.folding import Tree, TreeRow
from convcalc.core.table.rows import ReportRow, report_rows, sections
from convcalc.core.table.terminal import SECTION_COLOURS
from convcalc.core.table.view import Column, TableView, subtitle
from convcalc.wording import printable

_DIAGNOSTIC_WIDTH = 100
_BAR_PIXELS = 80

# Selectors start with `div.convcalc` so as to outweigh a notebook's own rules for tables.
_RULES = {
    "": "overflow-x:auto;line-height:1.35",
    "table": "border:0;border-collapse:collapse;table-layout:auto;margin:.5em 0;color:inherit;"
    "font-size:13px;font-variant-numeric:tabular-nums",
    "table tbody tr:nth-child(n)": "background:none",
    "table tbody tr:hover": "background:#8882",
    ":is(td,th)": "border:0;padding:.2em .7em;max-width:none;white-space:nowrap;text-align:right",
    "thead tr": "border-bottom:1px solid #888",
    ".totals": "border-top:1px solid #888",
    ".totals td": "white-space:normal;vertical-align:top",
    ".settings": "white-space:normal;min-width:12em",
    ".section td": "padding-top:.6em",
    "summary": "cursor:pointer;display:list-item;font-weight:600",
    ".bar": "display:inline-block;height:.7em;border-radius:2px;background:currentColor",
    "pre": "background:none;color:inherit;font-size:13px;white-space:pre;margin:.8em 0",
    ".bold": "font-weight:600",
    ".italic": "font-style:italic",
    ".dim": "opacity:.7",
    ".blue": "color:#2a86d3",
    ".purple": "color:#a862c4",
    ".green": "color:#1f9a57",
    ".amber": "color:#c07a00",
    ".red": "color:#dc5252",
}
_LEFT = "text-align:left"


def table_html(view: TableView) -> str:
    """Return a table whose blocks start as the terminal shows them, and open with a click."""
    analysis, network = view.analysis, view.analysis.network
    parts = [f"<div>{_styled(network.name, 'bold')} {_styled(subtitle(network), 'dim')}</div>"]
    rules = dict(_RULES)
    if analysis.rows:
        table = _HtmlTable(view)
        parts.append(table.html())
        for block in range(table.most_blocks):
            rules[f".block{block}:not(:has([open]))~.in{block}"] = "display:none"
    if view.footer_lines:
        lines = (
            f"<tr>{_cell(_styled(label, 'dim'))}{_cell(_styled(text, style))}</tr>"
            for label, text, style in view.footer_lines
        )
        parts.append(f'<table class="totals"><tbody>{"".join(lines)}</tbody></table>')
    if analysis.diagnostics:
        found = findings_lines(analysis.diagnostics, _DIAGNOSTIC_WIDTH, fix_keywords)
        texts = ("".join(_styled(*piece) for piece in line) for line in found)
        parts.append("<pre>" + "\n".join(texts) + "</pre>")
    sheet = "".join(f"div.convcalc {selector}{{{rule}}}" for selector, rule in rules.items())
    # The other two classes keep MathJax from reading a name with dollar signs as a formula.
    start = f'<div class="convcalc tex2jax_ignore mathjax_ignore"><style>{sheet}</style>'
    return "\n".join([start, *parts]) + "</div>"


def _styled(text: str, style: str = "") -> str:
    text = escape(printable(text))
    return f'<span class="{style}">{text}</span>' if style and text else text


def _cell(content: str) -> str:
    return f'<td style="{_LEFT}">{content}</td>'


class _HtmlTable:
    """A table in which each block's row stands above its members, whose classes name it."""

    def __init__(self, view: TableView) -> None:
        self.view, self.columns, self.tree = view, view.columns, Tree(view.analysis)
        self.params = sum(row.params for row in view.analysis.rows)
        # Unless the table is folded to fit, each layer has the row that it has in a terminal.
        layers = [] if view.room else report_rows(view.analysis)
        self.layers = {row.last.position: row for row in layers}
        self.most_blocks = 0

    def html(self) -> str:
        headings = "".join(self._heading(column) for column in self.columns)
        bodies = []
        tree, room = self.tree, self.view.room
        top = tree.folded(room) if room else tree.inside(tree.root)
        for title, rows in sections(top):
            colour = SECTION_COLOURS[title]
            if title:
                text = _styled(title, f"italic {colour}")
                cell = f'<td colspan="{len(self.columns)}" style="{_LEFT}">{text}</td>'
                bodies.append(f'<tr class="section">{cell}</tr>')
            for row in rows:
                numbers = count()
                bodies.append("\n".join(self._rows(row, [], numbers, colour)))
                self.most_blocks = max(self.most_blocks, next(numbers))
        body = "".join(f"<tbody>{rows}</tbody>\n" for rows in bodies)
        return f"<table><thead><tr>{headings}</tr></thead>\n{body}</table>"

    def _heading(self, column: Column) -> str:
        align = "" if column.is_number else f' style="{_LEFT}"'
        share = f'<th style="{_LEFT}">Share</th>' if self._has_bar(column) else ""
        return f"<th{align}>{column.heading}</th>{share}"

    def _has_bar(self, column: Column) -> bool:
        return column.key == "params" and self.params > 0

    def _rows(
        self, row: TreeRow, around: list[int], numbers: Iterator[int], colour: str
    ) -> Iterator[str]:
        """Yield the row and those in it. `around` numbers the blocks that hold it."""
        classes, depth = [f"in{block}" for block in around], self.view.depth
        if not row.is_folded:
            layer = self.layers.get(row.last.position, row)
            yield self._row(layer, _styled(layer.title), classes, len(around), colour)
            return
        if self.view.room:
            title, is_open = row.name, bool(row.children)
        else:
            title = row.prefix[:-1]
            is_open = not isinstance(depth, int) or row.prefix.count(".") < depth
        summary, block = f"<summary>{_styled(title)}</summary>", next(numbers)
        name = f"<details{' open' if is_open else ''}>{summary}</details>"
        yield self._row(row, name, [*classes, f"block{block}"], len(around), colour)
        for each in row.children or self.tree.inside(row):
            yield from self._rows(each, [*around, block], numbers, colour)

    def _row(
        self, row: ReportRow, name: str, classes: Iterable[str], indent: int, colour: str
    ) -> str:
        cells = [f'<td style="{_LEFT};padding-left:{8 + 16 * indent}px">{name}</td>']
        for column in self.columns[1:]:
            text = self.view.text(column, row)
            if column.key == "settings":
                cells.append(f'<td class="settings dim" style="{_LEFT}">{_styled(text)}</td>')
            elif column.is_number:
                cells.append(f"<td>{_styled(text, 'dim' if text == '0' else '')}</td>")
            else:
                cells.append(_cell(_styled(text)))
            if self._has_bar(column):
                pixels = -(-_BAR_PIXELS * row.total("params") // self.params)
                bar = f'<span class="bar {colour}" style="width:{pixels}px"></span>'
                cells.append(_cell(bar if pixels else ""))
        return f'<tr class="{" ".join(classes)}">{"".join(cells)}</tr>'
