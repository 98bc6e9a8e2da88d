"""Errors, warnings and notes as data, with their places in the source."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

Severity = Literal["error", "warning", "note"]

# Findings that are not errors; `ignore` may name them.
ADVISORIES: dict[str, Severity] = {
    "pool-before-conv": "warning",
    "double-dense": "warning",
    "broadcast-add": "warning",
    "missing-flatten": "warning",
    "unused-layer": "warning",
    "swapped-layout": "warning",
    "not-utf8": "warning",
    "unknown-shape": "warning",
    "unmarked-column": "warning",
    "activation-drop": "note",
    "assumed-input": "note",
    "bundled-spec": "note",
    "folded-batchnorm": "note",
    "input-batch": "note",
    "no-batch-axis": "note",
    "one-filter": "note",
    "unread-tensor": "note",
}


class Source:
    """Where text came from: a file, standard input, or words on the command line."""

    def __init__(self, name: str, data: bytes = b"", *, is_file: bool = True) -> None:
        self.name = name
        self.data = data
        self.is_file = is_file

    @classmethod
    def typed(cls, name: str, text: str) -> "Source":
        return cls(name, text.encode(errors="replace"), is_file=False)

    @cached_property
    def lines(self) -> list[str]:
        text = self.data.decode(json.detect_encoding(self.data), errors="replace")
        for line_end in "\r\n", "\r", "\x85", "\u2028", "\u2029":
            text = text.replace(line_end, "\n")
        return text.split("\n")


class Span(NamedTuple):
    """A place in a source. Lines and columns count from 1; line 0 means the source as a whole."""

    source: Source
    line: int = 0
    column: int = 0
    length: int = 1


@dataclass(frozen=True)
class Fix:
    """Advice on a diagnostic. `set` holds what `--set` takes, if a setting can express it."""

    action: str
    set: Mapping[str, object] | None = None
    is_partial: bool = False
    """Whether it mends its error, but leaves or makes another."""
    caveat: str = "a later layer then fails"
    """What is said of it if it is partial."""

    @property
    def message(self) -> str:
        return f"{self.action} ({self.caveat})" if self.is_partial else self.action


class Lesson(str):
    """A note that teaches. It starts with its own label, `slip: ` or `right: `."""


@dataclass(frozen=True)
class Diagnostic:
    code: str
    message: str
    span: Span | None = None
    layer: str | None = None
    label: str = ""
    """A few words to print under the span."""
    notes: tuple[str, ...] = ()
    uses: tuple[Span, ...] = ()
    """The uses of the blocks that the span lies in, innermost first."""
    fixes: tuple[Fix, ...] = ()
    slip: str | None = None
    facts: Mapping[str, Any] = field(default_factory=dict)
    """The numbers behind the message, from which fixes are worked out."""

    @property
    def severity(self) -> Severity:
        return ADVISORIES.get(self.code, "error")


def in_file(file: str, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Point findings about an option at `file`, so that they can be told apart among many files."""

    def placed(found: Diagnostic) -> Diagnostic:
        source = found.span and found.span.source
        if source and (source.is_file or not source.name.startswith("--")):
            return found
        given = [f"given by {source.name} {source.lines[0]}"] if source else []
        return replace(found, span=Span(Source(file)), notes=(*found.notes, *given))

    return list(map(placed, diagnostics))


class SpecError(Exception):
    """The source is wrong in a way that leaves no network to analyse."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("; ".join(diagnostic.message for diagnostic in diagnostics))
        self.diagnostics = diagnostics

    def in_layer(self, name: str, uses: tuple[Span, ...]) -> list[Diagnostic]:
        return [replace(found, layer=name, uses=uses) for found in self.diagnostics]

    def as_one_mistake(self, mistake: str) -> tuple[Diagnostic, ...]:
        """Return the diagnostics, to be shown once however many layers make this `mistake`."""
        return tuple(replace(found, facts={"mistake": mistake}) for found in self.diagnostics)


class UsageError(Exception):
    """The request is wrong, not the network: a missing file or package, or a bad option."""


def refuse(code: str, message: str, span: Span | None, *advice: str | Fix) -> SpecError:
    """Return a SpecError with one diagnostic, for the caller to raise."""
    fixes = tuple(Fix(item) if isinstance(item, str) else item for item in advice)
    return SpecError(Diagnostic(code, message, span, fixes=fixes))


def missing_extra(extra: str, purpose: str) -> UsageError:
    return UsageError(
        f'{purpose} needs the `{extra}` extra: pip install ".[{extra}]" in a clone of convcalc, '
        f'or install "convcalc[{extra}] @ git+URL" from its repository'
    )
