"""A network as a function of its first input's size."""

from collections.abc import Iterable

from convcalc.diagnostics import UsageError
from convcalc.layers import Shape
from convcalc.solver.trials import Trials
from convcalc.spec.network import Network

_SPATIAL = {"width": -1, "length": -1, "height": -2, "depth": -3}
AXES = ("", "channels", *_SPATIAL)
"""What may follow `input.`; nothing means all spatial axes."""


class InputVariants:
    def __init__(self, trials: Trials, axis: str) -> None:
        self.trials = trials
        self.shape = shape = trials.shapes[0] or Shape((1,))
        spatial = shape.spatial_axes
        if -_SPATIAL.get(axis, 0) > len(spatial):
            raise UsageError(f"the input {shape} has no {axis}; solve for `input`")
        if axis == "channels" or not spatial:
            self.chosen = [shape.channel_axis]
        else:
            self.chosen = [spatial[_SPATIAL[axis]]] if axis else spatial

    def _axes(self, size: int) -> list[int]:
        return [size if at in self.chosen else old for at, old in enumerate(self.shape.axes)]

    def resized(self, size: int) -> Network | None:
        return self.trials.with_input(0, self._axes(size)) if size else None

    def read_again(self, size: int) -> Network | None:
        network = self.trials.rebuilt({"input": self._axes(size)}) if size else None
        return None if network is None or network.document.unfinished else network

    def depends_on_size(self, sizes: Iterable[int]) -> bool:
        """Whether a model's code gives other layers at these sizes, or at a few more."""
        if not self.trials.network.document.reread:
            return False
        present, known = self.shape.axes[self.chosen[0]], _layers(self.trials.network)
        probes = {*sizes, 2 * present, present + 1}
        return any(
            _layers(self.trials.rebuilt({"input": self._axes(size)})) != known for size in probes
        )


def _layers(network: Network | None) -> list[object]:
    return [(node.layer, node.needs) for node in network.nodes[1:]] if network else []
