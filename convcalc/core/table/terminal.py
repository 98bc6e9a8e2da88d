"""The table in a terminal. When it is narrow, decoration goes first, and numbers are never cut."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from convcalc.core.table.rows import ReportRow, sections
from convcalc.core.table.styled import Line, Piece, labelled, padded, paragraph, width_of, wrapped
from convcalc.core.table.view import Column, TableView, subtitle

SECTION_COLOURS = {"": "blue", "Feature extraction": "blue", "Classification": "purple"}
_EIGHTHS = " ▏▎▍▌▋▊▉"
_WIDEST_TREE_SETTINGS = 40


class _Layout(NamedTuple):
    """One way to lay the table out. The first that fits the terminal is used."""

    bar: int = 0
    """The width of the bars that show each row's share of the parameters."""
    headings: Literal["full", "stacked", "short"] = "short"
    without: tuple[str, ...] = ()
    """The columns that are left out, unless they were asked for."""
    least_settings: int | None = None
    """The width to which the settings may shrink. At 0 they are left out."""
    least_name: int | None = None
    """The width to which the names may shrink. A longer one stands above its figures."""
    gap: int = 2


_NARROWEST = (
    _Layout(without=("macs",), least_settings=0),
    _Layout(without=("macs",), least_settings=0, gap=1),
    _Layout(without=("macs",), least_settings=0, gap=1, least_name=len("Layer")),
)
_FLAT_LAYOUTS = (
    _Layout(10, "full"),
    _Layout(10, "stacked"),
    _Layout(5, "stacked"),
    _Layout(0, "stacked"),
    _Layout(),
    _Layout(least_settings=14),
    _Layout(without=("macs",), least_settings=14),
    _Layout(least_settings=24, least_name=16),
    _Layout(without=("macs",), least_settings=18, least_name=16),
    *_NARROWEST,
)
_TREE_LAYOUTS = (
    _Layout(10, "full"),
    _Layout(10, "full", ("size",)),
    _Layout(5, "short", ("size",)),
    _Layout(without=("size",), least_settings=20),
    _Layout(without=("size", "macs"), least_settings=16),
    _Layout(without=("size", "macs"), least_settings=16, least_name=12),
    *_NARROWEST,
)


def table_lines(view: TableView, width: int, unfold: str = "--depth all") -> Iterator[Line]:
    """Yield the title, the table and its footer. `unfold` is how the reader asks for every row."""
    analysis = view.analysis
    if not analysis.rows:
        return
    name, about = analysis.network.name, subtitle(analysis.network)
    if width_of(name) + 2 + width_of(about) <= width:
        yield [(name, "bold"), ("  " + about, "dim")]
    else:
        yield [(name, "bold")]
        yield from paragraph(about, width, "dim")
    parts: Sequence[tuple[str, Sequence[ReportRow]]]
    if view.room:
        from convcalc.core.table.folding import Tree, shown_rows

        top = Tree(analysis).folded(view.room)
        parts = [(title, [*shown_rows(rows)]) for title, rows in sections(top)]
        hint = f"{len(analysis.rows):,} rows, folded to fit: {unfold} shows them all"
        yield from paragraph(hint, width, "dim")
    else:
        parts = list(sections(view.rows))
    table = _FittedTable(view, [row for _, rows in parts for row in rows], width)
    rule = [("─" * table.width, "dim")]
    yield []
    yield from table.headings()
    yield rule
    for title, rows in parts:
        colour = SECTION_COLOURS[title]
        if title:
            yield [(title, f"italic {colour}")]
        for row in rows:
            yield from table.row(row, colour)
    yield rule
    if view.blank:
        yield from ([("  ".join(filter(None, row)), "bold")] for row in view.total_rows())
    else:
        yield from labelled(view.footer_lines, width)


