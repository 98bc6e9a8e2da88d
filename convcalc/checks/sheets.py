"""Answer sheets, as spreadsheets save them and people type them."""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

from convcalc.checks.claims import NOUNS, expected, holds
from convcalc.diagnostics import Diagnostic, Fix, Source, Span, SpecError, refuse
from convcalc.engine.analysis import Analysis
from convcalc.layers import Input, values
from convcalc.layers.values import folded
from convcalc.spec.declarations import LayerExpect
from convcalc.spec.names import Placed
from convcalc.spec.network import Claim, Network
from convcalc.wording import nearest, shown

MOST_BYTES = 10_000_000
MOST_ANSWERS = 250_000
_MOST_ROWS_ABOVE = 50
_MOST_COLUMNS = 1_000
_MOST_PROBLEMS = 100
_LONGEST_CELL = 200

_LAYER, _STUDENT = "layer", "student"
_HEADINGS = {
    **dict.fromkeys(["layer", "layers", "layername"], _LAYER),
    **dict.fromkeys(["student", "students", "studentname", "studentid", "pupil"], _STUDENT),
    **dict.fromkeys(["name", "settings", "type", "share", "comment", "comments", "notes"], ""),
    "outputsize": "size",
    "activations": "size",
    "param": "params",
}
_TOTALS = frozenset({"total", "totals", "sum"})
_NOT_LAYERS = frozenset({"featureextraction", "classification", "(unused)", "layer", "name"})
_DASHES = frozenset({"-", "–", "—", "none", "n/a"})


@dataclass
class Paper:
    student: str
    answers: dict[tuple[str, str], Claim] = field(default_factory=dict)
    """By layer and figure. One that is blank or unreadable has no value, only what was `typed`."""


class Sheet(NamedTuple):
    papers: list[Paper]
    problems: list[Diagnostic]


class _Header(NamedTuple):
    line: int
    separator: str
    cells: list[str]
    keys: list[str | None]
    """For each cell a figure, `layer`, `student`, "" for a column to pass over, or None."""


def read_sheet(source: Source, analysis: Analysis, headings: Mapping[str, str]) -> Sheet:
    """`headings` has the figure that each of the table's own headings stands for."""
    if len(source.data) > MOST_BYTES:
        raise refuse("limit", f"an answer sheet may have {MOST_BYTES:,} bytes", Span(source))
    if source.data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        message = f"{source.name} is a workbook, not CSV"
        raise refuse("unreadable-answer", message, Span(source), "save it as CSV UTF-8")
    known = {**LayerExpect.spellings(), **{_bare(k): v for k, v in headings.items()}, **_HEADINGS}
    reader = _Reader(source, analysis, _find_header(source, known))
    return Sheet(reader.papers(), reader.problems)


def _bare(heading: str) -> str:
    """`# Parameters`, `Number of parameters` and `Param #` say no more than their noun."""
    return re.sub(r"^(?:numberof|no\.of)|[#:]|\(.*\)$", "", folded(heading[:_LONGEST_CELL]))


