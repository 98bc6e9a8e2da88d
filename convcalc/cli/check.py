"""`convcalc check`"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from convcalc.cli import ending, options, output
from convcalc.cli.exits import code_for
from convcalc.diagnostics import Diagnostic, SpecError, UsageError
from convcalc.wording import counted, listed


def command(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...",
            help="Files and folders, or one network in words.",
            show_default=False,
        ),
    ],
    strict: Annotated[bool, typer.Option("--strict", help="Fail on warnings too.")] = False,
    exclude: Annotated[
        list[str] | None,
        typer.Option("--exclude", metavar="GLOB", help="Skip these in folders. Repeatable."),
    ] = None,
    format: Annotated[Literal["rich", "json", "github"], options.FORMAT] = "rich",
    json: options.Json = False,
    forward: options.Forward = "auto",
    input: options.Input = None,
    settings: options.Settings = None,
) -> None:
    """Check specs for errors, wrong claims, budgets and warnings.

    \b
    Examples:
      convcalc check models/ --strict --format github
      convcalc check 32x32x3 conv 8 f=5 expect.params=208
    """
    from convcalc.api import analyze
    from convcalc.sources import read_source
    from convcalc.spec.discovery import read_if_spec
    from convcalc.spec.words import looks_like_words

    options.refuse_options(paths)
    in_words = not os.path.exists(paths[0]) and looks_like_words(" ".join(paths))
    targets, skipped = ({" ".join(paths): True}, 0) if in_words else _targets(paths, exclude or ())
    changes = replace(options.read_changes(input, settings), keep_claims=True)
    found: list[Diagnostic] = []
    checked = claims = 0
    with output.progress_bar("Checking", wanted=len(targets) > 20) as progress:
        for done, (target, is_named) in enumerate(targets.items()):
            try:
                if is_named:
                    network = read_source(target, changes, bundled=False)
                elif document := read_if_spec(Path(target)):
                    network = changes.applied(document)
                else:
                    skipped += 1
                    continue
                claims += len(network.claims)
                found += analyze(network, forward=forward).diagnostics
            except SpecError as error:
                found += error.diagnostics
            checked += 1
            if progress:
                progress(done + 1, len(targets))
    if not checked:
        raise UsageError(
            f"nothing to check: no spec in {listed(paths)} ({counted(skipped, 'file')} skipped)"
        )
    code = code_for(found, strict=strict)
    if json or format == "json":
        ending.finish(found, {"files": checked, "skipped": skipped}, code)
    summary = _summary(
        found,
        claims,
        "the network" if in_words else f"{counted(checked, 'file')}, skipped {skipped:,}",
    )
    if format == "github":
        from convcalc.report.github import annotation

        output.write("".join(map(annotation, found)) + summary + "\n")
    else:
        output.report(found, error=False)
        if not (in_words and code):
            output.show(
                lambda _: [*[[]] * bool(found), [(summary, "bold red" if code else "green")]]
            )
    raise typer.Exit(code)


def _targets(paths: Sequence[str], exclude: Sequence[str]) -> tuple[dict[str, bool], int]:
    """Each file with whether it was named, and how many are excluded."""
    from convcalc.importers.formats import runs_code
    from convcalc.spec.discovery import candidates

    targets: dict[str, bool] = {}
    excluded = set()
    for path in paths:
        if runs_code(path):
            raise UsageError(
                f"check never runs code, so it refuses {path}; `convcalc diff SPEC {path} --exit-code` compares the two"
            )
        if not os.path.isdir(path):
            targets[os.path.normpath(path)] = True
            continue
        for file, is_excluded in candidates(Path(path), exclude):
            if is_excluded:
                excluded.add(str(file))
            else:
                targets.setdefault(str(file), False)
    return targets, len(excluded - targets.keys())


def _summary(found: Sequence[Diagnostic], claims: int, subject: str) -> str:
    counts = Counter(each.severity for each in found)
    tally = [
        counted(counts[severity], severity)
        for severity in ("error", "warning", "note")
        if counts[severity]
    ]
    if not counts["error"]:
        tally[:0] = ["no errors", *[counted(claims, "claim holds", "claims hold")] * bool(claims)]
    return f"Checked {subject}: {', '.join(tally)}."
