"""Every value of one setting for which the network works, or else the nearest misses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from heapq import nsmallest
from itertools import chain, pairwise, takewhile
from math import inf
from typing import Any, NamedTuple

from convcalc.core.checks import claims
from convcalc.core.checks.confirmation import Progress
from convcalc.core.engine.analysis import Analysis, compute
from convcalc.core.layers import Shape
from convcalc.core.layers.values import normalized
from convcalc.core.spec.build import build
from convcalc.core.spec.network import Claim, Network
from convcalc.core.table.styled import Line, labelled, paragraph
from convcalc.diagnostics import SpecError, UsageError
from convcalc.rereading import rebuild
from convcalc.solver.trials import Trials, with_layer
from convcalc.solver.variants import InputShape, Variants, full_key, input_axis, layer_keys
from convcalc.wording import counted, format_shape, listed

OVER_BUDGET, OFF_TARGET, BROKEN, REFUSED = range(4)
# An argument that takes fractions is also tried in steps of 0.05, up to 4.
PER_UNIT, MOST_FRACTION = 20, 4
_RISES_TO_STOP = 4
_OUTGREW = "by then the model was over its budget and still growing"


class Shortfall(NamedTuple):
    """How a network misses the goal. Shortfalls sort from the nearest miss to the farthest."""

    kind: int
    distance: float = 0


@dataclass(frozen=True)
class Goal:
    """A network must have no error, keep its budgets and claims, and give `want` at layer `at`."""

    want: tuple[int, ...] | None = None
    at: str | None = None

    def shortfall(self, trials: Trials, network: Network | None) -> Shortfall | None:
        if network is None:
            return Shortfall(REFUSED)
        shapes, passed = trials.run(network)
        problems = () if passed else network.nodes[len(shapes)].problems
        if any(each.code == "bad-value" for each in problems):
            return Shortfall(REFUSED)
        if not passed or network.document.model_facts.stop_reason:
            return Shortfall(BROKEN, -len(shapes))
        if self.want and (gap := _gap(self.want, shapes[self._target(network)])):
            return Shortfall(OFF_TARGET, gap)
        if not (network.budgets or network.claims or network.header.classes):
            return None
        analysis = compute(network, memo=trials.memo)
        if stale := [claim for claim in network.claims if not claims.claim_holds(analysis, claim)]:
            return Shortfall(OFF_TARGET, sum(abs(_excess(analysis, claim)) for claim in stale))
        if network.header.classes and any(claims.check_claims(analysis)):
            return Shortfall(OFF_TARGET, inf)
        over = [excess for each in network.budgets if (excess := _excess(analysis, each)) > 0]
        return Shortfall(OVER_BUDGET, min(over)) if over else None

    def reason(self, trials: Trials, network: Network) -> str:
        """Say why `network` falls short."""
        analysis = compute(network)
        if analysis.errors:
            return analysis.errors[0].message
        shapes, passed = trials.run(network)
        if not passed:
            node = network.nodes[len(shapes)]
            if node.name in trials.stated_for:
                return f"the figures of {node.title} are stated for another input"
            return f"{node.title} would only work by broadcasting"
        row = analysis.rows[self._target(network)]
        if self.want and _gap(self.want, row.output):
            return f"{row.title} gives {row.output}, not {format_shape(self.want)}"
        return next(chain(claims.check_claims(analysis), claims.check_budgets(analysis))).message

    def _target(self, network: Network) -> int:
        placed = network.placed.get(self.at or "")
        return placed.rows[-1] if placed else network.outputs[-1]


def _excess(analysis: Analysis, claim: Claim) -> float:
    """Return how far a figure is above its claim or budget, which is infinite if it is unknown."""
    right = claims.right_value(analysis, claim)
    if isinstance(right, Shape):
        return _gap(claim.value, right)
    if isinstance(right, tuple):
        return _distance(right, claim.value * (len(right) if len(claim.value) == 1 else 1))
    return inf if right is None else right - claim.value


def _gap(want: tuple[int, ...], shape: Shape | None) -> int:
    """Return how far a shape is from the wanted one."""
    if shape is None:
        return 2**64
    if claims.is_shape(want, shape):
        return 0
    if len(want) == 1 and shape.spatial:
        want *= len(shape.spatial)
    return _distance(shape.spatial if len(want) == len(shape.spatial) else shape.axes, want)


def _distance(sizes: tuple[int, ...], wanted: tuple[int, ...]) -> int:
    apart = sum(abs(size - other) for size, other in zip(sizes, wanted, strict=False))
    return apart if len(sizes) == len(wanted) else apart + 2**32


Variant = Callable[[Any], Network | None]
"""The network for one value. It may raise SpecError for a value that gives none."""


@dataclass(frozen=True)
class Solution:
    key: str
    most: float
    """The largest value tried."""
    values: list[float]
    misses: dict[float, str]
    """The nearest values that fail, each with the reason, when none works."""
    outgrew_budget: bool = False
    """Whether the search stopped at `most` because the model kept growing past its budget."""

    def to_lines(self, width: int) -> Iterator[Line]:
        key, values = self.key, self.values
        if values:
            has_fractions = any(value % 1 for value in values)
            small = [value for value in values if has_fractions and value < MOST_FRACTION]
            steps = describe([round(value * PER_UNIT) for value in small], PER_UNIT)
            text = "; ".join(filter(None, [steps, describe([*map(int, values[len(small) :])])]))
            yield from labelled([(f"{key}:", text, "bold")], width, label_style="")
            tally = f"{counted(len(values), 'value works', 'values work')}, of those up to {self.most:,}"
            if has_fractions:
                tally += f", in steps of {1 / PER_UNIT} below {MOST_FRACTION}"
            more = "; --max tries larger ones" if values[-1] == self.most else ""
            if self.outgrew_budget:
                more += f"; {_OUTGREW}"
            yield from paragraph(tally + more, width, "dim")
            return
        hint = _OUTGREW.capitalize() if self.outgrew_budget else "--max tries larger ones"
        yield [(f"No value of {key} up to {self.most:,} works.", "bold red"), (f" {hint}.", "dim")]
        if self.misses:
            yield [("The nearest:", "")]
            misses = [(f"{key}={value}", reason, "") for value, reason in self.misses.items()]
            yield from labelled(misses, width, "  ", label_style="")

    def to_json(self) -> dict[str, Any]:
        return {
            "for": self.key,
            "solutions": self.values,
            "nearest": [{"value": value, "reason": why} for value, why in self.misses.items()],
            **({"stopped_at": self.most} if self.outgrew_budget else {}),
        }


class Search:
    """The values of one setting that have been tried, each with how it fell short."""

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
        self.shortfalls: dict[float, Shortfall | None] = {}

    @property
    def answers(self) -> list[float]:
        return sorted(value for value, shortfall in self.shortfalls.items() if shortfall is None)

    def solution(self, variant: Variant, values: Sequence[float] | None = None) -> Solution:
        self.shortfalls.update(self._judged(variant, values))
        return self._result(variant)

    def scaled(self, built: Variant) -> Solution:
        """Build the model for each value of an argument, until it keeps growing past its budget."""
        values: Sequence[float] = range(self.most + 1)
        if _takes_fractions(built):
            steps = range(min(self.most, MOST_FRACTION) * PER_UNIT)
            values = sorted([*values[1:], *(step / PER_UNIT for step in steps if step % PER_UNIT)])
        excesses: list[float] = []
        for value, shortfall in self._judged(built, values):
            self.shortfalls[value] = shortfall
            if shortfall is None:
                excesses.clear()
            elif shortfall.kind == OVER_BUDGET and shortfall.distance not in excesses[-1:]:
                excesses.append(shortfall.distance)
            rises = sum(old < new for old, new in pairwise(excesses[-_RISES_TO_STOP - 1 :]))
            if value < self.most and rises == _RISES_TO_STOP:
                return replace(self._result(built), most=value, outgrew_budget=True)
        return self._result(built)

    def confirmed(self, quick: Variant, exact: Variant, probes: Iterable[int]) -> Solution:
        """Search with `quick`, and read a model again with `exact` for as few values as is safe."""
        document = self.trials.network.document
        if not document.model:
            return self.solution(quick)
        if document.model_facts.stop_reason:  # the engine has seen only its first layers
            return self.solution(exact)
        self.shortfalls.update(self._judged(quick))
        answers = self.answers
        missed = self.shortfalls.items()
        broken = [value for value, short in missed if short and short.kind == BROKEN]
        running = sorted(self.shortfalls.keys() - {*broken})
        refuses_some = False
        for value in sorted({*answers[:1], *answers[-1:], *running[-1:], *probes}):
            guessed, real = (self._figures(variant_or_none(each, value)) for each in (quick, exact))
            if real and real != guessed:
                return self.solution(exact)
            refuses_some |= real != guessed
        # A size that the code would work out anew may be what broke.
        if document.model_facts.code_reads_sizes:
            return self.solution(exact, sorted([*answers, *broken]))
        return self.solution(exact, answers if refuses_some else ())

    def _judged(self, variant: Variant, values: Sequence[float] | None = None) -> Iterator[Any]:
        """Yield each value with its shortfall. The default is every whole number up to `most`."""
        values = range(self.most + 1) if values is None else values
        for done, value in enumerate(values):
            if self.progress:
                self.progress(done, len(values))
            yield value, self.goal.shortfall(self.trials, variant_or_none(variant, value))

    def _result(self, variant: Variant) -> Solution:
        answers = self.answers
        missed = ((short, value) for value, short in self.shortfalls.items() if short)
        failures = ((short, value) for short, value in missed if value or short.kind != REFUSED)
        nearest = [] if answers else nsmallest(2, failures)
        # Values that break the network say less than any that gets through it.
        values = sorted(value for short, value in nearest if short.kind == nearest[0][0].kind)
        misses = {value: reason for value in values if (reason := self._reason(variant, value))}
        return Solution(self.key, self.most, answers, misses)

    def _figures(self, network: Network | None) -> object:
        """Return the network's shapes and totals, or None if it does not work."""
        if network is None or network.document.model_facts.stop_reason:
            return None
        shapes, passed = self.trials.run(network)
        return (shapes, compute(network, memo=self.trials.memo).totals) if passed else None

    def _reason(self, variant: Variant, value: float) -> str | None:
        try:
            network = variant(value)
        except SpecError as error:
            return error.diagnostics[0].message
        if network is None or self.goal.shortfall(self.trials, network) is None:
            return None
        return self.goal.reason(self.trials, network)