def _records(source: Source, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    lines = (f"{line}\n" for line in source.lines)
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield start, [cell.strip() for cell in cells[:_MOST_COLUMNS]]
            start = reader.line_num + 1
    except csv.Error as error:
        message = f"{source.name} cannot be read as CSV: {error}"
        raise refuse("unreadable-answer", message, Span(source, start)) from None


def _find_header(source: Source, known: Mapping[str, str]) -> _Header:
    """The first row that names the layers' column and a figure, whatever parts its cells."""
    for separator in ",;\t|":
        for line, cells in islice(_records(source, separator), _MOST_ROWS_ABOVE):
            words = list(map(_bare, cells))
            keys = [known.get(word) if word else "" for word in words]
            # `name` is the layer's in our own CSV, and the student's beside a `layer` column.
            if "name" in words and (role := _STUDENT if _LAYER in keys else _LAYER) not in keys:
                keys[words.index("name")] = role
            if _LAYER in keys and set(keys) - {_LAYER, _STUDENT, "", None}:
                return _Header(line, separator, cells, keys)
    raise refuse(
        "unreadable-answer",
        f"{source.name} has no header that names the layers and a figure",
        Span(source),
        "start it with `layer,shape,size,params`, as `table --blank --format csv` does",
    )


@lru_cache(maxsize=4096)
def _value(figure: str, text: str) -> Any:
    """Raises ValueError. Working that ends in `= 456` is read as its result."""
    if len(text) > _LONGEST_CELL:
        raise ValueError("is too long to be an answer")
    text = text.rpartition("=")[2].strip(" '\"")
    if figure in NOUNS:
        if text.lower() in _DASHES:
            return 0
        # A count is whole, so a dot or an apostrophe before three digits parts its thousands.
        if re.fullmatch(r"[1-9]\d{0,2}(?!\.000$)([.'’\ufffd]\d{3})+|\d\d?(,\d\d)+,\d{3}", text):
            text = re.sub(r"\D", "", text)
        return values.total(re.sub(r"(?<=\d),0{1,2}$", "", text))
    text = re.sub(r"(?<=\d)(?:\s*(?:by|[·⋅✕;\ufffd])\s*|\s+(?!0\d\d))(?=\d)", "x", text)
    text = re.sub(r"^([(\[]?)\s*(?:None|-1|[?mNB])\s*[,x×]\s*", r"\1", text)
    if figure == "jump":
        return values.several(
            text, lambda part: Fraction(values.positive(part)).limit_denominator(256)
        )
    return values.several(text, values.total)


def _with_brackets_whole(cells: list[str]) -> list[str]:
    """A shape that was typed without quotes is cut at its commas."""
    whole: list[str] = []
    is_open = False
    for cell in cells:
        if is_open:
            whole[-1] += f", {cell}"
        else:
            whole.append(cell)
        is_open = whole[-1][:1] in ("(", "[") and not re.search(r"[)\]]|.{100}", whole[-1])
    return cells if is_open else whole


def _is_cut(cells: list[str], columns: int) -> bool:
    """Whether a row is too long because a number or a shape was cut at a comma."""
    cut = r"\d+,\d+" if any(cells[columns:]) else r"[1-9]\d{0,2},\d{3}"
    pairs = (f"{one},{two}" for one, two in pairwise(cells))
    return len(cells) > columns and any(re.fullmatch(cut, pair) for pair in pairs)


def _with_modules(network: Network) -> dict[str, Placed]:
    """A model has no blocks, but `table --depth` folds its dotted names as if it had."""
    modules: dict[str, Placed] = {}
    for at, node in enumerate(network.nodes):
        name = node.name
        while name := name.rpartition(".")[0]:
            module = modules.get(name) or replace(
                network.placed[node.name], name=name, rows=range(at, at)
            )
            if module.rows.stop == at:
                modules[name] = replace(module, rows=range(module.rows.start, at + 1))
    return {**modules, **network.placed}


class _Reader:
    def __init__(self, source: Source, analysis: Analysis, header: _Header) -> None:
        self.source, self.analysis, self.header = source, analysis, header
        self.problems: list[Diagnostic] = []
        self.placed = _with_modules(analysis.network)
        self.by_folded = {folded(name): each for name, each in self.placed.items()}
        self.columns: dict[str, int] = {}
        for at, (cell, key) in enumerate(zip(header.cells, header.keys, strict=False)):
            if key is None or key in self.columns:
                why = "repeats an earlier one" if key else "is not one of the table's figures"
                self.complain(
                    header.line,
                    cell,
                    f"the column `{shown(cell)}` {why}, so it is not marked",
                    "unmarked-column",
                )
            elif key:
                self.columns[key] = at
        self.figures = [key for key in self.columns if key not in (_LAYER, _STUDENT)]

    def complain(
        self, line: int, cell: str, message: str, code: str = "unreadable-answer", advice: str = ""
    ) -> None:
        if len(self.problems) >= _MOST_PROBLEMS:
            raise SpecError(
                *self.problems,
                Diagnostic(
                    "limit", "the sheet has too many such mistakes to go on", Span(self.source)
                ),
            )
        column = self.source.lines[line - 1].find(cell) + 1
        span = Span(self.source, line, column, len(cell))
        self.problems.append(Diagnostic(code, message, span, fixes=(Fix(advice),) * bool(advice)))

    def papers(self) -> list[Paper]:
        papers: dict[str, Paper] = {}
        questions: dict[tuple[str, str], Claim] = {}
        student = PurePath(self.source.name).stem
        for line, row in self._rows():
            # In merged cells, a name stands on its first row only.
            student = row.get(_STUDENT) or student
            paper = papers.setdefault(" ".join(student.casefold().split()), Paper(student))
            for claim in self._answers(line, row):
                key = claim.subject.name if claim.subject else "", claim.figure
                if key in paper.answers:
                    message = f"{shown(student)} has a second row for {key[0] or 'the total'}; the first is marked"
                    self.complain(line, row[_LAYER], message)
                    break
                paper.answers[key] = claim
                if not self._is_given(claim):
                    questions.setdefault(key, Claim(claim.figure, None, None, claim.subject, ""))
            if len(papers) * max(len(questions), len(self.analysis.rows)) > MOST_ANSWERS:
                raise refuse(
                    "limit",
                    f"a sheet may ask for {MOST_ANSWERS:,} answers",
                    Span(self.source, line),
                    "split the class into several files",
                )
        if not questions:
            message = f"{self.source.name} has no answers to mark"
            raise SpecError(
                *self.problems, Diagnostic("unreadable-answer", message, Span(self.source))
            )
        if garbled := next((name for name in papers if "\ufffd" in name), None):
            name = shown(papers[garbled].student)
            message = f"{self.source.name} is not UTF-8, so names such as {name} lose a letter"
            self.complain(self.header.line, "", message, advice="save it as CSV UTF-8")
        # Whoever left out a row that others have, left it blank.
        return [
            Paper(
                paper.student,
                {key: paper.answers.get(key, blank) for key, blank in questions.items()},
            )
            for paper in papers.values()
        ]

    def _rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        header = self.header
        for line, cells in _records(self.source, header.separator):
            if line <= header.line or not any(cell.strip("-:") for cell in cells):
                continue
            if header.separator == "," and len(cells) > len(header.cells):
                cells = _with_brackets_whole(cells)
                if _is_cut(cells, len(header.cells)):
                    message = "this row has more cells than the header, so it is not marked"
                    advice = 'put quotes around an answer with a comma, as in "48,120"'
                    self.complain(line, "", message, advice=advice)
                    continue
            yield (
                line,
                {key: cells[at] if at < len(cells) else "" for key, at in self.columns.items()},
            )

    def _answers(self, line: int, row: Mapping[str, str]) -> Iterator[Claim]:
        name = row[_LAYER]
        subject = self._layer(name)
        if subject is None and folded(name).strip("*:") not in _TOTALS:
            if folded(name) not in _NOT_LAYERS and (name or any(map(row.get, self.figures))):
                close = nearest(folded(name), list(self.by_folded))
                advice = (
                    f"did you mean `{self.by_folded[close].name}`?"
                    if close
                    else "`convcalc table` lists the names"
                )
                self.complain(
                    line, name, f"the network has no layer named `{shown(name)}`", advice=advice
                )
            return
        for figure in self.figures:
            is_summed = figure in NOUNS and figure != "size"
            if not (subject or is_summed):
                continue  # the table has no total of it
            # A dash says that a layer has none of something, and is no answer to the rest.
            text = row[figure] * (is_summed or row[figure] not in _DASHES)
            claim = Claim(figure, None, None, subject, text)
            if text in ("", *_DASHES) and expected(self.analysis, claim) is None:
                continue  # nor has the table anything there
            if text:
                try:
                    claim = claim._replace(value=_value(figure, text))
                except ValueError as error:
                    self.complain(line, text, f"`{figure}` of {shown(name)} {error}")
            yield claim

    def _layer(self, name: str) -> Placed | None:
        """Our own CSV may put a ' before a name, and a course's table its settings after it."""
        if found := self.placed.get(name) or self.placed.get(name.removeprefix("'")):
            return found
        return self.by_folded.get(folded(name)) or self.by_folded.get(_bare(name))

    def _is_given(self, claim: Claim) -> bool:
        """The input's row is part of the question, unless someone has it wrong."""
        if not claim.subject:
            return False
        if not isinstance(self.analysis.network.nodes[claim.subject.rows[-1]].layer, Input):
            return False
        return claim.value is None or holds(self.analysis, claim)
