"""The `convcalc compare` command."""

import os
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Annotated

import typer

from convcalc import output
from convcalc.cli import code_for, ending, options
from convcalc.cli.options import argument, option
from convcalc.diagnostics import Diagnostic, UsageError
from convcalc.wording import listed

_MOST_ROWS = 10_000


def command(
    sources: Annotated[
        list[str],
        argument(
            "SOURCE", "Specs, folders of specs and models. Quote each network that is in words."
        ),
    ],
    vary: Annotated[
        list[str] | None,
        option(
            "--vary KEY=V1,V2",
            "Make a row for each value, as in input=160,224 or conv2.kernel=3,5. Repeatable.",
        ),
    ] = None,
    format: options.TableFormat = "rich",
    json: options.Json = False,
    batch: options.Batch = 1,
    exclude: options.Exclude = None,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Put networks, or variants of one, side by side.

    \b
    Examples:
      convcalc compare lenet alexnet specs/
      convcalc compare resnet50 --vary input=160,224,320
      convcalc compare model.py:Net --input 3x32x32 --vary width=16,32 --vary depth=2,4
    """
    from convcalc.ci.discovery import find_targets
    from convcalc.core.spec.inputs import named_axes
    from convcalc.core.spec.words import looks_like_words
    from convcalc.importers.formats import runs_code
    from convcalc.solver import comparison

    is_unquoted = " " not in sources[0] and not os.path.exists(sources[0])
    if is_unquoted and looks_like_words(" ".join(sources)):
        sources = [" ".join(sources)]
    targets, varied = find_targets(sources, exclude or ()), comparison.read_varied(vary or ())
    count = len(targets) * prod(map(len, varied.values()))
    if count > _MOST_ROWS:
        raise UsageError(f"that is {count:,} rows, and compare makes at most {_MOST_ROWS:,}")
    overrides = options.read_overrides(input, settings, args)
    if len(targets) > 1:  # they may differ in layout
        overrides = replace(overrides, input=named_axes(overrides.input))
    # Beside a Python model, --arg is for that alone.
    has_code = any(runs_code(target.name) for target in targets)
    for_specs = replace(overrides, args={}) if has_code else overrides
    networks = (
        options.variants_of(target, overrides if runs_code(target.name) else for_specs)
        for target in targets
    )
    compared = comparison.compare(networks, varied, batch, mixes_layouts=len(targets) > 1)
    rows = list(output.tracked(compared, "Comparing", count, wanted=count > 1))
    if not rows:
        raise UsageError(f"nothing to compare: no spec in {listed(sources)}")
    found = [each for row in rows for each in row.diagnostics]
    if json or format == "json":
        output.write(comparison.as_json(rows))
        raise typer.Exit(code_for(found))
    ending.finish(
        _once_each([each for each in found if each.severity != "note"]),
        format,
        rich=lambda width: comparison.as_lines(rows, width),
        csv=lambda: comparison.as_csv(rows),
        markdown=lambda: comparison.as_grid(rows).markdown(),
        latex=lambda: comparison.as_grid(rows).latex(),
    )


def _once_each(found: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Keep one finding for each place, as variants fail alike and each row has its own numbers."""
    first: dict[object, Diagnostic] = {}
    for each in found:
        place = each.span and (each.span.source.name, each.span.line, each.span.column)
        first.setdefault((each.code, each.layer, place or each.message), each)
    return list(first.values())
