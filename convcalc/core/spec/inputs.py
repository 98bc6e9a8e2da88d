"""A spec's inputs, and the convention, layout and number of axes that they show."""

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

from convcalc.core.layers import Conv, Dense, Input, Layer, Reshape, Sliding
from convcalc.core.layers.base import Shape
from convcalc.core.layers.key_schema import KeySchema
from convcalc.core.layers.values import Count, Numbers, frame_axes, numbers, open_sizes, sizes
from convcalc.core.spec import convention
from convcalc.core.spec.declarations import Header
from convcalc.core.spec.document import Text, span_of
from convcalc.core.spec.entries import Entry
from convcalc.core.spec.keys import bad_value, read_keys
from convcalc.core.spec.network import Context
from convcalc.diagnostics import Fix, SpecError, refuse
from convcalc.wording import counted, excerpt, format_shape

_GIVE_INPUT = "write it there, or pass it as in --input 32x32x3"


class NamedAxes(KeySchema):
    aliases = {"height": "h rows", "width": "w cols columns", "channels": "c", "length": "steps"}

    length: Count | None = None
    depth: Count | None = None
    height: Count | None = None
    width: Count | None = None
    channels: Count | None = None


class OneSample(tuple[int, ...]):
    """A shape that is known to have no batch axis, for one with too many axes to name them."""


class TypedShape(NamedTuple):
    numbers: tuple[int, ...]
    had_batch: bool = False
    channels: int | None = None
    """It is set if the axes were named, and `numbers` are then the spatial axes alone."""


class InputHints(NamedTuple):
    """What the spec says of its inputs, if anything."""

    dims: int | None
    channels_first: bool | None
    is_sequence: bool
    """Whether one number is a length, as a window slides along it."""
    frames: int
    """How many leading axes count frames, as the layer that reads the input says."""
    in_channels: str
    """The `in_channels` that the layer which reads the input declares."""


def looks_channels_first(axes: Sequence[int]) -> bool:
    if len(axes) < 2 or (len(axes) == 3 and axes[0] == axes[1]):
        return False
    return axes[0] <= 4 < axes[-1] or (len(axes) > 2 and axes[0] != axes[-2] == axes[-1])


def without_plain_batch(axes: tuple[int, ...], hints: InputHints) -> tuple[int, ...]:
    """Drop one number too many as the batch, if it is 1 or the channels or an image follow it."""
    if hints.dims is None or len(axes) != hints.dims + 2:
        return axes
    rest = axes[1:]
    is_image = hints.dims == 2 and (looks_channels_first(rest) or looks_channels_first(rest[::-1]))
    return rest if axes[0] == 1 or is_image or str(rest[0]) == hints.in_channels else axes


def looks_swapped(shape: Shape) -> bool:
    """Return whether the channels seem to be at the other end from where the layout has them."""
    axes = shape.axes[::-1] if shape.channels_first else shape.axes
    return shape.channels > 4 and looks_channels_first(axes)


def typed_shape(entry: Entry) -> TypedShape:
    keys = entry.keys
    value, span = keys.values.get("shape"), keys.place("shape")
    if isinstance(value, dict):
        named = read_keys(value, NamedAxes.spellings(), "the input's shape", span)
        axes = named.validate(NamedAxes)
        # Textbooks say "depth" for the channels of an image.
        depth, channels = (axes.depth, axes.channels) if axes.channels else (None, axes.depth or 1)
        if axes.height and axes.width and not axes.length:
            return TypedShape((*filter(None, [depth]), axes.height, axes.width), channels=channels)
        if axes.length and not (axes.height or axes.width or depth):
            return TypedShape((axes.length,), channels=channels)
        message = "the input's shape needs `height` and `width`, or `length` alone"
        raise refuse("missing-key", message, span)
    try:
        if value is None and "values" in keys.values:
            return TypedShape(numbers(keys.values["values"]).shape or (1,))
        if value is None:
            keys.checked()
            raise refuse("missing-key", f"{entry.name} needs `shape`", span, _GIVE_INPUT)
        first, *rest = open_sizes(value)
        if None in rest or not (first or rest):
            raise ValueError("needs a size for every axis but the batch, which comes first")
    except ValueError as error:
        raise SpecError(bad_value(f"the shape of {entry.name}", value, error, span)) from None
    return TypedShape(tuple(filter(None, (first, *rest))), had_batch=first is None)


def read_shape(entry: Entry, hints: InputHints) -> tuple[int, ...]:
    """Return the shape with its channel axis, or raise `ambiguous-input` with each reading."""
    typed = typed_shape(entry)
    if len(typed.numbers) > 4 and str(entry.keys.values.get("dims")) == "3" and not hints.frames:
        return typed.numbers  # the input says that it ends in a volume, so the rest are frames
    frames, axes = typed.numbers[: hints.frames], typed.numbers[hints.frames :]
    if not (typed.had_batch or typed.channels):
        axes = without_plain_batch(axes, hints)
    return (*frames, *_frame_shape(entry, typed._replace(numbers=axes), hints))


