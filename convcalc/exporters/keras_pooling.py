"""Keras's layers that pool, pad, crop and resize."""

from functools import cached_property
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.exporters.code import Code, Value, call, literal
from convcalc.exporters.keras_layers import KerasLayers
from convcalc.exporters.steps import (
    Sides,
    Step,
    compact,
    cuts_and_margins,
    overhangs,
)

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softplus", "softmax", "abs", "exp")
_INTERPOLATIONS = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def _pairs(sides: Sides) -> Any:
    """As ZeroPadding and Cropping take them; in one dimension, a pair is before and after."""
    if len(sides) == 1 or len({side for pair in sides for side in pair}) == 1:
        return compact(sides[0])
    return tuple(sides)


def cropping(sides: Sides, suffix: str) -> Step:
    return Step(suffix, call(f"layers.Cropping{len(sides)}D", Value(_pairs(sides), "cropping")))


def padded_by_hand(sides: Sides, suffix: str, **settings: Code) -> Step:
    widths = Value(((0, 0), *sides, (0, 0)), "padding")
    return Step(suffix, function=lambda x: call("keras.ops.pad", x, widths, **settings))


class KerasPooling(KerasLayers):
    def padding(self, sides: Sides, suffix: str, row: Row | None = None) -> Step:
        cells = Value(_pairs(sides), "padding", row and (row.position, "padding"))
        return Step(suffix, call(f"layers.ZeroPadding{len(sides)}D", cells))

    def padded(self, row: Row, sides: Sides, mode: str, suffix: str) -> Step:
        if mode == "zeros":
            return self.padding(sides, suffix, row)
        return padded_by_hand(sides, suffix, mode=literal(_PAD_MODES[mode]))

    @cached_property
    def never_negative(self) -> list[bool]:
        """For each row, whether it is; zeros are then as good as any padding for a maximum."""
        known: list[bool] = []
        for row in self.rows:
            last = row.layer.activation or row.layer
            passes_on = isinstance(last, layers.Pool | layers.Dropout | layers.Concat)
            known.append(
                all(known[at] for at in row.node.inputs)
                if passes_on
                else last.type in _NEVER_NEGATIVE
            )
        return known

    def pool(self, row: Row, layer: layers.Pool) -> list[Step]:
        shape = row.arriving[0]
        windows = layer.windows(shape)
        sides = overhangs(row, windows)
        kind = "Max" if isinstance(layer, layers.MaxPool) else "Average"
        name = f"layers.{kind}Pooling{len(windows)}D"
        kernel = compact([w.kernel for w in windows])
        settings = (
            self.key(row, "kernel", kernel),
            self.option("strides", row, "stride", compact([w.stride for w in windows]), kernel),
        )
        step = Step(layer=call(name, *settings))
        if max(layer.dilation) > 1:
            self.helpers.add("dilated_max_pool")
            keys = [
                Value(tuple(getattr(w, key) for w in windows), key)
                for key in ("kernel", "stride", "dilation")
            ]
            step = Step(function=lambda x: call("dilated_max_pool", x, *keys))
        if not any(map(any, sides)):
            return [step]
        same = layer.model_copy(update={"padding": "same", "ceil_mode": False})
        counts_padding = isinstance(layer, layers.AvgPool) and layer.counts_padding
        if (
            step.layer
            and [(w.before, w.after) for w in same.windows(shape)] == sides
            and same.output_spatial(shape) == list(row.output.spatial)
            and (layer.padding == "same" or layer.ceil_mode or max(layer.stride) == 1)
            and not (counts_padding and any(w.before or w.after for w in windows))
        ):
            return [Step(layer=call(name, *settings, padding='"same"'))]
        if isinstance(layer, layers.AvgPool):
            return self.average_by_hand(row, layer, step)
        if self.never_negative[row.node.inputs[0]]:
            return [self.padding(sides, "pad"), step]
        return [padded_by_hand(sides, "pad", constant_values='float("-inf")'), step]

    def global_pool(self, row: Row, layer: layers.GlobalPool) -> list[Step]:
        kind = "Average" if layer.type == "global_avgpool" else "Max"
        keepdims = self.option("keepdims", row, "keepdims", layer.keepdims, False)
        return [
            Step(layer=call(f"layers.Global{kind}Pooling{len(row.arriving[0].spatial)}D", keepdims))
        ]

    def adaptive_pool(self, row: Row, layer: layers.AdaptivePool) -> list[Step]:
        kind, sizes = "Average" if layer.type == "adaptive_avgpool" else "Max", row.output.spatial
        size = self.key(row, "size", compact(sizes))
        return [Step(layer=call(f"layers.Adaptive{kind}Pooling{len(sizes)}D", size))]

    def pad(self, row: Row, layer: layers.Pad) -> list[Step]:
        cuts, sides = cuts_and_margins(layer.sides(row.arriving[0]))
        if layer.mode == "zeros" and layer.value:
            step = padded_by_hand(sides, "", constant_values=self.key(row, "value", layer.value))
        else:
            step = self.padded(row, sides, layer.mode, "")
        if not any(map(any, cuts)):
            return [step]
        return [cropping(cuts, "crop"), step] if any(map(any, sides)) else [cropping(cuts, "")]

    def crop(self, row: Row, layer: layers.Crop) -> list[Step]:
        return [cropping(layer.sides(*row.arriving), "")]

    def upsample(self, row: Row, layer: layers.Upsample) -> list[Step]:
        old, new = row.arriving[0].spatial, row.output.spatial
        word = _INTERPOLATIONS[layer.mode]

        def resize(height: int, width: int, suffix: str = "") -> Step:
            sizes = Value(height, "height"), Value(width, "width")
            mode = self.option("interpolation", row, "mode", word, "bilinear")
            return Step(suffix, call("layers.Resizing", *sizes, mode))

        is_whole = not any(after % before for before, after in zip(old, new, strict=True))
        if is_whole and (len(new) == 2 or layer.mode == "nearest"):
            factors = compact([after // before for before, after in zip(old, new, strict=True)])
            mode = self.option("interpolation", row, "mode", word, "nearest")
            steps = [
                Step(
                    layer=call(
                        f"layers.UpSampling{len(new)}D", self.key(row, "scale", factors), mode
                    )
                )
            ]
        else:
            steps = [resize(*new)] if len(new) == 2 else self.resized_by_axis(row, resize)
        is_exact = {"nearest": is_whole, "cubic": False}.get(
            layer.mode,
            not layer.align_corners and (is_whole or "scale" not in layer.model_fields_set),
        )
        note = (
            ""
            if is_exact
            else "Keras samples between the cells in its own way: values differ a little."
        )
        return [steps[0]._replace(note=note), *steps[1:]]
