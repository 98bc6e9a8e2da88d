"""Verdicts on one student's answers. A mistake counts once: what is built on it `follows`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cache
from itertools import cycle, islice
from math import prod
from operator import mul
from typing import Any, Literal, NamedTuple

from convcalc.core import layers
from convcalc.core.checks import claims as figures
from convcalc.core.checks.claims import COUNT_NOUNS, FIGURE_NAMES, figure_of, format_figure, rows_of
from convcalc.core.engine.analysis import Analysis, Row, layer_figures
from convcalc.core.layers import Shape, ShapeError
from convcalc.core.layers.values import squeezed
from convcalc.core.spec.network import Claim, chain
from convcalc.diagnostics import Diagnostic, Lesson
from convcalc.homework.explain import arithmetic
from convcalc.homework.explain.arithmetic import Equation
from convcalc.homework.slips import Slip, find_slips
from convcalc.wording import counted, listed

Verdict = Literal["right", "follows", "wrong", "blank", "unmarked"]

# For a figure, the one of the same layer that it is a multiple of.
_MULTIPLE_OF = {
    "flops": "macs",
    "macs": "weights",
    "activation_bytes": "size",
    "weight_bytes": "params",
    "trainable": "params",
}
_FIELD_FIGURES = ("receptive_field", "jump")
_FARTHEST_ANSWER = 100
_MOST_ROUNDING = 0.05
_MOST_ADDED = 12

_Consequence = tuple[Any, Claim | str]
"""A value, and the answer that it follows from, or words for several answers."""
_OwnRows = dict[int, tuple[Row, Claim]]
"""The rows that would differ if a student's answers were right, each with the answer to blame."""


class Mark(NamedTuple):
    """The verdict on one of a student's answers."""

    claim: Claim
    expected: Any
    verdict: Verdict
    slips: Sequence[Slip] = ()
    reason: str = ""
    """The arithmetic of the right answer, or what this answer follows from."""

    @property
    def slip(self) -> str | None:
        return self.slips[0].name if self.slips else None


class Grader:
    """Judges the answers about one network. It keeps its work, as a class repeats its mistakes."""

    def __init__(self, analysis: Analysis, *, is_exam: bool = False) -> None:
        self.analysis, self.is_exam = analysis, is_exam
        self.recomputed = cache(self._recomputed)
        self._slips: dict[object, list[Slip]] = {}
        self._corrections: dict[object, str] = {}

    def mark(self, claims: Sequence[Claim]) -> list[Mark]:
        """Judge one student's claims. One without a value is blank, or could not be read."""
        marks = list(map(self._plain_mark, claims))
        if any(mark.verdict == "wrong" for mark in marks):
            follow_through = _FollowThrough(self, marks)
            return [self._explained(mark, follow_through) for mark in marks]
        return marks

    def _recomputed(self, position: int, arriving: tuple[Shape, ...]) -> Row | None:
        """Return a row as it would be for other inputs, if its layer can take them."""
        node = self.analysis.network.nodes[position]
        try:
            output = node.layer.output_shape(*arriving)
            figures = layer_figures(node, arriving, output, self.analysis.network.header.dtype)
            return Row(position, node, arriving, output, *figures)
        except ShapeError:
            return None

    def _plain_mark(self, claim: Claim) -> Mark:
        if claim.subject and not claim.subject.rows:
            return Mark(claim, None, "unmarked")
        right = figures.right_value(self.analysis, claim)
        if claim.value is None:
            return Mark(claim, right, "wrong" if claim.typed else "blank")
        return Mark(claim, right, "right" if self._accepts(claim, right) else "wrong")

    def _accepts(self, claim: Claim, right: Any) -> bool:
        """Tell whether an answer is right. An exam also needs the channels, and close rounding."""
        is_match = figures.matches(claim, right)
        if not (is_match and self.is_exam) or type(right) is tuple:
            return is_match
        if isinstance(right, Shape):
            return claim.value != right.spatial or right.channels == 1
        return bool(abs(claim.value - right) <= max(right * _MOST_ROUNDING, 0.5))

    def _explained(self, mark: Mark, follow_through: "_FollowThrough") -> Mark:
        claim, analysis = mark.claim, self.analysis
        if mark.verdict != "wrong" or claim.value is None:
            return mark
        rows, figure = rows_of(analysis, claim), claim.figure
        if mark.expected is None:
            reason = "" if figure in _FIELD_FIGURES else figures.why_unknown(rows)
            return mark._replace(reason=reason)
        for value, basis in follow_through.consequences(claim):
            if self._accepts(claim, value):
                return mark._replace(verdict="follows", reason=f"follows from {_basis_text(basis)}")
        # A slip may have been made on the right earlier numbers, or on the student's own.
        for each in rows, _student_rows(rows, follow_through.versions[0]):
            key: object = _question(claim), claim.value, tuple(row.arriving for row in each)
            if key not in self._slips:
                right = mark.expected if each is rows else figure_of(analysis, figure, each)
                self._slips[key] = find_slips(analysis, each, figure, claim.value, right)
            if slips := self._slips[key]:
                break
        # Only a shape's correction depends on the answer, as it shows the part that is wrong.
        key = _question(claim), claim.value if figure == "shape" else None
        if key not in self._corrections:
            self._corrections[key] = _correction(analysis, rows, figure, claim.value)
        return mark._replace(slips=slips, reason=self._corrections[key])


