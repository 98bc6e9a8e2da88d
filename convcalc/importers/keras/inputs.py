"""The shapes of a model's inputs, from the model and from --input."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from convcalc.diagnostics import Span, UsageError
from convcalc.importers.keras.building import KerasBuilder
from convcalc.importers.keras.config import Saved, leaves, malformed
from convcalc.layers import values
from convcalc.spec.document import span_of
from convcalc.spec.inputs import NamedAxes
from convcalc.wording import by, counted, shown

Open = list[int | None]


def add_inputs(builder: KerasBuilder, model: Saved, given: Any) -> Any:
    """Adds their rows, and returns the tensors as the model takes them."""
    batch_shapes = _batch_shapes(model, given, Span(builder.source))
    saved = {name: _saved(builder, name, shape) for name, shape in batch_shapes.items()}
    shapes = _input_shapes(builder, model, saved, given)
    builder.has_own_input = all(
        len(saved[name]) == len(axes)
        and all(own in (None, size) for own, size in zip(saved[name], axes, strict=True))
        for name, axes in shapes.items()
    )
    builder.is_resized = not builder.has_own_input
    spans = {layer.name: layer.span for layer in model.layers or ()}
    inputs = {
        name: builder.input(name, axes, span_of(given) or spans.get(name))
        for name, axes in shapes.items()
    }
    if any(len(axes) == 5 for axes in shapes.values()):  # frames of a volume
        builder.header["dims"] = 3
    if model.layers is None and _is_named(model.batch_shape or given):
        return inputs
    return [*inputs.values()] if len(inputs) > 1 else inputs.popitem()[1]


def _is_named(shapes: Any) -> bool:
    """Whether these are shapes by their inputs' names, and not one shape's named axes."""
    return isinstance(shapes, dict) and not shapes.keys() <= NamedAxes.spellings().keys()


def is_listed(shapes: Any) -> bool:
    return isinstance(shapes, list | tuple) and any(
        isinstance(each, list | tuple) or re.search("[x×]", str(each)) for each in shapes
    )


def _batch_shapes(model: Saved, given: Any, span: Span) -> dict[str, Any]:
    layers = model.layers or []
    if model.layers is None:  # a subclass, which takes what it was built with, or is given
        own = model.batch_shape
        if _is_named(like := own or given):
            return {str(name): own and own[name] for name in like}
        if is_listed(like):
            return {f"input_{at + 1}": own and own[at] for at in range(len(like))}
    if model.inputs is None:
        if layers and layers[0].kind == "InputLayer":
            return {layers[0].name: model.batch_shape}
        taken = any(layer.name == "input" for layer in layers)
        return {"model_input" if taken else "input": model.batch_shape}
    shapes = {layer.name: layer.batch_shape for layer in layers if layer.kind == "InputLayer"}
    names = [end.layer for end in leaves(model.inputs)]
    if not shapes.keys() >= set(names):
        raise malformed(f"an input of {model.name} is not an InputLayer", span)
    return {name: shapes[name] for name in names}


def _input_shapes(
    builder: KerasBuilder, model: Saved, saved: Mapping[str, Open], given: Any
) -> dict[str, tuple[int, ...]]:
    """`given` has a shape for each input, by name or in order, or is one shape: that of the first
    input with open sizes, else of the first. It also fills the open sizes of others of its rank."""
    if isinstance(given, dict) and (given.keys() & saved.keys() or _is_named(given)):
        if strangers := [name for name in given if name not in saved]:
            raise UsageError(f"the model has no input named `{shown(strangers[0])}`")
    elif is_listed(given):
        if len(given) != len(saved):
            raise UsageError(f"the model has {counted(len(saved), 'input')}, not {len(given)}")
        given = dict(zip(saved, given, strict=True))
    elif given is None:
        given = {}
    else:
        unsized = [name for name, axes in saved.items() if not axes or None in axes]
        given = {(unsized or list(saved))[0]: given}
    shapes = {str(name): _given(builder, model, saved[name], each) for name, each in given.items()}
    first = next(iter(shapes.values()), ())
    for name, axes in saved.items():
        if name not in shapes:
            if len(axes) == len(first):
                axes = [own or other for own, other in zip(axes, first, strict=True)]
            if not axes or None in axes:
                raise _needs_input(builder, name, saved)
            shapes[name] = tuple(filter(None, axes))
    return {name: shapes[name] for name in saved}


def _given(builder: KerasBuilder, model: Saved, saved: Open, shape: Any) -> tuple[int, ...]:
    rank = len(saved) or _rank_taken(model)
    with suppress(ValueError):
        axes = values.sizes(shape)
        if not rank or (rank in (1, 5) and len(axes) in (rank, rank + 1)):
            return axes[-rank:]
    return builder.given_axes(shape, rank - 1 if 1 < rank <= 4 else None)


def _rank_taken(model: Saved) -> int:
    """How many axes a sample has, if the first layers tell."""
    frames = 0
    for layer in (*model.walk(), *model.parts):
        frames += layer.kind == "TimeDistributed" or layer.kind.startswith("ConvLSTM")
        if window := re.search(r"([123])D(Transpose)?$", layer.kind):
            return frames + int(window[1]) + 1
        if layer.kind in ("Dense", "Flatten", "Reshape", "Embedding", "Lambda"):
            break
    return 0


def _saved(builder: KerasBuilder, name: str, batch_shape: Any) -> Open:
    """A sample's axes, or none if the model was never built."""
    if batch_shape is None:
        return []
    if not isinstance(batch_shape, list) or not all(
        size is None or (type(size) is int and size > 0) for size in batch_shape
    ):
        raise malformed(f"{name} has the shape {shown(batch_shape)}", Span(builder.source))
    if not 1 < len(batch_shape) <= 6:
        raise builder.unsupported(f"the input `{name}`, whose samples do not have 1 to 5 axes")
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
        else "the model does not know its input"
    )
    return UsageError(f"{problem}; give the shape, as in --input {shapes}")
