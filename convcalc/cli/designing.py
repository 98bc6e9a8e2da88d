"""The commands for designing a network: `solve`, `compare`, `draw` and `convert`."""

import os
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Literal

import typer

from convcalc import output
from convcalc.cli import Code, code_for, ending, options
from convcalc.cli.options import argument, flag, option
from convcalc.diagnostics import UsageError
from convcalc.wording import listed


def solve(
    source: list[str] = options.SOURCE,
    key: str = option(
        "--for X",
        "What to find, such as padding, conv2.stride, input, input.width or an argument.",
        default=...,
    ),
    want: str | None = option("--want SHAPE", "The output shape that you want, such as 63x63."),
    at: str | None = option("--at LAYER", "The layer that --want is about, if not the last."),
    most: int = option("--max N", "The largest value to try.", default=1024, min=0, max=2**31 - 1),
    format: Literal["rich", "json"] = options.FORMAT,
    json: bool = options.JSON,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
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
    from convcalc.solver import solve as solver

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
            solution = solver.solve(variants, key, solver.Goal(shape, at), most, progress)
    code = Code.FINE if solution.values else Code.WRONG_NETWORK
    notes = variants.network.document.notes
    if solution.key.endswith(".filters"):  # they were left out to be found
        notes = tuple(note for note in notes if note.code != "one-filter")
    ending.finish(notes, format, solution, code)


_MOST_ROWS = 10_000


def compare(
    sources: list[str] = argument(
        "SOURCE", "Specs, folders of specs and models. Quote each network that is in words."
    ),
    vary: list[str] | None = option(
        "--vary KEY=V1,V2",
        "Make a row for each value, as in input=160,224 or conv2.kernel=3,5. Repeatable.",
    ),
    format: options.TableFormat = options.FORMAT,
    json: bool = options.JSON,
    batch: int = options.BATCH,
    exclude: list[str] | None = options.EXCLUDE,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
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
    from convcalc.core.spec.notations import looks_like_words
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
    own_overrides = (overrides if runs_code(target.name) else for_specs for target in targets)
    networks = map(options.variants_of, targets, own_overrides)
    compared = comparison.compare(networks, varied, batch, mixes_layouts=len(targets) > 1)
    rows = list(output.tracked(compared, "Comparing", count, wanted=count > 1))
    if not rows:
        raise UsageError(f"nothing to compare: no spec in {listed(sources)}")
    table = comparison.ComparisonTable(rows)
    if json or format == "json":  # each row holds its own findings
        output.write(table.json_text())
        raise typer.Exit(code_for(found for row in rows for found in row.diagnostics))
    ending.finish(table.findings(), format, table)


def draw(
    source: list[str] = options.SOURCE,
    file: Path = option(
        "--output -o FILE", "A picture (.svg, .png, .pdf) or a Mermaid graph (.mmd).", default=...
    ),
    no_bars: bool = flag("--no-bars", "Leave out the two bar charts, as for a slide."),
    depth: str | None = options.DEPTH,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
) -> None:
    """Draw the network as volumes, above bars of its sizes.

    Without --depth, a large network is folded until it can be read. Pictures need the extra
    `plot`; a Mermaid graph does not.

    \b
    Examples:
      convcalc draw lenet -o lenet.svg
      convcalc draw resnet50 --depth 2 -o resnet50.pdf
      convcalc draw 28x28x1 conv 8 f=3 pool 2 softmax 10 -o net.mmd
    """
    from convcalc.draw import format_for

    format_for(file)  # before a model takes its time to be read
    network = options.read_network(source, input, settings, args, may_guess_input=True)
    analysis = options.working_analysis(network)
    analysis.depth = options.read_depth(depth)
    analysis.draw(file, bars=not no_bars)
    ending.finish(analysis.diagnostics)


def convert(
    source: list[str] = options.SOURCE,
    to: Literal["yaml", "pytorch", "keras"] = option(
        "--to",
        "A spec, or a module whose build() returns the model.",
        default=...,
        case_sensitive=False,
    ),
    file: Path | None = option("--output -o FILE", "Write here, not to standard output."),
    force: bool = flag("--force", "Overwrite FILE if it exists."),
    only_eval: bool = options.EVAL,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
) -> None:
    """Write the network as a tidy spec, or as PyTorch or Keras code.

    \b
    Examples:
      convcalc convert lenet.yaml --to pytorch -o model.py
      convcalc convert net.onnx --to yaml
    """
    from convcalc.exporters.modes import analysis_to_write

    analysis = options.working_analysis(options.read_network(source, input, settings, args))
    written = analysis_to_write(analysis, only_eval=only_eval)
    match to:
        case "yaml":
            from convcalc.exporters.yaml import yaml_spec

            text = yaml_spec(written)
        case "pytorch":
            from convcalc.exporters.pytorch import pytorch_module

            text = pytorch_module(written)
        case "keras":
            from convcalc.exporters.keras import keras_module

            text = keras_module(written)
    if file is None:
        output.write(text)
    elif output.is_source(file, *source, analysis.network.document.source.name):
        problem = f"{file} is the source, which convert never writes over"
        raise UsageError(f"{problem}; name another file")
    elif os.path.isfile(file) and not force:
        raise UsageError(f"{file} exists; pass --force to overwrite it")
    else:
        output.save(file, text.encode())
    ending.finish(analysis.diagnostics)
