"""What every layer has: declared fields, a shape rule, parameter shapes and MACs."""

import builtins
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from convcalc.core.layers import facts, values
from convcalc.core.layers.facts import Family, Hidden, HiddenUncompared, InputAxis, Reach
from convcalc.core.layers.key_schema import KeySchema
from convcalc.core.layers.values import Dtype, Numbers, ValueReader
from convcalc.wording import counted, format_shape, listed

T = TypeVar("T")
L = TypeVar("L", bound="Layer")
_ALREADY_BUILT = ValueReader(lambda layer: layer, "object")


class ShapeError(Exception):
    """A layer cannot take its input. The message is the layer's name followed by `problem`."""

    def __init__(
        self, code: str, problem: str, key: str | None = None, label: str = "", **details: object
    ) -> None:
        self.code = code
        self.problem = problem
        self.key = key
        self.label = label
        self.facts = details


class Shape(NamedTuple):
    """One sample's axes, in the spec's own order."""

    axes: tuple[int, ...]
    channels_first: bool = False

    @property
    def channel_axis(self) -> int:
        return 0 if self.channels_first else len(self.axes) - 1

    @property
    def channels(self) -> int:
        return self.axes[0 if self.channels_first else -1]

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.axes[1:] if self.channels_first else self.axes[:-1]

    @property
    def spatial_axes(self) -> list[int]:
        return [at for at in range(len(self.axes)) if at != self.channel_axis]

    @property
    def size(self) -> int:
        return prod(self.axes)

    def with_spatial(self, spatial: Iterable[int], channels: int | None = None) -> "Shape":
        channels = channels or self.channels
        axes = (channels, *spatial) if self.channels_first else (*spatial, channels)
        return Shape(axes, self.channels_first)

    def with_axes(self, axes: Iterable[int]) -> "Shape":
        return Shape(tuple(axes), self.channels_first)

    def with_axis(self, position: int, size: int) -> "Shape":
        return self.with_axes((*self.axes[:position], size, *self.axes[position + 1 :]))

    def position(self, axis: int | None, key: str = "axis") -> int:
        """Return the index in `axes` of an axis as frameworks count it. None is the channels."""
        if axis is None:
            return self.channel_axis
        if abs(axis) > len(self.axes):
            has = counted(len(self.axes), "axis", "axes")
            problem = f"names axis {axis}, but its {self} input has {has} after the batch"
            raise ShapeError("bad-axis", problem, key)
        return axis - 1 if axis > 0 else len(self.axes) + axis

    def positions(self, axes: Sequence[int] | None, key: str = "axis") -> list[int]:
        found = [self.channel_axis] if axes is None else [self.position(a, key) for a in axes]
        if len(set(found)) < len(found):
            raise ShapeError("bad-axis", "names one axis twice", key)
        return found

    def sizes(self, axes: Sequence[int] | None) -> tuple[int, ...]:
        """Return the sizes of the named axes, in this shape's own order."""
        return tuple(self.axes[at] for at in sorted(self.positions(axes)))

    def same_cells(self, mixed: Container[int] = ()) -> Reach:
        """Return the reach of a layer that keeps this shape, and mixes cells only along `mixed`."""
        return tuple(None if at in mixed else InputAxis(at) for at in range(len(self.axes)))

    def through(self, windows: Iterable[facts.Window], kind: facts.WindowKind = "sliding") -> Reach:
        """Return the reach of a layer with a window on each spatial axis that mixes no maps."""
        by_axis = dict(zip(self.spatial_axes, windows, strict=True))
        return tuple(InputAxis(at, by_axis.get(at), kind) for at in range(len(self.axes)))

    def __str__(self) -> str:
        return format_shape(self.axes)


class Parameter(NamedTuple):
    """A tensor that counts as parameters. Statistics are never trained."""

    role: Literal["weight", "bias", "statistic"]
    shape: tuple[int, ...]


