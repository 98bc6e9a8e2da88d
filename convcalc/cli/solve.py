"""The `convcalc solve` command."""

from functools import partial
from typing import Annotated, Literal

from convcalc import output
from convcalc.cli import Code, ending, options
from convcalc.cli.options import option
from convcalc.diagnostics import UsageError


def command(
    source: options.Source,
    key: Annotated[
        str,
        option(
            "--for X",
            "What to find, such as padding, conv2.stride, input, input.width or an argument.",
        ),
    ],
    want: Annotated[
        str | None, option("--want SHAPE", "The output shape that you want, such as 63x63.")
    ] = None,
    at: Annotated[
        str | None, option("--at LAYER", "The layer that --want is about, if not the last.")
    ] = None,
    most: Annotated[
        int, option("--max N", "The largest value to try.", min=0, max=2**31 - 1)
    ] = 1024,
    format: Annotated[Literal["rich", "json"], options.FORMAT] = "rich",
    json: options.Json = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Find every padding, input size or other setting that works.

    \b
    Examples:
      convcalc solve 63x63x3 conv 8 f=7 --for padding --want 63x63
      convcalc solve unet --for input
      convcalc solve activity1d --for width --set budget.params=50k
      convcalc solve model.py:Net --input 3x32x32 --for width --set budget.params=1M
    """
    from convcalc.ci.discovery import Target
    from convcalc.core.layers.values import sizes
    from convcalc.solver.report import solution_json, solution_lines
    from convcalc.solver.search import Goal
    from convcalc.solver.solve import solve_source

    try:
        shape = None if want is None else sizes(want)
    except ValueError as error:
        raise UsageError(f"--want {error}") from None
    if at and not want:
        raise UsageError("--at says which layer --want is about, so it needs --want")
    format = "json" if json else format
    with ending.errors_as(format, {"solutions": []}):
        target = Target(" ".join(source), is_named=True)
        variants = options.variants_of(target, options.read_overrides(input, settings, args))
        start = variants.start
        is_slow = not start or bool(start.document.model) or most * len(start.nodes) > 500_000
        with output.progress_bar("Solving", wanted=is_slow) as progress:
            solution = solve_source(variants, key, Goal(shape, at), most, progress)
    code = Code.FINE if solution.values else Code.WRONG_NETWORK
    notes = variants.network.document.notes
    if solution.key.endswith(".filters"):  # they were left out to be found
        notes = tuple(note for note in notes if note.code != "one-filter")
    lines = partial(solution_lines, solution)
    ending.finish(notes, format, code, rich=lines, json=lambda: solution_json(solution))
