"""Every value of one setting for which the network works."""

from collections.abc import Callable
from dataclasses import dataclass
from heapq import nsmallest
from typing import NamedTuple

from convcalc.checks.claims import check_budgets, is_shape, over_budget
from convcalc.checks.confirmation import Progress
from convcalc.diagnostics import SpecError, UsageError
from convcalc.engine.analysis import compute
from convcalc.layers import Shape
from convcalc.layers.values import folded
from convcalc.solver.input_variants import AXES, InputVariants
from convcalc.solver.trials import Trials, varying
from convcalc.spec.network import Network
from convcalc.wording import by, listed

Variant = Callable[[int], Network | None]

# Faults that another value of the setting may mend.
_OF_THE_VALUE = ("framework-refuses", "bad-value", "missing-key")


class Miss(NamedTuple):
    value: int
    reason: str


@dataclass(frozen=True)
class Solution:
    key: str
    most: int
    """The largest value tried."""
    values: list[int]
    misses: list[Miss]
    """The nearest values that fail, when none works."""


def solve(
    network: Network,
    key: str,
    want: tuple[int, ...] | None = None,
    at: str | None = None,
    most: int = 1024,
    progress: Progress | None = None,
) -> Solution:
    """`want` is the shape of the last layer, or of `at`; it may leave out the channels."""
    name = at and network.find(at).name
    owner, _, axis = key.lower().partition(".")
    if owner != "input" or axis not in AXES:
        key = _full_key(network, key)
        return _search(key, *_key_variant(network, key), want, name, most)
    _refuse_unreadable(network, ())
    sizes = InputVariants(Trials(network), axis)
    found = _search(key.lower(), sizes.trials, sizes.resized, want, name, most)
    if sizes.depends_on_size(found.values[:1] + found.values[-1:]):
        return _search(found.key, sizes.trials, sizes.read_again, want, name, most, progress)
    return found


def _search(
    key: str,
    trials: Trials,
    variant: Variant,
    want: tuple[int, ...] | None,
    name: str | None,
    most: int,
    progress: Progress | None = None,
) -> Solution:
    values: list[int] = []
    near: list[tuple[tuple[int, float], int]] = []
    for value in range(most + 1):
        if progress:
            progress(value, most)
        if (trial := variant(value)) is None:
            continue
        shapes, passed = trials.run(trial)
        if not passed:
            if not any(found.code == "bad-value" for found in trial.nodes[len(shapes)].problems):
                near.append(((2, -len(shapes)), value))
        elif want and (gap := _gap(want, shapes[_target(trial, name)])):
            near.append(((1, gap), value))
        elif (
            trial.budgets
            and (totals := compute(trial, memo=trials.memo).totals)
            and (over := over_budget(trial.budgets, totals))
        ):
            near.append(
                ((0, min(getattr(totals, each.figure) - each.value for each in over)), value)
            )
        else:
            values.append(value)
    closest = [] if values else nsmallest(2, near)
    # Values that break the network say less than any that gets through it.
    closest = [each for each in closest if each[0][0] == closest[0][0][0]]
    misses = [
        Miss(value, _reason(variant(value) or trials.network, want, name))
        for _, value in sorted(closest, key=lambda each: each[1])
    ]
    return Solution(key, most, values, misses)


def _target(network: Network, name: str | None) -> int:
    return network.placed[name].rows[-1] if name and name in network.placed else network.outputs[-1]


def _gap(want: tuple[int, ...], shape: Shape | None) -> int:
    """How far a shape is from the wanted one; 0 when it is that."""
    if shape is None:
        return 2**64
    if is_shape(want, shape):
        return 0
    if len(want) == 1 and shape.spatial:
        want *= len(shape.spatial)
    sizes = shape.spatial if len(want) == len(shape.spatial) else shape.axes
    return sum(abs(size - wanted) for size, wanted in zip(sizes, want, strict=False)) + 2**32 * (
        len(sizes) != len(want)
    )


def _reason(network: Network, want: tuple[int, ...] | None, name: str | None) -> str:
    analysis = compute(network)
    if analysis.errors:
        return analysis.errors[0].message
    row = analysis.rows[_target(network, name)]
    if want and _gap(want, row.output):
        return f"{row.name} gives {row.output}, not {by(want)}"
    return next(
        (found.message for found in check_budgets(analysis)),
        "a merge would only work by broadcasting",
    )


def _key_variant(network: Network, key: str) -> tuple[Trials, Variant]:
    trials, variant = varying(network, key)
    if all(_has_bad_value(variant(value), key) for value in (2, 3)):
        raise UsageError(f"{key} does not take whole numbers, which are what solve tries")
    _refuse_unreadable(variant(1) or network, _OF_THE_VALUE, variant(2))
    return trials, variant


def _has_bad_value(network: Network | None, key: str) -> bool:
    """Whether a layer refuses the kind of value that it has for this key."""
    name = key.rpartition(".")[2]
    return network is not None and any(
        found.code == "bad-value"
        and found.facts.get("field", "") == node.entry.keys.spellings.get(folded(name))
        for node in network.nodes
        for found in node.problems
    )


def _refuse_unreadable(
    network: Network, mendable: tuple[str, ...], other: Network | None = None
) -> None:
    """A mistake that no value mends is reported as itself, not as "no solution"."""
    stays = {found.message for node in (other or network).nodes for found in node.problems}
    problems = [
        found
        for node in network.nodes
        for found in node.problems
        if found.code not in mendable
        or (found.code != "framework-refuses" and found.message in stays)
    ]
    if problems:
        raise SpecError(*problems)


def _full_key(network: Network, key: str) -> str:
    """A bare key means the one layer that has it."""
    args = network.header.args or {}
    if "." in key or folded(key) in map(folded, args):
        return key
    takers = {
        placed.name: name
        for placed in network.placed.values()
        if (name := placed.keys.spellings.get(folded(key)))
        and placed.rows.start
        and not placed.uses
    }
    typed = {
        layer: name for layer, name in takers.items() if name in network.placed[layer].keys.values
    }
    choices = [f"{layer}.{name}" for layer, name in (typed if len(typed) == 1 else takers).items()]
    if len(choices) == 1:
        return choices[0]
    if choices:
        raise UsageError(
            f"several layers have `{key}`: say which, as in {listed(choices, 'or', most=6)}"
        )
    raise UsageError(
        f"no layer has `{key}`; --for takes LAYER.KEY, an argument, input, input.height or input.width"
    )
