"""The `convcalc table` command."""

from typing import Annotated

from convcalc import output
from convcalc.cli import ending, options
from convcalc.cli.options import option

_COLUMNS_HELP = (
    "More columns: weights, biases, trainable, non_trainable, macs, flops, "
    "receptive_field, jump, weight_bytes, activation_bytes, memory or all."
)


def command(
    source: options.Source,
    format: options.TableFormat = "rich",
    json: options.Json = False,
    columns: Annotated[str, option("--columns LIST", _COLUMNS_HELP, show_default=False)] = "",
    blank: Annotated[
        bool, option("--blank", "Leave the answers empty, as a question sheet.")
    ] = False,
    depth: options.Depth = None,
    human: Annotated[bool, option("--human", "Round figures, as in 25.6M.")] = False,
    batch: options.Batch = 1,
    forward: options.Forward = "auto",
    max_memory: options.MaxMemory = "4GiB",
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Show each layer's activation shape, size and parameters.

    \b
    Examples:
      convcalc table lenet.yaml
      convcalc table resnet50 --columns macs,memory --human
      convcalc table 28x28x1 conv 8 f=3 pool 2 softmax 10
    """
    from convcalc.api import analyze
    from convcalc.core.table.terminal import table_lines
    from convcalc.core.table.view import TableView, named_columns

    format = "json" if json else format
    lettered = None
    chosen = named_columns(columns), options.read_depth(depth), human, format == "rich", blank
    if format != "rich":
        from convcalc.core.table import documents
    with ending.errors_as(format, documents.unreadable_table_json() if format == "json" else {}):
        network = options.read_network(source, input, settings, args, may_guess_input=True)
        if any(node.problems for node in network.nodes):
            from convcalc.homework.letters import read_letters

            lettered = read_letters(network, forward=forward != "off")
    if lettered:
        from convcalc.homework.letters.report import FormulaView, formulas_json

        analysis, analysis.batch = lettered.analysis, batch
        view: TableView = FormulaView(analysis, *chosen, lettered=lettered)
    else:
        limit = options.memory_limit(max_memory)
        with output.progress_bar("Forward pass", wanted=forward == "values") as progress:
            analysis = analyze(
                network, forward=forward, batch=batch, max_memory=limit, progress=progress
            )
        view = TableView(analysis, *chosen)
    if blank:  # a note may give an answer away
        analysis.diagnostics = [each for each in analysis.diagnostics if each.severity != "note"]
    ending.finish(
        analysis.diagnostics,
        format,
        json=lambda: formulas_json(view) if lettered else documents.table_json(view),
        rich=lambda width: table_lines(view, width),
        csv=lambda: documents.table_csv(view),
        markdown=lambda: documents.table_markdown(view),
        latex=lambda: documents.table_latex(view),
    )
