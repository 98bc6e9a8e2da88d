"""`convcalc solve`"""

from typing import Annotated, Literal

import typer

from convcalc.cli import ending, options, output
from convcalc.cli.exits import Code
from convcalc.diagnostics import UsageError


def command(
    source: options.Source,
    key: Annotated[
        str,
        typer.Option(
            "--for",
            metavar="X",
            help="What --set takes, a key that one layer has, input, input.height or input.width.",
        ),
    ],
    want: Annotated[
        str | None,
        typer.Option(
            "--want", metavar="SHAPE", help="The shape to give; the channels may be left out."
        ),
    ] = None,
    at: Annotated[
        str | None,
        typer.Option(
            "--at", metavar="LAYER", help="The layer that is to give it, if not the last."
        ),
    ] = None,
    most: Annotated[
        int,
        typer.Option("--max", min=0, max=2**31 - 1, metavar="N", help="The largest value to try."),
    ] = 1024,
    format: Annotated[Literal["rich", "json"], options.FORMAT] = "rich",
    json: options.Json = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Find every value of a key, or input size, that works.

    \b
    Examples:
      convcalc solve 63x63x3 conv 8 f=7 --for padding --want 63x63
      convcalc solve unet --for input
      convcalc solve activity1d --for width --set budget.params=50k
    """
    from convcalc.layers.values import sizes
    from convcalc.report.solution import solution_json, solution_lines
    from convcalc.solver.solve import solve

    try:
        shape = None if want is None else sizes(want)
    except ValueError as error:
        raise UsageError(f"--want {error}") from None
    if at and not want:
        raise UsageError("--at says which layer --want is about, so it needs --want")
    as_json = json or format == "json"
    with ending.errors_as({"solutions": []} if as_json else None):
        network = options.read_network(source, input, settings, args)
        with output.progress_bar(
            "Reading the model", wanted=bool(network.document.reread)
        ) as progress:
            solution = solve(network, key, shape, at, most, progress)
    if not as_json:
        output.show(lambda width: solution_lines(solution, width))
    code = Code.FINE if solution.values else Code.WRONG_NETWORK
    ending.finish(network.document.notes, solution_json(solution) if as_json else None, code)