def _frame_shape(entry: Entry, typed: TypedShape, hints: InputHints) -> tuple[int, ...]:
    axes, dims, span = typed.numbers, hints.dims, entry.keys.place("shape")
    key = "input" if entry.name == "input" else f"{entry.name}.shape"

    def with_channels(count: int) -> tuple[int, ...]:
        return (count, *axes) if hints.channels_first else (*axes, count)

    def without_batch() -> Fix:
        settings: dict[str, object] = {key: list(axes[1:])}
        if hints.channels_first is None and looks_channels_first(axes[1:]):
            settings["layout"] = "channels_first"
        return Fix(f"a batch of {axes[0]} samples of {format_shape(axes[1:])}", settings)

    def in_layout(layout: str) -> Fix:
        shape = Shape(axes, layout == "channels_first")
        reading = f"{format_shape(shape.spatial)} with {counted(shape.channels, 'channel')}"
        return Fix(reading, {"layout": layout})

    def ambiguous(question: str, *readings: Fix) -> SpecError:
        message = f"the shape {format_shape(axes)} is ambiguous: {question}"
        return refuse("ambiguous-input", message, span, *readings)

    if typed.channels:
        return with_channels(typed.channels)
    if len(axes) == 1 and hints.is_sequence:
        return with_channels(1)
    if len(axes) == 1 or (dims is None and axes[1:] == (1,)):
        return axes[:1]
    if dims is None and len(axes) == 2 and axes[0] != axes[1]:
        length, channels = axes[::-1] if hints.channels_first else axes
        image = f"an image of {format_shape(axes)} with one channel"
        steps = f"a sequence of {length} steps with {counted(channels, 'channel')}"
        raise ambiguous(
            "an image, or a sequence?", Fix(image, {"dims": 2}), Fix(steps, {"dims": 1})
        )
    if dims is None and len(axes) == 4 and not typed.had_batch:
        volume = Fix("a volume, with three spatial axes", {"dims": 3})
        raise ambiguous("a batch of images, or a volume?", without_batch(), volume)
    dims = dims or (3 if len(axes) > 3 else 2)
    if len(axes) == dims:
        return with_channels(1)
    if len(axes) != dims + 1:
        rule = f"a {dims}-D input has {dims + 1} with its channels"
        message = f"the shape {format_shape(axes)} has {len(axes)} numbers, but {rule}"
        fixes = [without_batch()] if len(axes) == dims + 2 else []
        raise refuse("rank-mismatch", message, span, *fixes)
    if hints.channels_first is None and dims == 2 and looks_channels_first(axes):
        question = "it looks channels-first, and no `layout` says so"
        raise ambiguous(question, in_layout("channels_first"), in_layout("channels_last"))
    return axes


def named_axes(shape: Any) -> Any:
    """Return an image's shape with its axes named, if it is clear where the channels are."""
    try:
        axes = sizes(shape)
    except ValueError:
        return shape
    if len(axes) == 3 and looks_channels_first(axes):
        return dict(zip(("channels", "height", "width"), axes, strict=True))
    if len(axes) == 3 and looks_channels_first(axes[::-1]):
        return dict(zip(("height", "width", "channels"), axes, strict=True))
    return shape