class Layer(KeySchema):
    """A layer that keeps its input's shape and has no parameters, until a subclass says more.

    Each rule takes the shapes of all its inputs, and then that of the layer that `like` names.
    """

    family: ClassVar[Family] = Family()
    """Every subclass names its own. This one is that of a layer which could not be built."""
    arity: ClassVar[range] = range(1, 2)
    """How many layers it may read."""
    main_key: ClassVar[str | None] = None
    """The key that a bare value sets: `conv 16`, `fc: 10`."""
    exclusive_keys: ClassVar[tuple[str, ...]] = ()
    """Keys of which only one may be given. A layer takes `like` only if it is among them."""
    summarizes: ClassVar[bool] = False
    """Whether it can reduce each map to one number, as a global pool does."""
    rearranges: ClassVar[bool] = False
    """Whether it moves values between axes, so that the channels may end up anywhere."""
    reads_sequence: ClassVar[bool] = False
    """Whether its input is (steps, features), whatever the layout."""
    undoes: ClassVar[bool] = False
    """Whether it undoes the max pool that its `like` names, whose input it is then given too."""
    internal = frozenset({"type", "flattens", "counts_statistics", "refuses_small"})
    aliases = {
        "activation": "act activation_fn nonlinearity",
        "trainable": "requires_grad",
        "per_frame": "time_distributed per_window",
    }

    type: str
    activation: HiddenUncompared[Annotated["Layer | None", _ALREADY_BUILT]] = None
    trainable: HiddenUncompared[values.Flag] = True
    dtype: HiddenUncompared[Dtype | None] = None
    """The type of its weights, where that is not the spec's."""
    bias_dtype: HiddenUncompared[Dtype | None] = None
    output_dtype: HiddenUncompared[Dtype | None] = None
    per_frame: Hidden[values.FrameAxes] = 0

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Any:
        """Wrap a layer that has `per_frame`, so that no rule but PerFrame's knows of frames."""
        layer = super().from_keys(keys)
        return PerFrame.around(layer, layer.per_frame) if layer.per_frame else layer

    @property
    def frame_layer(self) -> "Layer":
        """Return the layer that one frame goes through. Without `per_frame`, that is this one."""
        return self

    @property
    def is_gate(self) -> bool:
        """Return whether it scales one input by another, so that broadcasting is meant."""
        return False

    def check(self, shape: Shape) -> None:
        """Raise ShapeError if a layer that keeps its input's shape cannot take this one."""

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        self.check(shape)
        return shape

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        return []

    def macs(self, shape: Shape, *others: Shape) -> int | None:
        """Return the multiply-accumulates for one sample, or None if they are unknown."""
        return 0

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        """Return, for each input, which of its cells an output cell depends on."""
        raise NotImplementedError

    def whole_reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        """Return the reach of a layer in which any input cell may count for any output cell."""
        return [(None,) * len(self.output_shape(shape, *others).axes)] * (1 + len(others))

    def canonical(self, shape: Shape, *others: Shape) -> list["Layer"]:
        """Return layers that together do the same, in the one spelling that `diff` compares."""
        return [self]

    def converted_to(self, kind: "builtins.type[L]", name: str, **changes: Any) -> "L":
        """Return a layer of another class, with the keys that the two classes have in common."""
        common = {key: value for key, value in vars(self).items() if key in kind.fields()}
        return kind(**{**common, "type": name, **changes})

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        """Yield an error for each untrue declaration, such as `in_channels`. The output stands."""
        return iter(())

    def broadcast_inputs(self, shapes: Sequence[Shape]) -> set[int]:
        """Return the inputs that are broadcast, by their place in `from`."""
        return set()

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        """Return how many values a forward pass holds beside the input, output and weights."""
        return 0


class Spatial(Layer):
    """A layer that works along the spatial axes, however many arrive."""

    dims: HiddenUncompared[values.Dims | None] = None

    def spatial(self, shape: Shape) -> tuple[int, ...]:
        sizes = shape.spatial
        if not sizes:
            problem = f"needs an image or a sequence, but receives a vector of {shape.size:,}"
            raise ShapeError("no-spatial-axes", problem, label="no height or width is left")
        if len(sizes) != (self.dims or min(len(sizes), 3)):
            problem = f"is {self.dims or 'at most 3'}-D, but its {shape} input is {len(sizes)}-D"
            raise ShapeError("rank-mismatch", problem)
        return sizes


def per_axis(given: tuple[T, ...], count: int, key: str) -> tuple[T, ...]:
    if len(given) == count:
        return given
    if len(given) == 1:
        return given * count
    axes = counted(count, "spatial axis", "spatial axes")
    problem = f"has {len(given)} numbers for `{key}`, but its input has {axes}"
    label = "one number, or one per axis"
    if key in ("padding", "amount"):
        label = "one per axis, as [before, after] if they differ"
    raise ShapeError("rank-mismatch", problem, key, label)


