"""What changed between two networks or two folders, for a terminal, a pull request and JSON."""

import html
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from convcalc.core.engine.analysis import Totals
from convcalc.core.layers import KeyTag
from convcalc.core.table.grid import Grid, escape_markdown
from convcalc.core.table.rows import describe, shape_text
from convcalc.core.table.styled import Line, paragraph
from convcalc.diff.changes import DiffLayer, LayerChange
from convcalc.diff.comparison import EXCEPTIONS, Comparison
from convcalc.diff.pairs import SpecChange
from convcalc.wording import counted, listed, percent, printable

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
# Only some layers' rules compare these keys.
_COMPARED_APART = {"dtype", "bias_dtype", "weights", "eps", "count_include_pad", "dropout"}
_LAYER_HEADINGS = ("Layer", "Settings", "Shape", "Parameters", "MACs")
_TOTAL_HEADINGS = ("Total", "Before", "After", "Change")


def _verdict(comparison: Comparison) -> list[str]:
    if names := [EXCEPTIONS[each] for each in comparison.exceptions]:
        return [f"The two are the same network, apart from {listed(names)}."]
    return ["The two are the same network."] if comparison.is_same else comparison.notes


def _settings(step: DiffLayer) -> str:
    layer = step.site.layer
    inner = layer.frame_layer
    width = getattr(inner, "filters", None) or getattr(inner, "units", None)
    about = describe(layer.copy_with(activation=None))
    return str(about._replace(kind=f"{about.kind} {width}") if width else about)


def _differing_keys(before: DiffLayer, after: DiffLayer) -> list[str]:
    """Return the keys that differ, for two layers whose usual settings read alike."""
    old, new = (each.site.layer.frame_layer for each in (before, after))
    unsaid = old.internal | old.keys_tagged(KeyTag.UNCOMPARED) - _COMPARED_APART
    differing = (key for key, value in vars(old).items() if value != getattr(new, key, value))
    return [key for key in differing if key not in unsaid]


def _signed(change: int) -> str:
    return f"{change:+,}" if change else ""


def _layer_row(change: LayerChange) -> list[str]:
    kind, before, after = change
    sides = [each for each in (before, after) if each]

    def difference(figure: str) -> str:
        old, new = (getattr(each.site, figure) if each else 0 for each in (before, after))
        return _signed(new - old)

    def settings(each: DiffLayer) -> str:
        if kind != "rewired":
            return _settings(each)
        reads = ", ".join(read.source.site.row.name for read in each.inputs)
        row, owner = each.site.row, each.site.owner
        shares = f", with the weights of {owner.name}" if owner is not row else ""
        return f"{_settings(each)} reading {reads}{shares}"

    texts = [settings(each) for each in sides]
    shapes = [shape_text(each.site.row.shape, each.site.network.convention) for each in sides]
    if before and after and kind != "resized" and texts[0] == texts[1]:
        keys = _differing_keys(before, after) if kind == "changed" else []
        texts = [texts[0] + (f", with other {listed(keys)}" if keys else ", in another order")]
    names = [each.site.row.name for each in sides]
    arrows = (" → ".join(dict.fromkeys(each)) for each in (names, texts, shapes))
    return [*arrows, difference("params"), difference("macs")]


def _figure_text(totals: Totals, figure: str) -> str:
    value = getattr(totals, figure)
    return f"at least {totals.least_macs:,}" if value is None else f"{value:,}"


def _change_text(old: int | None, new: int | None) -> str:
    if old is None or new is None:
        return "unknown"
    share = f" ({percent(abs(new - old), old)})" if old and new != old else ""
    return (_signed(new - old) or "0") + share


def _total_rows(comparison: Comparison) -> Iterator[list[str]]:
    both = [each.totals for each in comparison.analyses if each.totals]
    for figure, heading in _FIGURES.items():
        if figure != "trainable" or any(totals.non_trainable for totals in both):
            change = _change_text(*(getattr(totals, figure) for totals in both))
            yield [heading, *(_figure_text(totals, figure) for totals in both), change]


def _grid(headings: Sequence[str], rows: Iterable[list[str]], numbers_from: int) -> Grid:
    return Grid(headings, [at >= numbers_from for at in range(len(headings))], list(rows))


def _without_rules(grid: Grid) -> list[str]:
    heading, _, *rows, _ = grid.lines()
    return ["".join(text for text, _ in line).rstrip() for line in (heading, *rows)]


def _changes_markdown(comparison: Comparison) -> str:
    parts = [f"{escape_markdown(note)}\n" for note in _verdict(comparison)]
    parts.append(_grid(_TOTAL_HEADINGS, _total_rows(comparison), 1).markdown())
    if rows := [[change.kind, *_layer_row(change)] for change in comparison.changes]:
        parts.append(_grid(["Change", *_LAYER_HEADINGS], rows, 4).markdown())
    return "\n".join(parts)


def _layer_json(layer: DiffLayer) -> dict[str, Any]:
    site, row = layer.site, layer.site.row
    about = {"name": row.name, "settings": _settings(layer), "shape": row.shape}
    return {**about, "params": site.params, "macs": None if row.macs is None else site.macs}


def _changes_json(comparison: Comparison | None) -> dict[str, Any]:
    if comparison is None:
        return {"changes": [], "notes": [], "exceptions": []}
    changes = [
        {"change": kind, "before": old and _layer_json(old), "after": new and _layer_json(new)}
        for kind, old, new in comparison.changes
    ]
    return {"changes": changes, "notes": comparison.notes, "exceptions": comparison.exceptions}


def _totals_json(before: Totals | None, after: Totals | None) -> dict[str, Any]:
    def both(figure: str) -> dict[str, int | None]:
        old, new = getattr(before, figure, None), getattr(after, figure, None)
        change = None if old is None or new is None else new - old
        return {"before": old, "after": new, "change": change}

    return {figure: both(figure) for figure in _FIGURES}


