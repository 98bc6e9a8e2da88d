"""`expect` and `budget`, against the figures."""

from collections.abc import Iterator
from typing import Any

from convcalc.diagnostics import Diagnostic, Lesson
from convcalc.engine.analysis import Analysis, Totals
from convcalc.engine.row import Row
from convcalc.layers import Shape
from convcalc.spec.network import Claim
from convcalc.wording import by, byte_size

NOUNS = {
    "params": "parameters",
    "trainable": "trainable parameters",
    "weights": "weights",
    "biases": "biases",
    "macs": "MACs",
    "size": "activations",
    "weight_bytes": "bytes of weights",
    "peak_activation_bytes": "bytes of activations at the peak",
}


def is_shape(claimed: tuple[int, ...], shape: Shape) -> bool:
    """A vector may be written as a column, and a single channel may be left out."""
    if not shape.spatial:
        return claimed in (shape.axes, (*shape.axes, 1))
    return claimed == shape.axes or (shape.channels == 1 and claimed == shape.spatial)


def check_claims(analysis: Analysis) -> Iterator[Diagnostic]:
    yield from analysis.network.unreadable_claims
    yield from _check_classes(analysis)
    faulty = {found.layer for found in analysis.errors}
    for claim in analysis.network.claims:
        if claim.subject is None:
            rows = [] if analysis.is_broken else analysis.rows
        else:
            rows = analysis.rows_in(claim.subject.rows)
            if len(rows) < len(claim.subject.rows) or any(row.name in faulty for row in rows):
                continue
        if rows and (found := _check(analysis, claim, rows)):
            yield found


def _check_classes(analysis: Analysis) -> Iterator[Diagnostic]:
    network = analysis.network
    if network.header.classes and network.document.keeps_claims and not analysis.is_broken:
        last, named = analysis.last_output, len(network.header.classes)
        # One output tells two classes apart.
        if not last.output.spatial and named not in (last.size, 2 * (last.size == 1)):
            message = f"`classes` has {named:,} names, but {last.name} gives {last.output}"
            yield last.node.finding("claim-mismatch", message)


def _check(analysis: Analysis, claim: Claim, rows: list[Row]) -> Diagnostic | None:
    figure, claimed, last = claim.figure, claim.value, rows[-1]
    if claim.subject is None and figure == "shape":
        rows = [last := analysis.last_output]
    right: Any
    if figure == "shape":
        if is_shape(claimed, last.output):
            return None
        right, problem = last.output, f"gives {last.output}, not {by(claimed)}"
    elif figure == "receptive_field":
        right = analysis.receptive_fields[last.position]
        if right and claimed in (right, tuple({*right})):
            return None
        problem = (
            f"has a receptive field of {by(right)}, not {by(claimed)}"
            if right
            else "sees no window on the input, so it has no receptive field"
        )
    else:
        if claim.subject is None:
            right = getattr(analysis.totals, figure)
        else:
            right = last.size if figure == "size" else sum(getattr(row, figure) for row in rows)
        if right == claimed:
            return None
        problem = f"has {right:,} {NOUNS[figure]}, not {claimed:,}"
    slip, notes = _teach(rows, figure, claimed, right)
    name = claim.subject.name if claim.subject else None
    uses = claim.subject.uses if claim.subject else ()
    message = f"{name or 'the network'} {problem}"
    return Diagnostic(
        "claim-mismatch", message, claim.span, name, notes=notes, uses=uses, slip=slip
    )


def _teach(
    rows: list[Row], figure: str, claimed: Any, right: Any
) -> tuple[str | None, tuple[str, ...]]:
    """The slip behind a wrong claim, if there is one, and the right working."""
    from convcalc.teaching.slips import DESCRIPTIONS, count_slips, shape_slips
    from convcalc.teaching.working import Sum, working

    last = rows[-1]
    sums = [line for line in working(last) if isinstance(line, Sum)]
    if figure in ("shape", "size"):
        slips = list(shape_slips(last, claimed))
        labels = {"parameters", "MACs", "inputs"} | ({"size"} if figure == "shape" else set())
        sums = [line for line in sums if line.label not in labels]
    else:
        is_count = figure in ("params", "weights", "biases")
        slips = list(count_slips(rows, figure, claimed, right)) if is_count else []
        sums = [line for line in sums if len(rows) == 1 and line.label == NOUNS.get(figure)]
    notes = [
        Lesson.of("slip", DESCRIPTIONS[slip.name] + (slip.numbers and f": {slip.numbers}"))
        for slip in slips
    ]
    if sums:
        notes.append(Lesson.of("right", " and ".join(map(str, sums))))
    return slips[0].name if slips else None, tuple(notes)


def over_budget(budgets: tuple[Claim, ...], totals: Totals) -> list[Claim]:
    return [budget for budget in budgets if getattr(totals, budget.figure) > budget.value]


def check_budgets(analysis: Analysis) -> Iterator[Diagnostic]:
    if not analysis.network.budgets or not analysis.totals:
        return
    for budget in over_budget(analysis.network.budgets, analysis.totals):
        figure, used = budget.figure, getattr(analysis.totals, budget.figure)
        message = (
            f"the network has {used:,} {NOUNS[figure]}, "
            f"{used - budget.value:,} over its budget of {budget.value:,}"
        )
        notes = (
            [f"that is {byte_size(used)} against {byte_size(budget.value)}"]
            if figure.endswith("bytes")
            else []
        )
        share = {"macs": "macs", "peak_activation_bytes": "size"}.get(figure, "params")
        largest = max(analysis.rows, key=lambda row: getattr(row, share))
        notes.append(
            f"`{largest.name}` is the largest, with {getattr(largest, share):,} {NOUNS[share]}"
        )
        yield Diagnostic("over-budget", message, budget.span, notes=tuple(notes))