def wrong_channels(declared: int | None, received: int, shape: Shape) -> Iterator[ShapeError]:
    if declared not in (None, received):
        problem = f"declares in_channels {declared}, but receives {received} ({shape})"
        label = "1 channel arrives" if received == 1 else f"{received:,} channels arrive"
        counts = {"declared": declared, "received": received}
        yield ShapeError("in-channels-mismatch", problem, "in_channels", label, **counts)


def wrong_features(declared: int | None, received: int) -> Iterator[ShapeError]:
    if declared not in (None, received):
        problem = f"declares in_features {declared}, but receives {received}"
        label, counts = f"{received} arrive", {"declared": declared, "received": received}
        yield ShapeError("in-features-mismatch", problem, "in_features", label, **counts)


def wrong_numbers(key: str, given: object, needed: tuple[int, ...]) -> Iterator[ShapeError]:
    if isinstance(given, Numbers) and not given.fits(needed):
        problem = f"is given {format_shape(given.shape) or 1} numbers as `{key}`, but needs {format_shape(needed)}"
        yield ShapeError("values-mismatch", problem, key)


class PerFrame(Layer):
    """A wrapper for a layer that sees one frame, where the first `per_frame` axes count frames."""

    layer: Layer
    """The wrapped layer. Its activation moves to the wrapper, and also goes frame by frame."""

    @classmethod
    def around(cls, layer: Layer, axes: int) -> "PerFrame":
        inner = layer.copy_with(per_frame=0, activation=None)
        function = layer.activation and cls.around(layer.activation, axes)
        return layer.converted_to(cls, layer.type, layer=inner, per_frame=axes, activation=function)

    @property
    def family(self) -> Family:  # type: ignore[override]
        return self.layer.family

    @property
    def frame_layer(self) -> Layer:
        return self.layer.copy_with(activation=self.activation and self.activation.frame_layer)

    def frames(self, shape: Shape) -> tuple[int, ...]:
        return shape.axes[: self.per_frame]

    def one_frame(self, *shapes: Shape) -> list[Shape]:
        return [shape.with_axes(shape.axes[self.per_frame :]) for shape in shapes]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        shapes = (shape, *others)
        for each in shapes:
            if len(each.axes) <= self.per_frame:
                problem = f"works per frame, but its {each} input has no axis beside the frames"
                raise ShapeError("rank-mismatch", problem, "per_frame")
        if len(counts := dict.fromkeys(map(self.frames, shapes))) > 1:
            problem = f"works per frame, but receives {listed(map(format_shape, counts))} frames"
            raise ShapeError("merge-mismatch", problem, "from")
        frame = self.layer.output_shape(*self.one_frame(*shapes))
        return shape.with_axes(self.frames(shape) + frame.axes)

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        return self.layer.parameters(*self.one_frame(shape, *others))

    def macs(self, shape: Shape, *others: Shape) -> int | None:
        each = self.layer.macs(*self.one_frame(shape, *others))
        return each and each * prod(self.frames(shape))

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        return self.layer.mismatches(*self.one_frame(shape))

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        each = self.layer.workspace(*self.one_frame(output, shape, *others))
        return each * prod(self.frames(shape))

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        def moved(along: InputAxis | None) -> InputAxis | None:
            return along and along._replace(axis=along.axis + self.per_frame)

        frames = tuple(map(InputAxis, range(self.per_frame)))
        reaches = self.layer.reach(*self.one_frame(shape, *others))
        return [(*frames, *map(moved, reach)) for reach in reaches]


R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class LayerDispatch(Generic[R]):
    """A function for each layer class, as in `singledispatch`. Subclasses inherit an entry."""

    def __init__(self, start: "LayerDispatch[R] | None" = None) -> None:
        self._entries: dict[type[Layer], Callable[..., R]] = dict(start._entries) if start else {}

    def of(self, *classes: type[Layer]) -> Callable[[F], F]:
        def enter(function: F) -> F:
            self._entries.update(dict.fromkeys(classes, function))
            return function

        return enter

    def __getitem__(self, layer: Layer) -> Callable[..., R]:
        for kind in type(layer).__mro__:
            if kind in self._entries:
                return self._entries[kind]
        raise LookupError(f"the table has no entry for {layer.type}")
