"""Networks side by side, a row each, in every format that a table has."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from convcalc.core.checks import run_checks
from convcalc.core.engine.analysis import Analysis
from convcalc.core.engine.walk import walk
from convcalc.core.layers import Shape
from convcalc.core.layers.facts import INPUT
from convcalc.core.layers.values import normalized
from convcalc.core.spec.declarations import Header
from convcalc.core.spec.document import Text, part_of
from convcalc.core.spec.inputs import named_axes
from convcalc.core.spec.network import Network
from convcalc.core.spec.overrides import changes_a_layer, python_value, split_setting, typed_value
from convcalc.core.table.documents import diagnostics_json, dumps, totals_json
from convcalc.core.table.grid import Cell, Grid
from convcalc.core.table.rows import shape_text
from convcalc.core.table.styled import Line, line_width, wrapped
from convcalc.core.table.view import at_least
from convcalc.diagnostics import Diagnostic, Source, Span, SpecError, UsageError, in_file
from convcalc.solver.variants import InputShape, Variants, full_key, input_axis

_FIGURES = {
    "params": "Parameters",
    "macs": "MACs",
    "weight_bytes": "Weight bytes",
    "peak_activation_bytes": "Peak act. bytes",
}


@dataclass(frozen=True)
class Compared:
    """One network's row. A broken one has no figures."""

    source: str
    name: str
    settings: Mapping[str, object]
    diagnostics: list[Diagnostic]
    shape: tuple[int, ...] | None = None
    shape_text: str = ""
    totals: Mapping[str, Any] | None = None
    is_bundled: bool = False
    inputs: tuple[Shape, ...] = ()

    @classmethod
    def of(cls, source: str, settings: Mapping[str, object], analysis: Analysis) -> "Compared":
        network, totals = analysis.network, analysis.totals
        is_named = network.header.name or network.document.source.is_file
        found = [each for each in analysis.diagnostics if each.code != "bundled-spec"]
        name = network.name if is_named else source
        is_bundled = len(found) < len(analysis.diagnostics)
        inputs = tuple(row.output for row in analysis.rows if row.layer.family is INPUT)
        row = cls(source, name, settings, found, is_bundled=is_bundled, inputs=inputs)
        if totals is None:
            return row
        figures = totals_json(totals, incomplete=network.header.incomplete)
        shape = None if network.header.incomplete else analysis.last_output.shape
        text = "unknown" if shape is None else shape_text(shape, network.convention)
        return replace(row, shape=shape, shape_text=text, totals=figures)

    def with_input_column(self, heading: str) -> "Compared":
        text = ", ".join("x".join(map(str, shape.axes)) for shape in self.inputs)
        return replace(self, settings={**self.settings, heading: text})

    @property
    def error(self) -> str:
        return next((found.message for found in self.diagnostics if found.severity == "error"), "")


def read_varied(options: Sequence[str]) -> dict[str, list[Text]]:
    """Return the values of each key that a `--vary` names."""
    varied: dict[str, list[Text]] = {}
    for option in options:
        key, values = split_setting(option, "--vary")
        if key in varied:
            raise UsageError(f"--vary has `{key}` twice; list its values once, with commas")
        varied[key] = [*_split_values(values)]
    return varied


def _split_values(listing: Text) -> Iterator[Text]:
    """Split `3,5,[3,5]` into three words, at the commas outside brackets."""
    start = depth = 0
    for at, symbol in enumerate(listing + ","):
        depth += (symbol in "([{") - (symbol in ")]}")
        if at == len(listing) or (symbol == "," and not depth):
            if not (word := listing[start:at].strip()):
                raise UsageError(f"{listing!r} has a comma with no value on one side")
            first, start = listing.index(word, start), at + 1
            yield part_of(listing, first, first + len(word))


def compare(
    sources: Iterable[Variants],
    varied: Mapping[str, list[Text]],
    batch: int,
    *,
    mixes_layouts: bool,
) -> Iterator[Compared]:
    """Yield a row for each source and each combination of the `varied` values."""
    misuses: list[UsageError] = []
    count = 0
    for variants in (each for each in sources if each.start or each.failure):
        name = variants.name
        for values in product(*varied.values()):
            count += 1
            words = dict(zip(varied, values, strict=True))
            settings = {key: _json_value(word) for key, word in words.items()}
            try:
                network = _variant(variants, words, mixes_layouts=mixes_layouts)
                row = Compared.of(name, settings, run_checks(network, "off", batch))
            except SpecError as error:
                row = Compared(name, name, settings, list(error.diagnostics))
            except UsageError as error:
                if not words:  # the source itself is at fault, as a missing file is
                    raise
                misuses.append(error)
                failure = Diagnostic("bad-value", str(error), Span(Source(name)))
                row = Compared(name, name, settings, [failure])
            yield replace(row, diagnostics=in_file(name, row.diagnostics))
    # What suits no network at all is a mistake in the command.
    if misuses and len(misuses) == count:
        raise misuses[0]


def _variant(variants: Variants, words: Mapping[str, Text], *, mixes_layouts: bool) -> Network:
    """Return the network for one value of each `--vary`."""
    settings: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    start = variants.start
    for key, word in words.items():
        if (axis := input_axis(key)) is not None and re.fullmatch("[0-9]{1,12}", word):
            sizes[axis] = int(word)
        elif argument := variants.argument_key(key):
            settings[argument] = python_value(word)
        elif key == "input" and mixes_layouts:
            settings[key] = named_axes(typed_value(word))
        elif start and normalized(key) not in Header.spellings():
            settings[full_key(start, key) or key] = typed_value(word)
        else:
            settings[key] = typed_value(word)
    # A spec's own keys and arguments may change the layout or the channels, so they come first.
    if not (start and sizes and (variants.is_code or all(map(changes_a_layer, settings)))):
        start = variants.with_settings(settings)
    if not (sizes and (shape := next(walk(start.nodes[:1], start.context.channels_first)).shape)):
        return start
    input = InputShape.of(start, 0, shape)
    for axis, size in sizes.items():
        input = input.resized(axis, size)
    return variants.with_settings({**settings, "input": input.axes})


