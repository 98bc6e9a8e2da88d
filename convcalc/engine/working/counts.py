"""How a row's parameters and MACs come about."""

from collections.abc import Iterator
from math import prod

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.engine.walk import parameters_of
from convcalc.engine.working.sums import AXIS_LETTERS, Sum, times
from convcalc.layers import Shape
from convcalc.wording import counted


def _filter_terms(layer: layers.Convolution, shape: Shape) -> tuple[str, str]:
    """The weights of one filter."""
    kernel = layer.kernel_sizes(shape)
    names = (
        ["f"] * len(kernel)
        if len(set(kernel)) == 1
        else [f"f_{letter}" for letter in AXIS_LETTERS[len(kernel)]]
    )
    formula, numbers = "·".join(names), times(kernel)
    if not isinstance(layer, layers.Conv):
        return formula, numbers
    if layer.groups == 1:
        return f"{formula}·n_c_prev", f"{numbers}·{shape.channels:,}"
    return f"{formula}·(n_c_prev/g)", f"{numbers}·({shape.channels:,}/{layer.groups:,})"


def _bank(one: tuple[str, str], count: tuple[str, str], *, bias: object) -> tuple[str, str]:
    formula, numbers = (
        f"({each} + 1)·{many}" if bias else f"{each}·{many}"
        for each, many in zip(one, count, strict=True)
    )
    return formula, numbers


def _weight_terms(
    layer: layers.Convolution | layers.Dense, shape: Shape, *, bias: object
) -> tuple[str, str]:
    if isinstance(layer, layers.Dense):
        return _bank(("n_prev", f"{layer.features(shape):,}"), ("n", f"{layer.units:,}"), bias=bias)
    one, filters = _filter_terms(layer, shape), ("n_c", f"{layer.filter_count(shape):,}")
    if not isinstance(layer, layers.DepthwiseConv | layers.SeparableConv):
        return _bank(one, filters, bias=bias)
    middle = (
        ("n_c_prev·m", times([shape.channels, layer.multiplier]))
        if layer.multiplier > 1
        else ("n_c_prev", f"{shape.channels:,}")
    )
    if isinstance(layer, layers.DepthwiseConv):
        return _bank(one, middle, bias=bias)
    first, second = (
        _bank(one, middle, bias=bias and layer.depthwise_bias),
        _bank(middle, filters, bias=bias),
    )
    return f"{first[0]} + {second[0]}", f"{first[1]} + {second[1]}"


def parameter_sum(row: Row) -> Sum | None:
    if not row.params:
        return None
    layer, shape = row.layer, row.arriving[0]
    tensors = parameters_of(layer, shape, row.output)
    terms = []
    if isinstance(layer, layers.Convolution | layers.Dense) and (own := layer.parameters(shape)):
        terms.append(_weight_terms(layer, shape, bias=layer.bias))
        tensors = tensors[len(own) :]
    shapes = [tensor.shape for tensor in tensors]
    for each in dict.fromkeys(shapes):
        count = shapes.count(each)
        name = (
            "1"
            if prod(each) == 1 != shape.channels
            else "n_c"
            if each == (row.output.channels,)
            else "cells"
        )
        terms.append(
            (name, times(each)) if count == 1 else (f"{count}·{name}", f"{count}·{times(each)}")
        )
    formula, numbers = (" + ".join(side) for side in zip(*terms, strict=True))
    return Sum("parameters", formula, numbers, row.params)


def parameter_remarks(row: Row) -> Iterator[str]:
    layer = row.layer
    biases = counted(row.biases, "bias", "biases") if row.biases else "no biases"
    if isinstance(layer, layers.Dense):
        yield f"Its weight matrix is {layer.units:,} × {layer.features(row.arriving[0]):,}, and it has {biases}."
    elif isinstance(layer, layers.BatchNorm) and layer.track_running_stats:
        how = (
            "count as parameters that are not trained"
            if layer.counts_statistics
            else "are not parameters"
        )
        yield f"Its running mean and variance {how}."
    if not layer.trainable:
        yield "It is frozen, so training leaves it as it is."


def mac_lines(row: Row) -> Iterator[Sum]:
    layer = row.layer
    if isinstance(layer, layers.Convolution | layers.Dense):
        shape = row.arriving[0]
        formula, numbers = _weight_terms(layer, shape, bias=False)
        if isinstance(layer, layers.SeparableConv):
            formula, numbers = f"({formula})", f"({numbers})"
        places, name = row.output.spatial, "positions"
        if isinstance(layer, layers.Dense):
            places = row.shape[:-1]
        elif isinstance(layer, layers.ConvTranspose):
            places, name = shape.spatial, "input positions"
        if places:
            formula, numbers = f"{formula}·{name}", f"{numbers}·{times(places)}"
        yield Sum("MACs", formula, numbers, row.macs)
