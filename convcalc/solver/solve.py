"""Every value of one setting for which the network works."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import nsmallest
from itertools import pairwise
from typing import NamedTuple

from convcalc.checks.confirmation import Progress
from convcalc.diagnostics import SpecError, UsageError
from convcalc.engine.analysis import compute
from convcalc.layers import Shape
from convcalc.layers.values import folded
from convcalc.solver.goal import BROKEN, OVER_BUDGET, REFUSED, Goal, Shortfall
from convcalc.solver.input_variants import InputShape, input_axis
from convcalc.solver.trials import Trials, varying
from convcalc.solver.variants import changed, full_key
from convcalc.spec.build import build
from convcalc.spec.network import Network

Variant = Callable[[int], Network | None]
"""The network for one value. It may raise SpecError for a value that gives none."""

# Faults that another value of the setting may mend.
_OF_THE_VALUE = ("framework-refuses", "bad-value", "missing-key")
_RISES_TO_STOP = 4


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
    outgrew_budget: bool = False
    """Whether the search stopped at `most` because the model kept growing past its budget."""


def solve(
    network: Network, key: str, goal: Goal, most: int = 1024, progress: Progress | None = None
) -> Solution:
    """The engine searches, as it is quick. For a model, its code then has the last word."""
    network = _with_typed_claims(network)
    if (axis := input_axis(key)) is None:
        key = full_key(network, key) or _no_such_key(key)
        trials, quick = _key_variant(network, key)
        search = _Search(key, trials, goal, most, progress)
        if not network.document.reread:
            return search.solution(quick)
        return search.confirmed(quick, lambda value: _read(network, key, value), (1, 2, 3))
    _refuse_unreadable(network, ())
    trials = Trials(network)
    shape = InputShape.of(network, 0, trials.shapes[0] or Shape((1,)))
    present = shape.frame.axes[shape.chosen(axis)[0]]

    def with_size(size: int) -> Network | None:
        return trials.with_input(0, shape.resized(axis, size).axes) if size else None

    def read_with_size(size: int) -> Network | None:
        return _read(network, "input", shape.resized(axis, size).axes) if size else None

    search = _Search(key.lower(), trials, goal, most, progress)
    if not network.document.reread:
        return search.solution(with_size)
    return search.confirmed(with_size, read_with_size, (present + 1, 2 * present))


def solve_for_argument(
    network: Network, name: str, built: Variant, goal: Goal, most: int, progress: Progress | None
) -> Solution:
    """Only the constructor knows what its argument does, so the model is built for every value."""
    search = _Search(name, Trials(_with_typed_claims(network)), goal, most, progress)
    excesses: list[float] = []
    for value in range(most + 1):
        shortfall = search.judge(built, value)
        if progress:
            progress(value, most)
        if shortfall is None:
            excesses.clear()
        elif shortfall.kind == OVER_BUDGET and shortfall.distance not in excesses[-1:]:
            excesses.append(shortfall.distance)
        latest = excesses[-_RISES_TO_STOP - 1 :]
        if value < most and sum(old < new for old, new in pairwise(latest)) == _RISES_TO_STOP:
            return replace(search.result(built), most=value, outgrew_budget=True)
    return search.result(built)


class _Search:
    def __init__(
        self, key: str, trials: Trials, goal: Goal, most: int, progress: Progress | None
    ) -> None:
        if trials.network.header.incomplete:
            raise UsageError(
                "this model cannot be read to its end, so no value is sure to work; "
                "`convcalc table` says what it needs"
            )
        self.key, self.trials, self.most, self.progress = key, trials, most, progress
        self.goal = replace(goal, at=goal.at and trials.network.find(goal.at).name)
        self.shortfalls: dict[int, Shortfall | None] = {}

    @property
    def answers(self) -> list[int]:
        return sorted(value for value, shortfall in self.shortfalls.items() if shortfall is None)

    def judge(self, variant: Variant, value: int) -> Shortfall | None:
        self.shortfalls[value] = self.goal.shortfall(self.trials, _built(variant, value))
        return self.shortfalls[value]

    def solution(self, variant: Variant, values: Sequence[int] | None = None) -> Solution:
        self._judge_all(variant, range(self.most + 1) if values is None else values)
        return self.result(variant)

    def confirmed(self, quick: Variant, exact: Variant, probes: Iterable[int]) -> Solution:
        """`exact` reads the model again, which is slow, so it does so for as few values as is safe."""
        document = self.trials.network.document
        if document.unfinished:  # the engine has seen only its first layers
            return self.solution(exact)
        self._judge_all(quick, range(self.most + 1))
        answers = self.answers
        broken = [
            value for value, short in self.shortfalls.items() if short and short.kind == BROKEN
        ]
        running = sorted(self.shortfalls.keys() - {*broken})
        is_choosy = False
        for value in sorted({*answers[:1], *answers[-1:], *running[-1:], *probes}):
            guessed, real = (self._figures(_built(each, value)) for each in (quick, exact))
            if real and real != guessed:
                return self.solution(exact)
            is_choosy |= real != guessed
        if document.follows_sizes:  # a size that the code would work out anew may be what broke
            return self.solution(exact, sorted([*answers, *broken]))
        return self.solution(exact, answers if is_choosy else ())

    def result(self, variant: Variant) -> Solution:
        answers = self.answers
        failures = ((shortfall, value) for value, shortfall in self.shortfalls.items() if shortfall)
        nearest = (
            []
            if answers
            else nsmallest(2, (each for each in failures if each[1] or each[0].kind != REFUSED))
        )
        # Values that break the network say less than any that gets through it.
        values = sorted(value for short, value in nearest if short.kind == nearest[0][0].kind)
        misses = [
            Miss(value, reason) for value in values if (reason := self._reason(variant, value))
        ]
        return Solution(self.key, self.most, answers, misses)

    def _judge_all(self, variant: Variant, values: Sequence[int]) -> None:
        for done, value in enumerate(values):
            if self.progress:
                self.progress(done, len(values))
            self.judge(variant, value)

    def _figures(self, network: Network | None) -> object:
        """None unless it works."""
        if network is None or network.document.unfinished:
            return None
        shapes, passed = self.trials.run(network)
        return (shapes, compute(network, memo=self.trials.memo).totals) if passed else None

    def _reason(self, variant: Variant, value: int) -> str | None:
        try:
            network = variant(value)
        except SpecError as error:
            return error.diagnostics[0].message
        if network is None or self.goal.shortfall(self.trials, network) is None:
            return None
        return self.goal.reason(self.trials, network)


def _built(variant: Variant, value: int) -> Network | None:
    with suppress(SpecError):
        return variant(value)
    return None


def _read(network: Network, key: str, value: object) -> Network:
    return changed(network, {key: value}, keep_claims=True)


def _with_typed_claims(network: Network) -> Network:
    """A file's claims describe it as it stands; those on the command line are the question."""
    document = network.document
    is_typed = not document.source.is_file
    if document.keeps_claims != is_typed:
        network = build(replace(document, keeps_claims=is_typed))
    if network.unreadable_claims:
        raise SpecError(*network.unreadable_claims)
    return network


def _no_such_key(key: str) -> str:
    raise UsageError(
        f"no layer has `{key}`; --for takes LAYER.KEY, an argument, input, input.height or input.width"
    )


def _key_variant(network: Network, key: str) -> tuple[Trials, Variant]:
    trials, variant = varying(network, key)
    if all(_has_bad_value(_built(variant, value), key) for value in (2, 3)):
        raise UsageError(f"{key} does not take whole numbers, which are what solve tries")
    _refuse_unreadable(_built(variant, 1) or network, _OF_THE_VALUE, _built(variant, 2))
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
