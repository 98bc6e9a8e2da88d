"""Every value of one setting for which the network works."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from convcalc.core.checks.confirmation import Progress
from convcalc.core.layers import Shape
from convcalc.core.layers.values import normalized
from convcalc.core.spec.build import build
from convcalc.core.spec.network import Network
from convcalc.diagnostics import SpecError, UsageError
from convcalc.rereading import rebuild
from convcalc.solver.search import Goal, Search, Solution, Variant, variant_or_none
from convcalc.solver.trials import Trials, with_layer
from convcalc.solver.variants import InputShape, Variants, full_key, input_axis, layer_keys

# Another value of the setting may mend these faults.
_MENDABLE = ("framework-refuses", "bad-value", "missing-key")
# Between them, these suit nearly any width, depth or number of heads.
_LIKELY_VALUES = (8, 1, 64, 2, 3, 96)


def solve_source(
    variants: Variants, key: str, goal: Goal, most: int, progress: Progress | None
) -> Solution:
    """Solve for an argument of the model's constructor if `key` is one, and else as `solve` does."""
    argument = variants.argument_key(key)
    if not (argument and _takes_argument(variants, argument, key)):
        return solve(variants.network, key, goal, most, progress)
    search = Search(key, Trials(_with_typed_claims(variants.network)), goal, most, progress)
    return search.scaled(lambda value: variants.with_settings({argument: value}))


def solve(
    network: Network, key: str, goal: Goal, most: int = 1024, progress: Progress | None = None
) -> Solution:
    """Return every whole value of `key`, up to `most`, for which the network meets `goal`.

    `key` is what `--set` takes, `input`, or an axis such as `input.width`. The engine searches, as
    it is quick. For a model, its code then has the last word.
    """
    network = _with_typed_claims(network)
    if (axis := input_axis(key)) is None:
        return _solve_key(network, key, goal, most, progress)
    _refuse_unreadable(network, ())
    trials = Trials(network)
    shape = InputShape.of(network, 0, trials.shapes[0] or Shape((1,)))
    present = shape.frame.axes[shape.positions(axis)[0]]

    def quick(size: int) -> Network | None:
        axes = tuple(shape.resized(axis, size).axes)
        return with_layer(trials.network, 0, shape=axes, values=None) if size else None

    def exact(size: int) -> Network | None:
        settings = {"input": shape.resized(axis, size).axes}
        return rebuild(network, settings, keep_claims=True) if size else None

    search = Search(key.lower(), trials, goal, most, progress)
    return search.confirmed(quick, exact, (present + 1, 2 * present))


def _solve_key(
    network: Network, typed: str, goal: Goal, most: int, progress: Progress | None
) -> Solution:
    if not (key := full_key(network, typed)):
        raise UsageError(
            f"no layer has `{typed}`; --for takes LAYER.KEY, an argument, input, input.height or input.width"
        )

    def exact(value: int) -> Network:
        return rebuild(network, {key: value}, keep_claims=True)

    trials = Trials(network)
    quick = _patching(trials, network, key) or exact
    if all(_has_bad_value(variant_or_none(quick, value), key) for value in (2, 3)):
        raise UsageError(f"{key} does not take whole numbers, which are what solve tries")
    one, two = (variant_or_none(quick, value) for value in (1, 2))
    _refuse_unreadable(one or network, _MENDABLE, two)
    return Search(key, trials, goal, most, progress).confirmed(quick, exact, (1, 2, 3))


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