class _FittedTable:
    """The rows' texts, in the first layout that fits a width."""

    def __init__(self, view: TableView, rows: Sequence[ReportRow], width: int) -> None:
        self.view = view
        self.texts = {
            row: {each.key: view.text(each, row) for each in view.columns} for row in rows
        }
        self.params = sum(row.params for row in view.analysis.rows)
        for row, texts in self.texts.items():
            if view.room and "settings" in texts:
                texts["settings"] = _shortened(row, _WIDEST_TREE_SETTINGS)
        needed = {
            column.key: max(width_of(texts[column.key]) for texts in self.texts.values())
            for column in view.columns
        }
        has_bar = self.params and "params" in needed and not (view.blank or view.has_formulas)
        for layout in _TREE_LAYOUTS if view.room else _FLAT_LAYOUTS:
            self._lay_out(layout if has_bar else layout._replace(bar=0), needed, width)
            if self.width <= width:
                break

    def _lay_out(self, layout: _Layout, needed: dict[str, int], width: int) -> None:
        left_out = {*layout.without} - {*self.view.named}
        if layout.least_settings == 0:
            left_out.add("settings")
        self.layout = layout
        self.columns = [column for column in self.view.columns if column.key not in left_out]
        self.widths = {
            column.key: max(needed[column.key], *map(len, self._heading(column)))
            for column in self.columns
        }
        for key, least in ("settings", layout.least_settings), ("name", layout.least_name):
            if least and self.widths.get(key, 0) > least:
                self.widths[key] = max(self.widths[key] - max(self.width - width, 0), least)

    @property
    def width(self) -> int:
        widths = [*self.widths.values(), *filter(None, [self.layout.bar])]
        return sum(widths) + self.layout.gap * (len(widths) - 1)

    def _heading(self, column: Column) -> list[str]:
        if self.layout.headings == "stacked":
            return column.heading.split()
        return [column.short_heading if self.layout.headings == "short" else column.heading]

    def _line(self, texts: dict[str, str], styles: dict[str, str], bar: Piece = ("", "")) -> Line:
        line: Line = []
        gap = " " * self.layout.gap
        for column in self.columns:
            key = column.key
            text = padded(texts.get(key, ""), self.widths[key], right=column.is_number)
            line.append((text + gap, styles.get(key, "")))
            if key == "params" and self.layout.bar:
                line.append((padded(bar[0], self.layout.bar) + gap, bar[1]))
        return line

    def headings(self) -> Iterator[Line]:
        parts = {column.key: self._heading(column) for column in self.columns}
        height = max(map(len, parts.values()))
        stacks = {key: [""] * (height - len(words)) + words for key, words in parts.items()}
        for at in range(height):
            texts = {key: words[at] for key, words in stacks.items()}
            share = "Share" if at == height - 1 else ""
            yield self._line(texts, dict.fromkeys(parts, "bold"), (share, "bold"))

    def row(self, row: ReportRow, colour: str) -> Iterator[Line]:
        texts = dict(self.texts[row])
        styles = {key: "dim" for key, text in texts.items() if text == "0" or key == "settings"}
        if width_of(texts["name"]) > self.widths["name"]:
            yield [(texts.pop("name"), "")]
        more: list[str] = []
        if (room := self.widths.get("settings", 0)) and self.view.room:
            texts["settings"] = _shortened(row, room)
        elif room:
            first, *more = wrapped(texts["settings"], room)
            # A word too long for the column goes below, where it pushes no figure aside.
            if width_of(first) > room:
                first, more = "", [first, *more]
            texts["settings"] = first
        # An open block has no bar, so that the bars add up to the whole.
        bar = "" if row.children else self._bar(row.total("params"))
        yield self._line(texts, styles, (bar, colour))
        yield from (self._line({"settings": part}, styles) for part in more)
        # With no column for the settings, a question sheet still needs them all.
        if "settings" in texts and not room:
            below = texts["settings"] if self.view.blank else row.reads
            yield from paragraph(below, self.width, "dim", indent=2)

    def _bar(self, params: int) -> str:
        if not (params and self.layout.bar):
            return ""
        whole, part = divmod(max((16 * self.layout.bar * params // self.params + 1) // 2, 1), 8)
        return "█" * whole + _EIGHTHS[part].strip()


def _shortened(row: ReportRow, width: int) -> str:
    """Return as much of the row's description as fits one line, and always what the row is."""
    text = row.settings.replace(" like ", ", like ")
    if width_of(row.description) <= width:
        return row.description
    while width_of(text) > width and ", " in text:
        text = text.removesuffix(" …").rpartition(", ")[0] + " …"
    if width_of(text) <= width:
        return text
    # The end of a class's name says most, as in SegformerOverlapPatchEmbeddings.
    while width_of(text) >= width:
        text = text[1:]
    return "…" + re.sub("^[a-z]+(?=[A-Z])", "", text)
