"""What translating a layer needs to know in either framework.


Between layers, a tensor is the spec's with its channels moved to where the framework has them.
An `order` lists, for each of the framework's axes, the position of that axis in the spec's shape.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Analysis
from convcalc.engine.row import Row
from convcalc.exporters.codegen.code import Code, Keyword, Origin, Value
from convcalc.exporters.codegen.steps import (
    Sides,
    Step,
    nested,
)
from convcalc.layers import Layer, Shape
from convcalc.layers.tables import ByLayer
from convcalc.layers.values import Numbers


class Translator:
    """Turns each row into steps. A subclass gives the few plain steps that others are made from."""

    channels_first: bool
    table: ByLayer[list[Step]]
    """Each entry takes the translator, the row and the layer."""

    def __init__(self, analysis: Analysis, bound: Mapping[int, Mapping[str, str]]) -> None:
        self.rows = analysis.rows
        self.outputs = set(analysis.network.outputs)
        self.bound = bound
        """For the rows within blocks, the keys that are arguments of the block."""
        self.helpers: set[str] = set()
        self.readers: list[list[Row]] = [[] for _ in self.rows]
        self.origins: list[Origin] = []
        sharing = defaultdict(list)
        for row in self.rows:
            for at in row.node.inputs:
                self.readers[at].append(row)
            self.origins.append(self._channel_origin(row))
            sharing[self.owner(row).position].append(row)
        self.sharing = dict(sharing)

    def translate(self, row: Row) -> list[Step]:
        layer = row.layer
        if not row.arriving:
            return []
        if (owner := self.owner(row)) is not row:
            # Whether weights are trained, and where they start, is for their owner to say.
            kept = {"trainable", "weights", "bias"} & type(layer).model_fields.keys()
            layer = layer.model_copy(update={key: getattr(owner.layer, key) for key in kept})
        steps = self.steps(row, layer)
        return self.with_activation(row, layer, steps) if layer.activation else steps

    def steps(self, row: Row, layer: Layer) -> list[Step]:
        return self.table[layer](self, row, layer)

    def with_activation(self, row: Row, layer: Layer, steps: list[Step]) -> list[Step]:
        assert layer.activation
        function = layer.activation.but(trainable=layer.trainable)
        after = self.steps(row._replace(arriving=(row.output,)), function)
        suffixes = (f"{function.type}_{step.suffix}".rstrip("_") for step in after)
        return steps + [
            step._replace(suffix=name) for step, name in zip(after, suffixes, strict=True)
        ]

    def owner(self, row: Row) -> Row:
        return row if row.node.shares is None else self.rows[row.node.shares]

    def sharers(self, row: Row) -> list[Row]:
        """The rows that use this row's weights, itself among them."""
        return self.sharing[self.owner(row).position]

    def _channel_origin(self, row: Row) -> Origin:
        if row.layer.main_key in ("filters", "units"):
            return row.position, row.layer.main_key
        if row.arriving and row.arriving[0].channels == row.output.channels:
            return self.origins[row.node.inputs[0]]
        return row.position, "channels"

    def channels(self, row: Row, count: int | None = None) -> Value:
        """The channels that arrive, or a `count` that is traced to them if it equals them."""
        arriving = row.arriving[0].channels
        if count not in (None, arriving):
            return Value(count, "features")
        at = row.position if row.arriving[0] is row.output else row.node.inputs[0]
        return Value(arriving, "channels", self.origins[at])

    def key(self, row: Row, key: str, value: Any) -> Value:
        return Value(value, key, (row.position, key))

    def option(self, name: str, row: Row, key: str, value: Any, default: Any = ...) -> Keyword:
        return Keyword(name, self.key(row, key, value), default)

    def order(self, shape: Shape) -> list[int]:
        spatial, channels = shape.spatial_axes, [shape.channel_axis]
        return channels + spatial if self.channels_first else spatial + channels

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        return tuple(shape.axes[at] for at in self.order(shape))

    def axes(self, shape: Shape, positions: Sequence[int]) -> list[int]:
        """The framework's numbers for some of the spec's axes, with the batch as 0."""
        return sorted(self.order(shape).index(at) + 1 for at in positions)

    def spread(self, shape: Shape, positions: Sequence[int]) -> tuple[int, ...]:
        """The shape of a tensor that has a cell for each cell of `positions`, and broadcasts."""
        return tuple(shape.axes[at] if at in positions else 1 for at in self.order(shape))

    def laid_along(self, shape: Shape, positions: Sequence[int], values: Sequence[float]) -> Any:
        """One number, or nested lists that broadcast, from values in the spec's order."""
        if len(set(values)) == 1:
            return values[0]
        sizes = [size if at in positions else 1 for at, size in enumerate(shape.axes)]
        lists = nested(values, sizes, self.order(shape))
        while len(lists) == 1:
            [lists] = lists
        return lists

    def momentum(self, row: Row, layer: layers.BatchNorm, default: float) -> Code | None:
        """Keras's is the weight of the old statistics, and PyTorch's that of the new."""
        if layer.momentum is None:
            return None
        # The layers that count their statistics are Keras's.
        is_opposite = layer.counts_statistics != (default > 0.5)
        value = round(1 - layer.momentum, 12) if is_opposite else layer.momentum
        return self.option("momentum", row, "momentum", value, default)

    def permuted(self, axes: tuple[int, ...], suffix: str) -> Step:
        raise NotImplementedError

    def reshaped(self, sizes: Sequence[int], suffix: str) -> Step:
        raise NotImplementedError

    def flattened(self, suffix: str) -> Step:
        raise NotImplementedError

    def identity(self) -> Step:
        raise NotImplementedError

    def padding(self, sides: Sides, suffix: str) -> Step:
        raise NotImplementedError

    def multiplied(self, factors: Any, suffix: str) -> Step:
        raise NotImplementedError

    def reduction(self, mode: str, axes: Value, keepdims: bool) -> Step:
        raise NotImplementedError

    @cached_property
    def takes_any_order(self) -> list[bool]:
        """For each row that gives a vector, whether its readers are blind to the cells' order."""
        known = [False] * len(self.rows)

        def is_blind(reader: Row) -> bool:
            passes_on = self.treats_cells_alike(reader) or isinstance(reader.layer, layers.Concat)
            return self.is_free(reader) or (passes_on and known[reader.position])

        for at, readers in reversed(list(enumerate(self.readers))):
            known[at] = at not in self.outputs and all(map(is_blind, readers))
        return known

    def is_free(self, row: Row) -> bool:
        """A dense layer that will learn its weights for whatever order its features come in."""
        layer = row.layer
        return (
            isinstance(layer, layers.Dense)
            and not (layer.weights or isinstance(layer.bias, Numbers))
            and len(self.sharers(row)) == 1
        )

    def treats_cells_alike(self, row: Row) -> bool:
        return isinstance(row.layer, layers.Elementwise | layers.BatchNorm) and (
            len(self.sharers(row)) == 1
        )
