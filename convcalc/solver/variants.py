"""What `solve` and `compare` vary: a source's settings, a layer's key, or an axis of the input."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from convcalc.core.layers import Shape
from convcalc.core.layers.values import normalized
from convcalc.core.spec.network import Network
from convcalc.diagnostics import SpecError, UsageError
from convcalc.rereading import ARGUMENT, rebuild
from convcalc.wording import listed

_SPATIAL = {"width": -1, "length": -1, "height": -2, "depth": -3}

Read = Callable[[dict[str, Any], dict[str, Any]], Network | None]
"""Reads a source with more settings and constructor arguments. It gives None if that is no spec."""


class Variants:
    """The networks that one source gives as some settings vary. It is read as seldom as may be."""

    def __init__(self, name: str, read: Read, *, is_code: bool) -> None:
        self.name, self._read, self.is_code = name, read, is_code
        self.start: Network | None = None
        """The network as it was given or, if that failed, its first variant."""
        self.failure: SpecError | UsageError | None = None
        try:
            self.start = read({}, {})
        except (SpecError, UsageError) as error:  # it may lack just what is varied
            self.failure = error

    @property
    def network(self) -> Network:
        if self.start is None:
            raise self.failure or UsageError(f"{self.name} is not a spec")
        return self.start

    def argument_key(self, key: str) -> str | None:
        """Return `key` as `args.NAME`, if it can be an argument of the model's constructor."""
        name = key.removeprefix(ARGUMENT)
        is_argument = self.is_code and name.isidentifier() and key not in ("input", "dtype")
        return ARGUMENT + name if is_argument else None

    def with_settings(self, settings: Mapping[str, Any]) -> Network:
        """Return one variant. Every call must give the same keys, as the first may be kept."""
        if self.start and settings:
            return rebuild(self.start, settings)
        if settings and self.name != "-":  # a pipe can be read only once
            keys = [key for key in settings if self.is_code and key.startswith(ARGUMENT)]
            args = {key.removeprefix(ARGUMENT): settings[key] for key in keys}
            rest = {key: value for key, value in settings.items() if key not in keys}
            self.start = self._read(rest, args)
        return self.network


def layer_keys(network: Network, key: str) -> list[str]:
    """Return each LAYER.KEY that a bare key may mean. A layer that alone writes it out wins."""
    repeated = network.document.model_facts.repeated_calls
    later_calls = {name for group in repeated for name in group[1:]}
    takers = {
        placed.name: name
        for placed in network.placed.values()
        if (name := placed.keys.spellings.get(normalized(key)))
        and placed.rows.start
        and not placed.uses
        and placed.name not in later_calls
    }
    typed = [layer for layer, name in takers.items() if name in network.placed[layer].keys.values]
    return [f"{layer}.{takers[layer]}" for layer in (typed if len(typed) == 1 else takers)]


def full_key(network: Network, key: str) -> str | None:
    """Resolve a bare key to the spec's argument or the one layer that has it, or else to None."""
    if "." in key or normalized(key) in map(normalized, network.header.args or {}):
        return key
    choices = layer_keys(network, key)
    if len(choices) > 1:
        examples = listed(choices, "or", most=6)
        raise UsageError(f"several layers have `{key}`: say which, as in {examples}")
    return choices[0] if choices else None


def input_axis(key: str) -> str | None:
    """Return "width" for `input.width`, "" for `input`, and None for any other key."""
    owner, _, axis = key.lower().partition(".")
    return axis if owner == "input" and axis in ("", "channels", *_SPATIAL) else None


class InputShape(NamedTuple):
    """An input's shape, with the frames of a video kept apart from the image that is resized."""

    frames: tuple[int, ...]
    frame: Shape

    @classmethod
    def of(cls, network: Network, position: int, shape: Shape) -> "InputShape":
        readers = (network.nodes[at].layer for at in network.readers[position])
        count = min(max((layer.per_frame for layer in readers), default=0), len(shape.axes) - 1)
        return cls(shape.axes[:count], shape.with_axes(shape.axes[count:]))

    @property
    def axes(self) -> list[int]:
        return [*self.frames, *self.frame.axes]

    def with_spatial(self, spatial: Sequence[int], channels: int | None = None) -> "InputShape":
        return self._replace(frame=self.frame.with_spatial(spatial, channels))

    def positions(self, axis: str) -> list[int]:
        """Return the axes of a frame that `input.AXIS` stands for."""
        spatial = self.frame.spatial_axes
        if -_SPATIAL.get(axis, 0) > len(spatial):
            raise UsageError(f"the input {self.frame} has no {axis}; `input` sets the axes it has")
        if axis == "channels" or not spatial:
            return [self.frame.channel_axis]
        return [spatial[_SPATIAL[axis]]] if axis else list(spatial)

    def resized(self, axis: str, size: int) -> "InputShape":
        chosen = self.positions(axis)
        axes = [size if at in chosen else old for at, old in enumerate(self.frame.axes)]
        return self._replace(frame=self.frame.with_axes(axes))