def _json_value(word: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(word, parse_constant=str)
    return str(word)


def _with_inputs(rows: Sequence[Compared], heading: str) -> Sequence[Compared]:
    """Add a column of the inputs, if they differ in more than layout and what `--vary` shows."""
    seen: dict[str, object] = {}
    for row in (row for row in rows if row.inputs):
        varied = [value for key, value in row.settings.items() if input_axis(key) is not None]
        sizes = [(shape.channels, shape.spatial) for shape in row.inputs]
        if seen.setdefault(str(varied), sizes) != sizes:
            return [row.with_input_column(heading) for row in rows]
    return rows


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _figure(totals: Mapping[str, Any] | None, key: str) -> str:
    if totals is None:
        return ""
    if totals[key] is None:
        return at_least(totals.get(f"least_{key}", 0))
    return f"{totals[key]:,}"


class ComparisonTable:
    def __init__(self, rows: Sequence[Compared]) -> None:
        self.rows = rows
        own = {row.source: row.name for row in sorted(rows, key=lambda row: row.name != row.source)}
        uses = Counter(own.values())
        self.names = [own[row.source] if uses[own[row.source]] == 1 else row.source for row in rows]
        """Each network's name, or its source where two have one name."""
        bundled = {row.source for row in rows if row.is_bundled}
        # A bundled spec could pass for one of the user's networks.
        marks = dict.fromkeys(bundled, " (bundled)") if own.keys() - bundled else {}
        named = zip(self.names, rows, strict=True)
        self.labels = [name + marks.get(row.source, "") for name, row in named]

    def findings(self) -> list[Diagnostic]:
        """Return one error or warning for each place, as variants fail alike."""
        first: dict[object, Diagnostic] = {}
        for each in (each for row in self.rows for each in row.diagnostics):
            place = each.span and (each.span.source.name, each.span.line, each.span.column)
            first.setdefault((each.code, each.layer, place or each.message), each)
        return [each for each in first.values() if each.severity != "note"]

    def _grid(self, *, with_errors: bool = True) -> Grid:
        rows = _with_inputs(self.rows, "Input")
        keys = list(rows[0].settings)
        headings = ["Network", *keys, "Output", *_FIGURES.values()]
        right = [False, *[True] * len(keys), False, *[True] * len(_FIGURES)]
        cells = []
        for label, row in zip(self.labels, rows, strict=True):
            figures = (_figure(row.totals, key) for key in _FIGURES)
            cells.append([label, *map(_setting, row.settings.values()), row.shape_text, *figures])
        if with_errors and any(row.error for row in rows):
            headings, right = [*headings, "Error"], [*right, False]
            cells = [[*line, row.error] for line, row in zip(cells, rows, strict=True)]
        return Grid(headings, right, cells)

    def to_lines(self, width: int) -> Iterator[Line]:
        """Lay out the rows for a terminal. If it is narrow, each name gets a line of its own."""
        grid = self._grid(with_errors=False)
        stacks_names = line_width(next(grid.lines())) - 2 > width
        if stacks_names:
            grid = Grid(["", *grid.headings[1:]], grid.right, [["", *row[1:]] for row in grid.rows])
        headings, rule, *lines, _ = grid.lines()
        yield from (headings, rule)
        above = None
        for row, name, line in zip(self.rows, self.labels, lines, strict=True):
            if stacks_names and name != above:
                yield [(above := name, "bold")]
            lead = line[: len(grid.headings) - len(_FIGURES) - 1]
            indent = line_width(lead)
            if row.totals:
                yield line
            parts = wrapped(f"✗ {row.error}", max(width - indent, 20)) if row.error else []
            for number, part in enumerate(parts):
                yield [*([(" " * indent, "")] if number or row.totals else lead), (part, "red")]
        yield rule

    def to_csv(self) -> str:
        """Write the rows with plain numbers, and with empty cells for those that are unknown."""
        rows = _with_inputs(self.rows, "input_shape")
        headings = ["name", *rows[0].settings, "shape", *_FIGURES, "error"]
        cells: list[list[Cell]] = []
        for label, row in zip(self.names, rows, strict=True):
            values, shape = row.settings.values(), "x".join(map(str, row.shape or ()))
            settings = (each if type(each) is int else _setting(each) for each in values)
            counts = (row.totals[key] if row.totals else None for key in _FIGURES)
            figures = ("" if count is None else count for count in counts)
            cells.append([label, *settings, shape, *figures, row.error])
        return Grid(headings, (), cells).csv()

    def json_text(self) -> str:
        networks = [
            {
                "name": label,
                "source": row.source,
                "settings": row.settings,
                "inputs": [shape.axes for shape in row.inputs],
                "shape": row.shape,
                "totals": row.totals,
                "diagnostics": diagnostics_json(row.diagnostics),
            }
            for label, row in zip(self.names, self.rows, strict=True)
        ]
        return dumps({"networks": networks})

    def to_markdown(self) -> str:
        return self._grid().markdown()

    def to_latex(self) -> str:
        return self._grid().latex()
