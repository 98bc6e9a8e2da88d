"""Verdicts on one person's answers. A mistake counts once: what is built on it `follows`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cached_property
from itertools import cycle, islice
from math import prod
from operator import mul
from typing import Any, Literal, NamedTuple

from convcalc import layers
from convcalc.checks.claims import NOUNS, expected, figure_of, matches, rows_of, why_unknown
from convcalc.diagnostics import Diagnostic, Lesson
from convcalc.engine.analysis import Analysis
from convcalc.engine.graph import chain
from convcalc.engine.row import Row, make_row
from convcalc.layers import Shape, ShapeError
from convcalc.layers.values import squeezed
from convcalc.spec.network import Claim
from convcalc.teaching.feedback import right_working, slips_behind
from convcalc.teaching.slips import Slip
from convcalc.wording import by

Verdict = Literal["right", "follows", "wrong", "blank"]
NAMES = {
    **NOUNS,
    "shape": "shape",
    "size": "size",
    "receptive_field": "receptive field",
    "jump": "jump",
}

# A figure, and those of the same layer that it can be worked out from by a factor.
_MULTIPLE_OF = {
    "flops": ("macs",),
    "macs": ("weights",),
    "activation_bytes": ("size",),
    "weight_bytes": ("params",),
    "trainable": ("params",),
}
_ON_THE_INPUT = ("receptive_field", "jump")
_FARTHEST_ANSWER = 100


def plain(value: Any) -> Any:
    return value.axes if isinstance(value, Shape) else value


def written(value: Any) -> str:
    if value is None:
        return "unknown"
    if isinstance(value, int):
        return f"{value:,}"
    return by(plain(value))


class Mark(NamedTuple):
    claim: Claim
    expected: Any
    verdict: Verdict
    slips: Sequence[Slip] = ()
    working: str = ""
    """How the right answer comes about, or what an answer follows from."""

    @property
    def slip(self) -> str | None:
        return self.slips[0].name if self.slips else None

    def diagnostic(self) -> Diagnostic:
        claim, figure = self.claim, self.claim.figure
        right, given = written(self.expected), written(claim.value)
        if self.expected is None and self.working:
            problem = f"may not have {given} {NOUNS.get(figure, 'as its shape')}"
        elif figure == "shape":
            problem = f"gives {right}, not {given}"
        elif figure in NOUNS:
            problem = f"has {right} {NOUNS[figure]}, not {given}"
        elif self.expected:
            problem = f"has a {NAMES[figure]} of {right}, not {given}"
        else:
            problem = f"sees no window on the input, so it has no {NAMES[figure]}"
        notes: list[str] = [Lesson.of("slip", str(slip)) for slip in self.slips]
        if self.verdict == "follows":
            notes.append(f"{given} {self.working}, so it is no new mistake")
        elif self.working:
            notes.append(
                self.working if self.expected is None else Lesson.of("right", self.working)
            )
        name, uses = (claim.subject.name, claim.subject.uses) if claim.subject else (None, ())
        return Diagnostic(
            "claim-mismatch",
            f"{name or 'the network'} {problem}",
            claim.span,
            name,
            notes=tuple(notes),
            uses=uses,
            slip=self.slip,
            facts={"claim": claim, "figure": figure, "right": plain(self.expected)},
        )


class _View(NamedTuple):
    """The rows as they would be if someone's answers were right; only those that differ."""

    rows: dict[int, Row]
    causes: dict[int, Claim]
    """The answer that makes each differ."""


