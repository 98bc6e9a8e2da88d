"""Trial runs of a network's variants, and the test of whether a change mends an error."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from convcalc.core.engine.analysis import Analysis, compute
from convcalc.core.engine.walk import Memo, Outcome, walk
from convcalc.core.layers import Custom, Input, Layer, Shape
from convcalc.core.spec.network import Network, Node, chain, gate_layers
from convcalc.core.spec.nodes import make_nodes
from convcalc.core.spec.overrides import changes_a_layer
from convcalc.diagnostics import Diagnostic, Fix, SpecError, UsageError
from convcalc.rereading import in_mode, rebuild
from convcalc.solver.causes import lacks_flatten
from convcalc.solver.variants import InputShape

Fault = tuple[str, str]
"""A layer's name and a code."""

_MOST_REMEMBERED = 200_000
_MOST_SETTINGS = 4


class Trial(NamedTuple):
    shapes: list[Shape | None]
    """The layers' outputs, up to the layer that stopped the trial."""
    passed: bool


def _faults(node: Node, outcome: Outcome) -> set[Fault]:
    codes = [found.code for found in node.problems] + [error.code for error in outcome.errors]
    return {(node.name, code) for code in codes}


def _states_figures(node: Node) -> bool:
    layer = node.layer
    if not isinstance(layer, Custom) or layer.receives is not None:
        return False
    return bool(layer.shape or layer.params or layer.stated_macs)


class Trials:
    """Runs variants of `network` through the engine, which remembers the layers that it has seen.

    A variant passes if it has no fault but the tolerated ones, no merge works only because a branch
    has shrunk to size 1, and each `custom` row with stated figures receives what it did before.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.memo: Memo = {}
        self.work = 0
        """Effort so far, by which searches stop: 1 for a layer found in `memo`, and 20 for a new one."""
        self.faults: set[Fault] = set()
        self.broadcasts: dict[str, set[int]] = {}
        self.shapes: list[Shape | None] = []
        self.stated_for: dict[str, list[Shape]] = {}
        """What arrives at each `custom` row that states figures, but not the inputs they are for."""
        outcomes = walk(network.nodes, network.context.channels_first, self.memo)
        for node, outcome in zip(network.nodes, outcomes, strict=True):
            self.faults |= _faults(node, outcome)
            arriving = [shape for source in node.inputs if (shape := self.shapes[source])]
            if len(arriving) == len(node.inputs) > 1:
                self.broadcasts[node.name] = node.layer.broadcast_inputs(arriving)
            if outcome.shape and _states_figures(node):
                self.stated_for[node.name] = arriving
            self.shapes.append(outcome.shape)
        if network.document.model:
            self.stated_for.clear()
            self.network = network.with_nodes(dict(self._loosened()))

    def _loosened(self) -> Iterator[tuple[int, Node]]:
        """Let a search past a model's `custom` rows, by guessing that one which keeps its input's
        shape always does. What the search finds is then tried in the model."""
        for at, node in enumerate(self.network.nodes):
            if isinstance(node.layer, Custom) and node.inputs and (shape := self.shapes[at]):
                follows = {"shape": None} if shape == self.shapes[node.inputs[0]] else {}
                yield at, replace(node, layer=node.layer.copy_with(receives=None, **follows))

    def run(
        self, network: Network, tolerated: frozenset[Fault] = frozenset(), last: int | None = None
    ) -> Trial:
        if len(self.memo) > _MOST_REMEMBERED:
            self.memo.clear()
        remembered = len(self.memo)
        nodes = network.nodes if last is None else network.nodes[: last + 1]
        shapes: list[Shape | None] = []
        passed = True
        outcomes = walk(nodes, network.context.channels_first, self.memo)
        for node, outcome in zip(nodes, outcomes, strict=True):
            if outcome.errors or node.problems:
                passed = _faults(node, outcome) <= tolerated
            elif node.name in self.stated_for and outcome.shape:
                passed = [shapes[source] for source in node.inputs] == self.stated_for[node.name]
            elif len(node.inputs) > 1 and outcome.shape:
                passed = not self._newly_broadcasts(nodes, node, shapes, outcome.shape)
            if not passed:
                break
            shapes.append(outcome.shape)
        self.work += len(shapes) + 20 * (len(self.memo) - remembered + 1)
        return Trial(shapes, passed)

    def _newly_broadcasts(
        self, nodes: Sequence[Node], node: Node, shapes: list[Shape | None], output: Shape
    ) -> bool:
        arriving = [shapes[source] or output for source in node.inputs]
        if arriving.count(output) == len(arriving):
            return False
        if node.name not in self.broadcasts and node.layer.is_gate:
            return False  # it was never reached, so its broadcast may be meant
        new = node.layer.broadcast_inputs(arriving) - self.broadcasts.get(node.name, set())
        return any(not gate_layers(nodes, node.inputs[place]) for place in new)

    def rebuilt(self, settings: Mapping[str, Any]) -> Network | None:
        """Return exactly what `--set` would give, or None if it would be refused."""
        with suppress(SpecError, UsageError):
            return rebuild(self.network, settings, keep_claims=True)
        return None

    def patched(
        self, changes: Mapping[int, Mapping[str, Any]], network: Network | None = None
    ) -> Network:
        """Return the network with some layers' keys changed, without reading its source again."""
        network = network or self.network
        entries = (network.nodes[at].entry.with_values(values) for at, values in changes.items())
        nodes = make_nodes(entries, network.context)
        return network.with_nodes(dict(zip(changes, nodes, strict=True)))


