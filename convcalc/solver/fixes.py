"""Fixes for a broken network. Each is a `--set`, tried before it is offered."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from math import gcd
from typing import Any

from convcalc import layers
from convcalc.checks.causes import with_cause
from convcalc.diagnostics import Diagnostic, Fix
from convcalc.engine.analysis import Analysis
from convcalc.engine.graph import branch_layers, chain
from convcalc.layers import Shape
from convcalc.solver.input_sizes import nearest_sizes
from convcalc.solver.trials import Trials
from convcalc.spec.inputs import looks_channels_first
from convcalc.spec.network import Network
from convcalc.wording import a, by, counted

Changes = Mapping[int, Mapping[str, Any]]

# Bounds that keep a diagnosis about as quick as a table.
_MOST_ERRORS = 10
_MOST_STEPS = 250_000
_MOST_FIXES = 4

_NOT_ENOUGH = " (a later layer then fails)"

_OF_SIZE = (
    "kernel-too-large",
    "merge-mismatch",
    "in-features-mismatch",
    "reshape-mismatch",
    "empty-output",
    "map-too-small",
    "crop-mismatch",
    "padding-too-large",
)


def diagnose(analysis: Analysis) -> None:
    """Gives the errors that keep the network from being built their causes and fixes."""
    network = analysis.network
    trials = Trials(network)
    faults = [
        at for at, found in enumerate(analysis.diagnostics) if "key" in found.facts and found.layer
    ]
    for at in faults[:_MOST_ERRORS]:
        error = analysis.diagnostics[at]
        position = network.placed[str(error.layer)].rows[-1]
        fixes = tuple(_Mender(trials, error, position).fixes())
        analysis.diagnostics[at] = replace(with_cause(analysis, error, position), fixes=fixes)


class _Mender:
    def __init__(self, trials: Trials, error: Diagnostic, position: int) -> None:
        self.trials, self.error, self.position = trials, error, position
        self.nodes = trials.network.nodes
        self.node = self.nodes[position]
        self.arriving = [shape for source in self.node.needs if (shape := trials.shapes[source])]
        self.tolerated = frozenset(trials.faults - {(self.node.name, error.code)})
        self.origin = [*chain(self.nodes, position)][-1]

    def fixes(self) -> Iterator[Fix]:
        swapped = [*self._verified(self._other_layout())]
        own = islice(self._verified(self._own_fixes()), _MOST_FIXES - 1)
        sizes = self._verified(self._input_sizes()) if not swapped else ()
        # A declared number is simply stale; otherwise the input is the likelier mistake.
        first, second = (own, sizes) if "received" in self.error.facts else (sizes, own)
        yield from islice((*swapped, *first, *second), _MOST_FIXES)
        yield from map(Fix, self._advice())

    def mends(self, network: Network | None, *, whole: bool = False) -> bool:
        if network is None or len(network.nodes) != len(self.nodes):
            return False
        shapes, passed = self.trials.run(network, self.tolerated, None if whole else self.position)
        return passed and shapes[self.position] is not None

    def _verified(self, fixes: Iterable[Fix]) -> Iterator[Fix]:
        return (fix for fix in fixes if self.mends(self.trials.rebuilt(fix.set or {})))

    def _first(self, candidates: Iterable[Changes], message: str = "") -> Iterator[Fix]:
        """The first of `candidates` that mends the error."""
        for changes in islice(candidates, 256):
            if self.trials.steps > 2 * _MOST_STEPS:
                return
            network = self.trials.patched(changes)
            if self.mends(network):
                yield self._fix(network, changes, message)
                return

    def _fix(self, network: Network, changes: Changes, message: str) -> Fix:
        settings = {
            f"{self.nodes[at].name}.{key}": value
            for at, keys in changes.items()
            for key, value in keys.items()
        }
        if not message:
            [(at, keys)] = changes.items()
            [(key, value)] = keys.items()
            whose = "" if at == self.position else f" of {self.nodes[at].name}"
            message = f"set {key}{whose} to {value}"
            output = self.trials.run(network, self.tolerated, self.position).shapes[-1]
            if output and output.spatial and "received" not in self.error.facts:
                message += f", for {a(output)} output"
        if "twins" not in self.error.facts and not self.mends(network, whole=True):
            message += _NOT_ENOUGH
        twins: Any = self.error.facts.get("twins", ())
        for name in twins if changes.keys() == {self.position} else ():
            settings |= {f"{name}.{key}": value for key, value in changes[self.position].items()}
        return Fix(message, settings)

    def _key(self, key: str, values: Iterable[Any], at: int | None = None) -> Iterator[Fix]:
        position = self.position if at is None else at
        return self._first({position: {key: value}} for value in values)

    def _own_fixes(self) -> Iterator[Fix]:
        layer, facts, key = self.node.layer, self.error.facts, str(self.error.facts["key"])
        match self.error.code:
            case "in-features-mismatch" | "in-channels-mismatch":
                if key in self.node.entry.keys.values:
                    yield from self._key(key, [facts["received"]])
                elif isinstance(layer, layers.Convolution):
                    yield from self._key("kernel", [list(layer.kernel)])
                yield from self._declared_channels()
            case "kernel-too-large" if isinstance(layer, layers.Sliding):
                size, kernel = max(self.arriving[0].spatial), max(layer.kernel)
                least = max((kernel - size) // 2, 1)
                words = (
                    ["same"]
                    if self.node.entry.keys.values.get("padding") == "valid" or self._speaks_keras()
                    else []
                )
                yield from self._key("padding", [*words, *range(least, least + 64)])
                yield from self._key("kernel", range(min(kernel - 1, size + 64), 0, -1))
            case "groups-mismatch":
                yield from self._group_fixes(int(str(facts["groups"])))
            case "merge-mismatch":
                yield from self._branch_fixes()
            case "reshape-mismatch" if isinstance(layer, layers.Reshape):
                sizes = [size or -1 for size in layer.shape]
                yield from self._key(
                    "shape", ([*sizes[:at], -1, *sizes[at + 1 :]] for at in range(len(sizes)))
                )
            case "framework-refuses" | "empty-output" | "padding-too-large" if isinstance(
                layer, layers.Sliding
            ):
                keeps_size = max(layer.dilation) * (max(layer.kernel) - 1) // 2
                most = {"padding": keeps_size + isinstance(layer, layers.Pool), "dilation": 1}.get(
                    key, max(layer.stride)
                )
                yield from self._key(key, range(most, -1, -1))

    def _speaks_keras(self) -> bool:
        """Whether the spec pads by name elsewhere, so that `same` is the fix in its own words."""
        return any(isinstance(getattr(node.layer, "padding", None), str) for node in self.nodes)

    def _input_key(self) -> str:
        return f"{self.nodes[self.origin].name}.shape" if self.origin else "input"

    def _declared_channels(self) -> Iterator[Fix]:
        shape, declared = self.trials.shapes[self.origin], self.error.facts.get("declared")
        if not shape or (shape.spatial and self.error.code == "in-features-mismatch"):
            return
        if isinstance(declared, int) and self.arriving[0].channels == shape.channels:
            other = shape.with_(shape.spatial, declared)
            yield Fix(f"use {a(other)} input", {self._input_key(): list(other.axes)})

    def _group_fixes(self, groups: int) -> Iterator[Fix]:
        layer, channels = self.node.layer, self.arriving[0].channels
        filters = layer.filters if isinstance(layer, layers.Conv) else channels
        if channels % groups:
            for count in _nearest_multiples(channels, groups):
                changes = self._with_channels(count)
                message = f"give {self.nodes[min(changes)].name} {counted(count, 'filter')}, which {groups} divides"
                if found := [*self._first([changes], message)]:
                    yield from found
                    break
        else:
            yield from self._key("filters", _nearest_multiples(filters, groups))
        common = gcd(channels, filters)
        divisors = {
            each
            for low in range(1, min(common, 50_000) + 1)
            if common % low == 0
            for each in (low, common // low)
        }
        yield from self._key(
            "groups", sorted(divisors, key=lambda each: (abs(each - groups), each))
        )

    def _with_channels(self, count: int) -> Changes:
        """What must change, back to the layer that makes the channels, for `count` of them to arrive."""
        changes: dict[int, dict[str, int]] = {}
        for at in chain(self.nodes, self.position):
            node = self.nodes[at]
            layer, typed = node.layer, node.entry.keys.values
            makes_channels = at != self.position and isinstance(
                layer, layers.Conv | layers.SeparableConv
            )
            if makes_channels and not (
                isinstance(layer, layers.Conv) and layer.groups == layer.filters > 1
            ):
                changes[at] = {"filters": count}
                break
            keys = ["filters", "groups"] * makes_channels + ["in_channels"] * (
                "in_channels" in typed
            )
            if keys:
                changes[at] = dict.fromkeys(keys, count)
        return changes or {self.position: {}}

    def _branch_fixes(self) -> Iterator[Fix]:
        sizes_differ = len({shape.spatial for shape in self.arriving}) > 1
        sliding = [
            at
            for at in branch_layers(self.nodes, self.position)
            if isinstance(self.nodes[at].layer, layers.Sliding)
        ]
        for at in sliding[:8]:
            layer = self.nodes[at].layer
            if not sizes_differ and isinstance(layer, layers.Conv | layers.SeparableConv):
                yield from self._key("filters", {shape.channels for shape in self.arriving}, at)
            elif sizes_differ and isinstance(layer, layers.Sliding):
                if isinstance(layer, layers.ConvTranspose):
                    yield from self._key("output_padding", range(min(max(layer.stride), 8)), at)
                half = max(layer.dilation) * max(layer.kernel) // 2
                yield from self._key(
                    "padding",
                    ["same", "valid"] if self._speaks_keras() else dict.fromkeys([half, 0, 1]),
                    at,
                )
                yield from self._key("stride", (1, 2), at)

    def _other_layout(self) -> Iterator[Fix]:
        shape = self.trials.shapes[self.origin]
        if not shape or len(shape.axes) < 2:
            return
        other = Shape(shape.axes, not shape.channels_first)
        if (
            looks_channels_first(shape.axes if other.channels_first else shape.axes[::-1])
            and shape.channels > 4
        ):
            reordered = shape.with_(other.spatial, other.channels)
            layout = "channels_first" if other.channels_first else "channels_last"
            yield Fix(f"write the input as {reordered}", {self._input_key(): list(reordered.axes)})
            yield Fix(
                f"read it as {by(other.spatial)} with {counted(other.channels, 'channel')}",
                {"layout": layout},
            )

    def _input_sizes(self) -> Iterator[Fix]:
        shape, code = self.trials.shapes[self.origin], self.error.code
        if code not in _OF_SIZE or not shape or not shape.spatial or not self._depends_on_size():
            return
        of_product = code in ("in-features-mismatch", "reshape-mismatch")
        for whole in (True, False):
            limit = self.trials.steps + _MOST_STEPS // 2

            def judge(network: Network, whole: bool = whole, limit: int = limit) -> bool:
                return self.trials.steps < min(limit, 2 * _MOST_STEPS) and self.mends(
                    network, whole=whole
                )

            if found := nearest_sizes(
                self.trials, self.origin, shape.spatial, judge, one_by_one=of_product
            ):
                for spatial, rule in found:
                    # A search that was cut short has not seen enough to state a rule.
                    said = f" ({rule})" if rule and self.trials.steps < limit else ""
                    message = f"use {a(by(spatial))} input" + (said if whole else _NOT_ENOUGH)
                    yield Fix(message, {self._input_key(): list(shape.with_(spatial).axes)})
                return
            if self.position == len(self.nodes) - 1:
                return

    def _depends_on_size(self) -> bool:
        if self.error.code == "merge-mismatch":
            sizes = {shape.spatial or shape.axes for shape in self.arriving}
            # Branches a whole stride apart agree only on inputs too small to be meant.
            return len(sizes) > 1 and not self._stride_between()
        upstream = (self.nodes[at].layer for at in chain(self.nodes, self.node.inputs[0]))
        return not any(
            isinstance(layer, layers.GlobalPool | layers.AdaptivePool | layers.Dense)
            for layer in upstream
        )

    def _stride_between(self) -> int:
        """How many times larger one branch is than the other, when that is near a whole number over 1."""
        sizes = [shape.spatial[0] for shape in self.arriving if shape.spatial]
        ratio = round(max(sizes) / min(sizes)) if len(sizes) > 1 and min(sizes) > 3 else 1
        return ratio if ratio > 1 else 0

    def _advice(self) -> Iterator[str]:
        layer, code = self.node.layer, self.error.code
        if code == "no-spatial-axes":
            yield f"move {self.node.name} before the dense layers, or put a `reshape` before it"
        elif (
            code == "in-features-mismatch" and self.error.facts["declared"] == self.arriving[0].size
        ):
            yield f"put a `flatten` before {self.node.name}"
        elif code == "merge-mismatch" and all(shape.spatial for shape in self.arriving):
            names = [self.nodes[source].name for source in self.node.inputs]
            ordered = sorted(
                zip(self.arriving, names, strict=True),
                key=lambda each: (each[0].spatial, -each[0].channels),
            )
            (small, small_name), (large, large_name) = ordered[0], ordered[-1]
            stride = self._stride_between()
            if layer.type == "add" and (stride or small.spatial == large.spatial):
                strided = f" and stride {stride}" if stride else ""
                yield (
                    f"put a 1×1 conv with {counted(small.channels, 'filter')}{strided} "
                    f"after {large_name}, as a shortcut"
                )
            elif small.spatial != large.spatial:
                how = (
                    f"upsample {small_name} with `like: {large_name}`"
                    if stride
                    else f"crop {large_name} with `like: {small_name}`"
                )
                yield f"{how} first"


def _nearest_multiples(count: int, of: int) -> list[int]:
    below = count // of * of
    return sorted(filter(None, (below, below + of)), key=lambda each: abs(each - count))