def _takes_fractions(built: Variant) -> bool:
    """Return whether a half gives a network of its own, as a width multiplier does."""
    networks = (variant_or_none(built, value) for value in (0, 0.5, 1))
    zero, half, one = (each and [node.layer for node in each.nodes] for each in networks)
    return half not in (None, zero, one)


def variant_or_none(variant: Variant, value: float) -> Network | None:
    with suppress(SpecError):
        return variant(value)
    return None


# Another value of the setting may mend these faults.
_MENDABLE = ("framework-refuses", "bad-value", "missing-key")
# Between them, these suit nearly any width, depth or number of heads.
_LIKELY_VALUES = (8, 1, 64, 2, 3, 96)


def solve(
    variants: Variants, key: str, goal: Goal, most: int, progress: Progress | None
) -> Solution:
    """Return every value of `key`, up to `most`, for which the network meets `goal`.

    `key` is a constructor's argument, what `--set` takes, `input`, or an axis such as `input.width`.
    """
    argument = variants.argument_key(key)
    is_argument = argument and _takes_argument(variants, argument, key)
    network = _with_typed_claims(variants.network)
    trials = Trials(network)
    search = partial(Search, trials=trials, goal=goal, most=most, progress=progress)
    if argument and is_argument:
        return search(key).scaled(lambda value: variants.with_settings({argument: value}))
    if (axis := input_axis(key)) is not None:
        quick, exact, present = _input_variants(network, trials, axis)
        return search(key.lower()).confirmed(quick, exact, (present + 1, 2 * present))
    if not (setting := full_key(network, key)):
        takes = "LAYER.KEY, an argument, input, input.height or input.width"
        raise UsageError(f"no layer has `{key}`; --for takes {takes}")
    quick, exact = _key_variants(network, trials, setting)
    return search(setting).confirmed(quick, exact, (1, 2, 3))


