"""What changed between two networks, for a terminal, a pull request and JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from convcalc.diff.comparison import Change, Comparison
from convcalc.diff.operations import Operation
from convcalc.report import markdown
from convcalc.report.rows import shape_text
from convcalc.report.settings import describe
from convcalc.report.styled import Line, padded, width_of, wrapped
from convcalc.wording import percent

_FIGURES = {
    "params": "Parameters",
    "trainable": "Trainable",
    "macs": "MACs",
    "weight_bytes": "Weight bytes",
    "peak_activation_bytes": "Peak activation bytes",
}
_MARKS = {
    "added": ("+", "green"),
    "removed": ("-", "red"),
    "changed": ("~", "amber"),
    "rewired": ("~", "amber"),
    "resized": (" ", "dim"),
}
_LAYER_HEADINGS = ("Layer", "Settings", "Shape", "Parameters", "MACs")
_TOTAL_HEADINGS = ("Total", "Before", "After", "Change")


def _verdict(comparison: Comparison) -> str:
    """What there is to say when no layer is listed."""
    if comparison.is_same:
        return "The two are the same network."
    return "The layers match, but not the outputs or the unused parameters."


def _settings(operation: Operation) -> str:
    layer = operation.layer
    width = getattr(layer, "filters", None) or getattr(layer, "units", None)
    about = describe(layer.but(activation=None))
    return str(about._replace(kind=f"{about.kind} {width}") if width else about)


def _arrow(texts: Sequence[str]) -> str:
    return " → ".join(dict.fromkeys(texts))


def _signed(change: int) -> str:
    return f"{change:+,}" if change else ""


def _layer_cells(comparison: Comparison, change: Change) -> list[str]:
    sides = [
        (each, analysis)
        for each, analysis in zip(change[1:], comparison.analyses, strict=True)
        if each
    ]

    def difference(figure: str) -> str:
        return _signed(getattr(change.after, figure, 0) - getattr(change.before, figure, 0))

    def settings(each: Operation) -> str:
        reads = f" reading {', '.join(source.row.name for source in each.inputs)}"
        return _settings(each) + reads * (change.kind == "rewired")

    return [
        _arrow([each.row.name for each, _ in sides]),
        _arrow([settings(each) for each, _ in sides]),
        _arrow(
            [shape_text(each.row.shape, analysis.network.convention) for each, analysis in sides]
        ),
        difference("params"),
        difference("macs"),
    ]


def _total_cells(comparison: Comparison) -> Iterator[list[str]]:
    for figure, heading in _FIGURES.items():
        old, new = (getattr(totals, figure) for totals in comparison.totals)
        if figure != "trainable" or any(totals.non_trainable for totals in comparison.totals):
            share = f" ({percent(abs(new - old), old)})" if old and new != old else ""
            yield [heading, f"{old:,}", f"{new:,}", (_signed(new - old) or "0") + share]


def _title(comparison: Comparison) -> str:
    return " → ".join(analysis.network.name for analysis in comparison.analyses)


def _columns(rows: Sequence[Sequence[str]], numbers_from: int) -> list[str]:
    widths = [max(map(width_of, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            padded(text, width, right=at >= numbers_from)
            for at, (text, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]


def diff_lines(comparison: Comparison, width: int) -> Iterator[Line]:
    yield from [[(_title(comparison), "bold")], []]
    if not comparison.changes:
        yield from [[(_verdict(comparison), "green" if comparison.is_same else "amber")], []]
    else:
        cells = [_layer_cells(comparison, change) for change in comparison.changes]
        heading, *texts = _columns([_LAYER_HEADINGS, *cells], 3)
        fits = len(heading) + 2 <= width
        yield from [[(f"  {heading}", "bold")]] * fits
        for change, text, (name, settings, shape, params, macs) in zip(
            comparison.changes, texts, cells, strict=True
        ):
            mark, style = _MARKS[change.kind]
            if fits:
                yield [(f"{mark} ", style), (text, "dim" * (style == "dim"))]
                continue
            figures = ", ".join(
                filter(None, [shape, params and f"{params} parameters", macs and f"{macs} MACs"])
            )
            yield [(f"{mark} {name}", style)]
            yield from (
                [(f"    {part}", "")]
                for each in (settings, figures)
                for part in wrapped(each, width - 4)
            )
        yield []
    heading, *texts = _columns([_TOTAL_HEADINGS, *_total_cells(comparison)], 1)
    yield [(heading, "bold")]
    yield from ([(text, "")] for text in texts)


def diff_markdown(comparison: Comparison) -> str:
    parts = [f"### {markdown.escape(_title(comparison))}\n"]
    parts += [] if comparison.changes else [f"{_verdict(comparison)}\n"]
    parts.append(
        markdown.grid(
            _TOTAL_HEADINGS,
            [False, True, True, True],
            ([*map(markdown.escape, row)] for row in _total_cells(comparison)),
        )
    )
    if comparison.changes:
        rows = (
            [change.kind, *map(markdown.escape, _layer_cells(comparison, change))]
            for change in comparison.changes
        )
        parts.append(markdown.grid(["Change", *_LAYER_HEADINGS], [False] * 4 + [True] * 2, rows))
    return "\n".join(parts)


def diff_json(comparison: Comparison) -> dict[str, Any]:
    def layer(each: Operation | None) -> dict[str, Any] | None:
        if each is None:
            return None
        return {
            "name": each.row.name,
            "settings": _settings(each),
            "shape": each.row.shape,
            "params": each.params,
            "macs": each.macs,
        }

    old, new = (totals._asdict() for totals in comparison.totals)
    return {
        "same": comparison.is_same,
        "changes": [
            {"change": kind, "before": layer(before), "after": layer(after)}
            for kind, before, after in comparison.changes
        ],
        "totals": {
            figure: {
                "before": old[figure],
                "after": new[figure],
                "change": new[figure] - old[figure],
            }
            for figure in _FIGURES
        },
    }
