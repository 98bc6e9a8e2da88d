"""The commands for learning and teaching: `explain`, `run` and `mark`."""

from collections.abc import Sequence
from math import isfinite
from pathlib import Path
from typing import Literal

from convcalc import output
from convcalc.cli import Code, ending, options
from convcalc.cli.options import argument, option
from convcalc.diagnostics import SpecError, UsageError


def explain(
    source: list[str] = options.SOURCE,
    layer: str | None = option("--layer NAME", "Only this layer or block."),
    format: Literal["rich", "markdown", "latex", "json"] = options.FORMAT,
    json: bool = options.JSON,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
) -> None:
    """Show the arithmetic, with the numbers filled in.

    \b
    Examples:
      convcalc explain 14x14x6 conv 16 f=5
      convcalc explain HxWxC conv K f=3 p=1
      convcalc explain lenet --layer CONV1 --format latex
    """
    from convcalc.api import analyze
    from convcalc.homework.explain.report import Explanation

    format = "json" if json else format
    lettered = None
    with ending.errors_as(format, {"sections": []}):
        network = options.read_network(source, input, settings, args, may_guess_input=True)
        if any(node.problems for node in network.nodes):
            from convcalc.homework.letters.substitution import read_letters

            lettered = read_letters(network)
        analysis = lettered.analysis if lettered else analyze(network, forward="off")
    ending.finish(analysis.diagnostics, format, Explanation(analysis, layer, bool(lettered)))


def run(
    source: list[str] = options.SOURCE,
    layer: str | None = option("--layer NAME", "Work this layer out cell by cell."),
    seed: int = option("--seed N", "The seed for random weights and input.", default=0, min=0),
    std: float | None = option("--std X", "Draw the random weights from normal(0, X).", min=0),
    data: Path | None = option("--data X.npy", "Samples for the first input."),
    labels: str | None = option("--labels 1,0,...", "Each sample's class, for the loss."),
    max_memory: str = options.MAX_MEMORY,
    format: Literal["rich", "json"] = options.FORMAT,
    json: bool = options.JSON,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
) -> None:
    """Run the network on real values, and show them.

    \b
    Examples:
      convcalc run edges --layer edges
      convcalc run cat-dog --seed 42 --std 0.1 --labels dog
    """
    from convcalc.homework.run import run_network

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
    ending.finish(analysis.diagnostics, format, result)


_SHEETS = (".csv", ".tsv", ".txt", ".md", ".xlsx", ".xls", ".ods")


def mark(
    words: list[str] = argument(
        "SOURCE ANSWERS.csv...",
        "The network, then one or more tables of answers; - is standard input.",
    ),
    student: str | None = option("--student NAME", "Show this student's answers alone."),
    format: options.TableFormat = options.FORMAT,
    json: bool = options.JSON,
    batch: int = options.BATCH,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
) -> None:
    """Mark a student's or a class's table of answers.

    \b
    Examples:
      convcalc table lenet --blank --format csv > answers.csv
      convcalc mark lenet answers.csv
      convcalc mark lenet class/*.csv --format csv
    """
    from convcalc.homework.mark.report import MarksReport, Student
    from convcalc.homework.mark.sheets import read_sheets
    from convcalc.homework.mark.verdicts import Grader
    from convcalc.sources import read_bytes

    format = "json" if json else format
    source, paths = _network_and_sheets(words)
    with ending.errors_as(format, {"students": []}):
        network = options.read_network(source, input, settings, args)
        analysis = options.working_analysis(network, batch)
        submissions, questions, problems = read_sheets(paths, analysis, read_bytes)
        if not submissions:
            raise SpecError(*problems)
    grader = Grader(analysis, is_exam=True)
    if student is not None:
        wanted = student.casefold()
        whole = [each for each in submissions if each.student.casefold() == wanted]
        part = [each for each in submissions if f" {wanted} " in f" {each.student.casefold()} "]
        submissions = whole or part
    students = [Student(each.student, grader.mark(each.claims(questions))) for each in submissions]
    if not students:
        output.report(problems)
        raise UsageError(f"there is no student `{student}`")
    all_right = all(mark.verdict == "right" for each in students for mark in each.marks)
    code = Code.FINE if all_right else Code.WRONG_NETWORK
    ending.finish(problems, format, MarksReport(students), code)


def _network_and_sheets(words: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return the network's words, and the sheets, which start at the first file named as one."""
    if len(words) < 2:
        example = "convcalc mark lenet answers.csv"
        raise UsageError(f"mark takes a network and then the answers: {example}")
    if words[0].lower().endswith(".csv"):
        raise UsageError(f"the network comes first: convcalc mark SOURCE {words[0]}")
    named = (at for at, word in enumerate(words) if at and word.lower().endswith(_SHEETS))
    first = next(named, len(words) - 1)
    return words[:first], words[first:]
