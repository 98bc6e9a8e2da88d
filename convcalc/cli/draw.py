"""The `convcalc draw` command."""

from pathlib import Path
from typing import Annotated

from convcalc.cli import ending, options
from convcalc.cli.options import option


def command(
    source: options.Source,
    file: Annotated[
        Path, option("--output -o FILE", "A picture (.svg, .png, .pdf) or a Mermaid graph (.mmd).")
    ],
    no_bars: Annotated[
        bool, option("--no-bars", "Leave out the two bar charts, as for a slide.")
    ] = False,
    depth: options.Depth = None,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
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
