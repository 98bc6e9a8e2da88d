"""The `convcalc mark` command."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

from convcalc import output
from convcalc.cli import Code, ending, options
from convcalc.cli.options import argument, option
from convcalc.diagnostics import SpecError, UsageError

if TYPE_CHECKING:
    from convcalc.core.engine.analysis import Analysis
    from convcalc.homework.mark.sheets import Sheet

_SHEETS = (".csv", ".tsv", ".txt", ".md", ".xlsx", ".xls", ".ods")


def command(
    words: Annotated[
        list[str],
        argument(
            "SOURCE ANSWERS.csv...",
            "The network, then one or more tables of answers; - is standard input.",
        ),
    ],
    student: Annotated[
        str | None, option("--student NAME", "Show this student's answers alone.")
    ] = None,
    format: options.TableFormat = "rich",
    json: options.Json = False,
    batch: options.Batch = 1,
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
    from convcalc.homework.mark import report
    from convcalc.homework.mark.verdicts import Grader

    format = "json" if json else format
    source, paths = _network_and_sheets(words)
    with ending.errors_as(format, {"students": []}):
        network = options.read_network(source, input, settings, args)
        analysis = options.working_analysis(network, batch)
        submissions, questions, problems = _read_sheets(paths, analysis)
        if not submissions:
            raise SpecError(*problems)
    grader = Grader(analysis, is_exam=True)
    if student is not None:
        wanted = student.casefold()
        whole = [each for each in submissions if each.student.casefold() == wanted]
        part = [each for each in submissions if f" {wanted} " in f" {each.student.casefold()} "]
        submissions = whole or part
    students = [
        report.Student(each.student, grader.mark(each.claims(questions))) for each in submissions
    ]
    if not students:
        output.report(problems)
        raise UsageError(f"there is no student `{student}`")
    all_right = all(mark.verdict == "right" for each in students for mark in each.marks)
    ending.finish(
        problems,
        format,
        Code.FINE if all_right else Code.WRONG_NETWORK,
        json=lambda: report.marks_json(students),
        rich=lambda width: report.marks_lines(students, width),
        csv=lambda: report.marks_grid(students).csv(),
        markdown=lambda: report.marks_markdown(students),
        latex=lambda: report.marks_latex(students),
    )


def _network_and_sheets(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the network's words, and the sheets, which start at the first file named as one."""
    if len(words) < 2:
        raise UsageError(
            "mark takes a network and then the answers: convcalc mark lenet answers.csv"
        )
    if words[0].lower().endswith(".csv"):
        raise UsageError(f"the network comes first: convcalc mark SOURCE {words[0]}")
    named = (at for at, word in enumerate(words) if at and word.lower().endswith(_SHEETS))
    first = next(named, len(words) - 1)
    return words[:first], words[first:]


def _read_sheets(paths: Sequence[str], analysis: "Analysis") -> "Sheet":
    """Read all the files as one sheet. One that cannot be read does not stop the others."""
    from convcalc.homework.mark.sheets import Sheet, SheetReader
    from convcalc.homework.mark.spreadsheet import MOST_BYTES, as_text
    from convcalc.sources import read_bytes

    names = ["<stdin>" if path == "-" else path for path in paths]
    stems = Counter(PurePath(name).stem for name in names)
    whole = Sheet([], {}, [])
    for path, name in zip(paths, names, strict=True):
        # A course's site may give each student a folder, with the same file name in each.
        student = name if stems[PurePath(name).stem] > 1 else PurePath(name).stem
        try:
            source = as_text(name, read_bytes(path, MOST_BYTES))
            sheet = SheetReader(source, analysis).read(student)
        except SpecError as error:
            sheet = Sheet([], {}, [*error.diagnostics])
        whole.submissions.extend(sheet.submissions)
        whole.questions.update(sheet.questions)
        whole.problems.extend(sheet.problems)
    return whole
