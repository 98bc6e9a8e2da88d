"""The rows being written, and each ONNX activation as a view that rearranges a row's output.

Transposes and reshapes only change the view. Rows for them are written when a layer needs the
values in another order, so those that cancel leave nothing, and a run of them is seen as a whole.

Sequence layers put the steps first, and attention folds heads or windows into the batch axis.
Rows always hold one sample, so the batch is taken out before a layer and put back after it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from convcalc.core.layers import Shape
from convcalc.core.spec.document import MOST_LAYERS
from convcalc.diagnostics import Diagnostic
from convcalc.importers.builder import Builder, Inexact, Tensor, Unread
from convcalc.importers.onnx.constants import Constant
from convcalc.importers.onnx.file import Malformed, TooLarge, dtype_name
from convcalc.importers.onnx.graph import COPIES, OnnxNode
from convcalc.importers.onnx.weights import OnnxWeight, SourceModel, WeightCounter
from convcalc.importers.operations import LayerKeys, Operations

KERNEL_TYPES = ("conv", "conv_transpose", "dense")
_MOST_COPIES = 64


class CellRun(NamedTuple):
    """A run is `size` cells, `step` apart in the row's flat output. A step of 0 repeats a cell."""

    size: int
    step: int


CellRuns = tuple[CellRun, ...]


def merged(runs: Iterable[CellRun]) -> CellRuns:
    """Return the fewest runs that visit the same cells, outermost first."""
    result: list[CellRun] = []
    for run in runs:
        if run.size == 1:
            continue
        if result and result[-1].step == run.size * run.step:
            run = CellRun(result.pop().size * run.size, run.step)
        result.append(run)
    return tuple(result)


@lru_cache(maxsize=1024)
def _in_order(whole: tuple[int, ...]) -> tuple[CellRuns, ...]:
    runs = (CellRun(size, prod(whole[at + 1 :])) for at, size in enumerate(whole))
    return tuple(merged([run]) for run in runs)


class BatchPlace(NamedTuple):
    """The batch of a tensor lies in `axis`, inside `outer` frames or steps."""

    axis: int
    outer: int
    is_whole: bool
    """This is true if that axis is the batch and nothing else."""

    def axis_after(self, axis: int) -> int:
        """Return where `axis` is once the batch has been moved to the front."""
        return axis if self.is_whole and axis > self.axis else axis + 1


