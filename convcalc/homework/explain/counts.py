"""The arithmetic behind a row's parameters and MACs."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from convcalc.core import layers
from convcalc.core.engine.analysis import Row
from convcalc.core.engine.walk import parameters_of
from convcalc.core.layers import Shape
from convcalc.homework.explain import equations
from convcalc.homework.explain.equations import Equation, Filters, Term, added, multiplied, term
from convcalc.wording import counted


class CountTerms(NamedTuple):
    """A layer's parameters, and its MACs, which are `weights` at each of `positions`."""

    parameters: Term | None = None
    weights: Term | None = None
    positions: Term | None = None
    filters: Filters | None = None
    """The parts of `parameters`, where it is a single product that a slip can change."""


def count_terms(row: Row) -> CountTerms:
    """Return the terms of a layer that has MACs or a table of weights. Any other has none."""
    shape, positions = (row.arriving or [row.output])[0], term("positions", *row.output.spatial)
    match layer := row.layer:
        case layers.Dense():
            inputs, units = term("n_prev", layer.features(shape)), term("n", layer.units)
            filters = Filters(None, inputs, units, int(bool(layer.bias)))
            return _of_filters(filters, term("positions", *row.shape[:-1]))
        case layers.ConvTranspose():
            return _of_filters(_conv_filters(layer, shape), term("input positions", *shape.spatial))
        case layers.Conv():
            return _of_filters(_conv_filters(layer, shape), positions)
        case layers.DepthwiseConv():
            return _of_filters(_depthwise_filters(layer, shape), positions)
        case layers.SeparableConv():
            first = _depthwise_filters(layer, shape)
            second = Filters(None, first.number, term("n_c", layer.filters), first.bias_each)
            halves = first if layer.depthwise_bias else first._replace(bias_each=0), second
            weights = added(*(half._replace(bias_each=0).total for half in halves))
            return CountTerms(added(*(half.total for half in halves)), weights, positions)
        case layers.Recurrent():
            steps, features = shape.axes
            directions = term("directions", layer.directions) if layer.bidirectional else None
            units = multiplied(directions, term("gates", layer.gates), term("n", layer.units))
            inputs = added(term("n_prev", features), term("n", layer.units))
            gates = Filters(None, inputs, units, layer.bias_count)
            return CountTerms(gates.total, gates._replace(bias_each=0).total, term("steps", steps))
        case layers.Attention():
            return _attention_terms(layer, row)
        case layers.Embedding():
            return CountTerms(term("vocabulary·n", layer.vocabulary, layer.units))
        case layers.MatMul():
            return CountTerms(None, term("length", shape.axes[-1]), term("outputs", *row.shape))
        case layers.Custom():
            own = sum(prod(tensor.shape) for tensor in layer.parameters(row.output))
            return CountTerms(term("", own), term("", row.least_macs))
        case layers.PerFrame():
            parameters, macs, positions, _ = count_terms(row.one_frame)
            if macs and not positions:
                macs = macs._replace(formula=macs.formula or "MACs", is_sum=True)
            return CountTerms(parameters, macs, multiplied(positions, term("frames", row.frames)))
    return CountTerms()


def _of_filters(filters: Filters, positions: Term | None) -> CountTerms:
    return CountTerms(filters.total, filters._replace(bias_each=0).total, positions, filters)


def _kernel(layer: layers.Convolution, shape: Shape) -> Term | None:
    kernel = layer.kernel_sizes(shape)
    letters = [f"f_{letter}" for letter in equations.AXIS_LETTERS[len(kernel)]]
    return term("·".join(["f"] * len(kernel) if len(set(kernel)) == 1 else letters), *kernel)


def _conv_filters(layer: layers.Conv, shape: Shape) -> Filters:
    depth = term("n_c_prev", shape.channels)
    if layer.groups > 1:
        numbers = f"({equations.times([shape.channels])}/{layer.groups:,})"
        depth = Term("(n_c_prev/g)", numbers, layer.filter_depth(shape))
    return Filters(_kernel(layer, shape), depth, term("n_c", layer.filters), int(bool(layer.bias)))


def _depthwise_filters(layer: layers.DepthwiseConv | layers.SeparableConv, shape: Shape) -> Filters:
    multiplier = term("m", layer.multiplier) if layer.multiplier > 1 else None
    number = multiplied(term("n_c_prev", shape.channels), multiplier)
    return Filters(_kernel(layer, shape), None, number, int(bool(layer.bias)))


def _attention_terms(layer: layers.Attention, row: Row) -> CountTerms:
    query, key, value, output = sizes = layer.projections(*row.arriving)
    queries, keys = layer.steps(*row.arriving)
    dense = (Filters(None, term("", a), term("", b), int(bool(layer.bias))) for a, b in sizes)
    parameters = added(*(each.total for each in dense))
    macs = added(
        term("queries", queries, *query),
        term("keys", keys, *key),
        term("values", keys, *value),
        term("scores", queries, keys, key[1]),
        term("mixing", queries, keys, value[1]),
        term("output", queries, *output),
    )
    return CountTerms(parameters._replace(formula="queries + keys + values + output"), macs)


def _parameter_equation(row: Row) -> Equation:
    layer, arriving = row.layer, row.arriving or (row.output,)
    tensors = parameters_of(layer, arriving, row.output)
    terms = []
    if (whole := count_terms(row).parameters) and (own := layer.parameters(*arriving)):
        terms.append(whole)
        tensors = tensors[len(own) :]
    for shape, count in Counter(tensor.shape for tensor in tensors).items():
        is_scalar = prod(shape) == 1 != arriving[0].channels
        name = "1" if is_scalar else "n_c" if shape == (row.output.channels,) else "cells"
        copies = term(str(count), count) if count > 1 else None
        terms.append(multiplied(copies, term(name, *shape)))
    return Equation("parameters", *added(*terms)[:2], row.params)


def count_steps(row: Row) -> Iterator[equations.Step]:
    """Yield the arithmetic of a row's parameters, and then of its MACs and FLOPs."""
    if row.node.shares is not None:
        yield "It reuses another layer's weights, which are counted there."
    elif row.params:
        yield _parameter_equation(row.one_frame)
        yield from _parameter_remarks(row.one_frame)
    elif row.arriving:
        yield "It has no parameters."
    if row.macs is None:
        yield "Its MACs are not known."
    elif row.macs:
        _, weights, positions, _ = count_terms(row)
        yield Equation("MACs", *multiplied(weights, positions)[:2], row.macs)
        yield flops_equation(row.macs)


def _parameter_remarks(row: Row) -> Iterator[str]:
    layer = row.layer
    if isinstance(layer, layers.Dense):
        matrix = f"{layer.units:,} × {layer.features(row.arriving[0]):,}"
        biases = counted(row.biases, "bias", "biases") if row.biases else "no biases"
        yield f"Its weight matrix is {matrix}, and it has {biases}."
    elif isinstance(layer, layers.BatchNorm) and layer.track_running_stats:
        if layer.counts_statistics:
            yield "Its running mean and variance count as parameters that are not trained."
        else:
            yield "Its running mean and variance are not parameters."
    if not layer.trainable:
        yield "It is frozen, so training leaves it as it is."


def flops_equation(macs: int) -> Equation:
    return Equation("FLOPs", "2·MACs", equations.times([2, macs]), 2 * macs)
