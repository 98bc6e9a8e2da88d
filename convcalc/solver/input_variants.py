"""An input's shape with some of its axes set to one size."""

from convcalc.diagnostics import UsageError
from convcalc.layers import Shape

_SPATIAL = {"width": -1, "length": -1, "height": -2, "depth": -3}


def input_axis(key: str) -> str | None:
    """What follows `input.` in a key, which is nothing for all spatial axes. None for other keys."""
    owner, _, axis = key.lower().partition(".")
    return axis if owner == "input" and axis in ("", "channels", *_SPATIAL) else None


def chosen_axes(shape: Shape, axis: str) -> list[int]:
    spatial = shape.spatial_axes
    if -_SPATIAL.get(axis, 0) > len(spatial):
        raise UsageError(f"the input {shape} has no {axis}; `input` sets the axes that it has")
    if axis == "channels" or not spatial:
        return [shape.channel_axis]
    return [spatial[_SPATIAL[axis]]] if axis else list(spatial)


def resized(shape: Shape, axis: str, size: int) -> list[int]:
    chosen = chosen_axes(shape, axis)
    return [size if at in chosen else old for at, old in enumerate(shape.axes)]
