"""The rows that a model's operations become, and their names and places in the end."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from convcalc.diagnostics import Source, Span, SpecError
from convcalc.importers.builder import Builder, Tensor
from convcalc.importers.operations import Operations
from convcalc.importers.pytorch.loading import is_stock, made_at
from convcalc.importers.pytorch.ownership import Ownership
from convcalc.importers.pytorch.translations import TRANSLATIONS
from convcalc.importers.pytorch.values import BATCH, ModuleCall, Recorded, Size, Traced
from convcalc.importers.scripts.failures import Unsupported
from convcalc.importers.scripts.places import Place, Places
from convcalc.layers import Layer, Shape, ShapeError


def new_builder(source: Source) -> Builder:
    return Builder(source, source.name.rpartition(":")[2], "pytorch", channels_first=True)


class Graph(Operations[Traced]):
    channels_first = True

    def __init__(self, model: nn.Module, source: Source, places: Places) -> None:
        self.places = places
        self.weights = Ownership(model)
        self.rows: list[Recorded] = []
        self.calls = [ModuleCall("", model)]
        """The modules that are running, outermost first."""
        self.is_broken = False
        """Whether the engine will have an error to report."""
        # Names depend on what is left in the end, so shapes are worked out in a builder of their own.
        self._shapes = new_builder(source)

    def input(self, name: str, axes: Sequence[int]) -> Traced:
        tensor = self._shapes.input(str(len(self.rows)), tuple(map(int, axes)))
        made = self._append("input", {}, (), None, tensor, axes)
        made.row.name, made.row.is_kept = name, True
        return made

    def add(
        self,
        kind: str,
        *inputs: Traced,
        part: str = "",
        like: Recorded | None = None,
        likely: Sequence[int] | None = None,
        **keys: Any,
    ) -> Traced:
        """`likely` is the shape to go on with if the layer is broken; by default, its input's."""
        keys = {key: _plain(value) for key, value in keys.items() if value is not None}
        rows = tuple(each.row for each in inputs)
        tensors = [row.tensor for row in rows]
        tensor = self._shapes.add(
            kind, str(len(self.rows)), *tensors, like=like.tensor if like else None, **keys
        )
        made = self._append(kind, keys, rows, like, tensor, likely or rows[0].axes)
        if made.axes == (1,) and not any(each.axes for each in inputs):
            made.axes = ()
        return made

    def axes(self, x: Traced) -> Sequence[int]:
        return x.shape[1:]

    def refusal(self, detail: str) -> Unsupported:
        return Unsupported(f"an operation {detail}")

    def unchanged(self, x: Traced) -> Traced:
        return x.same()

    def reshaped(self, x: Traced, sizes: Sequence[int]) -> Traced:
        view: Traced = TRANSLATIONS["view"](self, x, BATCH, *sizes)
        return view

    def sliced(self, x: Traced, axis: int, cut: slice, part: str = "") -> Traced:
        if cut.step is not None and cut.step < 1:
            raise ValueError("step must be greater than zero")
        # All the channels, or as many cells as the code measured, are the whole on any input.
        size = x.axes[axis - 1]
        if cut.indices(size) == (0, size, 1) and (axis == 1 or isinstance(cut.stop, Size)):
            return x.same()
        return super().sliced(x, axis, cut)

    def _append(
        self,
        kind: str,
        keys: dict[str, Any],
        inputs: tuple[Recorded, ...],
        like: Recorded | None,
        tensor: Tensor,
        likely: Sequence[int],
    ) -> Traced:
        is_broken = tensor.shape is None
        axes = tensor.shape.axes if tensor.shape else tuple(max(int(n), 1) for n in likely)
        tensor = tensor._replace(shape=Shape(axes, channels_first=True))
        call = self.calls[-1]
        row = Recorded(kind, keys, inputs, like, tensor, axes, is_broken, call, self.places.here())
        self.is_broken |= is_broken
        self.rows.append(row)
        call.rows.append(row)
        for outer in self.calls[:-1]:
            outer.has_inner_rows = True
        return Traced.of(row)

    def sound_layer(self, row: Recorded) -> Layer | None:
        """The row's descriptor, unless it is broken or one of its claims is untrue."""
        try:
            layer = self._shapes.layer(row.tensor.name)
            if not (row.is_broken or any(layer.mismatches(Shape(row.inputs[0].axes, True)))):
                return layer
        except (ShapeError, SpecError):
            pass
        self.is_broken = True
        return None

    def within(self, name: str) -> str:
        """`name` inside the module that is running."""
        return f"{self.calls[-1].path}.{name}".lstrip(".")

    def write(
        self, builder: Builder, outputs: Sequence[Recorded], input_span: Span | None
    ) -> list[str]:
        """Every row that leads to an output, to weights or to an error. Returns the outputs' names."""
        needed = {*outputs, *(row for row in self.rows if row.is_kept or row.is_broken)}
        for row in reversed(self.rows):
            if row in needed:
                needed.update(row.inputs, filter(None, [row.like]))
        written: dict[Recorded | None, Tensor] = {}
        for row in filter(needed.__contains__, self.rows):
            name, place = _named(row, needed)
            span = self.places.span(place)
            if row.kind == "input":
                made = builder.input(name, row.axes, span or input_span)
            else:
                made = builder.add(
                    row.kind,
                    name,
                    *(written[each] for each in row.inputs),
                    span=span,
                    like=written.get(row.like),
                    **row.keys,
                )
                builder.share(made.name, [row.shares or row])
            written[row] = Tensor(made.name, None)  # the shapes are known, so none is worked out
        return [written[row].name for row in outputs]


def _named(row: Recorded, needed: set[Recorded]) -> tuple[str, Place | None]:
    """A row that stands for a whole module has its name, and the line that constructed it."""
    call = row.call
    is_alone = not call.has_inner_rows and all(
        other is row or other not in needed for other in call.rows
    )
    whole = call.path if is_alone else ""
    name = row.name or whole or f"{call.path}.{row.kind}".lstrip(".")
    if (is_alone and row.kind != "input" and is_stock(call.module)) or row.name == call.path:
        return name, made_at(call.module) or row.place
    return name, row.place


def _plain(value: Any) -> Any:
    """A key's value as a spec would hold it."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, int) and not isinstance(value, bool) else value
