"""Variants of one network, made cheaply and judged by the engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from convcalc.diagnostics import SpecError, UsageError
from convcalc.engine.graph import gate_layers, stretched
from convcalc.engine.walk import Memo, Outcome, walk
from convcalc.layers import Shape
from convcalc.spec.build import build
from convcalc.spec.network import Network, Node
from convcalc.spec.nodes import make_nodes

Fault = tuple[str, str]
"""A layer's name and a code."""

_MOST_REMEMBERED = 200_000


class Trial(NamedTuple):
    shapes: list[Shape | None]
    """Up to the layer that stopped the trial."""
    passed: bool


def _faults(node: Node, outcome: Outcome) -> set[Fault]:
    codes = [found.code for found in node.problems] + [error.code for error in outcome.errors]
    return {(node.name, code) for code in codes}


class Trials:
    """Runs variants of `network`. One passes if it has no fault but the `tolerated` ones, and if
    no merge in it works only because a branch has shrunk to size 1 and is broadcast."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.memo: Memo = {}
        self.work = 0
        """Effort so far, by which searches stop: 1 for a layer found in `memo`, and 20 for a new one."""
        self.faults: set[Fault] = set()
        self.broadcasts: dict[str, set[int]] = {}
        self.shapes: list[Shape | None] = []
        for node, outcome in zip(
            network.nodes,
            walk(network.nodes, network.context.channels_first, self.memo),
            strict=True,
        ):
            self.faults |= _faults(node, outcome)
            arriving = [shape for source in node.inputs if (shape := self.shapes[source])]
            if len(arriving) == len(node.inputs) > 1:
                self.broadcasts[node.name] = stretched(node, arriving)
            self.shapes.append(outcome.shape)

    def run(
        self, network: Network, tolerated: frozenset[Fault] = frozenset(), last: int | None = None
    ) -> Trial:
        if len(self.memo) > _MOST_REMEMBERED:
            self.memo.clear()
        remembered = len(self.memo)
        nodes = network.nodes if last is None else network.nodes[: last + 1]
        shapes: list[Shape | None] = []
        passed = True
        for node, outcome in zip(
            nodes, walk(nodes, network.context.channels_first, self.memo), strict=True
        ):
            if outcome.errors or node.problems:
                passed = _faults(node, outcome) <= tolerated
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
        if node.name not in self.broadcasts and node.layer.type in ("multiply", "divide"):
            return False  # it was never reached, and gates broadcast by design
        new = stretched(node, arriving) - self.broadcasts.get(node.name, set())
        return any(not gate_layers(nodes, node.inputs[place]) for place in new)

    def rebuilt(self, settings: Mapping[str, Any]) -> Network | None:
        """Exactly what `--set` would give."""
        document, settings = self.network.document, dict(settings)
        try:
            if document.reread and "input" in settings:
                document = replace(
                    document.reread(settings.pop("input")), settings=document.settings
                )
            return build(document.with_settings(settings))
        except (SpecError, UsageError):
            return None

    def patched(
        self, changes: Mapping[int, Mapping[str, Any]], network: Network | None = None
    ) -> Network:
        """With some layers' keys changed, and the other layers left as they are."""
        network = network or self.network
        entries = (network.nodes[at].entry.with_values(values) for at, values in changes.items())
        return network.with_nodes(
            dict(zip(changes, make_nodes(entries, network.context), strict=True))
        )

    def with_input(
        self, position: int, axes: Sequence[int], network: Network | None = None
    ) -> Network:
        network = network or self.network
        node = network.nodes[position]
        layer = node.layer.but(shape=tuple(axes), values=None)
        return network.with_nodes({position: replace(node, layer=layer)})


class _Unknown(int):
    """Marks every place that a setting reaches, through any number of block arguments."""


def varying(network: Network, key: str) -> tuple[Trials, Callable[[int], Network | None]]:
    """The network as a function of one setting. Only the layers that it reaches are made again."""
    unknown = _Unknown(1)
    marked = build(network.document.with_settings({key: unknown}))
    trials = Trials(network)

    def holds(value: Any) -> bool:
        if isinstance(value, list | dict):
            return any(map(holds, value.values() if isinstance(value, dict) else value))
        return value is unknown

    def filled(value: Any, number: int) -> Any:
        if isinstance(value, dict):
            return {name: filled(item, number) for name, item in value.items()}
        if isinstance(value, list):
            return [filled(item, number) for item in value]
        return number if value is unknown else value

    reached = {
        position: values
        for position, node in enumerate(marked.nodes)
        if (
            values := {
                name: value
                for name, value in node.entry.keys.values.items()
                if name != "expect" and holds(value)
            }
        )
    }
    shapes_structure = any(holds(node.entry.typed_shape) for node in marked.nodes) or any(
        holds(placed.keys.values.get("repeat")) for placed in marked.placed.values()
    )
    if shapes_structure or marked.budgets != network.budgets:
        return trials, lambda number: trials.rebuilt({key: number})
    if not reached:
        if problems := [found for node in marked.nodes for found in node.problems]:
            raise SpecError(*problems)
        raise UsageError(f"no layer depends on {key}, so there is nothing to solve for")
    return trials, lambda number: trials.patched(filled(reached, number), marked)
