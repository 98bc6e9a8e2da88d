"""What `mark` prints: every answer of one student, or a line for each student of a class."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, get_args

from convcalc.core.checks.claims import FIGURE_NAMES, figure_data, format_figure
from convcalc.core.table.grid import Cell, Grid, escape_latex, escape_markdown
from convcalc.core.table.styled import Line, labelled, line_width
from convcalc.homework.mark.verdicts import Mark, Verdict
from convcalc.homework.slips import DESCRIPTIONS
from convcalc.wording import counted

_VERDICTS = get_args(Verdict)
_STYLES = dict(zip(_VERDICTS, ["green", "amber", "bold red", "dim", "bold red"], strict=True))
_MOST_COMMON = 5


class Student(NamedTuple):
    name: str
    marks: list[Mark]

    @property
    def tally(self) -> dict[str, int]:
        verdicts = [mark.verdict for mark in self.marks]
        return {verdict: verdicts.count(verdict) for verdict in _VERDICTS}

    @property
    def score(self) -> int:
        """Return the marks earned. An answer that follows from an earlier mistake earns one."""
        return sum(mark.verdict in ("right", "follows") for mark in self.marks)

    @property
    def slips(self) -> list[str]:
        first = (mark.slips[0] for mark in self.marks if mark.slips)
        return list(dict.fromkeys(name for slip in first for name in slip.names))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, **self.tally, "answers": list(map(_answer_json, self.marks))}


def _layer(mark: Mark) -> str:
    return mark.claim.subject.name if mark.claim.subject else "Total"


def _cell(value: Any) -> Cell:
    return value if isinstance(value, int) else format_figure(value)


def _answer(mark: Mark) -> list[Cell]:
    claim = mark.claim
    is_rounded = isinstance(claim.value, int) and claim.typed[-1].isalpha()
    given = claim.typed if claim.value is None or is_rounded else _cell(claim.value)
    figure = FIGURE_NAMES.get(claim.figure, "")
    return [_layer(mark), figure, given, _cell(mark.expected), mark.verdict]


def _remarks(mark: Mark) -> list[tuple[str, str, str]]:
    if mark.verdict != "wrong":
        return []
    slips = [("slip:", str(slip), "") for slip in mark.slips]
    return [*slips, ("right:", mark.reason, "")] if mark.reason else slips


def _grid(students: Sequence[Student]) -> Grid:
    if len(students) > 1:
        shown = _VERDICTS if any(each.tally["unmarked"] for each in students) else _VERDICTS[:-1]
        rows: list[list[Cell]] = []
        for each in students:
            counts = [*each.tally.values()][: len(shown)]
            rows.append([each.name, each.score, len(each.marks), *counts, ", ".join(each.slips)])
        headings = ["Student", "Score", "Out of", *map(str.title, shown), "Slips"]
        return Grid(headings, [each not in ("Student", "Slips") for each in headings], rows)
    marks = students[0].marks
    rows = [[*_answer(mark), "; or ".join(map(str, mark.slips)), mark.reason] for mark in marks]
    headings = ["Layer", "Figure", "Given", "Expected", "Verdict", "Slip", "Working"]
    return Grid(headings, [each in ("Given", "Expected") for each in headings], rows)


def _without_sentences(grid: Grid) -> Grid:
    kept = len([each for each in grid.headings if each not in ("Slips", "Slip", "Working")])
    return Grid(grid.headings[:kept], grid.right[:kept], [row[:kept] for row in grid.rows])


def _summary(students: Sequence[Student]) -> list[tuple[str, str, str]]:
    if len(students) == 1:
        [student] = students
        parts = "{right:,} right, {follows:,} right given earlier answers, {wrong:,} wrong, {blank:,} blank"
        if student.tally["unmarked"]:
            parts += ", {unmarked:,} that could not be marked"
        score = f"{student.score:,} of {len(student.marks):,}"
        return [("Score", f"{score}: {parts.format(**student.tally)}", "bold")]
    mean = sum(student.score for student in students) / len(students)
    common = Counter(slip for student in students for slip in student.slips)
    said = f"{counted(len(students), 'student')}, with a mean score of {mean:.1f}"
    items = [("Class", said, "bold")]
    for rank, (slip, count) in enumerate(common.most_common(_MOST_COMMON)):
        said = f"{counted(count, 'student')}: {DESCRIPTIONS[slip]} ({slip})"
        items.append(("" if rank else "Commonest slips", said, ""))
    return items


def _answer_lines(student: Student, width: int) -> Iterator[Line]:
    """Yield each answer, with its slip and correction below it, where they can wrap."""
    head, rule, *lines, _ = _without_sentences(_grid([student])).lines()
    yield from [[(student.name, "bold")], [], head, rule]
    for mark, (*cells, (verdict, _)) in zip(student.marks, lines, strict=True):
        if mark.verdict == "follows":
            fits = line_width([*cells, (mark.reason, "")]) <= width
            verdict = mark.reason if fits else mark.verdict
        yield [*cells, (verdict, _STYLES[mark.verdict])]
        if remarks := _remarks(mark):
            yield from labelled(remarks, width, "  ")
    yield rule


def _answer_json(mark: Mark) -> dict[str, Any]:
    claim = mark.claim
    return {
        "layer": _layer(mark),
        "figure": claim.figure,
        "given": (claim.typed or None) if claim.value is None else figure_data(claim.value),
        "expected": figure_data(mark.expected),
        "verdict": mark.verdict,
        "slip": mark.slip,
        "working": mark.reason or None,
    }


class MarksReport(NamedTuple):
    students: Sequence[Student]

    def to_lines(self, width: int) -> Iterator[Line]:
        if len(self.students) > 1:
            yield from _grid(self.students).lines()
        else:
            yield from _answer_lines(self.students[0], width)
        yield from labelled(_summary(self.students), width)

    def to_markdown(self) -> str:
        text = _grid(self.students).markdown()
        for label, said, _ in _summary(self.students):
            text += f"\n{f'**{label}:** ' if label else ''}{escape_markdown(said)}\n"
        return text

    def to_latex(self) -> str:
        """Return the table and then its sentences, which are too long for a cell of `tabular`."""
        items = [(label, text) for label, text, _ in _summary(self.students)]
        for mark in self.students[0].marks if len(self.students) == 1 else ():
            about = f"{_layer(mark)}, {FIGURE_NAMES.get(mark.claim.figure)},"
            items += [(f"{about} {label[:-1]}", text) for label, text, _ in _remarks(mark)]
        text = _without_sentences(_grid(self.students)).latex()
        for label, said in items:
            lead = rf"\textbf{{{escape_latex(label)}:}} " if label else ""
            text += f"\n{lead}{escape_latex(said)}\n"
        return text

    def to_json(self) -> dict[str, Any]:
        return {"students": [student.to_json() for student in self.students]}

    def to_csv(self) -> str:
        return _grid(self.students).csv()
