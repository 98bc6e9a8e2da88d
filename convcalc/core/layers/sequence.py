"""Layers that read (steps, features), in every layout, and the tables that feed them."""

from collections.abc import Iterator
from math import prod
from typing import Annotated, NamedTuple

from convcalc.core.layers import facts
from convcalc.core.layers.base import Layer, Parameter, Shape, ShapeError, wrong_features
from convcalc.core.layers.facts import HiddenUncompared, Inferable, Reach, Shown, Uncompared
from convcalc.core.layers.values import Count, Flag, Fraction, Sizes, choice
from convcalc.wording import counted


class Embedding(Layer):
    """It looks up a learned vector for each token id."""

    family = facts.EMBEDDING
    main_key = "units"
    aliases = {
        "units": "n output_dim embedding_dim",
        "vocabulary": "vocab vocab_size vocabulary_size input_dim num_embeddings",
    }

    units: Inferable[Count]
    vocabulary: Count

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape.with_axes([*shape.axes, self.units])

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        return [Parameter("weight", (self.vocabulary, self.units))]

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [(*shape.same_cells(), None)]


class LearnedTensor(Layer):
    """A tensor of the model's own, such as a class token or a table of positions."""

    family = facts.LEARNED
    arity = range(1)
    main_key = "shape"
    aliases = {"shape": "size"}
    internal = Layer.internal | {"per_frame"}
    reach = Layer.whole_reach

    shape: Inferable[Sizes]
    constant: Flag = False
    """It holds fixed numbers, as a mask does, which are not parameters."""

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape.with_axes(self.shape)

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        return [] if self.constant else [Parameter("weight", self.shape)]


class SequenceLayer(Layer):
    reads_sequence = True
    reach = Layer.whole_reach
    aliases = {"bias": "use_bias", "in_features": "in input_size embed_dim"}

    bias: Flag = True
    in_features: HiddenUncompared[Count | None] = None

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        return wrong_features(self.in_features, shape.axes[-1])


def _sequence_rank_error(shape: Shape) -> ShapeError:
    problem = f"reads steps × features, but its {shape} input has {counted(len(shape.axes), 'axis', 'axes')}"
    return ShapeError("rank-mismatch", problem, label="reshape it to (steps, features) first")


class Recurrent(SequenceLayer):
    """`rnn` and `lstm`. Each gate is a dense layer on the step's features and the last state."""

    family = facts.RECURRENT
    main_key = "units"
    aliases = {"units": "n hidden hidden_size", "nonlinearity": "activation"}
    internal = Layer.internal | {"activation", "reset_after"}

    units: Inferable[Count]
    bidirectional: Flag = False
    return_sequences: Inferable[Shown[Flag]] = True
    recurrent_bias: Inferable[Flag | None] = None
    """Whether the state's half of each gate has a bias too, as in PyTorch."""
    nonlinearity: Annotated[str, choice("tanh", "relu")] = "tanh"
    reset_after: Flag = False
    """Whether a reset gate scales the state after its product with the weights."""

    @property
    def gates(self) -> int:
        return {"rnn": 1, "gru": 3, "lstm": 4}[self.type]

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def bias_count(self) -> int:
        """Return how many bias vectors one gate has."""
        has_second = self.recurrent_bias
        if has_second is None:
            has_second = self.reset_after or self.type != "gru"
        return 1 + has_second if self.bias else 0

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if len(shape.axes) != 2:
            raise _sequence_rank_error(shape)
        steps = shape.axes[:1] if self.return_sequences else ()
        return shape.with_axes([*steps, self.units * self.directions])

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        width = self.gates * self.units
        weights = [Parameter("weight", (reads, width)) for reads in (shape.axes[-1], self.units)]
        return (weights + [Parameter("bias", (width,))] * self.bias_count) * self.directions

    def macs(self, shape: Shape, *others: Shape) -> int:
        steps, features = shape.axes
        return self.directions * self.gates * self.units * (features + self.units) * steps

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        return shape.axes[0] * (self.gates + 2) * self.units


class Gru(Recurrent):
    internal = Recurrent.internal - {"reset_after"}

    reset_after: Flag = True


class AttentionWidths(NamedTuple):
    key_dim: int
    value_dim: int
    units: int


class Attention(SequenceLayer):
    """Multi-head attention with its four projections. All axes but the last count steps.

    It reads [x], [query, context] or [query, keys, values].
    """

    family = facts.ATTENTION
    arity = range(1, 4)
    main_key = "heads"
    aliases = {"heads": "num_heads h", "key_dim": "head_dim", "causal": "is_causal"}

    heads: Shown[Count]
    key_dim: Count | None = None
    value_dim: Count | None = None
    units: Inferable[Count | None] = None
    causal: Flag = False
    dropout: Uncompared[Fraction] = 0.0

    def widths(self, shape: Shape) -> AttentionWidths:
        features = shape.axes[-1]
        if not self.key_dim and features % self.heads:
            arriving = counted(features, "feature")
            problem = f"has {self.heads} heads, which do not divide its {arriving}"
            label = f"{features} is not a multiple of {self.heads}"
            raise ShapeError("heads-mismatch", problem, "heads", label)
        key_dim = self.key_dim or features // self.heads
        return AttentionWidths(key_dim, self.value_dim or key_dim, self.units or features)

    def projections(self, shape: Shape, *others: Shape) -> list[tuple[int, int]]:
        """Return the features into and out of the query, key, value and output projections."""
        keys, values = _keys_and_values(shape, *others)
        key_dim, value_dim, units = self.widths(shape)
        return [
            (shape.axes[-1], self.heads * key_dim),
            (keys.axes[-1], self.heads * key_dim),
            (values.axes[-1], self.heads * value_dim),
            (self.heads * value_dim, units),
        ]

    def steps(self, shape: Shape, *others: Shape) -> tuple[int, int]:
        """Return how many queries there are, and how many keys each one looks at."""
        return prod(shape.axes[:-1]), prod(_keys_and_values(shape, *others)[0].axes[:-1])

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        for each in shape, *others:
            if len(each.axes) < 2:
                raise _sequence_rank_error(each)
        keys, values = _keys_and_values(shape, *others)
        if keys.axes[:-1] != values.axes[:-1]:
            problem = f"has {keys} keys, but {values} values"
            raise ShapeError("merge-mismatch", problem, "from", "each key needs one value")
        return shape.with_axis(len(shape.axes) - 1, self.widths(shape).units)

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        tensors = []
        for in_features, out_features in self.projections(shape, *others):
            tensors.append(Parameter("weight", (in_features, out_features)))
            if self.bias:
                tensors.append(Parameter("bias", (out_features,)))
        return tensors

    def macs(self, shape: Shape, *others: Shape) -> int:
        queries, keys = self.steps(shape, *others)
        query, key, value, output = self.projections(shape, *others)
        projecting = queries * (prod(query) + prod(output)) + keys * (prod(key) + prod(value))
        return projecting + queries * keys * (key[1] + value[1])

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        steps, projections = self.steps(shape, *others), self.projections(shape, *others)
        return 4 * self.heads * prod(steps) + max(steps) * sum(gives for _, gives in projections)


def _keys_and_values(query: Shape, *others: Shape) -> tuple[Shape, Shape]:
    return (others[0], others[-1]) if others else (query, query)
