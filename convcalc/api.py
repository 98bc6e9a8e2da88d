"""The library's public face. Nothing here prints; `summary` is in interactive.py."""

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from convcalc.core.checks import run_checks
from convcalc.core.checks.confirmation import DEFAULT_MAX_MEMORY, ForwardMode, Progress
from convcalc.core.engine.analysis import Analysis
from convcalc.core.spec.network import Network
from convcalc.diagnostics import SpecError, UsageError
from convcalc.sources import Overrides, read_object
from convcalc.wording import printable

if TYPE_CHECKING:
    from convcalc.core.table.styled import Line
    from convcalc.core.table.view import Depth, TableView

_PROSE_WIDTH = 100
# Our totals, by torchinfo's names for them.
_TOTALS = {"total_params": "params", "trainable_params": "trainable", "total_mult_adds": "macs"}


def load(
    source: Any,
    *,
    input: Any = None,
    set: Mapping[str, Any] | None = None,
    args: Mapping[str, Any] | None = None,
) -> Network:
    """Read a live PyTorch or Keras model, any SOURCE that the commands take, or a spec as a mapping.

    `input`, `set` and `args` are the options `--input`, `--set` and `--arg`. Raises SpecError when
    the source gives no network, and UsageError for a missing file or package. Mistakes in single
    layers do not raise: `analyze` reports them, with the rows that could be computed.
    """
    settings = [*(set or {}).items()]
    return read_object(source, Overrides(input, settings, args or {}, may_guess_input=True))


def analyze(
    network: Any,
    *,
    forward: ForwardMode = "auto",
    batch: int = 1,
    max_memory: int = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
) -> "Summary":
    """Return every figure of `network`, and every finding, with causes and tried fixes.

    `network` is what `load` gave, or anything that `load` takes.
    """
    network = network if isinstance(network, Network) else load(network)
    analysis = run_checks(network, forward, batch, max_memory, progress)
    if any("claim" in found.facts for found in analysis.diagnostics):
        from convcalc.homework.mark.verdicts import with_slips

        analysis.diagnostics = with_slips(analysis, analysis.diagnostics)
    if analysis.is_broken:
        from convcalc.solver.fixes import diagnose

        diagnose(analysis)
    summary = Summary.__new__(Summary)
    vars(summary).update(vars(analysis))  # with the figures that it has cached
    return summary


@dataclass(repr=False)
class Summary(Analysis):
    """An analysis that prints as its table. `columns`, `depth` and `human` are `table`'s options."""

    columns: str | Sequence[str] = ""
    depth: "Depth" = None
    human: bool = False

    def lines(self, width: int) -> "list[Line]":
        """Return the table and then the diagnostics, with their styles."""
        from convcalc.core.table.findings import findings_lines, fix_keywords
        from convcalc.core.table.terminal import table_lines

        table = list(table_lines(self._view(on_screen=True), width, 'depth="all"'))
        gap: list[Line] = [[]] if table and self.diagnostics else []
        return [*table, *gap, *findings_lines(self.diagnostics, width, fix_keywords)]

    def __repr__(self) -> str:
        from convcalc.core.table.styled import UNLIMITED

        return _plain(self.lines(UNLIMITED))

    def to_html(self) -> str:
        from convcalc.core.table.html import table_html

        return table_html(self._view(on_screen=True))

    _repr_html_ = to_html

    def to_dict(self) -> dict[str, Any]:
        """Return what `table --json` prints."""
        from convcalc.core.table.documents import diagnostics_json, table_json

        found = diagnostics_json(each for each in self.diagnostics if each.code != "bundled-spec")
        return dict(json.loads(json.dumps({**table_json(self._view()), "diagnostics": found})))

    def to_csv(self) -> str:
        from convcalc.core.table.documents import table_csv

        return table_csv(self._view())

    def to_markdown(self) -> str:
        from convcalc.core.table.documents import table_markdown

        return table_markdown(self._view())

    def to_latex(self) -> str:
        from convcalc.core.table.documents import table_latex

        return table_latex(self._view())

    def explain(self, layer: str | None = None) -> "PlainText":
        """Return the arithmetic, as `convcalc explain` shows it."""
        from convcalc.homework.explain.report import Explanation

        return PlainText(_plain(Explanation(self, layer).to_lines(_PROSE_WIDTH)))

    def draw(
        self, file: str | os.PathLike[str] | None = None, *, bars: bool = True
    ) -> "Picture | None":
        """Write a .svg, .png, .pdf or .mmd file, or without one return a picture for a notebook."""
        from convcalc import output
        from convcalc.draw import render

        if self.is_broken:
            raise SpecError(*self.errors)
        depth = sys.maxsize if self.depth == "all" else self.depth
        if file is None:
            return Picture(render(self, depth, Path("picture.svg"), bars=bars).decode())
        if output.is_source(path := Path(file), self.network.document.source.name):
            raise UsageError(f"cannot draw to {path}: it is the network's own source")
        output.save(path, render(self, depth, path, bars=bars))
        return None

    def __getattr__(self, name: str) -> NoReturn:
        advice = f"; write .totals.{_TOTALS[name]}" if name in _TOTALS else ""
        raise AttributeError(f"an analysis has no attribute {name!r}{advice}")

    def _view(self, *, on_screen: bool = False) -> "TableView":
        from convcalc.core.table.view import TableView, named_columns

        return TableView(self, named_columns(self.columns), self.depth, self.human, on_screen)


class PlainText(str):
    """Text that a prompt shows as it is, without quotes."""

    __slots__ = ()
    __repr__ = str.__str__


@dataclass(frozen=True, repr=False)
class Picture:
    svg: str

    def _repr_svg_(self) -> str:
        return self.svg


def _plain(lines: "Iterable[Line]") -> str:
    return "\n".join("".join(printable(text) for text, _ in line).rstrip() for line in lines)