def _input_variants(network: Network, trials: Trials, axis: str) -> tuple[Variant, Variant, int]:
    """Return the quick and the exact variant for a size of the input's axis, and its size now."""
    _refuse_unreadable(network, ())
    shape = InputShape.of(network, 0, trials.shapes[0] or Shape((1,)))

    def quick(size: int) -> Network | None:
        axes = tuple(shape.resized(axis, size).axes)
        return with_layer(trials.network, 0, shape=axes, values=None) if size else None

    def exact(size: int) -> Network | None:
        settings = {"input": shape.resized(axis, size).axes}
        return rebuild(network, settings, keep_claims=True) if size else None

    return quick, exact, shape.frame.axes[shape.positions(axis)[0]]


def _key_variants(network: Network, trials: Trials, key: str) -> tuple[Variant, Variant]:
    def exact(value: int) -> Network:
        return rebuild(network, {key: value}, keep_claims=True)

    quick = _patching(trials, network, key) or exact
    if all(_has_bad_value(variant_or_none(quick, value), key) for value in (2, 3)):
        raise UsageError(f"{key} does not take whole numbers, which are what solve tries")
    one, two = (variant_or_none(quick, value) for value in (1, 2))
    _refuse_unreadable(one or network, _MENDABLE, two)
    return quick, exact


