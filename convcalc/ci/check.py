"""The report of `check` on all its files, as text, JSON, Markdown and GitHub annotations."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from convcalc import output
from convcalc.api import analyze
from convcalc.ci.discovery import Target
from convcalc.ci.update import Update, with_updated_claims
from convcalc.core.checks.claims import format_figure
from convcalc.core.checks.confirmation import ForwardMode
from convcalc.core.layers.values import normalized
from convcalc.core.spec.build import build
from convcalc.core.spec.network import Network
from convcalc.core.table.findings import findings_lines, fix_text, place
from convcalc.core.table.grid import escape_markdown, markdown_table
from convcalc.core.table.styled import Line
from convcalc.diagnostics import Diagnostic, Span, SpecError, UsageError, in_file
from convcalc.sources import Overrides
from convcalc.wording import counted, listed, printable

_MOST_NAMED = 20
_BUDGET = re.compile(r"budget(\.|$)")


@dataclass
class CheckReport:
    """What has been found in the files that were checked so far."""

    in_words: bool = False
    passed: bool = False
    found: list[Diagnostic] = field(default_factory=list)
    checked: int = 0
    claims: int = 0
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each file or folder was skipped."""
    updates: list[Update] = field(default_factory=list)

    def check(
        self, target: Target, overrides: Overrides, forward: ForwardMode, *, update: bool
    ) -> None:
        """Add the findings for `target`. With `update`, its stale claims are first rewritten."""
        try:
            if not (network := target.read(overrides, bundled=False)):
                self.skipped[target.name] = target.skipped or "not a spec"
                return
            analysis = analyze(_with_strictest_budgets(network), forward=forward)
            if update and not analysis.is_broken and self._update(network):
                self.check(target, overrides, forward, update=False)
                return
            self.claims += len(network.claims)
            found = analysis.diagnostics
        except SpecError as error:
            found = list(error.diagnostics)
        self.found += found if self.in_words else in_file(target.name, found)
        self.checked += 1

    def _update(self, network: Network) -> bool:
        """Rewrite the network's file, and return whether it changed."""
        source = network.document.source
        data, updates = with_updated_claims(network)
        try:
            if updates:
                output.save(Path(source.name), data)
        except UsageError as error:
            self.found.append(Diagnostic("unwritable-file", str(error), Span(source)))
            return False
        self.updates += updates
        return bool(updates)

    @property
    def summary(self) -> str:
        counts = Counter(each.severity for each in self.found)
        tally = [counted(counts[key], key) for key in ("error", "warning", "note") if counts[key]]
        if not counts["error"]:
            right = counted(self.claims, "expected figure is right", "expected figures are right")
            tally[:0] = ["no errors", right] if self.claims else ["no errors"]
        files = f"{counted(self.checked, 'file')}, skipped {len(self.skipped):,}"
        return f"Checked {'the network' if self.in_words else files}: {', '.join(tally)}."

    def details(self) -> Iterator[str]:
        """Yield a line for each figure that was updated, and for each reason to skip."""
        for claim, right, _ in self.updates:
            what = f"{claim.figure} of {claim.layer or 'the network'}"
            change = f"{format_figure(claim.value)} → {format_figure(right)}"
            yield f"Updated {claim.span and place(claim.span)}: {what}, {change}"
        for reason in dict.fromkeys(self.skipped.values()):
            names = [name for name, why in self.skipped.items() if why == reason]
            more = "; --json names them all" if len(names) > _MOST_NAMED else ""
            yield f"Skipped ({reason}): {listed(names, most=_MOST_NAMED)}{more}"

    def to_lines(self, width: int) -> Iterator[Line]:
        yield from findings_lines(self.found, width)
        if self.passed or not self.in_words:
            if self.found:
                yield []
            yield [(self.summary, "green" if self.passed else "bold red")]
            yield from ([(line, "")] for line in self.details())

    def to_json(self) -> dict[str, Any]:
        updated = list(map(_update_json, self.updates))
        skipped = {"skipped": len(self.skipped), "skipped_files": list(self.skipped)}
        return {"files": self.checked, **skipped, **({"updated": updated} if updated else {})}

    def to_github(self) -> str:
        lines = [*map(_annotation, self.found), self.summary, *map(_escape, self.details())]
        return "".join(f"{line}\n" for line in lines)

    def to_markdown(self) -> str:
        parts = [f"{'✓' if self.passed else '✗'} **{self.summary}**\n"]
        if self.found:
            headings = ["Where", "Kind", "Finding", "What to do"]
            parts.append(markdown_table(headings, [False] * 4, map(_markdown_row, self.found)))
        if details := "".join(f"- {escape_markdown(line)}\n" for line in self.details()):
            parts.append(details)
        return "\n".join(parts)


def _with_strictest_budgets(network: Network) -> Network:
    """Keep the spec's own budgets where `--set` would loosen them."""
    document = network.document
    others = tuple(each for each in document.settings if not _BUDGET.match(normalized(each[0])))
    if len(others) == len(document.settings):
        return network
    budgets = [*network.budgets, *build(replace(document, settings=others)).budgets]
    strictest = {each.figure: each for each in sorted(budgets, key=lambda each: -each.value)}
    return replace(network, budgets=tuple(strictest.values()))


def _update_json(update: Update) -> dict[str, Any]:
    claim, span = update.claim, update.claim.span
    where = {"file": span and span.source.name, "line": span and span.line, "layer": claim.layer}
    return {**where, "figure": claim.figure, "before": claim.value, "after": update.right}


def _markdown_row(found: Diagnostic) -> list[str]:
    return [
        escape_markdown(place(found.span)) if found.span else "",
        f"{found.severity} `{found.code}`",
        "<br>".join(map(escape_markdown, [found.message, *found.notes])),
        "<br>".join(escape_markdown(fix_text(fix)) for fix in found.fixes),
    ]


def _escape(text: str) -> str:
    # GitHub's runner reads ##[ as a command wherever in a line it stands.
    return printable(text).replace("%", "%25").replace("##[", "## [")


def _annotation(found: Diagnostic) -> str:
    """Return the command that makes GitHub show a finding on its line."""
    span = found.span if found.span and found.span.source.is_file else None
    position = {"file": span.source.name, "line": span.line, "col": span.column} if span else {}
    properties = ",".join(
        f"{key}={_escape(str(value)).replace(':', '%3A').replace(',', '%2C')}"
        for key, value in {**position, "title": found.code}.items()
        if value
    )
    uses = (f"in the block used at {place(use)}" for use in found.uses)
    fixes = (f"fix: {fix_text(fix)}" for fix in found.fixes)
    # The job's log shows the text without its properties, so the text repeats the position.
    lines = [found.message + (f" ({place(span)})" if span else ""), *uses, *found.notes, *fixes]
    level = "notice" if found.severity == "note" else found.severity
    return f"::{level} {properties}::{'%0A'.join(map(_escape, lines))}"
