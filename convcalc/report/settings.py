"""A layer's settings in a few words, with the textbook's letters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from convcalc.layers import Layer, Mark
from convcalc.layers.values import Numbers
from convcalc.wording import by

_LETTERS = {
    "kernel": "f",
    "stride": "s",
    "padding": "p",
    "dilation": "d",
    "groups": "g",
    "output_padding": "op",
    "multiplier": "m",
}


class Description(NamedTuple):
    kind: str
    settings: list[tuple[str, str]]
    """Each as a key and its value; one that is a bare word has no key."""

    @property
    def words(self) -> list[str]:
        return [self.kind, *(f"{key}={value}" if key else value for key, value in self.settings)]

    def __str__(self) -> str:
        kind, *rest = self.words
        joint = " " if rest and self.settings[0][0] and " " not in kind else ", "
        return joint.join(filter(None, [kind, ", ".join(rest)]))


def _sizes(values: Sequence[Any]) -> str:
    def word(value: Any, brackets: str) -> str:
        if not isinstance(value, tuple):
            return _number(value)
        return str(value[0]) if value[0] == value[1] else brackets.format(f"{value[0]}{value[1]:+}")

    return (
        word(values[0], "{}")
        if len(set(values)) == 1
        else by(word(each, "({})") for each in values)
    )


def _number(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else "·" if value is None else str(value)


def _setting(key: str, value: object) -> tuple[str, str]:
    if isinstance(value, bool):
        return "", key.removesuffix("_mode") if value else f"no {key}"
    if isinstance(value, str):
        return "", value
    if key in ("shape", "normalized_shape") and isinstance(value, tuple):
        return key, by(-1 if size is None else size for size in value)
    if key in ("axis", "axes", "shared_axes", "channels") and isinstance(value, tuple):
        parts = ["" if each is None else str(each) for each in value]
        return key, (":" if key == "channels" else ",").join(parts) or "none"
    return _LETTERS.get(key, key), _sizes(value) if isinstance(value, tuple) else _number(value)


def describe(layer: Layer, *, in_full: bool = False) -> Description:
    """The kernel and stride always; anything else where it is not the usual.

    `in_full` adds what a reader would otherwise see in the figures, such as the filters.
    """
    if layer.per_frame:
        kind, settings = describe(layer.whole, in_full=in_full)
        return Description(kind, [*settings, ("", "per frame")])
    always = layer.marked(Mark.ALWAYS_SHOWN) | (
        layer.model_fields_set & {"scale"} & layer.marked(Mark.PER_AXIS)
    )
    unsaid, fields = layer.marked(Mark.HIDDEN) | layer.internal, type(layer).model_fields
    if in_full:
        unsaid -= layer.marked(Mark.EVIDENT)
    settings = [
        _setting(fields[key].alias or key, value)
        for key, value in layer.__dict__.items()
        if key not in unsaid
        and not isinstance(value, Numbers)
        and (key in always or (value != fields[key].default and value != "valid"))
        and (key != "padding" or value != ((0, 0),) * len(value))
        and (key != "dilation" or max(value) > 1)
    ]
    if layer.activation:
        settings.append(("", layer.activation.type))
    settings += [("", layer.dtype)] if layer.dtype else []
    return Description(layer.type, settings + [("", "frozen")] * (not layer.trainable))