def _takes_argument(variants: Variants, argument: str, key: str) -> bool:
    """Return whether the model's constructor takes the argument. If not, `key` is a layer's."""
    for value in _LIKELY_VALUES:
        try:
            variants.with_settings({argument: value})
            return True
        except (SpecError, UsageError) as error:
            failure = error
    with suppress(SpecError, UsageError):
        if layer_keys(variants.network, key):
            return False
        if isinstance(failure, SpecError):
            return True
    raise failure


def _with_typed_claims(network: Network) -> Network:
    """Keep the claims on the command line, which are the question, and drop those of a file."""
    document = network.document
    is_typed = not document.source.is_file
    if document.keeps_claims != is_typed:
        network = build(replace(document, keeps_claims=is_typed))
    if network.unreadable_claims:
        raise SpecError(*network.unreadable_claims)
    return network


def _has_bad_value(network: Network | None, key: str) -> bool:
    """Return whether a layer refuses the kind of value that it has for this key."""
    name = key.rpartition(".")[2]
    return network is not None and any(
        found.code == "bad-value"
        and found.facts.get("field", "") == node.entry.keys.spellings.get(normalized(name))
        for node in network.nodes
        for found in node.problems
    )


def _refuse_unreadable(
    network: Network, mendable: tuple[str, ...], other: Network | None = None
) -> None:
    """Report a mistake that no value mends as itself, and not as "no solution"."""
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


class _Unknown(int):
    """A number that marks every place that a setting reaches, through any number of block arguments."""


def _filled(value: Any, number: int) -> Any:
    if isinstance(value, dict):
        return {name: _filled(item, number) for name, item in value.items()}
    if isinstance(value, list):
        return [_filled(item, number) for item in value]
    return number if isinstance(value, _Unknown) else value


def _holds_unknown(value: Any) -> bool:
    return bool(_filled(value, 1) != _filled(value, 2))


def _patching(trials: Trials, network: Network, key: str) -> Variant | None:
    """Return a variant that remakes only the layers that `key` reaches, if that is enough."""
    marked = build(network.document.with_settings({key: _Unknown(1)}, keep_claims=True))
    reached = {}
    for position, node in enumerate(marked.nodes):
        values = node.entry.keys.values
        if names := [name for name in values if name != "expect" and _holds_unknown(values[name])]:
            reached[position] = {name: values[name] for name in names}
    structure = [node.entry.typed_shape for node in marked.nodes]
    structure += [placed.keys.values.get("repeat") for placed in marked.placed.values()]
    is_claimed = _holds_unknown([claim.typed for claim in marked.claims])
    if _holds_unknown(structure) or marked.budgets != network.budgets or (reached and is_claimed):
        return None
    if not reached:
        if problems := [found for node in marked.nodes for found in node.problems]:
            raise SpecError(*problems)
        raise UsageError(f"no layer depends on {key}, so there is nothing to solve for")
    if (model := network.document.model) and model.read_with_settings:
        loose = enumerate(trials.network.nodes)
        marked = marked.with_nodes({at: node for at, node in loose if at not in reached})
    return lambda number: trials.patched(_filled(reached, number), marked)


def describe(values: Sequence[int], per_unit: int = 1) -> str:
    """Write sorted numbers as "32 to 35" or as "16, 32, 48, … 1024, every 16".

    With `per_unit`, they count steps of which that many make 1.
    """

    def written(run: range) -> str:
        ends = dict.fromkeys(f"{end / per_unit:.10g}" for end in (run[0], run[-1]))
        return " to ".join(ends)

    runs: list[range] = []
    for value in values:
        if runs and runs[-1].stop == value:
            runs[-1] = range(runs[-1].start, value + 1)
        else:
            runs.append(range(value, value + 1))
    parts = []
    while runs:
        count = _repeats(runs)
        if count > 4:
            first, step = ", ".join(map(written, runs[:3])), runs[1].start - runs[0].start
            parts.append(f"{first}, … {written(runs[count - 1])}, every {step / per_unit:.10g}")
        else:
            parts.append(written(runs[0]))
            count = 1
        del runs[:count]
    if any("…" in part for part in parts):
        return "; ".join(parts)
    return listed(parts, most=len(parts) + 1)


def _repeats(runs: list[range]) -> int:
    """Return how many of the first runs are equally long and equally far apart."""
    steps = [(len(run), len(after), after.start - run.start) for run, after in pairwise(runs)]
    return 1 + len([*takewhile(lambda step: step == steps[0] and step[0] == step[1], steps)])