class PairReport(NamedTuple):
    comparison: Comparison

    def title(self) -> str:
        return " → ".join(analysis.network.name for analysis in self.comparison.analyses)

    def to_lines(self, width: int, title: str = "") -> Iterator[Line]:
        yield from [[(title or self.title(), "bold")], []]
        for note in _verdict(self.comparison):
            yield from [[(note, "green" if self.comparison.is_same else "amber")], []]
        if self.comparison.changes:
            cells = [_layer_row(change) for change in self.comparison.changes]
            heading, *texts = _without_rules(_grid(_LAYER_HEADINGS, cells, 3))
            fits = len(heading) + 2 <= width
            if fits:
                yield [(f"  {heading}", "bold")]
            for change, text, row in zip(self.comparison.changes, texts, cells, strict=True):
                name, settings, shape, params, macs = row
                mark, style = _MARKS[change.kind]
                if fits:
                    yield [(f"{mark} ", style), (text, "dim" if style == "dim" else "")]
                    continue
                figures = [shape, params and f"{params} parameters", macs and f"{macs} MACs"]
                yield [(f"{mark} {name}", style)]
                for each in settings, ", ".join(filter(None, figures)):
                    yield from paragraph(each, width, indent=4)
            yield []
        heading, *texts = _without_rules(_grid(_TOTAL_HEADINGS, _total_rows(self.comparison), 1))
        yield [(heading, "bold")]
        yield from ([(text, "")] for text in texts)

    def to_markdown(self) -> str:
        return f"### {escape_markdown(self.title())}\n\n{_changes_markdown(self.comparison)}"

    def to_json(self) -> dict[str, Any]:
        totals = _totals_json(*(each.totals for each in self.comparison.analyses))
        return {"same": self.comparison.is_same, **_changes_json(self.comparison), "totals": totals}


_HEADINGS = ("Spec", "Is", "Parameters", "Change", "MACs", "Change")
_STYLES = {"added": "green", "mended": "green", "same": "green", "changed": "amber"}
# GitHub refuses a comment of more than 65,536 characters.
_ROOM = 60_000


def _spec_row(spec: SpecChange) -> list[str]:
    cells: list[str] = [printable(spec.path), spec.status]
    for figure in "params", "macs":
        old, new = (getattr(each, figure) if each else 0 for each in (spec.before, spec.after))
        is_known = spec.status in ("changed", "added") or (spec.before and not spec.errors)
        cells.append(_figure_text(spec.after, figure) if spec.after else "")
        cells.append(_change_text(old, new) if is_known else "")
    return cells


def _within(room: int, texts: Iterable[str]) -> list[str]:
    """Return the texts that fit in `room` characters, skipping any that is too long."""
    kept = []
    for text in texts:
        if len(text) <= room:
            kept.append(text)
            room -= len(text)
    return kept


def _details(spec: SpecChange) -> str:
    if spec.comparison:
        body = _changes_markdown(spec.comparison)
    else:
        body = "".join(f"- {escape_markdown(error.message)}\n" for error in spec.errors)
    start = "<details open>" if spec.errors else "<details>"
    name = html.escape(printable(spec.path))
    return f"\n{start}<summary><code>{name}</code></summary>\n\n{body}\n</details>\n"


class FoldersReport(NamedTuple):
    specs: Sequence[SpecChange]

    def _summary(self) -> str:
        counts = Counter(spec.status for spec in self.specs)
        same = counts.pop("same", 0)
        if not counts:
            return f"No network changed in {counted(same, 'spec')}."
        tally = [f"{count:,} {status}" for status, count in sorted(counts.items())]
        return f"{counted(len(self.specs), 'spec')}: {', '.join(tally)}, {same:,} the same."

    def _differing(self) -> list[SpecChange]:
        """Return the specs to report, with the broken ones first in case the report is cut short."""
        found = (spec for spec in self.specs if spec.status != "same" or spec.comparison)
        return sorted(found, key=lambda spec: spec.status != "broken")

    def to_lines(self, width: int) -> Iterator[Line]:
        if differing := self._differing():
            for spec in differing:
                if spec.comparison:
                    yield from PairReport(spec.comparison).to_lines(width, printable(spec.path))
                    yield []
            heading, *texts = _without_rules(_grid(_HEADINGS, map(_spec_row, differing), 2))
            yield [(heading, "bold")]
            for spec, text in zip(differing, texts, strict=True):
                yield [(text, _STYLES.get(spec.status, "red"))]
            yield []
        yield [(self._summary(), "" if differing else "green")]

    def to_markdown(self) -> str:
        text = f"### Networks\n\n{self._summary()}\n"
        if not (differing := self._differing()):
            return text
        table = _grid(_HEADINGS, map(_spec_row, differing), 2).markdown().splitlines(keepends=True)
        shown = "".join(_within(_ROOM * 2 // 3, table))
        explained = [spec for spec in differing if spec.comparison or spec.errors]
        details = _within(_ROOM - len(shown), map(_details, explained))
        is_whole = len(details) == len(explained) and shown == "".join(table)
        rest = (
            "\nThe rest does not fit in one comment; `convcalc diff` in a terminal lists it all.\n"
        )
        return f"{text}\n{shown}{''.join(details)}{'' if is_whole else rest}"

    def to_json(self) -> dict[str, Any]:
        items = []
        for spec in self.specs:
            changes, totals = _changes_json(spec.comparison), _totals_json(spec.before, spec.after)
            items.append({"path": spec.path, "change": spec.status, **changes, "totals": totals})
        return {"same": all(spec.status == "same" for spec in self.specs), "specs": items}
