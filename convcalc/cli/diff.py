"""`convcalc diff`"""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from convcalc.cli import ending, options, output
from convcalc.cli.exits import Code

if TYPE_CHECKING:
    from convcalc.engine.analysis import Analysis
    from convcalc.sources import Changes


def command(
    before: Annotated[
        str, typer.Argument(metavar="A", help="A SOURCE; quote it if it is in words.")
    ],
    after: Annotated[str, typer.Argument(metavar="B", help="Another SOURCE.")],
    exit_code: Annotated[
        bool, typer.Option("--exit-code", help="Exit with 1 when they differ.")
    ] = False,
    format: Annotated[Literal["rich", "json", "markdown"], options.FORMAT] = "rich",
    json: options.Json = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Show what changed between two networks.

    Names and layout do not count. --input and --set apply to both; a Python model that is
    compared with anything else takes its input from that.

    \b
    Examples:
      convcalc diff resnet18 resnet50 --format markdown
      convcalc diff net.yaml model.py:Net --exit-code
    """
    from convcalc.diff.comparison import compare
    from convcalc.importers.formats import dropped_by, runs_code
    from convcalc.report.diff import diff_json, diff_lines, diff_markdown

    options.refuse_options([before, after])
    as_json = json or format == "json"
    changes = options.read_changes(input, settings, args)
    with ending.errors_as({"same": False, "changes": [], "totals": None} if as_json else None):
        if runs_code(before) == runs_code(after):
            old, new = (_working(source, changes, exit_code) for source in (before, after))
        elif runs_code(after):
            old, new = _spec_and_code(before, after, changes, exit_code)
        else:
            new, old = _spec_and_code(after, before, changes, exit_code)
    comparison = compare(old, new, dropped_by(before, after))
    if format == "markdown" and not as_json:
        output.write(diff_markdown(comparison))
    elif not as_json:
        output.show(lambda width: diff_lines(comparison, width))
    code = Code.WRONG_NETWORK if exit_code and not comparison.is_same else Code.FINE
    ending.finish(
        [*old.diagnostics, *new.diagnostics], diff_json(comparison) if as_json else None, code
    )


def _working(source: str, changes: "Changes", guards: bool) -> "Analysis":
    from convcalc.api import analyze
    from convcalc.sources import read_source

    analysis = analyze(read_source(source, changes, bundled=not guards), forward="off")
    ending.require_working(analysis)
    return analysis


def _spec_and_code(
    spec: str, code: str, changes: "Changes", guards: bool
) -> tuple["Analysis", "Analysis"]:
    from convcalc.diff.operations import in_one_layout
    from convcalc.spec.inputs import named_axes

    # The two may differ in layout, so the axes of --input go by name where it is clear which is which.
    first = _working(spec, replace(changes, input=named_axes(changes.input), args={}), guards)
    inputs = [row.output for row in first.rows if not row.arriving]
    # Two bare numbers would be read as an image.
    shapes = [
        {"length": each.spatial[0], "channels": each.channels}
        if len(each.axes) == 2
        else list(in_one_layout(each))
        for each in inputs
    ]
    shape = shapes if shapes[1:] else shapes[0]
    return first, _working(code, replace(changes, input=shape, settings=()), guards)
