"""Diagnostics as GitHub Actions annotations."""

from convcalc.diagnostics import Diagnostic
from convcalc.report.findings import fix_text, place
from convcalc.wording import printable

_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def escape(text: str) -> str:
    # The runner reads ##[ as a command wherever in a line it stands.
    return printable(text).replace("%", "%25").replace("##[", "## [")


def annotation(found: Diagnostic) -> str:
    span = found.span
    place_of = (
        {"file": span.source.name, "line": span.line, "col": span.column}
        if span and span.source.is_file
        else {}
    )
    properties = ",".join(
        f"{key}={escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in {**place_of, "title": found.code}.items()
        if value
    )
    uses = (f"in the block used at {place(use)}" for use in found.uses)
    fixes = (f"fix: {fix_text(fix)}" for fix in found.fixes)
    # The job's log shows the text without its properties.
    where = f" ({place(span)})" if span and place_of else ""
    lines = [found.message + where, *uses, *found.notes, *fixes]
    return f"::{_COMMANDS[found.severity]} {properties}::{'%0A'.join(map(escape, lines))}\n"
