"""`check` on all its files: its report in each format, and `--update`, which rewrites stale figures."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from convcalc import output
from convcalc.api import analyze
from convcalc.ci.discovery import Target
from convcalc.core.checks.claims import claim_holds, format_figure, right_value
from convcalc.core.checks.confirmation import ForwardMode
from convcalc.core.engine.analysis import compute
from convcalc.core.layers import Shape
from convcalc.core.layers.values import normalized
from convcalc.core.spec.build import build
from convcalc.core.spec.document import span_of
from convcalc.core.spec.network import Claim, Network
from convcalc.core.spec.yaml_reader import read_yaml
from convcalc.core.table.findings import findings_lines, fix_text, place
from convcalc.core.table.grid import escape_markdown, markdown_table
from convcalc.core.table.styled import Line
from convcalc.diagnostics import Diagnostic, Source, Span, SpecError, UsageError, in_file
from convcalc.sources import Overrides
from convcalc.wording import counted, listed, printable

_MOST_NAMED = 20
_BUDGET = re.compile(r"budget(\.|$)")
_LINE_END = re.compile("\r\n|[\n\r\x85\u2028\u2029]")
_ENCODINGS = {b"\xff\xfe": "utf-16-le", b"\xfe\xff": "utf-16-be"}
_MAY_HOLD_CLAIMS = {"args", "input", "blocks", "layers", "expect", "budget"}
_FARTHEST = 2000
"""How far a value may stand from its place, behind an anchor or in folded lines."""


class Edit(NamedTuple):
    start: int
    end: int
    text: str


class Update(NamedTuple):
    claim: Claim
    right: int | tuple[int, ...]
    edits: list[Edit]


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


def with_updated_claims(network: Network) -> tuple[bytes, list[Update]]:
    """Return the network's file with its stale figures made right, and those figures.

    A figure stays if anything would change with it, as through a YAML anchor or a block.
    """
    file = _File(network.document.source, network.document.key)
    by_place: dict[int, list[Update]] = {}
    for claim, right in _stale_claims(network):
        if right is not None and (edits := file.edits(claim, right)):
            by_place.setdefault(edits[0].start, []).append(Update(claim, right, edits))
    safe = _harmless([*by_place.values()], network, file)
    return file.with_updates(safe), safe


def _stale_claims(network: Network) -> Iterator[tuple[Claim, Any]]:
    analysis = compute(network)
    for claim in network.claims:
        if not claim_holds(analysis, claim):
            yield claim, _as_claimed(claim, right_value(analysis, claim))


def _as_claimed(claim: Claim, right: Any) -> Any:
    """Write `right` in the claim's own form: as a column, without channels, or as one number."""
    if isinstance(right, tuple) and not isinstance(right, Shape):
        return right[:1] if len(claim.value) == len(set(right)) == 1 else right
    if not isinstance(right, Shape):
        return right
    if len(right.spatial) == len(claim.value) > 1:
        return right.spatial
    return (*right.axes, 1) if not right.spatial and claim.value[1:] == (1,) else right.axes


def _harmless(groups: Sequence[list[Update]], network: Network, file: "_File") -> list[Update]:
    """Keep the updates that change nothing else. Each group has one place in the text."""
    updates = [update for group in groups for update in group]
    if not updates or _changes_only_claims(updates, network, file):
        return updates
    half = len(groups) // 2
    halves = (groups[:half], groups[half:]) if half else ()
    return [update for part in halves for update in _harmless(part, network, file)]


def _changes_only_claims(updates: Sequence[Update], network: Network, file: "_File") -> bool:
    key = attrgetter("layer", "figure")

    def the_rest(network: Network) -> list[object]:
        return [
            [(node.name, node.layer, node.needs, node.problems) for node in network.nodes],
            [(key(budget), budget.value) for budget in network.budgets],
            [(key(each), key(each) in changed or each.value) for each in network.claims],
            network.header.copy_with(**dict.fromkeys(_MAY_HOLD_CLAIMS)),
            file.around_the_spec(network.document.source),
        ]

    changed = {key(update.claim) for update in updates}
    try:
        document = read_yaml(Source(file.source.name, file.with_updates(updates)), file.key)
        after = build(replace(document, call_reader=network.document.call_reader))
    except (SpecError, UsageError):
        return False
    still_stale = (key(claim) for claim, _ in _stale_claims(after))
    return the_rest(after) == the_rest(network) and changed.isdisjoint(still_stale)


class _File:
    """A spec's text, which keeps its byte order mark and line ends when it is edited."""

    def __init__(self, source: Source, key: str) -> None:
        self.source, self.key = source, key
        self.encoding = _ENCODINGS.get(source.data[:2], "utf-8")
        self.text = source.data.decode(self.encoding, errors="surrogateescape")
        self.line_starts = [0, *(found.end() for found in _LINE_END.finditer(self.text))]

    def around_the_spec(self, source: Source) -> list[object]:
        """Return what `source` holds beside the spec, where that is under a key."""
        if not self.key:
            return []
        around, level = [], dict(read_yaml(source).root)
        for part in self.key.split("."):
            around.append(outer := dict(level))
            level = outer.pop(part)
        return [*around]

    def with_updates(self, updates: Sequence[Update]) -> bytes:
        parts, done = [], 0
        for start, end, text in sorted({edit for update in updates for edit in update.edits}):
            parts += [self.text[done:start], text]
            done = end
        return "".join([*parts, self.text[done:]]).encode(self.encoding, errors="surrogateescape")

    def edits(self, claim: Claim, right: int | tuple[int, ...]) -> list[Edit]:
        """Return the edits that write `right`, or none if the claim is not in this file."""
        is_list = isinstance(claim.typed, list)
        words: list[Edit] = []
        for typed in claim.typed if is_list else [claim.typed]:
            if typed is not None:
                word = self._find(str(typed), span_of(typed), words[-1].end if words else 0)
                if word is None:
                    return []
                words.append(word)
        if isinstance(right, int):
            separator = re.search(r"(?<=\d)[,_ \xa0\u202f](?=\d)", words[0].text)
            written = f"{right:,}".replace(",", separator[0] if separator else "")
            return [words[0]._replace(text=written)]
        found = ((w.start, each) for w in words for each in re.finditer(r"(?<![-\d])\d+", w.text))
        sizes = [Edit(at + each.start(), at + each.end(), each[0]) for at, each in found]
        return self._resized(sizes, right, ", " if is_list else "x") if sizes else []

    def _find(self, typed: str, span: Span | None, after: int) -> Edit | None:
        if not (span and span.line and span.source is self.source):
            return None
        start = max(self.line_starts[span.line - 1] + span.column - 1, after)
        pattern = re.compile(rf"(?<![\w&]){re.escape(typed)}(?!\w)")
        found = pattern.search(self.text, start, start + _FARTHEST)
        return Edit(*found.span(), typed) if found else None

    def _resized(self, sizes: list[Edit], right: tuple[int, ...], separator: str) -> list[Edit]:
        """Replace the sizes one by one, so that whatever stands between them stays."""
        if len(sizes) > 1:
            separator = re.sub(r"[ \t]+#[^\r\n]*", "", self.text[sizes[-2].end : sizes[-1].start])
        *edits, last = (old._replace(text=str(new)) for old, new in zip(sizes, right, strict=False))
        if "#" in self.text[last.end : sizes[-1].end]:
            return []  # a comment would go with an axis that is dropped
        added = "".join(f"{separator}{size}" for size in right[len(sizes) :])
        return [*edits, Edit(last.start, sizes[-1].end, last.text + added)]
