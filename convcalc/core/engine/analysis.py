"""Every figure of a network, row by row and in total."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import count
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

from convcalc.core.engine.walk import Memo, parameters_of, walk
from convcalc.core.layers import Layer, LearnedTensor, PerFrame, Shape
from convcalc.core.layers.facts import CUSTOM, INPUT
from convcalc.core.layers.values import stored_bytes
from convcalc.core.spec.network import Network, Node, explain_error
from convcalc.diagnostics import Diagnostic, SpecError

if TYPE_CHECKING:
    from convcalc.core.engine.receptive import Dependence


@dataclass(slots=True)
class Row:
    """One layer's figures, for one sample."""

    position: int
    """Its index in `Network.nodes`."""
    node: Node
    arriving: tuple[Shape, ...]
    """The shapes of its inputs, and then that of the layer that `like` names."""
    output: Shape
    params: int
    biases: int
    trainable: int
    macs: int | None
    """None for a `custom` row that does not state them."""
    weight_bytes: int
    # These are read so often that properties would slow every table.
    name: str = field(init=False, repr=False)
    layer: Layer = field(init=False, repr=False)
    shape: tuple[int, ...] = field(init=False, repr=False)
    size: int = field(init=False, repr=False)
    least_macs: int = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.name, self.layer = self.node.name, self.node.layer
        self.shape, self.size = self.output.axes, prod(self.output.axes)
        self.least_macs = self.macs or 0

    @property
    def title(self) -> str:
        return self.node.title

    @property
    def weights(self) -> int:
        return self.params - self.biases

    @property
    def non_trainable(self) -> int:
        return self.params - self.trainable

    @property
    def flops(self) -> int | None:
        """Return twice the MACs, as each is a multiplication and an addition."""
        return self.macs and 2 * self.macs

    @property
    def frames(self) -> int:
        return prod(self.shape[: self.layer.per_frame])

    @property
    def one_frame(self) -> "Row":
        """Return the row as one frame sees it, which differs only for a layer with `per_frame`."""
        if not isinstance(layer := self.layer, PerFrame):
            return self
        *arriving, output = layer.one_frame(*self.arriving, self.output)
        node = replace(self.node, layer=layer.frame_layer)
        macs = self.macs and self.macs // self.frames
        return replace(self, node=node, arriving=tuple(arriving), output=output, macs=macs)

    @property
    def is_weight_layer(self) -> bool:
        """Return whether the network's depth counts it, as it does a convolution or dense layer."""
        return bool(self.layer.family.depth_noun)


def layer_figures(
    node: Node, arriving: tuple[Shape, ...], output: Shape, dtype: str
) -> tuple[int, int, int, int | None, int]:
    """Return a row's fields from `params` on. `dtype` is for weights without one of their own."""
    layer, given = node.layer, arriving or (output.with_axes(()),)
    counts, weight_bytes = {"weight": 0, "bias": 0, "statistic": 0}, 0
    if node.shares is None:
        for role, shape in parameters_of(layer, given, output):
            counts[role] += (count := prod(shape))
            own = layer.bias_dtype if role == "bias" else None
            weight_bytes += stored_bytes(count, own or layer.dtype or dtype)
    learned = counts["weight"] + counts["bias"]
    params, trainable = learned + counts["statistic"], learned if layer.trainable else 0
    return params, counts["bias"], trainable, layer.macs(*given), weight_bytes


class Totals(NamedTuple):
    params: int
    trainable: int
    macs: int | None
    """None if a `custom` row does not state its own."""
    weight_layers: int
    weight_bytes: int
    peak_activation_bytes: int
    weights: int
    biases: int
    non_trainable: int
    unused_params: int
    least_macs: int
    """The sum of the MACs that are known."""
    total_activation_bytes: int