class Marker:
    """It remembers its work, as a class makes the same few mistakes."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self._expected: dict[object, Any] = {}
        self._redone: dict[object, Row | None] = {}
        self._feedback: dict[object, tuple[list[Slip], str]] = {}

    def mark(self, claims: Sequence[Claim]) -> list[Mark]:
        """A claim without a value is a question left blank, or an answer that is unreadable."""
        marks = list(map(self._plain_mark, claims))
        if any(mark.verdict == "wrong" for mark in marks):
            paper = _Paper(self, [mark for mark in marks if mark.claim.value is not None])
            marks = [paper.explained(mark) if mark.verdict == "wrong" else mark for mark in marks]
        return marks

    def _plain_mark(self, claim: Claim) -> Mark:
        question = _question(claim)
        if question not in self._expected:
            self._expected[question] = expected(self.analysis, claim)
        right = self._expected[question]
        if claim.value is None:
            return Mark(claim, right, "wrong" if claim.typed else "blank")
        return Mark(claim, right, "right" if matches(claim, right) else "wrong")

    def redone(self, row: Row, arriving: tuple[Shape, ...]) -> Row | None:
        """The row for other inputs, if the layer can take them."""
        key = row.position, arriving
        if key not in self._redone:
            self._redone[key] = None
            with suppress(ShapeError):
                output = row.layer.output_shape(*arriving)
                dtype = self.analysis.network.header.dtype
                self._redone[key] = make_row(row.position, row.node, arriving, output, dtype)
        return self._redone[key]

    def feedback(self, mark: Mark, view: _View) -> tuple[list[Slip], str]:
        """A slip may have been made on the person's own earlier numbers, or on the right ones."""
        claim, analysis = mark.claim, self.analysis
        rows = rows_of(analysis, claim)
        own = [view.rows.get(row.position, row) for row in rows]
        key = _question(claim), claim.value, tuple(row.arriving for row in own)
        if key in self._feedback:
            return self._feedback[key]
        if mark.expected is None:
            return [], "" if claim.figure in _ON_THE_INPUT else why_unknown(rows)
        figure, given = claim.figure, claim.value
        slips = slips_behind(analysis, rows, figure, given, mark.expected)
        if not slips and own != rows:
            slips = slips_behind(analysis, own, figure, given, figure_of(analysis, figure, own))
        self._feedback[key] = slips, right_working(analysis, rows, figure, given)
        return self._feedback[key]


def _question(claim: Claim) -> tuple[range | None, str]:
    return claim.subject.rows if claim.subject else None, claim.figure


def _as_shape(given: tuple[int, ...], like: Shape) -> Shape | None:
    """The whole shape that an answer means, which may be short or long for a layer's."""
    if min(given) < 1:
        return None
    if not like.spatial and len(squeezed(given)) < 2:
        return like.with_axes([prod(given)])
    if len(given) == len(like.spatial):
        return like.with_(given)
    return like.with_axes(given)


