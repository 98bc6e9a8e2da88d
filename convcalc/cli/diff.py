"""The `convcalc diff` command."""

import os
from functools import partial
from typing import Annotated, Literal

from convcalc.cli import Code, ending, options
from convcalc.cli.options import argument, option
from convcalc.diagnostics import UsageError


def command(
    before: Annotated[str, argument("A", "A SOURCE, quoted if it is in words, or a folder.")],
    after: Annotated[str, argument("B", "Another SOURCE or folder.")],
    exit_code: Annotated[bool, option("--exit-code", "Exit with 1 when they differ.")] = False,
    only_eval: options.Eval = False,
    exclude: options.Exclude = None,
    format: Annotated[Literal["rich", "json", "markdown"], options.FORMAT] = "rich",
    json: options.Json = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Show what changed between two networks, or two folders of specs.

    Layer names, and whether channels come first or last, do not count. Between two specs,
    --input and --set change both. Against a spec, a model takes the spec's input, and
    --set changes only the spec.

    \b
    Examples:
      convcalc diff resnet18 resnet50 --format markdown
      convcalc diff net.yaml model.py:Net --exit-code
      convcalc diff old/specs specs --format markdown
    """
    from convcalc.diff import report
    from convcalc.diff.comparison import compare
    from convcalc.diff.pairs import compare_folders, read_pair
    from convcalc.sources import find_bundled

    format, overrides = "json" if json else format, options.read_overrides(input, settings, args)
    if os.path.isdir(before) and os.path.isdir(after):
        specs = list(compare_folders([before, after], exclude or [], overrides))
        if not specs:
            raise UsageError(f"nothing to compare: no spec in {before} or {after}")
        findings = [error for spec in specs for error in spec.errors]
        data, lines = report.folders_json(specs), partial(report.folders_lines, specs)
        markdown = partial(report.folders_markdown, specs)
    else:
        for folder, other in (before, after), (after, before):
            if os.path.isdir(folder) and not find_bundled(folder):
                raise UsageError(
                    f"{folder} is a folder, but there is no folder {other} to compare it with"
                )
        with ending.errors_as(format, {"same": False, "changes": [], "totals": None}):
            old, new = read_pair(before, after, overrides, bundled=not exit_code)
            found = compare(old, new, only_eval=only_eval)
        findings, data = [*old.diagnostics, *new.diagnostics], report.diff_json(found)
        lines, markdown = partial(report.diff_lines, found), partial(report.diff_markdown, found)
    code = Code.WRONG_NETWORK if exit_code and not data["same"] else Code.FINE
    ending.finish(findings, format, code, rich=lines, markdown=markdown, json=lambda: data)