def with_layer(network: Network, position: int, **fields: Any) -> Network:
    """Return the network with other values for some fields of one layer, which go unchecked."""
    node = network.nodes[position]
    return network.with_nodes({position: replace(node, layer=node.layer.copy_with(**fields))})


def _stop_line(network: Network) -> int | None:
    stop = network.document.model_facts.stop_reason
    return (stop.span.line if stop.span else 0) if stop else None


class Repair:
    """One error of a network, and the test of whether a change mends it."""

    def __init__(self, trials: Trials, error: Diagnostic) -> None:
        position = trials.network.placed[str(error.layer)].rows[-1]
        self.trials, self.error, self.position = trials, error, position
        self.nodes = trials.network.nodes
        self.node = self.nodes[position]
        self.arriving = [shape for source in self.node.needs if (shape := trials.shapes[source])]
        start = [*chain(self.nodes, position)][-1]
        self.origin = start if isinstance(self.nodes[start].layer, Input) else 0
        """The input that feeds the layer."""
        shape = trials.shapes[self.origin]
        self.input = shape and InputShape.of(trials.network, self.origin, shape)
        self.is_model = bool(trials.network.document.model)
        self.model_facts = trials.network.document.model_facts
        self.tolerated = frozenset(trials.faults - {(self.node.name, error.code)})

    def work_limit(self) -> int:
        """Return the work at which a search that starts now gives up, so that a table stays quick."""
        one_search = 150_000 + 100 * len(self.nodes)
        return min(self.trials.work + one_search, 4 * one_search)

    def mends(self, network: Network | None, *, whole: bool = False) -> bool:
        """Return whether the error is gone, with no new one up to its layer or in the `whole`."""
        if network is None:
            return False
        if self.node.name not in network.placed:  # a model, read again, may no longer need it
            return _stop_line(network) is None and self.trials.run(network, self.tolerated).passed
        position = network.placed[self.node.name].rows[-1]
        shapes, passed = self.trials.run(network, self.tolerated, None if whole else position)
        # Behind an earlier error, a framework's refusal can be mended without giving a shape.
        is_behind_error = len(self.arriving) < len(self.node.needs)
        return passed and (shapes[position] is not None or is_behind_error)

    def verified(self, fixes: Iterable[Fix]) -> Iterator[Fix]:
        """Try each fix once more, just as `--set` would, because searches take short cuts."""
        return filter(None, map(self._verified, fixes))

    def _verified(self, fix: Fix) -> Fix | None:
        network = self.trials.rebuilt(fix.set or {})
        if not network or network.header.incomplete or not self.mends(network):
            return None
        failing = self._failing_in_training(network) if self.mends(network, whole=True) else network
        if failing:
            return self._completed(fix, compute(failing)) or replace(fix, is_partial=True)
        # A model's reading stops at an error that is tolerated too.
        if network.document.model_facts.stop_reason and not self.tolerated:
            return replace(fix, is_partial=True, caveat="later layers were not checked")
        return replace(fix, is_partial=False)

    def _failing_in_training(self, network: Network) -> Network | None:
        """Return a model as it trains, if it fails then.

        Some models cannot train without targets. So stopping counts only where it is new.
        """
        with suppress(SpecError, UsageError):
            training = in_mode(network, training=True)
            if training is not network and Trials(training).faults - self.tolerated:
                return training
            if (stop := _stop_line(training)) not in (None, _stop_line(network)):
                before = in_mode(self.trials.network, training=True)
                return None if stop == _stop_line(before) else training
        return None

    def _completed(self, fix: Fix, failing: Analysis) -> Fix | None:
        """Extend a change to layers by the declared sizes that it leaves stale, if that is all."""
        action, settings = fix.action, dict(fix.set or {})
        for error in failing.errors:
            is_new = "received" in error.facts and (error.layer, error.code) not in self.tolerated
            if is_new and not lacks_flatten(failing, error):
                key, size = error.facts["word"], error.facts["received"]
                title = failing.network.placed[str(error.layer)].keys.owner
                action += f", and set {key} of {title} to {size}"
                settings[f"{error.layer}.{key}"] = size
        is_longer = len(fix.set or {}) < len(settings) <= _MOST_SETTINGS
        if not (is_longer and all(map(changes_a_layer, settings))):
            return None
        longer = self._verified(Fix(action, settings))
        return None if not longer or longer.is_partial else longer

    def layer_at(self, position: int) -> Layer:
        """Return the layer whose keys a fix would set, also if it works per frame."""
        return self.nodes[position].layer.frame_layer

    def stride_between(self) -> int | None:
        """Return how many times larger one branch of a merge is than another, if that is 2 or more."""
        sizes = [shape.spatial[0] for shape in self.arriving if shape.spatial]
        ratio = round(max(sizes) / min(sizes)) if len(sizes) > 1 and min(sizes) > 3 else 1
        return ratio if ratio > 1 else None
