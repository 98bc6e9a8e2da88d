"""`convcalc mark`"""

import sys
from collections.abc import Sequence
from typing import Annotated, Literal

import typer

from convcalc.cli import ending, options, output
from convcalc.cli.exits import Code
from convcalc.diagnostics import Diagnostic, Source, SpecError, UsageError

_SHEETS = (".csv", ".tsv", ".txt", ".md", ".xlsx", ".xls", ".ods")


def command(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE ANSWERS.csv...",
            help="The network, then one or more tables of answers; - is standard input.",
            show_default=False,
        ),
    ],
    student: Annotated[
        str | None,
        typer.Option("--student", metavar="NAME", help="Show this student's answers alone."),
    ] = None,
    format: Annotated[Literal["rich", "json", "csv", "markdown", "latex"], options.FORMAT] = "rich",
    json: options.Json = False,
    batch: Annotated[
        int,
        typer.Option(
            "--batch", min=1, max=2**31 - 1, metavar="N", help="Samples, for activation bytes."
        ),
    ] = 1,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Mark a student's or a class's table of answers.

    \b
    Examples:
      convcalc table lenet --blank --format csv > answers.csv
      convcalc mark lenet answers.csv
      convcalc mark lenet class/*.csv --format csv
    """
    from convcalc.api import analyze
    from convcalc.checks.marking import Marker
    from convcalc.checks.sheets import MOST_BYTES, read_sheet
    from convcalc.report import marks
    from convcalc.report.columns import COLUMNS

    format = "json" if json else format
    source, paths = _split(words)
    headings = {
        heading: key
        for key, column in COLUMNS.items()
        for heading in (key, column.heading, column.short_heading)
    }
    students, problems = [], list[Diagnostic]()
    with ending.errors_as({"students": []} if format == "json" else None):
        analysis = analyze(
            options.read_network(source, input, settings, args), forward="off", batch=batch
        )
        ending.require_working(analysis)
        marker = Marker(analysis)
        for path in paths:
            try:
                papers, found = read_sheet(_read(path, MOST_BYTES + 1), analysis, headings)
            except SpecError as error:
                papers, found = [], list(error.diagnostics)
            problems += found
            students += [
                marks.Student(paper.student, marker.mark([*paper.answers.values()]))
                for paper in papers
                if student is None or paper.student.casefold() == student.casefold()
            ]
        if not students and student is None:
            raise SpecError(*problems)
    if not students:
        output.report(problems)
        raise UsageError(f"there is no student `{student}`")
    all_right = all(mark.verdict == "right" for each in students for mark in each.marks)
    code = Code.FINE if all_right else Code.WRONG_NETWORK
    match format:
        case "json":
            ending.finish(problems, marks.marks_json(students), code)
        case "rich":
            output.show(lambda width: marks.marks_lines(students, width))
        case "csv":
            output.write(marks.marks_grid(students).csv())
        case "markdown":
            output.write(marks.marks_markdown(students))
        case "latex":
            output.write(marks.marks_latex(students))
    ending.finish(problems, code=code)


def _split(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """A network in words is many arguments, so the sheets start at the first that is named as one."""
    if len(words) < 2:
        raise UsageError(
            "mark takes a network and then the answers: convcalc mark lenet answers.csv"
        )
    if words[0].lower().endswith(".csv"):
        raise UsageError(f"the network comes first: convcalc mark SOURCE {words[0]}")
    named = (at for at, word in enumerate(words) if at and word.lower().endswith(_SHEETS))
    first = next(named, len(words) - 1)
    return words[:first], words[first:]


def _read(path: str, most: int) -> Source:
    if path == "-":
        return Source("<stdin>", sys.stdin.buffer.read(most))
    try:
        with open(path, "rb") as file:
            return Source(path, file.read(most))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
