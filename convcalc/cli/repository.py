"""The commands for a repository and its CI: `check`, `diff` and `schema`."""

import os
from dataclasses import replace
from json import dumps
from typing import Literal

from convcalc import output
from convcalc.cli import Code, code_for, ending, options
from convcalc.cli.options import argument, flag
from convcalc.diagnostics import UsageError
from convcalc.wording import counted, listed


def check(
    paths: list[str] = argument("PATH", "Files and folders, or one network in words."),
    strict: bool = flag("--strict", "Fail on warnings too."),
    exclude: list[str] | None = options.EXCLUDE,
    update: bool = flag("--update", "Write the right `expect` numbers in the files."),
    format: Literal["rich", "json", "github", "markdown"] = options.FORMAT,
    json: bool = options.JSON,
    forward: options.Forward = options.FORWARD,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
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
    from convcalc.core.spec.notations import looks_like_words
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
    report.passed, format = not exit_code, "json" if json else format
    # The findings are part of every report but JSON, so none is left to print after them.
    ending.finish(report.found if format == "json" else (), format, report, exit_code)


def diff(
    before: str = argument("A", "A SOURCE, quoted if it is in words, or a folder."),
    after: str = argument("B", "Another SOURCE or folder."),
    exit_code: bool = flag("--exit-code", "Exit with 1 when they differ."),
    only_eval: bool = options.EVAL,
    exclude: list[str] | None = options.EXCLUDE,
    format: Literal["rich", "json", "markdown"] = options.FORMAT,
    json: bool = options.JSON,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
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
    from convcalc.diff.comparison import compare
    from convcalc.diff.pairs import compare_folders, read_pair
    from convcalc.diff.report import FoldersReport, PairReport
    from convcalc.sources import find_bundled

    format, overrides = "json" if json else format, options.read_overrides(input, settings, args)
    if os.path.isdir(before) and os.path.isdir(after):
        specs = list(compare_folders([before, after], exclude or [], overrides))
        if not specs:
            raise UsageError(f"nothing to compare: no spec in {before} or {after}")
        findings = [error for spec in specs for error in spec.errors]
        report: FoldersReport | PairReport = FoldersReport(specs)
    else:
        for folder, other in (before, after), (after, before):
            if os.path.isdir(folder) and not find_bundled(folder):
                raise UsageError(
                    f"{folder} is a folder, but there is no folder {other} to compare it with"
                )
        with ending.errors_as(format, {"same": False, "changes": [], "totals": None}):
            old, new = read_pair(before, after, overrides, bundled=not exit_code)
            report = PairReport(compare(old, new, only_eval=only_eval))
        findings = [*old.diagnostics, *new.diagnostics]
    code = Code.WRONG_NETWORK if exit_code and not report.to_json()["same"] else Code.FINE
    ending.finish(findings, format, report, code)


def schema() -> None:
    """Print a JSON Schema of the spec, for editors.

    \b
    Example:
      convcalc schema > convcalc.schema.json
    """
    from convcalc.ci.schema import spec_schema

    output.write(dumps(spec_schema(), indent=1) + "\n")
