"""Arithmetic on tensors and constants, which Keras has both as layers and as operators."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convcalc.importers.builder import Tensor
from convcalc.importers.keras.site import Site
from convcalc.layers.values import numbers


def tensors(site: Site, operands: Any) -> list[Tensor]:
    if not (isinstance(operands, list) and {type(each) for each in operands} == {Tensor}):
        raise site.unsupported("of anything but a list of tensors")
    return operands


def concatenate(site: Site, operands: Any, axis: Any) -> Tensor:
    first, *others = tensors(site, operands)
    if not others:
        return site.add("identity", first)
    return site.add("concat", first, *others, axis=site.axis(first, axis))


def arithmetic(site: Site, kind: str, operands: Any) -> Tensor:
    match operands:
        case [Tensor() as x]:
            return site.add("identity", x)
        case [Tensor() as x, constant] if not isinstance(constant, Tensor):
            return site.with_numbers(kind, x, _per_channel(site, x, constant))
        case [constant, Tensor() as x] if not isinstance(constant, Tensor):
            return site.with_numbers(kind, x, _per_channel(site, x, constant), come_first=True)
    if kind == "power":
        raise site.unsupported("with an exponent that is not a constant")
    inputs = _aligned(site, tensors(site, operands))
    if kind != "minimum":
        return site.add(kind, *inputs)
    negated = [site.add("rescale", x, part="negated", factor=-1) for x in inputs]
    return site.add("rescale", site.add("maximum", *negated, part="maximum"), factor=-1)


def _aligned(site: Site, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Keras puts missing axes after the batch; a spec does so only for a vector of channels."""
    rank = max((len(x.shape.axes) for x in inputs if x.shape), default=0)
    kept = (rank,) if site.builder.context.channels_first else (1, rank)
    return [
        site.add("reshape", x, part="aligned", shape=[*[1] * rank, *x.shape.axes][-rank:])
        if x.shape and len(x.shape.axes) not in kept
        else x
        for x in inputs
    ]


def _per_channel(site: Site, x: Tensor, constant: Any) -> tuple[float, ...]:
    try:
        shape, values = numbers(constant)
    except ValueError:
        raise site.unsupported("with a constant that is not finite numbers") from None
    if shape:
        axes = site.axes(x)
        from_end = len(axes) if site.builder.context.channels_first else 1
        along_channels = shape[-from_end] if from_end <= len(shape) else 1
        stretches = len(values) > 1 and axes[-from_end] == 1
        if along_channels != prod(shape) or len(shape) > len(axes) + 1 or stretches:
            raise site.unsupported("with a constant that is not one number, or one per channel")
    return values
