"""What a table shows of an analysis, in every format: its title, footer, columns and rows."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from convcalc.core.checks.claims import COUNT_NOUNS
from convcalc.core.engine.analysis import Analysis, Row, Totals
from convcalc.core.layers import Sliding
from convcalc.core.layers.facts import CONVOLUTION, INPUT, POOL
from convcalc.core.layers.values import normalized
from convcalc.core.spec.network import Network
from convcalc.core.table.findings import findings_lines
from convcalc.core.table.rows import ReportRow, report_rows
from convcalc.core.table.styled import labelled
from convcalc.diagnostics import UsageError
from convcalc.wording import abbreviated, byte_size, counted, format_shape, in_full, listed, percent

FooterLine = tuple[str, str, str]
"""A label, its text, and the text's style."""
NumberFormat = Callable[[int], str]


def at_least(known: int, number: NumberFormat = in_full) -> str:
    return f"at least {number(known)}" if known else "unknown"


def convention_text(network: Network) -> str:
    return f"{network.convention} convention, {network.layout.replace('_', ' ')}"


def subtitle(network: Network) -> str:
    is_bundled = any(note.code == "bundled-spec" for note in network.document.notes)
    return convention_text(network) + (", bundled spec" if is_bundled else "")


def footer(
    analysis: Analysis, totals: Totals, shown: Container[str], number: NumberFormat = in_full
) -> Iterator[FooterLine]:
    """Yield the lines under the table. Each column in `shown` brings its total."""
    yield from _parameter_lines(analysis, totals, shown, number)
    yield "Layers", _layer_counts(analysis, totals), ""
    yield from _dropped_cells(analysis)
    if "macs" in shown or "flops" in shown:
        yield from _mac_lines(analysis, totals, number)
    if "weight_bytes" in shown or "activation_bytes" in shown or analysis.batch > 1:
        yield from _memory_lines(analysis, totals, _bytes if number is in_full else byte_size)
    for at, budget in enumerate(analysis.network.budgets):
        used = getattr(totals, budget.figure)
        count = at_least(totals.least_macs) if used is None else f"{used:,}"
        share = f" ({percent(used, budget.value)})" if budget.value and used is not None else ""
        text = f"{count} of {budget.value:,} {COUNT_NOUNS[budget.figure]}{share}"
        yield "" if at else "Budget", text, "red" if used is None or used > budget.value else ""
    yield from expect_lines(analysis)
    yield "Forward", *_forward_status(analysis)
    facts = analysis.network.document.model_facts
    if stated := [row.name for row in analysis.custom_rows]:
        rows = counted(len(stated), "row has its", "rows have their")
        source = facts.custom_figures_from
        yield "Custom", f"{rows} figures from {source}: {listed(stated, most=4)}", ""
    if facts.data_files:
        files = listed(facts.data_files, most=4)
        yield "Data", f"the figures rest on {files}, as read from disk", ""
    if facts.sizes_depend_on_values:
        yield "Input", "some sizes depend on the values, so they hold for this input alone", "amber"


def _parameter_lines(
    analysis: Analysis, totals: Totals, shown: Container[str], number: NumberFormat
) -> Iterator[FooterLine]:
    def amount(count: int, noun: str, plural: str | None = None) -> str:
        return counted(count, noun, plural).replace(in_full(count), number(count))

    facts, unused = analysis.network.document.model_facts, number(totals.unused_params)
    total = amount(totals.params, "parameter")
    if facts.counts_stored_weights:
        total = f"{amount(totals.params, 'weight')} that the file stores"
    yield "Total", total + _shares_by_family(analysis, totals), "bold"
    if analysis.network.header.incomplete:
        yield "", f"{unused} of them are in layers after the last row", ""
    elif totals.unused_params:
        which = listed(facts.unused_modules, most=4) or "them"
        yield "", f"{unused} of them are in no row, as the forward pass never uses {which}", ""
    if totals.non_trainable or "trainable" in shown or "non_trainable" in shown:
        trainable, frozen = number(totals.trainable), number(totals.non_trainable)
        yield "", f"{trainable} trainable, {frozen} non-trainable", ""
    if "weights" in shown or "biases" in shown:
        biases = amount(totals.biases, "bias", "biases")
        yield "", f"{amount(totals.weights, 'weight')}, {biases}", ""


def expect_lines(analysis: Analysis) -> Iterator[FooterLine]:
    if not (claims := len(analysis.network.claims)):
        return
    if any(error.code == "claim-mismatch" for error in analysis.errors):
        yield "Expect", "✗ not every figure is as the spec expects", "red"
    else:
        yield "Expect", f"✓ {counted(claims, 'figure is', 'figures are')} as the spec expects", ""


