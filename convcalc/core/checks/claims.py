"""Checking a spec's claims (`expect`) and budgets against the computed figures."""

import re
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

from convcalc.core.engine.analysis import Analysis, Row, Totals
from convcalc.core.layers import Shape
from convcalc.core.layers.values import byte_count, squeezed, total
from convcalc.core.spec.network import Claim
from convcalc.diagnostics import Diagnostic
from convcalc.wording import byte_size, format_shape

COUNT_NOUNS = {
    "params": "parameters",
    "trainable": "trainable parameters",
    "non_trainable": "non-trainable parameters",
    "weights": "weights",
    "biases": "biases",
    "macs": "MACs",
    "flops": "FLOPs",
    "size": "activations",
    "weight_bytes": "bytes of weights",
    "activation_bytes": "bytes of activations",
    "peak_activation_bytes": "bytes of activations at the peak",
}
FIGURE_NAMES = {
    **COUNT_NOUNS,
    "shape": "shape",
    "size": "size",
    "receptive_field": "receptive field",
    "jump": "jump",
}


def plain_figure(value: Any) -> Any:
    return value.axes if isinstance(value, Shape) else value


def figure_data(value: Any) -> Any:
    """Return a figure in numbers that JSON has. A jump may be a fraction."""
    if not isinstance(value, tuple):
        return value
    return tuple(size if isinstance(size, int) else float(size) for size in plain_figure(value))


def format_figure(value: Any) -> str:
    if value is None:
        return "unknown"
    if isinstance(value, int):
        return f"{value:,}"
    return format_shape(plain_figure(value))


def is_shape(claimed: tuple[int, ...], shape: Shape) -> bool:
    """Return whether a claimed shape is `shape`, in any of the ways that people write it.

    A vector may be 10, 10×1 or 1×1×10. A map may lack its channels, or have a batch of one.
    """
    if claimed in (shape.axes, shape.spatial, (1, *shape.axes)):
        return True
    if shape.size == shape.channels:
        return squeezed(claimed) == squeezed(shape.axes)
    return shape.channels == 1 and claimed == tuple({*shape.spatial})


def count_reader(figure: str) -> Callable[[object], int]:
    return byte_count if figure.endswith("bytes") else total


