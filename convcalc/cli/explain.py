"""The `convcalc explain` command."""

from typing import Annotated, Literal

from convcalc.cli import ending, options
from convcalc.cli.options import option


def command(
    source: options.Source,
    layer: Annotated[str | None, option("--layer NAME", "Only this layer or block.")] = None,
    format: Annotated[Literal["rich", "markdown", "latex", "json"], options.FORMAT] = "rich",
    json: options.Json = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Show the arithmetic, with the numbers filled in.

    \b
    Examples:
      convcalc explain 14x14x6 conv 16 f=5
      convcalc explain HxWxC conv K f=3 p=1
      convcalc explain lenet --layer CONV1 --format latex
    """
    from convcalc.api import analyze
    from convcalc.homework.explain import report

    format = "json" if json else format
    lettered = None
    with ending.errors_as(format, {"sections": []}):
        network = options.read_network(source, input, settings, args, may_guess_input=True)
        if any(node.problems for node in network.nodes):
            from convcalc.homework.letters import read_letters

            lettered = read_letters(network)
        analysis = lettered.analysis if lettered else analyze(network, forward="off")
    sections = report.explanation(analysis, layer, letters=bool(lettered))
    ending.finish(
        analysis.diagnostics,
        format,
        json=lambda: report.explain_json(sections),
        rich=lambda width: report.explain_lines(sections, width),
        markdown=lambda: report.explain_markdown(sections),
        latex=lambda: report.explain_latex(sections),
    )