def _unread_cells(row: Row) -> list[int]:
    """Return how many cells at the end of each axis a convolution or a pool never reads."""
    if not isinstance(row.layer, Sliding) or max(row.layer.stride) == 1:
        return []
    # A stride longer than the kernel skips cells on purpose, and is not counted.
    return [
        max(-window.overhang(size, count), 0) if window.stride <= window.extent else 0
        for window, size, count in row.layer.by_axis(row.arriving[0])
    ]


def _dropped_cells(analysis: Analysis) -> Iterator[FooterLine]:
    rows = [row.one_frame for row in analysis.rows if row.layer.family in (CONVOLUTION, POOL)]
    drops = [(row, cells) for row in rows if any(cells := _unread_cells(row))]
    if len(drops) == 1:
        [(row, dropped)] = drops
        sizes = row.arriving[0].spatial
        read = format_shape(size - cells for size, cells in zip(sizes, dropped, strict=True))
        text = f"does not fit in {row.name}, which reads {read} of {format_shape(sizes)} cells and drops the rest"
        yield "Stride", text, ""
    elif drops:
        names = listed((row.name for row, _ in drops), most=4)
        yield "Stride", f"does not fit in {names}, which drop the last cells of their inputs", ""


def _mac_lines(analysis: Analysis, totals: Totals, number: NumberFormat) -> Iterator[FooterLine]:
    least, macs = "at least " if totals.macs is None else "", totals.least_macs
    yield "MACs", f"{least}{number(macs)} multiply-accumulates per sample", ""
    yield "", f"{least}{number(2 * macs)} FLOPs, if a multiply and an add count as two", ""
    if unknown := [row.name for row in analysis.custom_rows if row.macs is None]:
        yield "", f"those of {listed(unknown, most=4)} are unknown", ""


def _memory_lines(analysis: Analysis, totals: Totals, size: NumberFormat) -> Iterator[FooterLine]:
    header = analysis.network.header
    dtypes = dict.fromkeys(
        own or row.layer.dtype or header.dtype
        for row in analysis.rows
        for count, own in ((row.weights, None), (row.biases, row.layer.bias_dtype))
        if count
    )
    yield "Memory", f"{size(totals.weight_bytes)} of {listed(dtypes) or header.dtype} weights", ""
    if header.incomplete:
        return
    batch = f"for a batch of {analysis.batch:,}"
    yield "", f"{size(totals.peak_activation_bytes)} of activations at the peak, {batch}", ""
    yield "", f"{size(totals.total_activation_bytes)} of activations in all, {batch}", ""
    gradients = totals.trainable * analysis.value_bytes
    plain = totals.weight_bytes + gradients + totals.total_activation_bytes
    yield "Training", f"{size(plain)} for the weights, their gradients and all activations", ""
    momentum = size(plain + gradients)
    yield "", f"{momentum} with momentum, which keeps one more number per weight", ""
    yield "", f"{size(plain + 2 * gradients)} with Adam, which keeps two", ""
    yield "", "these are sums of tensor sizes; a GPU will report more", "dim"


def _bytes(count: int) -> str:
    return f"{count:,} bytes" + (f" ({byte_size(count)})" if count >= 1024 else "")


def _shares_by_family(analysis: Analysis, totals: Totals) -> str:
    parts: Counter[str] = Counter()
    for row in analysis.rows:
        parts[row.layer.family.noun] += row.params
    shares = [f"{percent(n, totals.params)} in {kind}" for kind, n in (+parts).most_common(3)]
    return ": " + ", ".join(shares) if len(shares) > 1 else ""


def _layer_counts(analysis: Analysis, totals: Totals) -> str:
    rows = analysis.rows
    text = f"{totals.weight_layers:,} with weights"
    if any(row.params and not row.is_weight_layer for row in rows):
        kinds = ["conv", "dense", *(row.layer.family.depth_noun for row in rows)]
        text = f"{totals.weight_layers:,} {listed(filter(None, dict.fromkeys(kinds)), 'or')}"
    if pools := sum(row.layer.family is POOL for row in rows):
        noun = "pools" if pools > 1 else "pool"
        text += f", or {totals.weight_layers + pools:,} counting the {noun}"
    return text


def _forward_status(analysis: Analysis) -> tuple[str, str]:
    if any(error.code == "forward-mismatch" for error in analysis.errors):
        return "✗ NumPy disagrees with the formulas", "red"
    if analysis.forward == "off":
        return "not run" + (analysis.forward_note and f": {analysis.forward_note}"), "dim"
    how = "on real values" if analysis.forward == "values" else "without computing values"
    count, stated = len(analysis.rows), len(analysis.custom_rows)
    part = f" in {count - stated:,} of {count:,} rows" if stated else ""
    return f"✓ NumPy confirmed shapes, parameters and MACs{part}, {how}", "green"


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
