"""The table as a document: JSON and CSV for programs, Markdown and LaTeX for reports."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from convcalc.core.engine.analysis import Totals
from convcalc.core.layers.facts import INPUT
from convcalc.core.table.grid import Cell, Grid, escape_latex, escape_markdown, latex_math
from convcalc.core.table.rows import ReportRow
from convcalc.core.table.view import Column, TableView, subtitle
from convcalc.diagnostics import Diagnostic, Span

VERSION = 1
_ROW_FIGURES = ("shape", "size", "params", "biases", "trainable", "macs", "receptive_field", "jump")


def dumps(data: Mapping[str, Any]) -> str:
    """Return JSON with one key or one row on each line, which is easy to read and to diff."""

    def value(item: Any) -> str:
        if isinstance(item, list) and item and isinstance(item[0], dict):
            return "[\n    " + ",\n    ".join(map(json.dumps, item)) + "\n  ]"
        return json.dumps(item)

    lines = (f"  {json.dumps(key)}: {value(item)}" for key, item in data.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _place(span: Span | None) -> dict[str, Any]:
    if span is None:
        return {"file": None, "line": None, "column": None}
    return {"file": span.source.name, "line": span.line or None, "column": span.column or None}


def _diagnostic_json(found: Diagnostic) -> dict[str, Any]:
    about = {"severity": found.severity, "code": found.code, "layer": found.layer}
    fixes = [_filled(message=fix.message, set=fix.set) for fix in found.fixes]
    extras = _filled(slip=found.slip, notes=found.notes, uses=[*map(_place, found.uses)])
    return {**about, **_place(found.span), "message": found.message, "fixes": fixes, **extras}


def _filled(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value}


def diagnostics_json(diagnostics: Iterable[Diagnostic]) -> list[dict[str, Any]]:
    return list(map(_diagnostic_json, diagnostics))


def _row_json(row: ReportRow, *, blank: bool) -> dict[str, Any]:
    kind = "block" if row.is_folded else row.last.node.type
    about = {"name": row.name, "type": kind, "from": row.sources}
    figures = {figure: row.figure(figure) for figure in _ROW_FIGURES}
    if not blank:
        return about | figures
    given = figures if row.last.layer.family is INPUT else dict.fromkeys(figures)
    return {**about, "settings": row.described(in_full=True), **given}


def totals_json(totals: Totals, *, incomplete: bool) -> dict[str, Any]:
    figures = totals._asdict()
    if totals.macs is not None:
        del figures["least_macs"]
    if incomplete:
        figures.update(peak_activation_bytes=None, total_activation_bytes=None)
    return figures


def table_json(view: TableView) -> dict[str, Any]:
    analysis, rows = view.analysis, view.rows
    network, totals = analysis.network, None if view.blank else analysis.totals
    names = {member.position: row.name for row in rows for member in row.members}
    layers = [_row_json(row, blank=view.blank) for row in rows]
    if view.blank and analysis.totals:
        empty = dict.fromkeys(layers[0]) | {"type": "total", "from": [], "settings": ""}
        given = {"(unused)": analysis.totals.unused_params}
        layers += [empty | {"name": n, "params": given.get(n)} for n, *_ in view.total_rows()]
    return {
        "version": VERSION,
        "name": network.name,
        "convention": network.convention,
        "layout": network.layout,
        "forward": analysis.forward,
        "layers": layers,
        "outputs": [names.get(at, network.nodes[at].name) for at in network.outputs],
        "totals": totals and totals_json(totals, incomplete=network.header.incomplete),
    }


def unreadable_table_json() -> dict[str, Any]:
    """Return the keys of `table_json`, for a source that gives no network."""
    about = {"version": VERSION, "name": None, "convention": None, "layout": None}
    return {**about, "forward": "off", "layers": [], "outputs": [], "totals": None}


def table_csv(view: TableView) -> str:
    """Return a line for each row, with plain numbers. Only a question sheet has a Total."""

    def cell(column: Column, row: ReportRow) -> Cell:
        value = row.name if column.key == "name" else view.value(column, row)
        if isinstance(value, tuple):
            return "x".join(map(str, value))
        return "" if value is None else value

    rows = [[cell(column, row) for column in view.columns] for row in view.rows]
    totals = view.total_rows() if view.blank else []
    return Grid([column.key for column in view.columns], (), [*rows, *totals]).csv()


def _grid(view: TableView) -> Grid:
    columns = view.columns
    cells = [[view.text(column, row) for column in columns] for row in view.rows]
    return Grid([each.heading for each in columns], [each.is_number for each in columns], cells)


def table_markdown(view: TableView) -> str:
    network = view.analysis.network
    title = f"**{escape_markdown(network.name.strip())}** ({subtitle(network)})\n\n"
    return title + _grid(view).markdown(view.total_rows())


def table_latex(view: TableView) -> str:
    def escape(text: str) -> str:
        is_formula = re.search("[A-Z]", text) and not re.search("[a-z]{3}|[=←]", text)
        return latex_math(text) if view.has_formulas and is_formula else escape_latex(text)

    network = view.analysis.network
    title = f"% {escape_latex(network.name)} ({subtitle(network)})\n"
    return title + _grid(view).latex(view.total_rows(), escape)
