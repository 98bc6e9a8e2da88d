"""Activations whose first axis is not the batch.

Sequence layers put the steps first, and attention folds heads or windows into the batch axis.
Rows always hold one sample, so the batch is taken out before a layer and put back after it.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from convcalc.importers.onnx.constants import Constant
from convcalc.importers.onnx.problems import NoBatch, Unsupported
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.views import BatchPlace, View


class OneSample:
    """The operands of one node as rows, with their axes in one order."""

    def __init__(
        self,
        rows: Rows,
        operands: Sequence[View | Constant],
        axes: Sequence[int] = (),
        *,
        keeps_order: bool = False,
    ) -> None:
        """`axes` are those that the node works along."""
        self.rows = rows
        self.rank = max(len(each.shape) for each in operands)
        rank = max(self.rank, 1)
        shapes = [(1,) * (rank - len(each.shape)) + each.shape for each in operands]
        views = [each for each in operands if isinstance(each, View)]
        largest = max(views, key=lambda view: prod(view.shape)).with_rank(rank)
        ones = [at for at in range(rank) if all(shape[at] == 1 for shape in shapes)]
        self.place = rows.batch_place(largest, axes, ones)
        lifted = rows.lifted(largest, self.place)
        self.order = list(range(lifted.rank)) if keeps_order else self._order_of(lifted)
        self.axes = [self.order.index(self.place.axis_after(axis)) for axis in axes]
        self.rows_in = [
            rows.placed(rows.lifted(each.with_rank(rank), self.place).transposed(self.order))
            if isinstance(each, View)
            else self._parameter(each, shape)
            for each, shape in zip(operands, shapes, strict=True)
        ]

    def _order_of(self, lifted: View) -> list[int]:
        return self.rows.order(lifted)

    def _parameter(self, constant: Constant, shape: tuple[int, ...]) -> View:
        """A class token is expanded to one for each sample, which is still one parameter."""
        sizes, at = list(shape), self.place.axis
        copies = self.rows.batch if sizes[at] > 1 else 1
        if sizes[at] % copies:
            raise Unsupported
        sizes[at : at + 1] = [] if self.place.is_whole else [sizes[at] // copies]
        sizes = [sizes[axis - 1] for axis in self.order[1:]]
        return self.rows.parameter(constant.one_of(copies), sizes)

    def back(self, y: View) -> View:
        """The node's output, from a row whose axes are in this order."""
        y = self.rows.lowered(y.untransposed(self.order), self.place)
        return y if self.rank else self.rows.viewed(y, [])


class Images(OneSample):
    """Batch, channels and spatial axes as a row, where the batch axis may hold frames too."""

    def __init__(self, rows: Rows, x: View) -> None:
        super().__init__(rows, [x], range(1, x.rank))
        [self.x] = self.rows_in

    def _order_of(self, lifted: View) -> list[int]:
        order = self.rows.layout_order(self.rank)
        return order if self.place.is_whole else [0, *(axis + 1 for axis in order)]

    @property
    def per_frame(self) -> bool | None:
        return not self.place.is_whole or None

    def through(self, kind: str, **keys: Any) -> View:
        return self.back(self.rows.add(kind, self.x, per_frame=self.per_frame, **keys))


def batch_view(
    rows: Rows, shape: tuple[int, ...], source: View
) -> tuple[list[int], Callable[[View], View]]:
    """One sample's share of a `shape` that no rule of ours gave, and the way back to it from a row."""
    order = rows.order(source) if source.axes[:1] == source.plain.axes[:1] else []
    if len(order) == len(shape) > 1 and shape[0] == rows.batch:
        return [shape[at] for at in order[1:]], lambda y: y.untransposed(order)
    if rows.batch == 1:
        place = BatchPlace(0, 1, shape[:1] == (1,) and len(shape) > 1)
    else:
        before = rows.batch_place(source.with_rank(1), (), ())
        axes = [at for at in (before.axis, *range(len(shape))) if at < len(shape)]
        at = next((at for at in axes if shape[at] % rows.batch == 0), None)
        if at is None:
            raise NoBatch
        is_kept = at == before.axis and shape[at] == source.shape[at]
        is_whole = shape[at] == rows.batch and len(shape) > 1
        place = BatchPlace(at, before.outer if is_kept else 1, is_whole)
    sizes = list(shape) or [1]
    at = place.axis
    sizes[at : at + 1] = [] if place.is_whole else [sizes[at] // rows.batch]
    return sizes, lambda y: rows.viewed(rows.lowered(y, place), shape)
