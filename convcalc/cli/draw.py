"""`convcalc draw`"""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from convcalc.cli import ending, options, output
from convcalc.diagnostics import UsageError, missing_extra
from convcalc.wording import listed

_ENDINGS = (".svg", ".png", ".pdf", ".mmd")


def command(
    source: options.Source,
    file: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A picture (.svg, .png, .pdf) or a Mermaid graph (.mmd).",
            show_default=False,
        ),
    ],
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
    from convcalc.api import analyze

    suffix = file.suffix.lower()
    if suffix not in _ENDINGS:
        raise UsageError(f"cannot draw to {file}: its name must end in {listed(_ENDINGS, 'or')}")
    if suffix != ".mmd" and not find_spec("matplotlib"):
        raise missing_extra("plot", f"a {suffix} picture")
    analysis = analyze(options.read_network(source, input, settings, args), forward="off")
    ending.require_working(analysis)
    if suffix == ".mmd":
        from convcalc.report.picture.mermaid import graph_mermaid

        output.save(file, graph_mermaid(analysis, depth).encode())
    else:
        from convcalc.report.picture.drawing import picture_file

        output.save(file, picture_file(analysis, depth, suffix[1:]))
    ending.finish(analysis.diagnostics)
