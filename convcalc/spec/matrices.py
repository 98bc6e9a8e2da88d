"""Values and weights typed one matrix per channel, as `run` prints them, in a channels-last spec."""

from math import prod

from convcalc.layers import Conv, Input, Layer
from convcalc.layers.values import Numbers
from convcalc.spec.network import Context


def in_the_specs_layout(layer: Layer, context: Context) -> Layer:
    """Filters that fit both ways, as 3×3×3 does, are read as the input's values were."""
    if isinstance(layer, Input) and layer.values:
        needed = (1, *layer.shape)
        if is_per_channel(layer.values, needed):
            return layer.but(values=_moved(layer.values, needed)._replace(shape=layer.shape))
    elif isinstance(layer, Conv) and layer.weights:
        kernel = (
            layer.kernel * (layer.dims or context.dims) if len(layer.kernel) == 1 else layer.kernel
        )
        needed = (layer.filters, *kernel, len(layer.weights.flat) // (layer.filters * prod(kernel)))
        if is_per_channel(layer.weights, needed, if_unsure=context.per_channel):
            return layer.but(weights=_moved(layer.weights, needed))
    return layer


def is_per_channel(given: Numbers, needed: tuple[int, ...], *, if_unsure: bool = False) -> bool:
    """`needed` is a count of blocks, the spatial axes and the channels."""
    blocks, *spatial, channels = needed
    return given.fits((blocks, channels, *spatial)) and (if_unsure or not given.fits(needed))


def _moved(given: Numbers, needed: tuple[int, ...]) -> Numbers:
    blocks, *spatial, channels = needed
    cells = prod(spatial)
    flat = (
        given.flat[(block * channels + channel) * cells + cell]
        for block in range(blocks)
        for cell in range(cells)
        for channel in range(channels)
    )
    return Numbers(needed, tuple(flat))