def in_the_specs_layout(layer: Layer, context: Context) -> Layer:
    """Return the layer with numbers that were typed one matrix per channel put channels last.

    Filters that fit both ways, as 3×3×3 does, are read as the input's values were.
    """
    if isinstance(layer, Input) and layer.values:
        needed = (1, *layer.shape)
        if is_per_channel(layer.values, needed):
            values = _channels_last(layer.values, needed)._replace(shape=layer.shape)
            return layer.copy_with(values=values)
    elif isinstance(layer, Conv) and layer.weights:
        dims = layer.dims or context.dims
        kernel = layer.kernel * dims if len(layer.kernel) == 1 else layer.kernel
        needed = (layer.filters, *kernel, len(layer.weights.flat) // (layer.filters * prod(kernel)))
        if is_per_channel(layer.weights, needed, if_unsure=context.per_channel):
            return layer.copy_with(weights=_channels_last(layer.weights, needed))
    return layer


def is_per_channel(given: Numbers, needed: tuple[int, ...], *, if_unsure: bool = False) -> bool:
    """Return whether `given` has a matrix per channel. `needed` is (count, *spatial, channels)."""
    blocks, *spatial, channels = needed
    return given.fits((blocks, channels, *spatial)) and (if_unsure or not given.fits(needed))


def _channels_last(given: Numbers, needed: tuple[int, ...]) -> Numbers:
    blocks, *spatial, channels = needed
    cells = prod(spatial)
    flat = (
        given.flat[(block * channels + channel) * cells + cell]
        for block in range(blocks)
        for cell in range(cells)
        for channel in range(channels)
    )
    return Numbers(needed, tuple(flat))


_COUNTS = {"1": 1, "2": 2, "3": 3}


def resolve_inputs(entries: list[Entry], header: Header, *, resized: bool) -> Context:
    """Choose the convention, layout and dims, and write each input's shape out in full."""
    dims = header.dims or next(filter(None, (entry.spelling.dims for entry in entries)), None)
    readers = {at: entry for entry in reversed(entries) for at in entry.inputs}
    first = _input_hints(entries[0], readers.get(0), dims, None)._replace(dims=dims)
    layout = None if header.layout is None else header.layout == "channels_first"
    is_first = _looks_channels_first(entries, first) if layout is None else layout
    frameworks = {entry.spelling.framework for entry in entries}
    name = header.convention or convention.choose(frameworks, channels_first=is_first)
    pytorch_calls = [entry.layer_class for entry in entries if entry.raw.framework == "pytorch"]
    if layout is None and (header.convention or name == "pytorch"):
        layout = name == "pytorch"
    elif name == "textbook" and not header.convention and Dense in pytorch_calls:
        name, layout = "pytorch", False  # it flattens nothing, wherever the channels are
    spatial_counts = []
    for at, entry in enumerate(entries):
        if entry.layer_class is Input:
            hints = _input_hints(entry, readers.get(at), dims, layout)
            spatial_counts.append(_complete_shape(entry, hints, resized=resized))
    dims = dims or next(filter(None, spatial_counts), 2)
    return Context(name, bool(layout), dims, not layout and _has_a_matrix_per_channel(entries[0]))


def resize(input: Entry, shape: Any) -> None:
    """Give an input another shape. If the old one is an image, a leading 1 is a batch."""
    with suppress(SpecError, ValueError):
        old, new = typed_shape(input), sizes(shape)
        if len(old.numbers) + bool(old.channels) == 3 and len(new) == 4 and new[0] == 1:
            shape = Text.at(format_shape(new[1:]), span_of(shape))
    input.keys.override([("shape", shape)])


def _has_a_matrix_per_channel(input: Entry) -> bool:
    values = input.keys.values
    with suppress(KeyError, ValueError):
        return is_per_channel(numbers(values["values"]), (1, *sizes(values["shape"])))
    return False


def _input_hints(
    input: Entry, reader: Entry | None, dims: int | None, channels_first: bool | None
) -> InputHints:
    """Return what an input, and the first layer that reads it, say of its axes."""
    reader = reader or input
    own_dims = _COUNTS.get(str(input.keys.values.get("dims")))
    dims = own_dims or (1 if reader.layer_class.reads_sequence else dims)
    frames = 0
    with suppress(ValueError):  # validation reports a `per_frame` that cannot be read
        frames = 0 if own_dims else frame_axes(reader.keys.values.get("per_frame", False))
    slides = issubclass(reader.layer_class, Sliding)
    is_sequence = slides and (dims == 1 or "shape" not in input.keys.values)
    in_channels = excerpt(reader.keys.values.get("in_channels", ""))
    return InputHints(dims, channels_first, is_sequence, frames, in_channels)


def _looks_channels_first(entries: list[Entry], hints: InputHints) -> bool:
    dims = hints.dims
    with suppress(SpecError):
        typed = typed_shape(entries[0])
        axes = without_plain_batch(typed.numbers[hints.frames :], hints)
        if len(axes) == 1:  # a generator shows its layout where it first reshapes
            reshapes = (each for each in entries if each.layer_class is Reshape)
            axes = typed_shape(next(reshapes, entries[0])).numbers
        if any(entry.raw.framework == "pytorch" for entry in entries):
            # PyTorch's calls are read in its own layout, unless the input is plainly in the other.
            is_image = len(axes) == 3 and dims != 3
            return not (is_image and looks_channels_first(axes[::-1])) or looks_channels_first(axes)
        if dims == 1 and len(axes) == 2:
            return axes[0] < axes[1] and not typed.channels
        return len(axes) == (dims or 2) + 1 and not typed.channels and looks_channels_first(axes)
    return False


def _complete_shape(entry: Entry, hints: InputHints, *, resized: bool) -> int:
    """Complete an input's shape and return its number of spatial axes, or record its problem."""
    values, problems = entry.keys.values, entry.keys.problems
    try:
        shape = read_shape(entry, hints)
    except SpecError as error:
        problems += [found for found in error.diagnostics if found not in problems]
        values["shape"] = 1
        values.pop("values", None)
        return 0
    with suppress(ValueError):  # validation reports values that cannot be read
        if resized and "values" in values and not numbers(values["values"]).fits(shape):
            del values["values"]
    entry.typed_shape, values["shape"] = values.get("shape"), shape
    return max(len(shape) - 1 - hints.frames, 0)