def with_slips(analysis: Analysis, diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """Return `diagnostics`, with the slips and the right arithmetic on those of wrong claims."""
    claims = figures.checkable_claims(analysis)
    marks = {id(mark.claim): mark for mark in Grader(analysis).mark(claims)}
    explained = []
    for found in diagnostics:
        if mark := marks.get(id(found.facts.get("claim"))):
            notes: list[str] = [Lesson(f"slip: {slip}") for slip in mark.slips]
            if mark.verdict == "follows":
                given = format_figure(mark.claim.value)
                notes.append(f"{given} {mark.reason}, so it is no new mistake")
            elif mark.reason and mark.expected is not None:
                notes.append(Lesson(f"right: {mark.reason}"))
            found = replace(found, notes=(*notes, *found.notes), slip=mark.slip)
        explained.append(found)
    return explained


def _basis_text(basis: Claim | str) -> str:
    if isinstance(basis, str):
        return basis
    whose = basis.layer or "the network"
    return f"{format_figure(basis.value)} as the {FIGURE_NAMES[basis.figure]} of {whose}"


def _question(claim: Claim) -> tuple[range | None, str]:
    return claim.subject.rows if claim.subject else None, claim.figure


def _as_shape(given: tuple[int, ...], like: Shape) -> Shape | None:
    """Return the shape that an answer means, though it may lack the channels or add a 1."""
    if min(given) < 1:
        return None
    if not like.spatial and len(squeezed(given)) < 2:
        return like.with_axes([prod(given)])
    if len(given) == len(like.spatial):
        return like.with_spatial(given)
    return like.with_axes(given)


def _student_rows(rows: Sequence[Row], version: _OwnRows) -> list[Row]:
    return [version[row.position][0] if row.position in version else row for row in rows]


class _FollowThrough:
    """Works out what an answer would be if the student's other answers were right."""

    def __init__(self, grader: Grader, marks: Sequence[Mark]) -> None:
        self.analysis, self.recomputed = grader.analysis, grader.recomputed
        given = [mark for mark in marks if mark.claim.value is not None]
        self.answers = {_question(mark.claim): mark.claim for mark in given}
        self.wrong = {_question(mark.claim) for mark in given if mark.verdict == "wrong"}
        self.blank = [_question(mark.claim) for mark in marks if mark.verdict == "blank"]
        self.by_last_row = {(rows[-1], f): each for (rows, f), each in self.answers.items() if rows}
        self.mistakes = Counter(figure for _, figure in self.wrong)
        self.versions = [self._own_rows(by_size=False) if "shape" in self.mistakes else {}]
        if "size" in self.mistakes:
            self.versions.append(self._own_rows(by_size=True))

    def _own_rows(self, *, by_size: bool) -> _OwnRows:
        """Recompute the rows from the wrong shapes and, with `by_size`, from the wrong sizes too."""
        version: _OwnRows = {}
        rows = self.analysis.by_position
        handed: dict[int, tuple[Shape, Claim]] = {}
        for at, row in rows.items():
            if causes := [handed[source][1] for source in row.node.needs if source in handed]:
                arriving = (handed[s][0] if s in handed else rows[s].output for s in row.node.needs)
                if own := self.recomputed(at, tuple(arriving)):
                    version[at], handed[at] = (own, causes[0]), (own.output, causes[0])
            if said := self.by_last_row.get((at, "shape")):
                shape = _as_shape(said.value, handed.pop(at, (row.output,))[0])
                if shape and _question(said) in self.wrong:
                    handed[at] = shape, said
            size = self.by_last_row.get((at, "size"))
            if by_size and size and size.value and _question(size) in self.wrong:
                handed[at] = row.output.with_axes([size.value]), size
        return version

    def consequences(self, claim: Claim) -> Iterator[_Consequence]:
        """Yield each value that would be right for `claim`, given the student's other answers."""
        figure, rows = claim.figure, rows_of(self.analysis, claim)
        if figure in _FIELD_FIGURES:
            yield from self._along_the_chain(figure, rows[-1])
            return
        for version in self.versions:
            own = _student_rows(rows, version)
            yield from self._within_the_row(claim, own)
            if causes := [version[row.position][1] for row in rows if row.position in version]:
                yield figure_of(self.analysis, figure, own), causes[-1]
            if len(rows) > 1 and figure in COUNT_NOUNS:
                yield from self._sums_of_parts(figure, own)
        said = self.by_last_row.get((rows[-1].position, figure))
        if said and figure == "shape" and not claim.subject:
            yield said.value, said

    def _within_the_row(self, claim: Claim, own: Sequence[Row]) -> Iterator[_Consequence]:
        (place, figure), last = _question(claim), own[-1]
        shape = self.answers[place, "shape"] if (place, "shape") in self.wrong else None
        if shape and place and (meant := _as_shape(shape.value, last.output)):
            layer = last.layer
            if figure == "size":
                yield prod(shape.value), shape
            if figure in ("size", "activation_bytes"):
                yield figure_of(self.analysis, figure, [replace(last, output=meant)]), shape
            elif figure in ("macs", "flops") and isinstance(layer, layers.Convolution):
                each = getattr(last, figure) // prod(last.output.spatial)
                yield each * prod(meant.spatial), shape
        if (place, other := _MULTIPLE_OF.get(figure, "")) in self.wrong:
            base, right = (figure_of(self.analysis, each, own) for each in (other, figure))
            if base and right:
                said = self.answers[place, other]
                yield Fraction(right * said.value, base), said
        parts = [self.answers.get((place, part)) for part in ("weights", "biases")]
        if figure == "params" and parts[0] and parts[1]:
            yield parts[0].value + parts[1].value, "the answers for its weights and biases"

    def _sums_of_parts(self, figure: str, own: Sequence[Row]) -> Iterator[_Consequence]:
        """Yield the sum of the answers for these rows. A spreadsheet counts a blank one as 0."""
        left, total = {row.position: row for row in own}, 0
        parts = [rows for rows, each in self.answers if rows and each == figure]
        # A block's answer stands for its layers, but the whole is no part of itself.
        for rows in sorted(parts, key=len, reverse=True):
            if len(rows) < len(own) and all(at in left for at in rows):
                total += self.answers[rows, figure].value
                for at in rows:
                    del left[at]
        rest = {at: figure_of(self.analysis, figure, [row]) for at, row in left.items()}
        blank = {at for rows, each in self.blank if rows and each == figure for at in rows}
        if self.mistakes[figure] > 1:
            yield total + sum(rest.values()), "the answers for the layers"
        if any(rest.get(at) for at in blank):
            yield total + sum(rest[at] for at in rest.keys() - blank), "the answers for the layers"

    def _along_the_chain(self, figure: str, row: Row) -> Iterator[_Consequence]:
        """Yield the receptive field or jump that follows from the answers for an earlier layer."""
        analysis = self.analysis
        earlier = islice(chain(analysis.network.nodes, row.position), 1, _FARTHEST_ANSWER)
        at = next((at for at in earlier if (at, figure) in self.by_last_row), None)
        if at is None:
            return

        def pairs(figure: str) -> list[tuple[Any, Any]]:
            """Return the earlier answer and what it should have been, on each axis."""
            right = figure_of(analysis, figure, [analysis.by_position[at]]) or ()
            said = self.by_last_row.get((at, figure))
            return list(zip(cycle(said.value if said else right), right, strict=False))

        said, now = self.by_last_row[at, figure], figure_of(analysis, figure, [row])
        scales = [Fraction(given) / right for given, right in pairs("jump")]
        if figure == "jump":
            yield tuple(map(mul, now, scales)), said
            return
        on_jump = self.by_last_row.get((at, "jump"), said)
        for steps, basis in ([1] * len(now), said), (scales, on_jump):
            axes = zip(pairs(figure), now, steps, strict=False)
            yield tuple(given + (new - old) * step for (given, old), new, step in axes), basis


def _correction(analysis: Analysis, rows: Sequence[Row], figure: str, given: Any) -> str:
    """Return the arithmetic of the right answer."""
    last = rows[-1]
    if figure == "shape":
        return "; ".join(_wrong_parts(last, given))
    if figure in _FIELD_FIGURES:
        lines = [
            line for line in arithmetic.field_steps(analysis, last) if isinstance(line, Equation)
        ]
        return " and ".join(str(line) for line in lines if line.label[0] == figure[0])
    if len(rows) > 1 and figure != "size":
        terms = [term for row in rows if (term := getattr(row, figure, 0))]
        added = " + ".join(f"{term:,}" for term in terms)
        return f"{added} = {sum(terms):,}" if 1 < len(terms) <= _MOST_ADDED else ""
    if figure == "size":
        return "; ".join([*_wrong_parts(last, ()), *map(str, arithmetic.size_steps(last))])
    equations = {
        line.label: line for line in arithmetic.count_steps(last) if isinstance(line, Equation)
    }
    if figure in ("weights", "biases") and "parameters" in equations:
        parts = counted(last.weights, "weight"), counted(last.biases, "bias", "biases")
        return f"{equations['parameters']}, which is {listed(parts)}"
    if figure == "params" and not last.params and last.node.shares is None:
        return "it has nothing to learn, so it has no parameters"
    return str(equations.get(FIGURE_NAMES[figure], ""))


def _wrong_parts(row: Row, given: tuple[int, ...]) -> Iterator[str]:
    """Yield the arithmetic of each axis that `given` has wrong, or of all if its length is."""
    right, layer = row.output, row.layer
    if not row.arriving:
        return
    sides, depth = given, right.channels
    if len(given) == len(right.axes):
        sides, depth = right.with_axes(given).spatial, right.with_axes(given).channels
    names = arithmetic.AXIS_NAMES.get(len(right.spatial), [])
    correct = set()
    if given and right.spatial and (len(sides) != len(right.spatial) or given == right.spatial):
        yield f"its shape has {len(right.axes)} numbers, with the channels"
    elif len(sides) == len(names) == len(right.spatial):
        correct = {n for n, one, two in zip(names, sides, right.spatial, strict=True) if one == two}
    lines = list(arithmetic.shape_steps(row))
    if isinstance(layer, layers.Dense):
        if given:
            yield f"one value for each unit, so {layer.units:,}"
        return
    equations = [line for line in lines if isinstance(line, Equation)]
    if lines and not equations:
        remark = str(lines[0]).removesuffix(".")
        yield remark[0].lower() + remark[1:]
        return
    for line in equations:
        if line.axes and not correct.issuperset(line.axes):
            yield f"{line.label}: {line}" if len(line.axes) < len(names) else str(line)
        elif not line.axes and (line.label != "channels" or depth != right.channels):
            yield str(line)
    if depth != right.channels and isinstance(layer, layers.Convolution):
        yield f"one channel for each filter, so the depth is {right.channels:,}"
    elif depth != right.channels == row.arriving[0].channels:
        yield f"this layer keeps the channels apart, so the depth stays {right.channels:,}"