class View(NamedTuple):
    """A view lists, for each of its axes, the runs of cells that it takes from a row's output."""

    row: str
    whole: tuple[int, ...]
    """This is the row's shape, with the batch size in front."""
    axes: tuple[CellRuns, ...]

    @classmethod
    def of(cls, row: str, whole: tuple[int, ...]) -> "View":
        return cls(row, whole, _in_order(whole))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(prod(run.size for run in runs) for runs in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def unmoved(self) -> "View":
        return View.of(self.row, self.whole)

    @property
    def runs(self) -> CellRuns:
        return merged(run for runs in self.axes for run in runs)

    @property
    def is_in_order(self) -> bool:
        return self.runs == self.unmoved.runs

    def transposed(self, order: Sequence[int]) -> "View":
        if sorted(order) != list(range(self.rank)):
            raise Malformed(f"does not order the {self.rank} axes of its input")
        return self._replace(axes=tuple(self.axes[at] for at in order))

    def untransposed(self, order: Sequence[int]) -> "View":
        return self.transposed([order.index(at) for at in range(len(order))])

    def with_rank(self, rank: int) -> "View":
        return self._replace(axes=((),) * (rank - self.rank) + self.axes)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Return the reshaped view, or None if the values must be moved first."""
        left = list(reversed(self.runs))
        axes = []
        for size in shape:
            taken = []
            while size > 1:
                run = left.pop()
                if run.size % size == 0 and run.size > size:
                    left.append(CellRun(run.size // size, run.step))
                    run = CellRun(size, run.step * (run.size // size))
                elif size % run.size:
                    return None
                taken.append(run)
                size //= run.size
            axes.append(tuple(taken))
        return self._replace(axes=tuple(axes))

    def row_axes(self, axes: Iterable[int]) -> list[int] | None:
        """Return the row's axes above size 1 that make up `axes`, or None if one is split."""
        runs = [run for at in axes for run in self.axes[at]]
        found = [
            (at, own[0])
            for at, own in enumerate(self.unmoved.axes)
            if own and any(max(r.step, own[0].step) < min(prod(r), prod(own[0])) for r in runs)
        ]
        by_step = sorted(runs, key=lambda run: -run.step)
        are_whole = merged(run for _, run in found) == merged(by_step)
        return [at for at, _ in found] if are_whole else None


_Inputs = Sequence[View | Constant]


class CannotFollow(Exception):
    """The node is valid, but the shape of one sample after it cannot be known."""


class NoBatch(Exception):
    """A node works along the input's first axis, so that axis is no batch."""


class Rows(Operations[View]):
    """Writes the spec's rows for an ONNX graph's nodes, and gives each its weights."""

    def __init__(
        self, builder: Builder, model: SourceModel, batch: int, settings: Mapping[str, Any]
    ) -> None:
        self.builder, self.model, self.graph = builder, model, model.graph
        self.settings = settings
        """These are the values that `--set` gave."""
        self.batch = batch
        self.values: dict[str, View | Constant] = {}
        """This holds each of the graph's values that is known so far, by its name."""
        self.channels_first = builder.context.channels_first
        self.node = OnnxNode("", "", [], [], {})
        """This is the node being translated."""
        self.branching: set[str] = set()
        """Several nodes read these rows, so no later bias or scale may be merged into them."""
        self.before_weights: set[str] = set()
        """These rows have no weights before them."""
        self.last_moves: dict[str, OnnxNode] = {}
        """This holds the last node that rearranged each row, which names the rows for that."""
        self.pools: dict[str, View] = {}
        """This maps the name of a MaxPool's indices to the pool's row."""
        self.counter = WeightCounter(builder)
        self._as_rows: dict[View, View] = {}

    def input(self, name: str, axes: tuple[int, ...]) -> View:
        row = self.builder.input(name, axes).name
        self.before_weights.add(row)
        return View.of(row, (self.batch, *axes))

    def add(self, kind: str, *xs: View, part: str = "", aside: bool = False, **keys: Any) -> View:
        """Add a row that reads `xs`. With `aside` it is an extra row, and gets a longer name."""
        if len(self.builder.layers) >= MOST_LAYERS:
            raise TooLarge(f"makes more than {MOST_LAYERS:,} layers")
        name = self.name_for(kind, keys.get("operation", kind), aside=aside)
        if "like" in keys:
            keys["like"] = self._tensor(keys["like"])
        row, shape = self.builder.add(kind, name, *map(self._tensor, xs), **keys)
        if shape is None:
            # The engine says what is wrong with this row.
            message = f"the model cannot be followed past its {self.node}"
            raise Unread(Diagnostic("bad-model", message, self.builder.whole))
        if aside and xs and (dtype := self.builder.layers[xs[0].row].get("output_dtype")):
            self.builder.layers[row]["output_dtype"] = dtype
        if kind not in KERNEL_TYPES and all(each.row in self.before_weights for each in xs):
            self.before_weights.add(row)
        return View.of(row, (self.batch, *shape.axes))

    def note_dtype(self, row: str, value: str) -> None:
        """Give a row the type in which the file keeps `value`, which is that row's output."""
        keys, integer = self.builder.layers[row], self.graph.quantized.get(value)
        dtype = dtype_name(integer) if integer else self.graph.dtype(value)
        has_own_row = self.node.op not in COPIES or keys["type"] == "custom"
        if has_own_row and dtype != self.builder.dtype and (integer or "float" in dtype):
            keys["output_dtype"] = dtype

    def name_for(self, kind: str, operation: str, *, aside: bool) -> str:
        label = operation.rpartition(".")[2].strip().lower() or kind
        name, beside = self.model.names(self.node, label)
        taken = self.builder.layers.get(name)
        is_beside = aside or (taken and taken["type"] != kind)
        return self.builder.free_name(beside if is_beside else name)

    def axes(self, x: View) -> Sequence[int]:
        return x.shape[1:]

    def cellwise(self, x: View, keys: LayerKeys, part: str = "") -> View:
        return x._replace(row=super().cellwise(x, keys).row)

    def _tensor(self, view: View) -> Tensor:
        return Tensor(view.row, self.shape_of(view))

    def shape_of(self, view: View) -> Shape:
        return Shape(view.whole[1:], self.channels_first)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Take back the rows written inside this block if it raises `Inexact`."""
        records: list[dict[Any, Any]] = [self.builder.layers, self._as_rows, self.counter.weights]
        lengths = list(map(len, records))
        try:
            yield
        except Inexact:
            for record, length in zip(records, lengths, strict=True):
                while len(record) > length:
                    record.popitem()
            raise

    def apply(self, kind: str, x: View, **keys: Any) -> View:
        """Add a row that keeps every value in its place, and return the same view of it."""
        return x._replace(row=self.add(kind, x, **keys).row)

    def channel_axis(self, rank: int) -> int:
        return 1 if self.channels_first else rank - 1

    def spatial_axes(self, rank: int) -> list[int]:
        return [at for at in range(1, rank) if at != self.channel_axis(rank)]

    def layout_order(self, rank: int) -> list[int]:
        """Return the transpose from ONNX's order of axes (N, C, ...) to the table's."""
        return list(range(rank)) if self.channels_first or rank < 3 else [0, *range(2, rank), 1]

    def order(self, x: View) -> list[int]:
        """Return the order in which to show the axes of `x`, for an operation that takes any."""
        same, last = list(range(x.rank)), self.layout_order(x.rank)
        if x == x.unmoved or last == same:
            return same
        are_channels_second = any(run.step == 1 for run in x.axes[1]) and not x.is_in_order
        is_gate = x.rank > len(x.whole) and x.axes[1:] == (x.unmoved.axes[-1], *[()] * (x.rank - 2))
        return last if x.transposed(last) == x.unmoved or are_channels_second or is_gate else same

    def with_own_axes(self, x: View) -> View:
        """Return `x` as a view of a row with its axes, so the next row has the model's shape."""
        if not self.channels_first and {*x.axes, ()} == {*x.unmoved.axes, ()}:
            return x
        if x.rank < 2 or x.axes[0] != x.unmoved.axes[0]:
            return x if all(run.step for run in x.runs) else self.in_order(x)
        order = self.order(x)
        return self.as_row(x.transposed(order)).untransposed(order)

    def viewed(self, x: View, shape: Sequence[int]) -> View:
        """Return `x` reshaped. `shape` includes the batch axis."""
        if view := x.reshaped(shape) or self.in_order(x).reshaped(shape):
            return view
        raise Inexact(shape)

    def batch_place(self, x: View, apart: Sequence[int], ones: Sequence[int]) -> BatchPlace:
        """Find the batch in `x`, outside the axes `apart`. Any of `ones` can be a batch of one."""
        if self.batch == 1:
            free = [at for at in ones if at not in apart and x.rank > 1]
            return BatchPlace(free[0], 1, True) if free else BatchPlace(0, 1, False)
        for at, runs in enumerate(x.axes):
            for number, run in enumerate(runs):
                if prod(run) == prod(x.whole) and run.size % self.batch == 0 and at not in apart:
                    outer = prod(each.size for each in runs[:number])
                    return BatchPlace(at, outer, x.shape[at] == self.batch and x.rank > 1)
        raise NoBatch

    def batch_first(self, x: View, place: BatchPlace) -> View:
        """Return `x` with the batch as its first axis."""
        at, shape = place.axis, x.shape
        if place.is_whole:
            return x._replace(axes=(x.axes[at], *x.axes[:at], *x.axes[at + 1 :]))
        inner, rest = divmod(shape[at], place.outer * self.batch)
        split = [*shape[:at], place.outer, self.batch, inner, *shape[at + 1 :]]
        if rest or not (y := x.reshaped(split)):
            raise Inexact
        outer, batch, within = y.axes[at : at + 3]
        return y._replace(axes=(batch, *x.axes[:at], merged(outer + within), *x.axes[at + 1 :]))

    def batch_back(self, y: View, place: BatchPlace) -> View:
        """Undo `batch_first`."""
        at, (batch, *axes) = place.axis, y.axes
        if place.is_whole:
            return y._replace(axes=(*axes[:at], batch, *axes[at:]))
        inner = y.shape[at + 1] // place.outer
        if not (split := y._replace(axes=(axes[at],)).reshaped([place.outer, inner])):
            raise Inexact
        axes[at] = merged(split.axes[0] + batch + split.axes[1])
        return y._replace(axes=tuple(axes))

    def in_order(self, x: View) -> View:
        """Return `x` as a view of a row that holds its values in order, wherever its batch is."""
        x = x.with_rank(1)
        place = self.batch_place(x, (), [at for at, size in enumerate(x.shape) if size == 1])
        return self.batch_back(self.as_row(self.batch_first(x, place)), place)

    def as_row(self, x: View) -> View:
        """Return a row whose output is exactly `x`, adding the rows that rearrange it."""
        if x.rank < 2:
            x = self.viewed(x, [self.batch, max(prod(x.shape) // self.batch, 1)])
        if x == x.unmoved:
            return x
        if x.axes[0] != x.unmoved.axes[0]:
            raise Inexact
        if x not in self._as_rows:
            has_repeats = any(not run.step for run in x.runs)
            reader, self.node = self.node, self.last_moves.get(x.row, self.node)
            self._as_rows[x] = self._repeat(x) if has_repeats else self._rearrange(x)
            self.node = reader
        self.branching.add(self._as_rows[x].row)
        return self._as_rows[x]

    def _rearrange(self, x: View) -> View:
        own, channel = x.unmoved.axes, self.channel_axis(x.rank)
        if sorted(x.axes) == sorted(own):
            left = list(range(1, x.rank))
            order = [left.pop([own[at] for at in left].index(runs)) for runs in x.axes[1:]]
            return self.add("permute", x, aside=True, axes=order)
        if x.is_in_order and x.rank == 2:
            return self.add("flatten", x, aside=True)
        if x.is_in_order:
            shape = list(x.shape[1:])
            if x.rank == 3 < len(own) and x.axes[channel] == own[self.channel_axis(len(own))]:
                shape[2 - channel] = -1
            return self.add("reshape", x, aside=True, shape=shape)
        moved = [at for at in range(x.rank) if x.shape != x.whole or x.axes[at] != own[at]]
        if moved == [channel] and len(x.axes[channel]) == 2:
            return self.add("channel_shuffle", x, aside=True, groups=x.axes[channel][1].size)
        runs = [run for axis in x.axes[1:] for run in axis]
        if (whole_axes := [own[at][0] for at in range(1, len(own)) if own[at]]) and x.rank == 2:
            # A permute of whole axes, and then a flatten.
            runs = [axis for run in runs for axis in _inside(run, whole_axes) or [run]]
        stored = sorted(runs, key=lambda run: -run.step)
        split = self.as_row(x._replace(axes=(x.axes[0], *((run,) for run in stored))))
        permuted = self.as_row(split.transposed([0, *(stored.index(run) + 1 for run in runs)]))
        return self.as_row(self.viewed(permuted, x.shape))

    def _repeat(self, x: View) -> View:
        """Write repeated cells as an upsampling, and a repeated axis as a concatenation."""
        cores = tuple(merged(run for run in runs if run.step) for runs in x.axes)
        result = self.as_row(x._replace(axes=cores))
        scales, copies = {}, {}
        for at, runs in enumerate(x.axes):
            if runs and not runs[-1].step and at in self.spatial_axes(x.rank):
                scales[at], runs = runs[-1].size, runs[:-1]
            if runs and not runs[0].step and runs[0].size <= _MOST_COPIES:
                copies[at], runs = runs[0].size, runs[1:]
            if runs != cores[at]:
                raise Inexact
        if scales:
            scale = [scales.get(at, 1) for at in self.spatial_axes(x.rank)]
            result = self.add("upsample", result, aside=True, scale=scale)
        for at, count in copies.items():
            result = self.add("concat", *[result] * count, aside=True, axis=at)
        return result

    def add_weight(self, row: str, role: str, weight: OnnxWeight) -> None:
        self.counter.weights.setdefault(row, {})[role] = weight
        self.before_weights.discard(row)


def _inside(run: CellRun, axes: list[CellRun]) -> list[CellRun]:
    """Return the whole axes that make up `run`, or none if it cuts across one."""
    inside = [axis for axis in axes if run.step <= axis.step < run.size * run.step]
    return inside if merged(inside) == (run,) else []


class PerSample:
    """A node's operands as rows that hold one sample each, with their axes in one order."""

    def __init__(
        self, rows: Rows, operands: _Inputs, axes: Sequence[int] = (), *, keeps_order: bool = False
    ) -> None:
        """`axes` are the axes that the node works along, which cannot be the batch."""
        self.rows = rows
        self.rank = max(len(each.shape) for each in operands)
        rank = max(self.rank, 1)
        shapes = [(1,) * (rank - len(each.shape)) + each.shape for each in operands]
        views = [each for each in operands if isinstance(each, View)]
        largest = max(views, key=lambda view: prod(view.shape)).with_rank(rank)
        ones = [at for at in range(rank) if all(shape[at] == 1 for shape in shapes)]
        self.place = rows.batch_place(largest, axes, ones)
        batch_first = rows.batch_first(largest, self.place)
        self.order = list(range(batch_first.rank)) if keeps_order else self._order_of(batch_first)
        self.axes = [self.order.index(self.place.axis_after(axis)) for axis in axes]
        self.rows_in = [
            rows.as_row(rows.batch_first(each.with_rank(rank), self.place).transposed(self.order))
            if isinstance(each, View)
            else self._parameter(each, shape)
            for each, shape in zip(operands, shapes, strict=True)
        ]

    def _order_of(self, batch_first: View) -> list[int]:
        return self.rows.order(batch_first)

    def _parameter(self, constant: Constant, shape: tuple[int, ...]) -> View:
        """Add the row of a learned operand. A class token copied for each sample counts once."""
        rows, sizes, at = self.rows, list(shape), self.place.axis
        copies = rows.batch if sizes[at] > 1 else 1
        if sizes[at] % copies or not constant.parts:  # no layer keeps a table of fixed numbers
            raise Inexact
        sizes[at : at + 1] = [] if self.place.is_whole else [sizes[at] // copies]
        y = rows.add("parameter", aside=True, shape=[sizes[axis - 1] for axis in self.order[1:]])
        weight = rows.model.stored_weight(rows.node, constant.per_sample(copies), is_kernel=False)
        rows.add_weight(y.row, "weight", weight)
        return y

    def restore(self, y: View) -> View:
        """Return a row's output with its axes and batch put back where the node has them."""
        y = self.rows.batch_back(y.untransposed(self.order), self.place)
        return y if self.rank else self.rows.viewed(y, [])


class Images(PerSample):
    """A tensor of shape (N, C, ...) as a row. N may count frames as well as samples."""

    def __init__(self, rows: Rows, x: View) -> None:
        super().__init__(rows, [x], range(1, x.rank))
        [self.x] = self.rows_in

    def _order_of(self, batch_first: View) -> list[int]:
        order = self.rows.layout_order(self.rank)
        return order if self.place.is_whole else [0, *(axis + 1 for axis in order)]

    @property
    def per_frame(self) -> bool | None:
        return not self.place.is_whole or None

    def apply(self, kind: str, **keys: Any) -> View:
        return self.restore(self.rows.add(kind, self.x, per_frame=self.per_frame, **keys))


def batch_view(
    rows: Rows, shape: tuple[int, ...], source: View
) -> tuple[list[int], Callable[[View], View]]:
    """Return one sample's part of `shape`, and a function that views such a row as `shape`."""
    order = rows.order(source) if source.axes[:1] == source.unmoved.axes[:1] else []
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
    return sizes, lambda y: rows.viewed(rows.batch_back(y, place), shape)
