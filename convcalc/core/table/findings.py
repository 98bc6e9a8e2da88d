"""Diagnostics in a terminal: what is wrong, where, why, and what mends it."""

import json
import shlex
from collections.abc import Callable, Iterator, Sequence

from convcalc.core.table.styled import Line, paragraph, width_of, wrapped
from convcalc.diagnostics import Diagnostic, Fix, Lesson, Span

_COLOURS = {"error": "bold red", "warning": "bold amber", "note": "bold blue"}
_LONGEST_LINE = 120


def place(span: Span) -> str:
    """Return the span as `file:line:column`, as far as those are known."""
    return ":".join(map(str, filter(None, (span.source.name, span.line, span.column))))


def _option_value(value: object) -> str:
    sizes = value if isinstance(value, list) else []
    if sizes[1:] and all(isinstance(size, int) and size > 0 for size in sizes):
        return "x".join(map(str, sizes))
    return value if isinstance(value, str) else json.dumps(value)


def fix_options(fix: Fix) -> str:
    """Return the options that apply a fix, unless they are too many to type."""
    if not fix.set or len(fix.set) > 4:
        return ""
    words: list[str] = []
    for key, value in fix.set.items():
        text = _option_value(value)
        words += ["--input", text] if key == "input" else ["--set", f"{key}={text}"]
    return shlex.join(words)


def fix_text(fix: Fix) -> str:
    return ": ".join(filter(None, [fix.message, fix_options(fix)]))


def fix_keywords(fix: Fix) -> str:
    """Return the keywords of `summary` and `load` that apply a fix."""
    if not fix.set or len(fix.set) > 4:
        return ""
    others = {key: value for key, value in fix.set.items() if key != "input"}
    input = [f"input={fix.set['input']}"] if "input" in fix.set else []
    return ", ".join([*input, f"set={others}"] if others else input)


def findings_lines(
    diagnostics: Sequence[Diagnostic], width: int, applying: Callable[[Fix], str] = fix_options
) -> Iterator[Line]:
    for number, found in enumerate(diagnostics):
        if number:
            yield []
        yield from _lines(found, width, applying)


def _lines(found: Diagnostic, width: int, applying: Callable[[Fix], str]) -> Iterator[Line]:
    colour, span = _COLOURS[found.severity], found.span
    head = f"{found.severity}[{found.code}]"
    first, *rest = wrapped(f"{head}: {found.message}", width)
    emphasis = "" if found.severity == "note" else "bold"
    yield [(head, colour), (first[len(head) :], emphasis)]
    yield from paragraph(" ".join(rest), width, emphasis, indent=2)
    margin = " " * len(str(span.line if span else 0))
    # Whoever has just typed a claim needs the lesson, not to be shown the claim.
    if span and (span.source.is_file or found.code != "claim-mismatch"):
        yield [(f"{margin}--> ", "dim"), (place(span), "")]
        yield from _excerpt(span, found.label, margin, colour, width)
    for use in found.uses:
        yield from _aside(margin, "note", f"in the block used at {place(use)}", width)
    for note in found.notes:
        kind, text = note.split(": ", 1) if isinstance(note, Lesson) else ("note", note)
        yield from _aside(margin, kind, text, width)
    for fix in found.fixes:
        yield from _aside(margin, "fix" if fix.set else "help", fix.message, width, applying(fix))


def _aside(margin: str, kind: str, text: str, width: int, options: str = "") -> Iterator[Line]:
    lead = f"{margin} = {kind}: "
    parts = wrapped(f"{text}:" if options else text, width - len(lead))
    lines = [[(" " * len(lead), ""), (part, "")] for part in parts]
    lines[0][0] = lead, "green" if kind in ("fix", "right") else "dim"
    # Options stay in one piece, so that they can be copied.
    if options and len(lead) + width_of(parts[-1]) + 1 + width_of(options) > width:
        lines.append([(" " * len(lead), ""), (options, "blue")])
    elif options:
        lines[-1].append((f" {options}", "blue"))
    yield from lines


def _excerpt(span: Span, label: str, margin: str, colour: str, width: int) -> Iterator[Line]:
    lines = span.source.lines
    if not 0 < span.line <= len(lines) or not lines[span.line - 1].strip():
        return
    line, start = lines[span.line - 1].replace("\t", " "), max(span.column - 1, 0)
    room = max(min(width - len(margin) - 3, _LONGEST_LINE), 20)
    if len(line) > room:
        first = max(min(start - room // 2, len(line) - room + 1), 0)
        if first:
            line, start = "…" + line[first:], start - first + 1
        line = line if len(line) <= room else line[: room - 1] + "…"
    indent = width_of(line[:start])
    carets = "^" * max(width_of(line[start : start + span.length]), 1)
    bar = (f"{margin} | ", "dim")
    yield [bar]
    yield [(f"{span.line} | ", "dim"), (line, "")]
    if label and indent + len(carets) + 1 + len(label) > room:
        yield [bar, (" " * indent + carets, colour)]
        yield [bar, (label.rjust(min(indent + len(label), room)), colour)]
    else:
        yield [bar, (f"{' ' * indent}{carets} {label}", colour)]