def _last_digit_worth(claim: Claim) -> int:
    """Return what the claim's last digit is worth: a million in 73M, and 100,000 in 72.9M."""
    rounded = re.fullmatch(r"[^.]*?(?:\.(\d+))?\s*([kmgt]i?b?|b)", str(claim.typed).lower())
    # `0M` has no digit that says anything.
    if not (rounded and claim.value):
        return 1
    decimals, unit = rounded.groups("")
    return int(count_reader(claim.figure)(f"1{unit.upper()}") // 10 ** len(decimals))


def matches(claim: Claim, right: Any) -> bool:
    if right is None:
        return False
    if isinstance(right, Shape):
        return is_shape(claim.value, right)
    if isinstance(right, tuple):
        return claim.value in (right, tuple({*right}))
    return bool(claim.value == right or 2 * abs(claim.value - right) <= _last_digit_worth(claim))


def rows_of(analysis: Analysis, claim: Claim) -> list[Row]:
    if claim.subject:
        return analysis.rows_in(claim.subject.rows)
    return analysis.rows if claim.figure in COUNT_NOUNS else [analysis.last_output]


def figure_of(analysis: Analysis, figure: str, rows: Sequence[Row]) -> Any:
    """Return a figure of `rows`: a shape, a size for each axis, a count, or None if unknown."""
    last = rows[-1]
    match figure:
        case "shape":
            return last.output
        case "receptive_field":
            return analysis.receptive_fields[last.position]
        case "jump":
            return analysis.jumps[last.position]
        case "size":
            return last.size
        case "activation_bytes":
            return analysis.activation_bytes(last)
    counts = [*map(attrgetter(figure), rows)]
    return None if None in counts else sum(counts)


def right_value(analysis: Analysis, claim: Claim) -> Any:
    """Return the true value of the figure that `claim` is about, or None if it is unknown."""
    is_stored = claim.figure in ("params", "trainable", "weight_bytes")
    if analysis.network.header.incomplete and not (claim.subject or is_stored):
        return None  # the model could not be read to its end
    if claim.subject or claim.figure not in COUNT_NOUNS:
        return figure_of(analysis, claim.figure, rows_of(analysis, claim))
    if hasattr(Totals, claim.figure):
        return getattr(analysis.totals, claim.figure)
    counts = [figure_of(analysis, claim.figure, [row]) for row in analysis.rows]
    return None if None in counts else sum(counts)


def claim_holds(analysis: Analysis, claim: Claim) -> bool:
    return matches(claim, right_value(analysis, claim))


def checkable_claims(analysis: Analysis) -> list[Claim]:
    """Return the claims about rows that could be computed without an error."""
    faulty = {found.layer for found in analysis.layer_errors}

    def is_checkable(claim: Claim) -> bool:
        if claim.subject is None:
            return not analysis.is_broken
        rows = rows_of(analysis, claim)
        return 0 < len(rows) == len(claim.subject.rows) and faulty.isdisjoint(r.name for r in rows)

    return list(filter(is_checkable, analysis.network.claims))


def check_claims(analysis: Analysis) -> Iterator[Diagnostic]:
    """Yield an error for each claim that is unreadable or untrue."""
    yield from analysis.network.unreadable_claims
    yield from _check_classes(analysis)
    for claim in checkable_claims(analysis):
        if not claim_holds(analysis, claim):
            yield claim_mismatch(analysis, claim)


def claim_mismatch(analysis: Analysis, claim: Claim) -> Diagnostic:
    """Return the error for an untrue claim."""
    figure, right, given = claim.figure, right_value(analysis, claim), format_figure(claim.value)
    notes: tuple[str, ...] = ()
    if right is None and figure not in ("receptive_field", "jump"):
        problem = f"may not have {given} {COUNT_NOUNS.get(figure, 'as its shape')}"
        notes = (why_unknown(rows_of(analysis, claim)),)
    elif figure == "shape":
        problem = f"gives {format_figure(right)}, not {given}"
    elif figure in COUNT_NOUNS:
        problem = f"has {format_figure(right)} {COUNT_NOUNS[figure]}, not {given}"
    elif right:
        problem = f"has a {FIGURE_NAMES[figure]} of {format_figure(right)}, not {given}"
    else:
        problem = f"sees no window on the input, so it has no {FIGURE_NAMES[figure]}"
    name, uses = (claim.subject.name, claim.subject.uses) if claim.subject else (None, ())
    message = f"{claim.subject.keys.owner if claim.subject else 'the network'} {problem}"
    facts = {"claim": claim, "figure": figure, "right": plain_figure(right)}
    return Diagnostic(
        "claim-mismatch", message, claim.span, name, notes=notes, uses=uses, facts=facts
    )


def _check_classes(analysis: Analysis) -> Iterator[Diagnostic]:
    network = analysis.network
    if network.header.classes and network.document.keeps_claims and not analysis.is_broken:
        last, named = analysis.last_output, len(network.header.classes)
        # One output tells two classes apart.
        if not last.output.spatial and named != last.size and (named, last.size) != (2, 1):
            message = f"`classes` has {named:,} names, but {last.title} gives {last.output}"
            yield last.node.diagnostic("claim-mismatch", message)


def why_unknown(rows: Sequence[Row]) -> str:
    name = next((row.name for row in rows if row.macs is None), None)
    return f"the MACs of `{name}` are not known" if name else "not all of the model could be read"


def undecided_budget(budget: Claim, why: str) -> Diagnostic:
    message = f"the network may be over its budget of {budget.value:,} {COUNT_NOUNS[budget.figure]}"
    return Diagnostic("over-budget", message, budget.span, notes=(why,))


def check_budgets(analysis: Analysis) -> Iterator[Diagnostic]:
    if not analysis.network.budgets or not analysis.totals:
        return
    for budget in analysis.network.budgets:
        figure, used = budget.figure, right_value(analysis, budget)
        noun = COUNT_NOUNS[figure]
        if used is None:
            yield undecided_budget(budget, why_unknown(analysis.rows))
        if used is None or used <= budget.value:
            continue
        excess = used - budget.value
        message = f"the network has {used:,} {noun}, {excess:,} over its budget of {budget.value:,}"
        notes = []
        if figure.endswith("bytes"):
            notes.append(f"that is {byte_size(used)} against {byte_size(budget.value)}")
        share = {"macs": "macs", "peak_activation_bytes": "size"}.get(figure, "params")
        largest = max(analysis.rows, key=lambda row: getattr(row, share))
        most = f"{getattr(largest, share):,} {COUNT_NOUNS[share]}"
        notes.append(f"`{largest.name}` is the largest, with {most}")
        yield Diagnostic("over-budget", message, budget.span, notes=tuple(notes))
