"""From a model's configuration and `--input` to a Document."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from convcalc.diagnostics import Diagnostic, Source
from convcalc.importers.keras.config import Config, Saved, SavedCall, Weight
from convcalc.importers.keras.graph import Nesting, run_call
from convcalc.importers.keras.inputs import add_inputs
from convcalc.importers.keras.layers import dtype_of
from convcalc.importers.keras.site import KerasBuilder, Unread, tensors_in
from convcalc.spec.document import Document

Translate = Callable[[Any, Mapping[str, Any]], Document]
"""Takes the input, and what `--set` gave."""


def with_stated(translated: Translate, input: Any, settings: Mapping[str, Any] = {}) -> Document:
    """A table that stops at a shape which nothing tells goes on once `--set` has told it."""
    input = settings.get("input", input)
    settings = {key: value for key, value in settings.items() if key != "input"}
    document = translated(input, settings)
    stop = document.unfinished or next(iter(document.notes), None)
    if not settings and not (stop and stop.fixes):
        return document
    return replace(
        document.with_settings(settings),
        reread=partial(with_stated, translated, settings=settings),
        in_code=lambda more: with_stated(translated, input, {**settings, **more}),
    )


def translate(config: Config, source: Source, input: Any, stated: Mapping[str, Any]) -> Document:
    model = config.model
    builder = new_builder(model, source)
    builder.is_keras2, builder.stated = config.is_keras2, stated
    builder.take_dtype(
        {dtype_of(each.config) for each in model.walk() if "use_bias" in each.config}
    )
    call = SavedCall([add_inputs(builder, model, input)], {})
    unfinished = None
    try:
        top = Nesting(trainable=bool(model.config.get("trainable", True)))
        builder.end_with([x.name for x in tensors_in(run_call(builder, model, call, top))])
        if unused := config.unused and config.unused(builder.done):
            _count_as_unused(builder, unused)
    except Unread as stop:
        if stop.why.code != "unknown-shape":
            unfinished = stop.why
        elif not _count_the_rest(builder, model, stop.why):
            unfinished = replace(stop.why, code="unsupported-operation")
    twins = {tuple(filter(builder.layers.__contains__, rows)) for rows in builder.twins.values()}
    return replace(
        builder.document(),
        unfinished=unfinished,
        stated_by=config.stated_by,
        twins=tuple(sorted(rows for rows in twins if len(set(rows)) > 1)),
        follows_sizes=any(each.trace for each in model.walk()),
    )


def new_builder(model: Saved, source: Source) -> KerasBuilder:
    """With the layout of most convolutions and pools; other layers only repeat Keras's default."""
    votes = Counter(
        layer.config.get("data_format") == "channels_first"
        for layer in (*model.walk(), *model.parts)
        if layer.kind[-2:] in ("1D", "2D", "3D") or layer.kind.endswith("DTranspose")
        if layer.config.get("data_format")
    )
    return KerasBuilder(source, model.name, channels_first=votes[True] > votes[False])


def _count_as_unused(builder: KerasBuilder, weights: list[Weight]) -> None:
    builder.header["unused_params"] = sum(each.size for each in weights)
    builder.header["unused_frozen_params"] = sum(e.size for e in weights if not e.is_trained)


def _count_the_rest(builder: KerasBuilder, model: Saved, why: Diagnostic) -> bool:
    """Adds the weights of the layers that were not reached to the total, if they are known."""
    layers = [each for each in model.walk() if each.layers is None and each.kind != "InputLayer"]
    counted = {each.shared_id for each in builder.done}
    rest: list[Weight] = []
    for layer in layers:
        if layer in builder.done or (layer.shared_id is not None and layer.shared_id in counted):
            continue
        if layer.weights is None and layer.kind != "Lambda" and ".ops" not in (layer.module or ""):
            return False
        counted.add(layer.shared_id)
        is_trained = layer.config.get("trainable", True) and model.config.get("trainable", True)
        rest += (e if is_trained else e._replace(is_trained=False) for e in layer.weights or ())
    read = {name for keys in builder.layers.values() for name in keys.get("from", ())}
    builder.end_with([name for name in builder.layers if name not in read])
    builder.header["incomplete"] = True
    _count_as_unused(builder, rest)
    builder.notes.append(why)
    return True