@dataclass
class Analysis:
    network: Network
    rows: list[Row]
    """The rows that could be computed."""
    diagnostics: list[Diagnostic]
    is_broken: bool
    """Whether the network could not be built. A failed claim or budget does not break it."""
    batch: int = 1
    forward: Literal["values", "shapes", "off"] = "off"
    forward_note: str = ""
    """Why the forward pass did not run."""
    layer_errors: list[Diagnostic] = field(init=False, repr=False)
    """What the engine and the forward pass found, without the checks that come after them."""
    by_position: dict[int, Row] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.layer_errors = list(self.diagnostics)
        self.by_position = {row.position: row for row in self.rows}

    def checked(self) -> Self:
        """Return this analysis, or raise SpecError if the network could not be built."""
        if self.is_broken:
            raise SpecError(*self.diagnostics)
        return self

    @property
    def errors(self) -> list[Diagnostic]:
        return [found for found in self.diagnostics if found.severity == "error"]

    @property
    def value_bytes(self) -> int:
        return stored_bytes(1, self.network.header.dtype)

    @cached_property
    def custom_rows(self) -> list[Row]:
        """Return the rows whose figures are stated, and follow from no rule."""
        return [row for row in self.rows if row.layer.family is CUSTOM]

    @cached_property
    def totals(self) -> Totals | None:
        if self.is_broken:
            return None
        header, rows = self.network.header, self.rows
        used, trainable, biases, macs, weight_bytes = (
            sum(map(attrgetter(figure), rows))
            for figure in ("params", "trainable", "biases", "least_macs", "weight_bytes")
        )
        params = used + header.unused_params
        trainable += max(header.unused_params - header.unused_frozen_params, 0)
        activations = [*map(self.activation_bytes, rows)]
        return Totals(
            params=params,
            trainable=trainable,
            macs=None if header.incomplete or None in [row.macs for row in rows] else macs,
            weight_layers=len([row for row in rows if row.layer.family.depth_noun]),
            weight_bytes=weight_bytes + stored_bytes(header.unused_params, header.dtype),
            peak_activation_bytes=peak_activations(self, activations),
            weights=used - biases,
            biases=biases,
            non_trainable=params - trainable,
            unused_params=header.unused_params,
            least_macs=macs,
            total_activation_bytes=sum(activations),
        )

    @cached_property
    def origins(self) -> dict[int, int]:
        """Return, by position, the inputs that a row depends on, as one bit for each input."""
        bits = (1 << number for number in count())
        found: dict[int, int] = {}
        for row in self.rows:
            found[row.position] = next(bits) if row.layer.family is INPUT else 0
            for source in row.node.inputs:
                found[row.position] |= found[source]
        return found

    @cached_property
    def beyond_convnet(self) -> set[int]:
        """Return the rows from an embedding, attention or the like onward, which hold no images."""
        found: set[int] = set()
        for row in self.rows:
            is_plain = row.layer.family.is_convnet and self.origins[row.position]
            if not (is_plain and found.isdisjoint(row.node.inputs)):
                found.add(row.position)
        return found

    def activation_bytes(self, row: Row) -> int:
        """Return a row's bytes for the whole batch. A learned tensor counts as weights instead."""
        if isinstance(layer := row.layer, LearnedTensor) and not layer.constant:
            return 0
        size = stored_bytes(row.size, layer.output_dtype or self.network.header.dtype)
        is_batched = self.batch > 1 and self.origins[row.position]
        return size * self.batch if is_batched and getattr(layer, "batched", True) else size

    @cached_property
    def dependences(self) -> "dict[int, list[Dependence]]":
        """Return, by position, what a row's cells see along each axis of the input."""
        from convcalc.core.engine.receptive import trace  # the plain table needs none

        return trace(self.network.nodes, {row.position: row.output for row in self.rows})

    @cached_property
    def receptive_fields(self) -> dict[int, tuple[int, ...] | None]:
        """Return each row's receptive field by position, or None if it sees no window."""
        rows = self.dependences.items()
        return {at: tuple(seen.width for seen in axes) or None for at, axes in rows}

    @cached_property
    def jumps(self) -> dict[int, tuple[int | Fraction, ...] | None]:
        """Return each row's stride on the input by position, or None if it sees no window."""
        rows = self.dependences.items()
        return {at: tuple(seen.stride for seen in axes) or None for at, axes in rows}

    @property
    def last_output(self) -> Row:
        """Return the row that `classes`, a loss and a claim on the network's shape refer to."""
        return self.by_position[self.network.outputs[-1]]

    def rows_in(self, positions: Iterable[int]) -> list[Row]:
        return [self.by_position[at] for at in positions if at in self.by_position]


def peak_activations(analysis: Analysis, sizes: Iterable[int]) -> int:
    """Return the peak sum of live `sizes`, if no layer works in place and outputs are kept."""
    rows = analysis.rows
    last_reader = {source: row.position for row in rows for source in row.node.inputs}
    last_reader |= dict.fromkeys(analysis.network.outputs, len(rows))
    freed = [0] * (len(rows) + 1)
    alive = peak = 0
    for row, size in zip(rows, sizes, strict=True):
        alive += size
        peak = max(peak, alive)
        freed[last_reader.get(row.position, len(rows))] += size
        alive -= freed[row.position]
    return peak


def compute(network: Network, batch: int = 1, memo: Memo | None = None) -> Analysis:
    """Return the network's figures, with the errors that keep it from being built."""
    rows: list[Row] = []
    found: list[Diagnostic] = []
    counted: dict[object, tuple[Any, ...]] = {}
    outcomes = [*walk(network.nodes, network.context.channels_first, memo)]
    for position, (node, outcome) in enumerate(zip(network.nodes, outcomes, strict=True)):
        found += node.problems
        for error in outcome.errors:
            found.append(explain_error(node.entry, error))
        if output := outcome.shape:
            # A layer that is repeated on the same shapes has one outcome, and is counted once.
            if (key := (id(outcome), node.shares)) not in counted:
                arriving = tuple([shape for at in node.needs if (shape := outcomes[at].shape)])
                figures = layer_figures(node, arriving, output, network.header.dtype)
                counted[key] = arriving, output, *figures
            rows.append(Row(position, node, *counted[key]))
    if not found and network.document.model_facts.stop_reason:
        found.append(network.document.model_facts.stop_reason)
    return Analysis(network, rows, found, is_broken=bool(found), batch=batch)
