"""Reading `--set KEY=VALUE`, and telling the spec's own keys from a layer's."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from convcalc.core.layers.values import normalized
from convcalc.core.spec.document import Fields, Items, Text
from convcalc.diagnostics import Source, Span, SpecError, UsageError

Pairs = list[tuple[str, Any]]

# A layer's name may hold `=`, so its setting is cut after the last `.KEY` that one follows.
_OF_A_LAYER = re.compile(r"(?!description=|layers=)(.*\.[A-Za-z_][\w-]*+\s*+)=", re.DOTALL)


def typed_value(word: Text) -> Any:
    """Return the YAML value in a word. An error in any part of it points at the whole word."""
    from convcalc.core.spec.yaml_reader import YamlReader

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return Fields.at({moved(key): moved(item) for key, item in value.items()}, word.span)
        if isinstance(value, list):
            return Items.at(map(moved, value), word.span)
        return value and type(value).at(value, word.span)

    try:
        return moved(YamlReader(Source.typed("", word)).read())
    except SpecError as error:
        raise SpecError(*(replace(found, span=word.span) for found in error.diagnostics)) from None


def read_setting(setting: str) -> tuple[str, Any]:
    key, word = split_setting(setting, "--set")
    return key, typed_value(word)


def split_setting(setting: str, option: str) -> tuple[Text, Text]:
    """Return the key of KEY=VALUE, and the value as it was typed."""
    of_layer = _OF_A_LAYER.match(setting)
    key = of_layer[1] if of_layer else setting.partition("=")[0]
    value = setting[len(key) + 1 :]
    if not (key.strip() and value.strip()):
        raise UsageError(f"{option} takes KEY=VALUE, such as conv2.padding=1, not {setting!r}")
    source = Source.typed(option, setting)
    word = Text.at(value, Span(source, 1, len(key) + 2, len(value)))
    return Text.at(key.strip(), Span(source, 1, 1, len(key))), word


def split_key(key: str) -> tuple[str, str]:
    """Split LAYER.KEY. The layer's name is empty for a top-level key."""
    parts = key.split(".")
    nested = len(parts) > 1 and normalized(parts[-2]) == "expect"
    if len(parts) == 2 and normalized(parts[0]) in ("budget", "args"):
        nested = True
    cut = len(parts) - 1 - nested
    return ".".join(parts[:cut]), Text.at(".".join(parts[cut:]), getattr(key, "span", None))


def changes_a_layer(key: str) -> bool:
    """Return whether a setting is one that a model's code would hold, unlike a claim or budget."""
    layer, own = split_key(key)
    return bool(layer) and not own.startswith("expect")


def by_layer(
    settings: Iterable[tuple[str, Any]], repeated_calls: Sequence[Sequence[str]] = ()
) -> dict[str, Pairs]:
    """Group the settings by layer. One for a module is given to all of its calls."""
    grouped: dict[str, Pairs] = {}
    for full_key, value in settings:
        name, key = split_key(full_key)
        for each in calls_of_module(name, repeated_calls) if changes_a_layer(full_key) else [name]:
            grouped.setdefault(each, []).append((key, value))
    return grouped


def calls_of_module(name: str, repeated_calls: Sequence[Sequence[str]]) -> Sequence[str]:
    exact = (group for group in repeated_calls if name in group)
    any_case = (group for group in repeated_calls if name.lower() in map(str.lower, group))
    return next(chain(exact, any_case), [name])


def read_option(value: str, option: str) -> Any:
    """Return the value of an option such as `--input`, with a place that an error can show."""
    if not value.strip():
        raise UsageError(f"{option} needs a value")
    return typed_value(Text.at(value, Span(Source.typed(option, value), 1, 1, len(value))))


def read_argument(argument: str) -> tuple[str, Any]:
    name, equals, text = argument.partition("=")
    if not (equals and name.isidentifier()):
        raise UsageError(f"--arg takes NAME=VALUE, such as num_classes=10, not {argument!r}")
    return name, python_value(text)


def python_value(text: str) -> Any:
    """Return the Python literal that `--arg` gives, or else the text itself."""
    from ast import literal_eval

    try:
        return literal_eval({"true": "True", "false": "False", "null": "None"}.get(text, text))
    except (ValueError, SyntaxError):
        return str(text)
