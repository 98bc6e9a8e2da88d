"""`x[...]` on a model's tensor, as slices and a reshape."""

from collections.abc import Collection
from typing import Any

from convcalc.importers.draft import Tensor
from convcalc.importers.keras.site import Site

_ALL = {"start": None, "stop": None, "step": None}
# Going backwards takes a row per cell, which suits RGB to BGR and little else.
_MOST_REVERSED = 8


def index(site: Site, x: Any, key: Any) -> Any:
    if isinstance(x, list) and type(key) is int and -len(x) <= key < len(x):
        return x[key]  # a size out of tf.shape
    if not isinstance(x, Tensor):
        raise site.unsupported("of anything but a tensor")
    axes = site.axes(x)
    shape: list[int] = []
    cuts: list[tuple[int, range, Any]] = []
    at = 0
    for item in _written_out(site, key, len(axes)):
        if item is None:
            shape.append(1)
            continue
        cells = _cells(site, item, axes[at])
        if item != _ALL:
            cuts.append((at + 1, cells, item))
        if isinstance(item, dict):
            shape.append(len(cells))
        at += 1
    reshapes = len(shape) != len(axes) or any(type(item) is int for *_, item in cuts)
    for axis, cells, item in cuts:
        is_last = axis == cuts[-1][0] and not reshapes
        x = _cut(site if is_last else site.part(f"axis{axis}"), x, axis, cells, item)
    if reshapes:
        return _reshaped(site, x, shape)
    return x if cuts else site.add("identity", x)


def _written_out(site: Site, key: Any, rank: int) -> list[Any]:
    """An item for each axis of a sample, and None for each new axis."""
    items = list(key) if isinstance(key, list) else [key]
    if ... not in items:
        items.append(...)
    missing = rank + 1 - sum(item is not None and item is not ... for item in items)
    if missing < 0:
        raise site.malformed(f"has more indices than its input's {rank + 1} axes")
    at = items.index(...)
    items[at : at + 1] = [_ALL] * missing
    if ... in items or items[0] != _ALL:
        raise site.unsupported("along the batch axis")
    return items[1:]


def _cells(site: Site, item: Any, size: int) -> range:
    if type(item) is int:
        cells = range(size)[item : item + 1 or None]
    elif (
        isinstance(item, dict)
        and item.keys() == _ALL.keys()
        and all(bound is None or type(bound) is int for bound in item.values())
        and item["step"] != 0
        and size < 2**31
    ):
        cells = range(size)[item["start"] : item["stop"] : item["step"]]
    else:
        raise site.unsupported("with an index that is not a number or a slice")
    if not cells:
        raise site.unsupported(f"that takes nothing from an axis of {size}")
    return cells


def _cut(site: Site, x: Tensor, axis: int, cells: range, item: Any) -> Tensor:
    along = site.axis(x, axis)
    if len(cells) == 1:
        return site.add("slice", x, channels=[cells[0], cells[0] + 1], axis=along)
    if cells.step > 0:
        # Bounds stay as they were written, so that they hold for an input of another size.
        size = site.axes(x)[axis - 1]
        bounds = [None if abs(item[end] or 0) > size else item[end] for end in ("start", "stop")]
        return site.add("slice", x, channels=bounds, axis=along, step=item["step"])
    if len(cells) > _MOST_REVERSED:
        raise site.unsupported(f"that reverses more than {_MOST_REVERSED} cells")
    parts = [site.add("slice", x, part=f"at{n}", channels=[n, n + 1], axis=along) for n in cells]
    return site.add("concat", *parts, axis=along)


def without_axes(site: Site, x: Tensor, positions: Collection[int]) -> Tensor:
    return _reshaped(site, x, [n for at, n in enumerate(site.axes(x)) if at not in positions])


def _reshaped(site: Site, x: Tensor, shape: list[int]) -> Tensor:
    if not shape:
        raise site.unsupported("that leaves a sample no axis")
    return site.add("reshape", x, shape=shape)
