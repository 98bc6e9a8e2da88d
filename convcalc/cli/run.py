"""The `convcalc run` command."""

from functools import partial
from math import isfinite
from pathlib import Path
from typing import Annotated, Literal

from convcalc import output
from convcalc.cli import ending, options
from convcalc.cli.options import option
from convcalc.diagnostics import UsageError


def command(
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
    from convcalc.homework.run.values import run

    if std is not None and not isfinite(std):
        raise UsageError(f"--std must be a number, not {std}")
    format = "json" if json else format
    with ending.errors_as(format, {"layers": [], "losses": None, "cost": None}):
        analysis = options.working_analysis(options.read_network(source, input, settings, args))
        watched = analysis.rows[analysis.network.find(layer).rows[-1]] if layer else None
        with output.progress_bar("Forward pass") as progress:
            result = run(
                analysis,
                seed=seed,
                std=std,
                data=data,
                labels=[] if labels is None else [label.strip() for label in labels.split(",")],
                max_memory=options.memory_limit(max_memory),
                progress=progress,
                watched=watched,
            )
    lines = partial(run_lines, analysis, result, watched)
    ending.finish(analysis.diagnostics, format, rich=lines, json=lambda: run_json(result, watched))
