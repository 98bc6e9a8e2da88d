"""The layers that depend on the order of the axes, from a framework's few plain steps."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.exporters.code import Code, Value, words
from convcalc.exporters.steps import (
    Sides,
    Step,
    compact,
    overhangs,
    subscript,
)
from convcalc.exporters.translator import Translator
from convcalc.layers import Layer, Shape
from convcalc.layers.values import Numbers


class Arranging(Translator):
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

    def reordered(self, order: Sequence[int], wanted: Sequence[int], suffix: str) -> list[Step]:
        axes = tuple(order.index(at) + 1 for at in wanted)
        return [] if list(order) == list(wanted) else [self.permuted(axes, suffix)]

    def in_order(self, row: Row, order: Sequence[int], steps: list[Step]) -> list[Step]:
        """`steps`, taken while the axes are in `order`."""
        usual = self.order(row.output)
        before = self.reordered(usual, order, "permute")
        return [*before, *steps, *self.reordered(order, usual, "restore")]

    def as_channels(self, row: Row, positions: Sequence[int], step: Step) -> list[Step]:
        """`step`, taken on a sequence whose channels are the cells of the axes at `positions`."""
        shape, chosen = row.output, sorted(positions)
        others = [at for at in self.order(shape) if at not in chosen]
        groups = [chosen, others] if self.channels_first else [others, chosen]
        merged = [prod(shape.axes[at] for at in group) for group in groups]
        order = [*groups[0], *groups[1]]
        split = self.reshaped([shape.axes[at] for at in order], "split")
        return self.in_order(row, order, [self.reshaped(merged, "merge"), step, split])

    @cached_property
    def takes_any_order(self) -> list[bool]:
        """For each row that gives a vector, whether its readers are blind to the cells' order."""
        known = [False] * len(self.rows)

        def is_blind(reader: Row) -> bool:
            passes_on = self._treats_cells_alike(reader) or isinstance(reader.layer, layers.Concat)
            return self._is_free(reader) or (passes_on and known[reader.position])

        for at, readers in reversed(list(enumerate(self.readers))):
            known[at] = bool(readers) and all(map(is_blind, readers))
        return known

    def _is_free(self, row: Row) -> bool:
        """A dense layer that will learn its weights for whatever order its features come in."""
        layer = row.layer
        return (
            isinstance(layer, layers.Dense)
            and not (layer.weights or isinstance(layer.bias, Numbers))
            and len(self.sharers(row)) == 1
        )

    def _treats_cells_alike(self, row: Row) -> bool:
        return isinstance(row.layer, layers.Elementwise | layers.BatchNorm) and (
            len(self.sharers(row)) == 1
        )

    def _gives_any_order(self, row: Row) -> bool:
        while len(self.readers[row.position]) == 1 and not row.output.spatial:
            if not self._treats_cells_alike(row):
                return self._is_free(row)
            row = self.rows[row.node.inputs[0]]
        return False

    def _as_in_the_spec(self, shape: Shape) -> tuple[list[int], list[int]]:
        """The framework's order, and the nearest that holds the cells in the spec's sequence."""
        order = self.order(shape)
        long = [at for at in order if shape.axes[at] > 1]
        return order, order if long == sorted(long) else sorted(order)

    def to_vector(self, row: Row, suffix: str, *, in_any_order: bool) -> list[Step]:
        orders = self._as_in_the_spec(row.arriving[0])
        before = [] if in_any_order else self.reordered(*orders, "permute")
        return [*before, self.flattened(suffix)]

    def flatten(self, row: Row, layer: Layer) -> list[Step]:
        return self.to_vector(row, "", in_any_order=self.takes_any_order[row.position])

    def reshape(self, row: Row, layer: layers.Reshape) -> list[Step]:
        if not row.output.spatial:
            return self.flatten(row, layer)
        usual, order = self._as_in_the_spec(row.output)
        if self._gives_any_order(self.rows[row.node.inputs[0]]):
            order = usual
        return [
            *self.reordered(*self._as_in_the_spec(row.arriving[0]), "permute"),
            self.reshaped([row.shape[at] for at in order], ""),
            *self.reordered(order, usual, "restore"),
        ]

    def permute(self, row: Row, layer: layers.Permute) -> list[Step]:
        taken = row.arriving[0].positions(layer.axes)
        wanted = [taken[at] for at in self.order(row.output)]
        return self.reordered(self.order(row.arriving[0]), wanted, "") or [self.identity()]

    def around_dense(self, row: Row, layer: layers.Dense, step: Step) -> list[Step]:
        shape = row.arriving[0]
        if layer.flattens and shape.spatial:
            return [*self.to_vector(row, "flatten", in_any_order=self._is_free(row)), step]
        last = len(shape.axes) - 1
        return self.in_order(row, [*(at for at in self.order(shape) if at != last), last], [step])

    def slice(self, row: Row, layer: layers.Slice) -> list[Step]:
        shape = row.arriving[0]
        [axis] = self.axes(shape, [shape.position(layer.axis)])
        start, stop = layer.bounds(shape)
        step = (":", self.key(row, "step", layer.step)) if layer.step > 1 else ()
        cut = words(Value(start, "start"), ":", Value(stop, "stop"), *step)
        return [Step(function=lambda x: subscript(x, *[":"] * axis, cut))]

    def shuffle_by_hand(self, row: Row, layer: layers.ChannelShuffle) -> list[Step]:
        """For channels on the last axis."""
        *spatial, channels = sizes = self.sizes(row.output)
        count = len(spatial)
        return [
            self.reshaped([*spatial, layer.groups, channels // layer.groups], "split"),
            self.permuted((*range(1, count + 1), count + 2, count + 1), ""),
            self.reshaped(sizes, "merge"),
        ]

    def reduce(self, row: Row, layer: layers.Reduce) -> list[Step]:
        shape = row.arriving[0]
        reduced = shape.positions(layer.axis)
        if not reduced:
            # Of one cell, only the length is not the cell itself.
            sizes = self.sizes(shape)
            step = self.reduction(layer.mode, Value(len(sizes) + 1, "axis"), False)
            return [self.reshaped([*sizes, 1], "expand"), step]
        axes = Value(compact(self.axes(shape, reduced)), "axis")
        left = [at for at in self.order(shape) if at not in reduced]
        step = self.reduction(layer.mode, axes, layer.keepdims or not left)
        if layer.keepdims or not left:
            return [step] if layer.keepdims or not shape.spatial else [step, self.flattened("flat")]
        wanted = [sorted(left)[at] for at in self.order(row.output)]
        return [step, *self.reordered(left, wanted, "restore")]

    def operands(self, row: Row, inputs: Sequence[Code]) -> list[Code]:
        """The inputs of a cell-by-cell merge, with vectors laid along the channels."""
        new = ["None"] * len(row.output.spatial)
        indices = [":", ":", *new] if self.channels_first else [":", *new, ":"]
        return [
            subscript(x, *indices) if new and not shape.spatial else x
            for x, shape in zip(inputs, row.arriving, strict=True)
        ]

    def resized_by_axis(self, row: Row, resize: Callable[[int, int, str], Step]) -> list[Step]:
        """A framework's resizing of images, used on each axis in turn as an image's height."""
        sizes, steps = list(self.sizes(row.arriving[0])), []
        for axis, wanted in enumerate(self.sizes(row.output)):
            if wanted != sizes[axis]:
                before, after = prod(sizes[:axis]), prod(sizes[axis + 1 :])
                if self.channels_first:
                    image = resize(wanted, after, f"axis{axis + 1}")
                else:
                    image = resize(before, wanted, f"axis{axis + 1}")
                steps += [self.reshaped([before, sizes[axis], after], f"image{axis + 1}"), image]
                sizes[axis] = wanted
        return [*steps, self.reshaped(sizes, "")]

    def average_by_hand(self, row: Row, layer: layers.AvgPool, unpadded: Step) -> list[Step]:
        """Pads with zeros, pools, and makes up for the cells that should not have counted."""
        shape = row.arriving[0]
        windows = layer.windows(shape)
        steps = [self.padding(overhangs(row, windows), "pad"), unpadded]
        spatial = [at for at in range(len(shape.axes)) if at != shape.channel_axis]
        for at, w in zip(spatial, windows, strict=True):
            size = shape.axes[at]
            first, end = (-w.before, size + w.after) if layer.counts_padding else (0, size)
            starts = range(-w.before, row.shape[at] * w.stride - w.before, w.stride)
            counts = [min(start + w.kernel, end) - max(start, first) for start in starts]
            if set(counts) != {w.kernel}:
                factors = self.laid_along(row.output, [at], [w.kernel / count for count in counts])
                step = self.multiplied(factors, f"edges{spatial.index(at) + 1}")
                steps.append(step._replace(note="Windows at the edge average fewer cells."))
        return steps
