"""What a table shows of an analysis, in every format: its columns, its rows and its footer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from convcalc.core.engine.analysis import Analysis, Totals
from convcalc.core.layers.facts import INPUT
from convcalc.core.layers.values import normalized
from convcalc.core.table.findings import findings_lines
from convcalc.core.table.footer import FooterLine, at_least, footer
from convcalc.core.table.rows import ReportRow, report_rows
from convcalc.core.table.styled import labelled
from convcalc.diagnostics import UsageError
from convcalc.wording import abbreviated, byte_size, format_shape, in_full, listed

Value = int | str | tuple[float, ...] | None
Depth = int | Literal["all"] | None

_SCREEN_LINES = 60
_SCREEN_WIDTH = 120
# The title, the headings, the two sections' titles and the rules.
_FRAME_LINES = 7
_FOLDED_ROWS = range(24, 41)
_PER_MAC = {"macs": 1, "flops": 2}


class Column(NamedTuple):
    key: str
    heading: str
    short_heading: str
    is_number: bool = True


_NAME = Column("name", "Layer", "Layer", is_number=False)
COLUMNS = {
    column.key: column
    for column in (
        Column("settings", "Settings", "Settings", is_number=False),
        Column("shape", "Activation shape", "Shape", is_number=False),
        Column("size", "Activation size", "Size"),
        Column("params", "Parameters", "Params"),
        Column("weights", "Weights", "Weights"),
        Column("biases", "Biases", "Biases"),
        Column("trainable", "Trainable", "Trainable"),
        Column("non_trainable", "Non-trainable", "Non-trainable"),
        Column("macs", "MACs", "MACs"),
        Column("flops", "FLOPs (2×MACs)", "2×MACs"),
        Column("receptive_field", "Receptive field", "Field"),
        Column("jump", "Jump", "Jump"),
        Column("weight_bytes", "Weight bytes", "Weight B"),
        Column("activation_bytes", "Activation bytes", "Act. B"),
    )
}
_DEFAULT = ("settings", "shape", "size", "params")

_SPELLINGS = {normalized(key): (key,) for key in COLUMNS} | {
    "all": tuple(COLUMNS),
    "memory": ("weight_bytes", "activation_bytes"),
    "peakactivationbytes": ("activation_bytes",),
    "parameters": ("params",),
    "totalactivationbytes": ("activation_bytes",),
    "rf": ("receptive_field",),
    "type": ("settings",),
    "from": ("settings",),
    "name": (),
    "layer": (),
}


def named_columns(wanted: str | Sequence[str]) -> list[str]:
    """Return the keys of the columns that `--columns` names."""
    keys: list[str] = []
    for name in (wanted if isinstance(wanted, str) else ",".join(wanted)).replace(",", " ").split():
        if normalized(name) not in _SPELLINGS:
            known = listed([*COLUMNS, "memory", "all"], "or", most=20)
            raise UsageError(f"there is no column `{name}`: choose from {known}")
        keys += _SPELLINGS[normalized(name)]
    return keys


@dataclass
class TableView:
    """An analysis with the options of `table`."""

    analysis: Analysis
    named: Sequence[str] = ()
    """The keys of the columns that were asked for."""
    depth: Depth = None
    human: bool = False
    on_screen: bool = False
    """Whether it is for a terminal or a notebook, where a model has MACs and a large table folds."""
    blank: bool = False
    """Whether it is a question sheet, which gives the inputs and every setting, and no more."""
    has_formulas: ClassVar[bool] = False

    @cached_property
    def columns(self) -> list[Column]:
        """Extra columns join the default ones; naming a default one gives exactly those named."""
        keys = list(self.named)
        if not set(keys) & set(_DEFAULT):
            is_model = self.on_screen and self.analysis.network.document.model
            macs = ["macs"] if is_model and not self.blank and "macs" not in keys else []
            keys = [*_DEFAULT, *macs, *keys]
        if self.blank:
            keys.insert(0, "settings")
        return [_NAME, *(COLUMNS[key] for key in dict.fromkeys(keys))]

    @cached_property
    def rows(self) -> list[ReportRow]:
        return report_rows(self.analysis, None if self.depth == "all" else self.depth)

    @cached_property
    def room(self) -> int | None:
        """How many rows the table is folded to, or None if it is not folded to fit a screen."""
        below = len([*labelled(self.footer_lines, _SCREEN_WIDTH)])
        room = _SCREEN_LINES - _FRAME_LINES - below
        if self.depth is not None or self.blank or len(self.analysis.rows) <= room:
            return None
        findings = len([*findings_lines(self.analysis.diagnostics, _SCREEN_WIDTH)])
        # Three lines go to the hint, a second line of headings and the gap before the findings.
        return min(max(room - 3 - findings, _FOLDED_ROWS[0]), _FOLDED_ROWS[-1])

    @property
    def number(self) -> Callable[[int], str]:
        return abbreviated if self.human and not self.has_formulas else in_full

    def value(self, column: Column, row: ReportRow) -> Value:
        if column is _NAME:
            return row.branch + row.title
        if column.key == "settings":
            settings = row.described(in_full=True) if self.blank else row.settings
            return f"{settings} {row.reads}".strip()
        if self.blank and row.last.layer.family is not INPUT:
            return ""
        return row.shape_text if column.key == "shape" else row.figure(column.key)

    def text(self, column: Column, row: ReportRow) -> str:
        """Return a cell as it is written for people."""
        value = self.value(column, row)
        if isinstance(value, int):
            return self._figure(column.key, value)
        if isinstance(value, tuple):
            return format_shape(f"{n:.3g}" if isinstance(n, float) else n for n in value)
        if value is None and column.key in _PER_MAC:
            return at_least(_PER_MAC[column.key] * row.total("least_macs"), self.number)
        return "–" if value is None else value

    def _figure(self, key: str, count: int) -> str:
        is_rounded_size = self.number is abbreviated and key.endswith("_bytes")
        return byte_size(count) if is_rounded_size else self.number(count)

    def total_rows(self) -> list[list[str]]:
        """Return a row for the parameters that no layer holds, if there are any, and the Total."""
        if not (totals := self.analysis.totals):
            return []
        figures = totals._asdict().items()
        sums = {key: self._figure(key, figure) for key, figure in figures if figure is not None}
        for key, factor in _PER_MAC.items():
            count = factor * totals.least_macs
            sums[key] = at_least(count, self.number) if totals.macs is None else self.number(count)
        rows = {"(unused)": {"params": sums["unused_params"]}} if totals.unused_params else {}
        rows["Total"] = {} if self.blank else sums
        keys = [column.key for column in self.columns[1:]]
        return [[name, *(texts.get(key, "") for key in keys)] for name, texts in rows.items()]

    @cached_property
    def footer_lines(self) -> list[FooterLine]:
        return list(self.footer(totals)) if (totals := self.analysis.totals) else []

    def footer(self, totals: Totals) -> Iterator[FooterLine]:
        return footer(self.analysis, totals, {column.key for column in self.columns}, self.number)
