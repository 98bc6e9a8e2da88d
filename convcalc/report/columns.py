"""The columns that a table can have, in every format."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from convcalc.diagnostics import UsageError
from convcalc.engine.analysis import Totals
from convcalc.layers.values import folded
from convcalc.report.rows import ReportRow
from convcalc.wording import by, listed


class Column(NamedTuple):
    key: str
    heading: str
    short_heading: str
    value: Callable[[ReportRow], int | str]
    is_number: bool = True

    def text(self, row: ReportRow) -> str:
        value = self.value(row)
        return f"{value:,}" if isinstance(value, int) else value


def _summed(key: str, heading: str, short_heading: str = "") -> Column:
    return Column(key, heading, short_heading or heading, lambda row: row.total(key))


NAME = Column("name", "Layer", "Layer", lambda row: row.title, is_number=False)
COLUMNS = {
    column.key: column
    for column in (
        Column("settings", "Settings", "Settings", lambda row: row.description, is_number=False),
        Column("shape", "Activation shape", "Shape", lambda row: row.shape_text, is_number=False),
        Column("size", "Activation size", "Size", lambda row: row.last.size),
        _summed("params", "Parameters", "Params"),
        _summed("weights", "Weights"),
        _summed("biases", "Biases"),
        _summed("trainable", "Trainable"),
        _summed("non_trainable", "Non-trainable"),
        _summed("macs", "MACs"),
        Column(
            "receptive_field",
            "Receptive field",
            "Field",
            lambda row: by(row.receptive_field or "–"),
        ),
        Column(
            "weight_bytes",
            "Weight bytes",
            "Weight B",
            lambda row: row.total("params") * row.analysis.value_bytes,
        ),
        Column(
            "activation_bytes",
            "Activation bytes",
            "Act. B",
            lambda row: row.last.size * row.analysis.value_bytes * row.analysis.batch,
        ),
    )
}
DEFAULT = ("settings", "shape", "size", "params")

_NAMES = {folded(key): (key,) for key in COLUMNS} | {
    "all": tuple(COLUMNS),
    "memory": ("weight_bytes", "activation_bytes"),
    "peakactivationbytes": ("activation_bytes",),
    "parameters": ("params",),
    "rf": ("receptive_field",),
    "type": ("settings",),
    "from": ("settings",),
    "name": (),
    "layer": (),
}


def choose_columns(wanted: str = "") -> list[Column]:
    """Extra columns join the usual ones; naming a usual one gives exactly those named."""
    keys: list[str] = []
    for name in wanted.replace(",", " ").split():
        if folded(name) not in _NAMES:
            hint = (
                "; MACs are `macs`, and FLOPs are usually twice that"
                if folded(name) == "flops"
                else ""
            )
            raise UsageError(
                f"there is no column `{name}`: choose from {listed([*COLUMNS, 'memory', 'all'], 'or', most=20)}{hint}"
            )
        keys += _NAMES[folded(name)]
    if not set(keys) & set(DEFAULT):
        keys[:0] = DEFAULT
    return [NAME, *(COLUMNS[key] for key in dict.fromkeys(keys))]


def closing_rows(columns: Sequence[Column], totals: Totals) -> list[list[str]]:
    """The parameters that no layer uses, if there are any, and then the totals."""
    rows = {"(unused)": {"params": totals.unused_params}} if totals.unused_params else {}
    rows["Total"] = totals._asdict()
    return [
        [
            name,
            *(
                f"{figures[column.key]:,}" if column.key in figures else ""
                for column in columns[1:]
            ),
        ]
        for name, figures in rows.items()
    ]
