"""The shapes of a model's inputs, from the file and from --input."""

from collections.abc import Mapping
from typing import Any

from convcalc.diagnostics import Span, UsageError
from convcalc.importers.keras.config import malformed
from convcalc.importers.keras.site import KerasBuilder
from convcalc.wording import by, shown

Open = list[int | None]


def input_shapes(
    builder: KerasBuilder, batch_shapes: Mapping[str, Any], given: Any
) -> dict[str, tuple[int, ...]]:
    """`given` maps inputs' names to shapes, or is one shape: that of the first input with open
    sizes, else of the first input. It also fills the open sizes of other inputs of its rank."""
    saved = {name: _saved(builder, name, shape) for name, shape in batch_shapes.items()}
    if isinstance(given, dict) and given.keys() & saved.keys():
        if strangers := [name for name in given if name not in saved]:
            raise UsageError(f"the model has no input named `{shown(strangers[0])}`")
    elif given is None:
        given = {}
    else:
        unsized = [name for name, axes in saved.items() if not axes or None in axes]
        given = {(unsized or list(saved))[0]: given}
    shapes = {
        str(name): builder.given_axes(shape, _dims(saved[name])) for name, shape in given.items()
    }
    model = next(iter(shapes.values()), ())
    for name, axes in saved.items():
        if name not in shapes:
            if len(axes) == len(model):
                axes = [own or other for own, other in zip(axes, model, strict=True)]
            if not axes or None in axes:
                raise _needs_input(builder, name, saved)
            shapes[name] = tuple(filter(None, axes))
    return {name: shapes[name] for name in saved}


def _dims(axes: Open) -> int | None:
    return len(axes) - 1 if 1 < len(axes) <= 4 else None


def _saved(builder: KerasBuilder, name: str, batch_shape: Any) -> Open:
    """A sample's axes, or none if the model was never built."""
    if batch_shape is None:
        return []
    if not isinstance(batch_shape, list) or not all(
        size is None or (type(size) is int and size > 0) for size in batch_shape
    ):
        raise malformed(f"{name} has the shape {shown(batch_shape)}", Span(builder.source))
    if not 1 < len(batch_shape) <= 5:
        raise builder.unsupported(f"the input `{name}`, whose samples do not have 1 to 4 axes")
    builder.batch = batch_shape[0]
    return batch_shape[1:]


def _needs_input(builder: KerasBuilder, name: str, saved: Mapping[str, Open]) -> UsageError:
    def example(axes: Open) -> str:
        usual = [*[224] * ((len(axes) or 3) - 1), 3]
        usual = usual[::-1] if builder.context.channels_first else usual
        return "x".join(str(own or size) for own, size in zip(axes or usual, usual, strict=True))

    unsized = {other: axes for other, axes in saved.items() if not axes or None in axes}
    shapes = example(saved[name])
    if len({*map(len, unsized.values())}) > 1:
        pairs = ", ".join(f"{other}: {example(axes)}" for other, axes in unsized.items())
        shapes = f"'{{{pairs}}}'"
    problem = (
        f"the input `{name}` is {by(size or '?' for size in saved[name])}, with sizes left open"
        if saved[name]
        else "the model was saved before it had an input shape"
    )
    return UsageError(f"{problem}; give the shape, as in --input {shapes}")
