"""The commands for learning and teaching: `explain`, `run` and `mark`."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import isfinite
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Literal

from convcalc import output
from convcalc.cli import Code, ending, options
from convcalc.cli.options import argument, option
from convcalc.diagnostics import SpecError, UsageError

if TYPE_CHECKING:
    from convcalc.core.engine.analysis import Analysis
    from convcalc.homework.mark.sheets import Sheet


def explain(
    source: options.Source,
    layer: Annotated[str | None, option("--layer NAME", "Only this layer or block.")] = None,
    format: Annotated[Literal["rich", "markdown", "latex", "json"], options.FORMAT] = "rich",
    json: options.Json = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Show the arithmetic, with the numbers filled in.

    \b
    Examples:
      convcalc explain 14x14x6 conv 16 f=5
      convcalc explain HxWxC conv K f=3 p=1
      convcalc explain lenet --layer CONV1 --format latex
    """
    from convcalc.api import analyze
    from convcalc.homework.explain import report

    format = "json" if json else format
    lettered = None
    with ending.errors_as(format, {"sections": []}):
        network = options.read_network(source, input, settings, args, may_guess_input=True)
        if any(node.problems for node in network.nodes):
            from convcalc.homework.letters import read_letters

            lettered = read_letters(network)
        analysis = lettered.analysis if lettered else analyze(network, forward="off")
    sections = report.explanation(analysis, layer, letters=bool(lettered))
    ending.finish(
        analysis.diagnostics,
        format,
        json=lambda: report.explain_json(sections),
        rich=lambda width: report.explain_lines(sections, width),
        markdown=lambda: report.explain_markdown(sections),
        latex=lambda: report.explain_latex(sections),
    )


def run(
    source: options.Source,
    layer: Annotated[
        str | None, option("--layer NAME", "Work this layer out cell by cell.")
    ] = None,
    seed: Annotated[int, option("--seed N", "The seed for random weights and input.", min=0)] = 0,
    std: Annotated[
        float | None, option("--std X", "Draw the random weights from normal(0, X).", min=0)
    ] = None,
    data: Annotated[Path | None, option("--data X.npy", "Samples for the first input.")] = None,
    labels: Annotated[
        str | None, option("--labels 1,0,...", "Each sample's class, for the loss.")
    ] = None,
    max_memory: options.MaxMemory = "4GiB",
    format: Annotated[Literal["rich", "json"], options.FORMAT] = "rich",
    json: options.Json = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Run the network on real values, and show them.

    \b
    Examples:
      convcalc run edges --layer edges
      convcalc run cat-dog --seed 42 --std 0.1 --labels dog
    """
    from convcalc.homework.run.report import run_json, run_lines
    from convcalc.homework.run.values import run_network

    if std is not None and not isfinite(std):
        raise UsageError(f"--std must be a number, not {std}")
    format = "json" if json else format
    with ending.errors_as(format, {"layers": [], "losses": None, "cost": None}):
        analysis = options.working_analysis(options.read_network(source, input, settings, args))
        watched = analysis.rows[analysis.network.find(layer).rows[-1]] if layer else None
        classes = [] if labels is None else [label.strip() for label in labels.split(",")]
        limit = options.memory_limit(max_memory)
        with output.progress_bar("Forward pass") as progress:
            result = run_network(analysis, watched, seed, std, data, classes, limit, progress)
    lines = partial(run_lines, analysis, result, watched)
    ending.finish(analysis.diagnostics, format, rich=lines, json=lambda: run_json(result, watched))


_SHEETS = (".csv", ".tsv", ".txt", ".md", ".xlsx", ".xls", ".ods")


def mark(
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
