"""How a command ends: with its diagnostics, in the format that was asked for, and an exit code."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import typer

from convcalc import output
from convcalc.cli import Code, code_for
from convcalc.diagnostics import Diagnostic, SpecError


def finish(
    diagnostics: Sequence[Diagnostic],
    format: str = "",
    code: Code = Code.FINE,
    **reports: Callable[..., Any],
) -> NoReturn:
    """Print the report that `format` names and the diagnostics, and exit.

    `rich` takes a width and gives lines, `json` gives a mapping, and any other report gives text.
    """
    if format == "json":
        from convcalc.core.table.documents import diagnostics_json, dumps

        # Which spec was read is news for the person, not a finding about the network.
        output.report([found for found in diagnostics if found.code == "bundled-spec"])
        findings = [found for found in diagnostics if found.code != "bundled-spec"]
        output.write(dumps({**reports["json"](), "diagnostics": diagnostics_json(findings)}))
    else:
        if format == "rich":
            output.show(reports["rich"])
        elif format:
            output.write(reports[format]())
        output.report(diagnostics)
    raise typer.Exit(max(code_for(diagnostics), code))


@contextmanager
def errors_as(format: str, empty: Mapping[str, Any]) -> Iterator[None]:
    """End with the `empty` JSON, if that is the format, when the source gives no network."""
    try:
        yield
    except SpecError as error:
        finish(error.diagnostics, format if format == "json" else "", json=lambda: empty)
