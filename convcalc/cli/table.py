"""The commands to start with: `table`, and `specs` for a network to try it on."""

from types import SimpleNamespace

from convcalc import output
from convcalc.cli import ending, options
from convcalc.cli.options import argument, flag, option
from convcalc.diagnostics import Source, UsageError
from convcalc.wording import listed

_COLUMNS_HELP = (
    "More columns: weights, biases, trainable, non_trainable, macs, flops, "
    "receptive_field, jump, weight_bytes, activation_bytes, memory or all."
)


def table(
    source: list[str] = options.SOURCE,
    format: options.TableFormat = options.FORMAT,
    json: bool = options.JSON,
    columns: str = option("--columns LIST", _COLUMNS_HELP, default="", show_default=False),
    blank: bool = flag("--blank", "Leave the answers empty, as a question sheet."),
    depth: str | None = options.DEPTH,
    human: bool = flag("--human", "Round figures, as in 25.6M."),
    batch: int = options.BATCH,
    forward: options.Forward = options.FORWARD,
    max_memory: str = options.MAX_MEMORY,
    input: str | None = options.INPUT,
    settings: list[str] | None = options.SETTINGS,
    args: list[str] | None = options.ARGS,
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
            from convcalc.homework.letters.substitution import read_letters

            lettered = read_letters(network, forward=forward != "off")
    if lettered:
        from convcalc.homework.letters.formulas import FormulaView, formulas_json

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
    report = SimpleNamespace(
        to_json=lambda: formulas_json(view) if lettered else documents.table_json(view),
        to_lines=lambda width: table_lines(view, width),
        to_csv=lambda: documents.table_csv(view),
        to_markdown=lambda: documents.table_markdown(view),
        to_latex=lambda: documents.table_latex(view),
    )
    ending.finish(analysis.diagnostics, format, report)


def specs(name: str | None = argument("NAME", "The spec to print.", default=None)) -> None:
    """List the bundled specs, or print one to start from.

    \b
    Examples:
      convcalc specs
      convcalc specs lenet > mine.yaml
    """
    from convcalc.sources import bundled_specs, find_bundled

    if name is None:
        from convcalc.core.spec.yaml_reader import read_yaml
        from convcalc.core.table.styled import labelled

        sources = (Source(stem, path.read_bytes()) for stem, path in bundled_specs().items())
        items = [(each.name, read_yaml(each).root["description"], "") for each in sources]
        output.show(lambda width: labelled(items, width, label_style="bold"))
    elif path := find_bundled(name):
        output.write(path.read_text(encoding="utf-8"))
    else:
        names = listed(bundled_specs(), "or", most=40)
        raise UsageError(f"there is no bundled spec `{name}`: choose from {names}")