class _Paper:
    """One person's answers, some of them wrong."""

    def __init__(self, marker: Marker, marks: Sequence[Mark]) -> None:
        claims = [mark.claim for mark in marks]
        wrong = [mark.claim for mark in marks if mark.verdict == "wrong"]
        self.marker, self.analysis = marker, marker.analysis
        self.answers = {_question(claim): claim for claim in claims}
        self.by_end = {
            (claim.subject.rows[-1], claim.figure): claim for claim in claims if claim.subject
        }
        self.wrong = {_question(claim) for claim in wrong}
        self.mistakes = figures = Counter(claim.figure for claim in wrong)
        self.views = [self._view(by_size=False) if "shape" in figures else _View({}, {})]
        if "size" in figures:
            self.views.append(self._view(by_size=True))

    def _view(self, *, by_size: bool) -> _View:
        """`by_size` hands on a wrong size as a vector, as a dense layer may be worked from it."""
        view, rows = _View({}, {}), self.analysis.by_position
        handed: dict[int, tuple[Shape, Claim]] = {}
        for at, row in rows.items():
            if causes := [handed[source][1] for source in row.node.needs if source in handed]:
                arriving = (handed[s][0] if s in handed else rows[s].output for s in row.node.needs)
                if own := self.marker.redone(row, tuple(arriving)):
                    view.rows[at], view.causes[at] = own, causes[0]
                    handed[at] = own.output, causes[0]
            if said := self.by_end.get((at, "shape")):
                handed.pop(at, None)
                shape = _as_shape(said.value, view.rows.get(at, row).output)
                if shape and _question(said) in self.wrong:
                    handed[at] = shape, said
            size = self.by_end.get((at, "size"))
            if by_size and size and size.value and _question(size) in self.wrong:
                handed[at] = row.output.with_axes([size.value]), size
        return view

    def explained(self, mark: Mark) -> Mark:
        if (claim := mark.claim).value is None:
            return mark
        for value, basis in self._consequences(claim) if mark.expected is not None else ():
            if matches(claim, value):
                return mark._replace(verdict="follows", working=f"follows from {basis}")
        slips, working = self.marker.feedback(mark, self.views[0])
        return mark._replace(slips=slips, working=working)

    def _consequences(self, claim: Claim) -> Iterator[tuple[Any, str]]:
        """What the answer would be, given the others, and given which."""
        analysis, figure = self.analysis, claim.figure
        rows = rows_of(analysis, claim)
        if figure in _ON_THE_INPUT:
            yield from self._along_the_chain(figure, rows[-1])
            return
        for view in self.views:
            own = [view.rows.get(row.position, row) for row in rows]
            yield from self._within_the_row(claim, own)
            if causes := [view.causes[row.position] for row in rows if row.position in view.causes]:
                yield figure_of(analysis, figure, own), _cited(causes[-1])
            if len(rows) > 1 and figure in NOUNS and self.mistakes[figure] > 1:
                yield self._sum_of_parts(claim, own), "the answers for the layers"
        if figure == "shape" and not claim.subject and (rows[-1].position, figure) in self.by_end:
            said = self.by_end[rows[-1].position, figure]
            yield said.value, _cited(said)

    def _within_the_row(self, claim: Claim, own: Sequence[Row]) -> Iterator[tuple[Any, str]]:
        (place, figure), last = _question(claim), own[-1]
        shape = self.answers[place, "shape"] if (place, "shape") in self.wrong else None
        if shape and place and (meant := _as_shape(shape.value, last.output)):
            layer = last.layer
            if figure in ("size", "activation_bytes"):
                yield figure_of(self.analysis, figure, [last._replace(output=meant)]), _cited(shape)
            elif figure in ("macs", "flops") and isinstance(layer, layers.Convolution):
                each = getattr(last, figure) // prod(last.output.spatial)
                yield each * prod(meant.spatial), _cited(shape)
        for other in _MULTIPLE_OF.get(figure, ()):
            base, right = (figure_of(self.analysis, each, own) for each in (other, figure))
            if (place, other) in self.wrong and base and right:
                said = self.answers[place, other]
                yield Fraction(right * said.value, base), _cited(said)
        parts = [self.answers.get((place, part)) for part in ("weights", "biases")]
        if figure == "params" and parts[0] and parts[1]:
            yield parts[0].value + parts[1].value, "the answers for its weights and biases"

    def _sum_of_parts(self, claim: Claim, own: Sequence[Row]) -> int:
        total, at = 0, 0
        while at < len(own):
            first = own[at].position
            parts = self.parts.get((first, claim.figure), ())
            part = next((p for p in parts if p[0] < len(own) and at + p[0] <= len(own)), None)
            count, value = part or (1, figure_of(self.analysis, claim.figure, [own[at]]))
            total, at = total + value, at + count
        return total

    @cached_property
    def parts(self) -> dict[tuple[int, str], list[tuple[int, Any]]]:
        """By first row and figure, how many rows an answer covers and its value; the widest first."""
        parts: dict[tuple[int, str], list[tuple[int, Any]]] = {}
        for (rows, figure), claim in self.answers.items():
            if rows:
                parts.setdefault((rows[0], figure), []).append((len(rows), claim.value))
        return {key: sorted(each, reverse=True) for key, each in parts.items()}

    def _along_the_chain(self, figure: str, row: Row) -> Iterator[tuple[Any, str]]:
        """A field grows from the last one given, by steps as long as the last jump given."""
        analysis = self.analysis
        earlier = islice(chain(analysis.network.nodes, row.position), 1, _FARTHEST_ANSWER)
        at = next((at for at in earlier if (at, figure) in self.by_end), None)
        if at is None:
            return

        def pairs(figure: str) -> list[tuple[Any, Any]]:
            """On each axis, the earlier answer and what it should have been."""
            right = figure_of(analysis, figure, [analysis.by_position[at]]) or ()
            said = self.by_end.get((at, figure))
            return list(zip(cycle(said.value if said else right), right, strict=False))

        said, now = self.by_end[at, figure], figure_of(analysis, figure, [row])
        scales = [Fraction(given) / right for given, right in pairs("jump")]
        if figure == "jump":
            yield tuple(map(mul, now, scales)), _cited(said)
            return
        for steps in [1] * len(now), scales:
            axes = zip(pairs(figure), now, steps, strict=False)
            grown = tuple(given + (new - old) * step for (given, old), new, step in axes)
            yield (
                grown,
                _cited(said if steps is not scales else self.by_end.get((at, "jump"), said)),
            )


def _cited(claim: Claim) -> str:
    whose = claim.subject.name if claim.subject else "the network"
    return f"{written(claim.value)} as the {NAMES[claim.figure]} of {whose}"
