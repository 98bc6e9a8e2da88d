"""Keras's normalisation layers."""

from collections.abc import Callable

from convcalc.importers.builder import Tensor
from convcalc.importers.keras.site import Settings, Site
from convcalc.layers.values import numbers


def _affine(site: Site) -> Settings:
    switches = {"scale": site.get("scale"), "bias": site.get("center")}
    return {"eps": site.get("epsilon"), **{k: v for k, v in switches.items() if v is not True}}


def _batch(site: Site, x: Tensor) -> Tensor:
    return site.add(
        "batchnorm",
        x,
        axis=site.axis(x, site.get("axis", default=-1)),
        momentum=site.get("momentum"),
        renorm=site.get("renorm") or None,
        **_affine(site),
    )


def _layer(site: Site, x: Tensor) -> Tensor:
    keys: Settings = _affine(site) | (
        {"scale": None, "bias": False} if site.get("rms_scaling") else {}
    )
    return site.add("layernorm", x, axis=site.axis(x, site.get("axis", default=-1)), **keys)


def _group(site: Site, x: Tensor) -> Tensor:
    def add(x: Tensor) -> Tensor:
        if (groups := site.get("groups")) != -1:
            return site.add("groupnorm", x, groups=groups, **_affine(site))
        if len(site.axes(x)) == 1:
            return site.add("groupnorm", x, groups=site.axes(x)[0], **_affine(site))
        return site.add("instancenorm", x, **_affine(site))

    axis = site.get("axis", default=-1)
    if site.axis(x, axis) is None:
        return add(x)
    last = len(site.axes(x)) - 1
    if (position := site.position(axis, last + 1)) not in (0, last):
        raise site.unsupported("along an axis that is neither the first nor the last")
    if not last:
        return add(x)
    return site.in_layout(x, last, add, "channels_last" if position else "channels_first")


def _stored(site: Site, x: Tensor) -> Tensor:
    axis = site.axis(x, site.get("axis", default=[]) if "axis" in site.settings else -1)
    mean, variance = site.get("mean"), site.get("variance")
    if not site.get("invert"):
        return site.add("normalize", x, axis=axis, mean=mean, variance=variance)
    if axis or mean is None:
        raise site.unsupported("with `invert`, unless it is given a mean for each channel")
    try:
        deviations = [abs(each) ** 0.5 for each in numbers(variance).flat]
    except ValueError as error:
        raise site.malformed(f"has a `variance` that {error}") from None
    return site.add("rescale", x, factor=deviations, offset=mean)


def unit_length(site: Site, x: Tensor) -> Tensor:
    axis = site.axis(x, site.get("axis", default=-1))
    floor = {"type": "clip", "min": 1e-6 if site.builder.is_keras2 else 1e-12}
    length = site.add(
        "reduce", x, part="length", axis=axis, mode="l2", keepdims=True, activation=floor
    )
    return site.add("divide", x, length)


def _root_mean_square(site: Site, x: Tensor) -> Tensor:
    given = site.integers(site.get("axis", default=-1), "axis")
    axes = [site.position(axis, len(site.axes(x))) + 1 for axis in given]
    divided = site.by_root_mean_square(x, axes, site.get("epsilon", default=1e-6))
    return site.add("scale", divided, axis=site.axis(x, given))


LAYERS: dict[str, Callable[[Site, Tensor], Tensor]] = {
    "BatchNormalization": _batch,
    "SyncBatchNormalization": _batch,
    "LayerNormalization": _layer,
    "GroupNormalization": _group,
    "Normalization": _stored,
    "UnitNormalization": unit_length,
    "RMSNormalization": _root_mean_square,
}
