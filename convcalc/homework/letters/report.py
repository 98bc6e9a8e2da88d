"""The table's footer and JSON for a network whose sizes are letters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from convcalc.core.engine.analysis import Totals
from convcalc.core.table.documents import table_json
from convcalc.core.table.footer import FooterLine, expect_lines
from convcalc.core.table.view import TableView
from convcalc.homework.letters.formulas import Formula, LetterAnalysis, format_assignment
from convcalc.wording import counted


@dataclass(kw_only=True)
class FormulaView(TableView):
    lettered: LetterAnalysis
    has_formulas = True

    def footer(self, totals: Totals) -> Iterator[FooterLine]:
        """Yield the lines that hold for any numbers, which shares and memory do not."""
        yield "Total", f"{totals.params:,} parameters", "bold"
        if totals.macs and {"macs", "flops"} & {column.key for column in self.columns}:
            yield "MACs", f"{totals.macs:,}", ""
            yield "FLOPs", f"{2 * totals.macs:,} (2 × MACs)", ""
        if unfit := self.lettered.unfit:
            example = format_assignment(unfit[0])
            yield "Fits", f"only some numbers: the network cannot be built for {example}", "amber"
        yield from expect_lines(self.analysis)
        if confirmed := self.lettered.confirmed:
            example = format_assignment(min(confirmed, key=lambda numbers: sum(numbers.values())))
            sets = f"{counted(len(confirmed), 'set')} of numbers, such as {example}"
            yield "Forward", f"✓ NumPy confirmed the formulas on {sets}", "green"
        else:
            reason = self.analysis.forward_note
            yield "Forward", f"not run: {reason}" if reason else "not run", "dim"


def formulas_json(view: TableView) -> Any:
    """Return the table's JSON with each formula as text that SymPy parses."""
    data = table_json(view)
    if data["totals"]:  # which layer is the peak depends on the numbers
        data["totals"]["peak_activation_bytes"] = None
    return _as_text(data)


def _as_text(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _as_text(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_as_text, data))
    return data.for_sympy if isinstance(data, Formula) else data
