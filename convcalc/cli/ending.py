"""How a command ends: with its diagnostics, in the format that was asked for, and an exit code."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn

import typer

from convcalc import output
from convcalc.cli import Code, code_for
from convcalc.diagnostics import Diagnostic, SpecError


def finish(
    diagnostics: Sequence[Diagnostic], format: str = "", report: Any = None, code: Code = Code.FINE
) -> NoReturn:
    """Print the report in `format` and the diagnostics, and exit.

    A report has `to_lines(width)`, `to_json()` for a mapping, and text from the likes of `to_csv()`.
    """
    if format == "json":
        from convcalc.core.table.documents import diagnostics_json, dumps

        # Which spec was read is news for the person, not a finding about the network.
        output.report([found for found in diagnostics if found.code == "bundled-spec"])
        findings = [found for found in diagnostics if found.code != "bundled-spec"]
        output.write(dumps({**report.to_json(), "diagnostics": diagnostics_json(findings)}))
    else:
        if format == "rich":
            output.show(report.to_lines)
        elif format:
            output.write(getattr(report, f"to_{format}")())
        output.report(diagnostics)
    raise typer.Exit(max(code_for(diagnostics), code))


@contextmanager
def errors_as(format: str, empty: Mapping[str, Any]) -> Iterator[None]:
    """End with the `empty` JSON, if that is the format, when the source gives no network."""
    try:
        yield
    except SpecError as error:
        report = SimpleNamespace(to_json=lambda: empty)
        finish(error.diagnostics, format if format == "json" else "", report)
