"""The rows that a model's operations become, and their names and places in the end."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from convcalc.diagnostics import Source, Span, SpecError
from convcalc.importers.draft import Draft, Tensor
from convcalc.importers.pytorch.loading import is_stock, made_at
from convcalc.importers.pytorch.values import Call, Row, Traced
from convcalc.importers.pytorch.weights import Weights
from convcalc.importers.scripts.places import Place, Places
from convcalc.layers import Layer, Shape, ShapeError


def new_draft(source: Source) -> Draft:
    return Draft(source, source.name.rpartition(":")[2], "pytorch", channels_first=True)


class Graph:
    def __init__(self, model: nn.Module, source: Source, places: Places) -> None:
        self.places = places
        self.weights = Weights(model)
        self.rows: list[Row] = []
        self.calls = [Call("", model)]
        """The modules that are running, outermost first."""
        self.is_broken = False
        """Whether the engine will have an error to report."""
        # Names depend on what is left in the end, so shapes are worked out in a draft of their own.
        self._shapes = new_draft(source)

    def input(self, name: str, axes: Sequence[int]) -> Traced:
        tensor = self._shapes.input(str(len(self.rows)), tuple(map(int, axes)))
        made = self._append("input", {}, (), None, tensor, axes)
        made.row.name, made.row.is_kept = name, True
        return made

    def add(
        self,
        kind: str,
        *inputs: Traced,
        like: Row | None = None,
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

    def _append(
        self,
        kind: str,
        keys: dict[str, Any],
        inputs: tuple[Row, ...],
        like: Row | None,
        tensor: Tensor,
        likely: Sequence[int],
    ) -> Traced:
        is_broken = tensor.shape is None
        axes = tensor.shape.axes if tensor.shape else tuple(max(int(n), 1) for n in likely)
        tensor = tensor._replace(shape=Shape(axes, channels_first=True))
        call = self.calls[-1]
        row = Row(kind, keys, inputs, like, tensor, axes, is_broken, call, self.places.here())
        self.is_broken |= is_broken
        self.rows.append(row)
        call.rows.append(row)
        for outer in self.calls[:-1]:
            outer.has_inner_rows = True
        return Traced.of(row)

    def sound_layer(self, row: Row) -> Layer | None:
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

    def write(self, draft: Draft, outputs: Sequence[Row], input_span: Span | None) -> list[str]:
        """Every row that leads to an output, to weights or to an error. Returns the outputs' names."""
        needed = {*outputs, *(row for row in self.rows if row.is_kept or row.is_broken)}
        for row in reversed(self.rows):
            if row in needed:
                needed.update(row.inputs, filter(None, [row.like]))
        written: dict[Row | None, Tensor] = {}
        for row in filter(needed.__contains__, self.rows):
            name, place = _named(row, needed)
            span = self.places.span(place)
            if row.kind == "input":
                made = draft.input(name, row.axes, span or input_span)
            else:
                made = draft.add(
                    row.kind,
                    name,
                    *(written[each] for each in row.inputs),
                    span=span,
                    like=written.get(row.like),
                    shares=row.shares and written[row.shares].name,
                    **row.keys,
                )
            written[row] = Tensor(made.name, None)  # the shapes are known, so none is worked out
        return [written[row].name for row in outputs]


def _named(row: Row, needed: set[Row]) -> tuple[str, Place | None]:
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
