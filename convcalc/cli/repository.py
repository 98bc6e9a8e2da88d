"""The commands for a repository and its CI: `check`, `diff` and `schema`."""

import os
from dataclasses import replace
from functools import partial
from json import dumps
from typing import Annotated, Literal

from convcalc import output
from convcalc.cli import Code, code_for, ending, options
from convcalc.cli.options import argument, option
from convcalc.diagnostics import UsageError
from convcalc.wording import counted, listed


def check(
    paths: Annotated[list[str], argument("PATH", "Files and folders, or one network in words.")],
    strict: Annotated[bool, option("--strict", "Fail on warnings too.")] = False,
    exclude: options.Exclude = None,
    update: Annotated[
        bool, option("--update", "Write the right `expect` numbers in the files.")
    ] = False,
    format: Annotated[Literal["rich", "json", "github", "markdown"], options.FORMAT] = "rich",
    json: options.Json = False,
    forward: options.Forward = "auto",
    input: options.Input = None,
    settings: options.Settings = None,
) -> None:
    """Check specs for errors, wrong `expect` figures and broken budgets.

    \b
    Examples:
      convcalc check models/ --strict --format github
      convcalc check models/ --update
      convcalc check 32x32x3 conv 8 f=5 expect.params=208
    """
    from convcalc.ci.check import CheckReport
    from convcalc.ci.discovery import find_targets
    from convcalc.core.spec.words import looks_like_words
    from convcalc.importers.formats import runs_code

    in_words = not os.path.exists(paths[0]) and looks_like_words(" ".join(paths))
    overrides = replace(options.read_overrides(input, settings), keep_claims=True)
    if update and (in_words or "-" in paths):
        raise UsageError("--update rewrites files, so it needs their paths")
    sets_only_budgets = all(key.lower().startswith("budget") for key, _ in overrides.settings)
    if update and not (overrides.input is None and sets_only_budgets):
        raise UsageError(
            "--update writes the figures of each file as it stands, "
            "so it takes no --input, and --set only for a budget"
        )
    targets = find_targets([" ".join(paths)] if in_words else paths, exclude or ())
    if code := next((each.name for each in targets if each.is_named and runs_code(each.name)), ""):
        raise UsageError(
            f"check never runs code, so it refuses {code}; "
            f"`convcalc diff SPEC {code} --exit-code` compares the two"
        )
    report = CheckReport(in_words)
    for target in output.tracked(targets, "Checking", len(targets), wanted=len(targets) > 20):
        report.check(target, overrides, forward, update=update)
    if not report.checked:
        skipped = counted(len(report.skipped), "file") + " skipped"
        names = f": {listed(report.skipped)}" if report.skipped else ""
        raise UsageError(f"nothing to check: no spec in {listed(paths)} ({skipped}{names})")
    exit_code = code_for(report.found, strict=strict)
    if json or format == "json":
        ending.finish(report.found, "json", exit_code, json=report.to_json)
    # The findings are part of these reports, so none is left to print after them.
    ending.finish(
        (),
        format,
        exit_code,
        rich=lambda width: report.to_lines(width, passed=not exit_code),
        markdown=lambda: report.to_markdown(passed=not exit_code),
        github=report.to_github,
    )


def diff(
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


def schema() -> None:
    """Print a JSON Schema of the spec, for editors.

    \b
    Example:
      convcalc schema > convcalc.schema.json
    """
    from convcalc.ci.schema import spec_schema

    output.write(dumps(spec_schema(), indent=1) + "\n")
