"""The walk through a model's calls, nested models included, that writes its spec."""

import re
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from graphlib import CycleError
from typing import Any

from convcalc.core.spec.document import Document, ModelFacts, span_of
from convcalc.core.spec.overrides import changes_a_layer
from convcalc.diagnostics import Diagnostic, Source, Span, SpecError, UsageError, refuse
from convcalc.importers.builder import Inexact, Tensor, Unread, running_order
from convcalc.importers.keras import rows, structure
from convcalc.importers.keras.layers import add_layer, varies_training
from convcalc.importers.keras.operators import add_operator
from convcalc.importers.keras.rows import KerasBuilder, LayerCall
from convcalc.importers.keras.structure import Arguments, LayerConfig, ModelConfig, Output
from convcalc.importers.options import OpenShape, fits, input_shapes, is_listed, is_named
from convcalc.wording import excerpt

_DIMS = re.compile(r"([123])D(Transpose)?$")
_REAL_MASKS = ("attention_mask", "use_causal_mask")


def _add_inputs(builder: KerasBuilder, model: LayerConfig, given: Any) -> Any:
    """Add the inputs' rows, and return their tensors nested as the model takes them."""
    batch_shapes = _batch_shapes(model, given, builder.whole)
    saved = {name: _sample_axes(builder, name, shape) for name, shape in batch_shapes.items()}
    shapes = input_shapes(builder, saved, given, _rank_taken(model))
    builder.has_own_input = all(fits(saved[name], axes) for name, axes in shapes.items())
    builder.is_resized = not builder.has_own_input
    spans = {layer.name: layer.span for layer in model.layers or ()}
    inputs = {}
    for name, axes in shapes.items():
        inputs[name] = builder.input(name, axes, span_of(given) or spans.get(name))
    if any(len(axes) == 5 for axes in shapes.values()):  # five axes are frames of a volume
        builder.header["dims"] = 3
    if model.layers is None and is_named(model.batch_shape or given):
        return inputs
    return [*inputs.values()] if len(inputs) > 1 else inputs.popitem()[1]


def _batch_shapes(model: LayerConfig, given: Any, span: Span) -> dict[str, Any]:
    layers = model.layers or []
    if model.layers is None:  # a subclass, which takes what it was built with, or is given
        own = model.batch_shape
        if is_named(like := own or given):
            return {str(name): own and own[name] for name in like}
        if is_listed(like):
            return {f"input_{at + 1}": own and own[at] for at in range(len(like))}
    if model.inputs is None:
        if layers and layers[0].kind == "InputLayer":
            return {layers[0].name: model.batch_shape}
        taken = any(layer.name == "input" for layer in layers)
        return {"model_input" if taken else "input": model.batch_shape}
    shapes = {layer.name: layer.batch_shape for layer in layers if layer.kind == "InputLayer"}
    names = [end.layer for end in structure.leaves(model.inputs)]
    if not shapes.keys() >= set(names):
        raise structure.malformed(f"an input of {model.name} is not an InputLayer", span)
    return {name: shapes[name] for name in names}


def _rank_taken(model: LayerConfig) -> int:
    """Return how many axes a sample has, or 0 if the first layers do not tell."""
    frames = 0
    for layer in (*model.walk(), *model.sublayers):
        frames += layer.kind == "TimeDistributed" or layer.kind.startswith("ConvLSTM")
        if window := _DIMS.search(layer.kind):
            return frames + int(window[1]) + 1
        if layer.kind in ("Dense", "Flatten", "Reshape", "Embedding", "Lambda"):
            break
    return 0


def _sample_axes(builder: KerasBuilder, name: str, batch_shape: Any) -> OpenShape:
    """Return a sample's axes, or none if the model was never built."""
    if batch_shape is None:
        return []
    if not isinstance(batch_shape, list) or not all(
        size is None or (type(size) is int and size > 0) for size in batch_shape
    ):
        raise structure.malformed(f"{name} has the shape {excerpt(batch_shape)}", builder.whole)
    if not 1 < len(batch_shape) <= 6:
        raise builder.unsupported(f"the input `{name}`, whose samples do not have 1 to 5 axes")
    builder.batch = batch_shape[0]
    return batch_shape[1:]


def _run_model(call: LayerCall, model: LayerConfig, inputs: Any) -> list[Any]:
    if model.inputs is not None:
        inputs = _run_graph(call, model, inputs)
    else:
        for position, layer in enumerate(model.layers or ()):
            outputs = [inputs]
            if layer.kind != "InputLayer":
                outputs = run_call(_inner_call(call, model, position, 0), Arguments([inputs], {}))
            _check_size_uses(call.builder, layer, outputs)
            inputs = outputs if outputs[1:] else outputs[0]
    if model.failure:
        raise Unread(model.failure)
    return list(structure.leaves(inputs))


def _check_size_uses(builder: KerasBuilder, layer: LayerConfig, outputs: list[Any]) -> None:
    """Stop if `--input` changes a size that the code used, since the code is not run again."""
    for use in layer.size_uses if builder.is_resized else ():
        for x in rows.tensors_in(outputs[use.position : use.position + 1]):
            if x.shape and not use.holds_for(x.shape.axes):
                cause = f"the code takes a size from the shape of `{x.name}`"
                message = f"{cause}, which this input changes, so it may build other layers"
                advice = "change the input in the code, or give the code's function --arg"
                [why] = refuse("unsupported-operation", message, use.span, advice).diagnostics
                raise Unread(why)


def _run_frames(call: LayerCall, inputs: Any) -> list[Any]:
    builder, outside = call.builder, call.builder.frames
    tensors = rows.tensors_in(inputs)
    if not tensors or any(x.shape and len(x.shape.axes) < 2 for x in tensors):
        raise call.malformed("needs an input with an axis of frames, and at least one more")
    count = tensors[0].shape.axes[:1] if tensors[0].shape else (1,)
    frame = rows.map_tensors(inputs, lambda x: rows.without_frames(x, 1))
    builder.frames += count
    outputs = _run_model(call, call.layer, frame)
    builder.frames = outside
    return [rows.with_frames(x, count) for x in rows.tensors_in(outputs)]


def _run_graph(call: LayerCall, model: LayerConfig, inputs: Any) -> list[Any]:
    builder, span = call.builder, call.builder.whole
    ends = list(structure.leaves(model.inputs))
    if isinstance(inputs, dict) and not isinstance(model.inputs, dict):
        inputs = [inputs.get(end.layer) for end in ends]
    given = list(structure.leaves(inputs))
    if len(given) != len(ends):
        what = f"{model.name} has {len(ends)} inputs, but gets {len(given)}"
        raise structure.malformed(what, span)
    results = {(end.layer, end.call): [x] for end, x in zip(ends, given, strict=True)}
    for layer in (each for each in model.layers or () if each.kind == "InputLayer"):
        _check_size_uses(builder, layer, results.get((layer.name, 0), []))

    def resolved(value: Any) -> Any:
        if not isinstance(value, Output):
            return value
        outputs = results.get((value.layer, value.call), [])
        if not 0 <= value.position < len(outputs):
            what = f"{model.name} reads an output of {value.layer} that does not exist"
            raise structure.malformed(what, span)
        return outputs[value.position]

    for position, layer, number in _in_order(model, span):
        arguments = Arguments(*structure.map_leaves(list(layer.calls[number]), resolved))
        outputs = run_call(_inner_call(call, model, position, number), arguments)
        results[layer.name, number] = outputs
        _check_size_uses(builder, layer, outputs)
    # The last call of a model that failed has no outputs to look up.
    return [] if model.failure else [resolved(end) for end in structure.leaves(model.outputs)]


def _in_order(model: LayerConfig, span: Span) -> list[tuple[int, LayerConfig, int]]:
    """Return the calls in the file's order, except that a shared layer's call waits for its inputs."""
    layers = {layer.name: (position, layer) for position, layer in enumerate(model.layers or ())}
    needs = {
        (name, number): [(output.layer, output.call) for output in arguments.reads]
        for name, (_, layer) in layers.items()
        for number, arguments in enumerate(layer.calls)
    }
    try:
        return [(*layers[name], number) for name, number in running_order(needs)]
    except CycleError as cycle:
        (name, _), *_ = cycle.args[1]
        raise structure.malformed(f"{name} depends on a loop of layers", span) from None


def _inner_call(outer: LayerCall, model: LayerConfig, position: int, number: int) -> LayerCall:
    layer = (model.layers or [])[position]
    name = layer.name if number == 0 else f"{layer.name}_call{number + 1}"
    # A wrapper around one layer, or a Lambda of one operator, lends that its name.
    is_lone = model.kind == "TimeDistributed" or (model.kind == "Lambda" and model.size == 2)
    path = name if not outer.path else outer.path if is_lone else f"{outer.path}.{name}"
    # The latest of a model's identities is enough: a shared one replaces those from around it.
    identities: tuple[Hashable, ...] = (layer.identity or (outer.identities[-1], position),)
    if layer.shared_id is not None:
        identities += (layer.shared_id,)
    # In Keras 3 a layer can be thawed inside a frozen nested model; in Keras 2 it cannot.
    passes_down = bool(layer.layers or layer.trace) and not outer.builder.is_keras2
    trainable = outer.trainable and (passes_down or bool(layer.config.get("trainable", True)))
    return LayerCall(outer.builder, layer, path, identities, trainable, number)


def run_call(call: LayerCall, arguments: Arguments) -> list[Any]:
    """Add a call's rows. Tensors with frames in their batch go through it frame by frame."""
    builder = call.builder
    inputs = rows.tensors_in(list(arguments)) if builder.folded and not builder.frames else ()
    if not (frames := next(filter(None, (builder.folded.get(x.name) for x in inputs)), None)):
        return _run_call(call, arguments)
    builder.frames = frames
    results = _run_call(call, arguments)
    if builder.frames:  # unless the call took them out again
        builder.folded.update(dict.fromkeys((x.name for x in rows.tensors_in(results)), frames))
    builder.frames = ()
    return results


def _run_call(call: LayerCall, arguments: Arguments) -> list[Any]:
    """Add a call as layers where those are exact, and otherwise as `custom` rows."""
    builder, layer = call.builder, call.layer
    if layer.identity in builder.refused:
        raise Unread(builder.refused[layer.identity])
    builder.classes.setdefault(call.path, layer.kind)
    # A mask decides which steps count, and changes no figure.
    masks = [key for key in arguments.kwargs if key.endswith("mask") and key not in _REAL_MASKS]
    builder.spare.update(x.name for key in masks for x in rows.tensors_in(arguments.kwargs[key]))
    kwargs = {key: value for key, value in arguments.kwargs.items() if key not in masks}
    first = next((key for key in ("inputs", "x", "sequences") if key in kwargs), "")
    plain = Arguments(arguments.args or [kwargs.pop(first, None)], kwargs)
    if layer.kind == "TimeDistributed" and layer.layers:
        return _run_frames(call, plain.args[0])
    if layer.layers is not None:
        return _run_model(call, layer, plain.args[0])
    before = len(builder.layers)
    try:
        if layer.trace:
            return _run_traced(call, arguments)
        results = rows.with_stored_weights(call, plain, before, _add(call, layer, plain))
    except Inexact:
        builder.forget_since(before)
        results = rows.add_custom_rows(call, arguments)
    builder.done.add(layer)
    return results


def _run_traced(call: LayerCall, arguments: Arguments) -> list[Any]:
    layer, inputs, frames = call.layer, rows.tensors_in(list(arguments)), call.builder.frames
    for x in inputs:
        call.axes(x)
    if not (layer.trace and (model := layer.trace(arguments))):
        raise Inexact
    # If Keras runs the layer without an error, a failure here is ours, and gives a `custom` row.
    runs_in_keras = layer.measure and not (model.failure or call.builder.changes)
    try:
        results = _run_model(call, model, inputs)
    except (SpecError, Unread):
        if not runs_in_keras:
            raise
        results = []
    if runs_in_keras and not (results and all(x.shape for x in rows.tensors_in(results))):
        call.builder.frames = frames
        raise Inexact
    return results


def _add(call: LayerCall, layer: LayerConfig, arguments: Arguments) -> list[Any]:
    if layer.is_custom:
        raise Inexact
    if layer.kind in structure.TF_OPERATORS:
        call.kind = f"tf.{call.get('function')}"
    elif not _is_operator(call.builder, layer):
        return add_layer(call, arguments)
    call.settings = layer.config | arguments.kwargs
    layer.weights = layer.weights or []
    result = add_operator(call, arguments.args)
    is_several = isinstance(result, list) and {type(each) for each in result} == {Tensor}
    return result if is_several else [result]


def _is_operator(builder: KerasBuilder, layer: LayerConfig) -> bool:
    """Tell Keras 3's Add operator from its Add layer. In .h5, only `trainable` shows which it is."""
    if layer.module is not None:
        return layer.module.startswith(("keras.src.ops", "keras.ops", "keras.src.activations"))
    # SpatialDropout is the one layer that leaves it out.
    is_layer = "trainable" in layer.config or layer.kind.startswith("SpatialDropout")
    return bool(layer.calls) and not (is_layer or builder.is_keras2)


def translate(
    config: ModelConfig, source: Source, input: Any, overrides: Mapping[str, Any]
) -> Document:
    model = config.model
    builder = new_builder(model, source)
    if key := next((key for key in overrides if not changes_a_layer(key)), None):
        raise UsageError(f"a built model has no `{key}`; name a layer's key, as in conv.filters")
    builder.is_keras2, builder.refused = config.is_keras2, config.refused
    builder.take_overrides(overrides)
    weighted = (layer for layer in model.walk() if "use_bias" in layer.config)
    builder.take_dtype({structure.dtype_of(layer.config) for layer in weighted})
    arguments = Arguments([_add_inputs(builder, model, input)], {})
    stop_reason, unused = None, []
    try:
        top = LayerCall(builder, model, trainable=bool(model.config.get("trainable", True)))
        outputs = rows.tensors_in(run_call(top, arguments))
        for refusal in config.refused.values():  # the misspelt layer had no row of its own
            raise Unread(refusal)
        if folded := next((x.name for x in outputs if x.name in builder.folded), None):
            message = f"a reshape moves an axis into the batch, and `{folded}` still has it there"
            span = builder.layers[next(iter(builder.folded))].span
            raise Unread(Diagnostic("reshape-mismatch", message, span))
        unused = config.unused(builder.done) if config.unused else []
        for sizes in structure.sizes_by_dtype(unused):
            builder.count_as_unused(*sizes)
        builder.end_with([x.name for x in outputs])
    except Unread as stop:
        if stop.why.code != "unknown-shape":
            stop_reason = stop.why
        elif not _count_the_rest(builder, model, stop.why):
            stop_reason = replace(stop.why, code="unsupported-operation")
    groups = builder.repeated_calls.values()
    repeated = {tuple(row for row in group if row in builder.layers) for group in groups}
    facts = ModelFacts(
        stop_reason=stop_reason,
        classes=builder.classes,
        unused_modules=tuple(dict.fromkeys(each.layer for each in unused if each.layer)),
        custom_figures_from=config.figures_from,
        repeated_calls=tuple(sorted(group for group in repeated if len(set(group)) > 1)),
        code_reads_sizes=builder.code_reads_sizes or any(each.trace for each in model.walk()),
    )
    kinds = [each.kind for each in model.walk() if varies_training(each.kind, each.config)]
    varied = {f"varies its training with {kind}": None for kind in kinds}
    if any(call.kwargs.get("training") is True for each in model.walk() for call in each.calls):
        facts = replace(facts, unwritten={"calls a layer with `training=True`": None})
    document = builder.document().with_model(facts=facts)
    if varied:
        modes = document, document.with_model(facts=replace(facts, unwritten=varied))
        return document.with_model(read_in_mode=lambda training: modes[training])
    return document


def new_builder(model: LayerConfig, source: Source) -> KerasBuilder:
    """Return a builder with the layout that most of the model's convolutions and pools have."""
    windowed = (each for each in (*model.walk(), *model.sublayers) if _DIMS.search(each.kind))
    votes = Counter(str(layer.config.get("data_format")) for layer in windowed)
    channels_first = votes["channels_first"] > votes["channels_last"]
    return KerasBuilder(source, model.name, channels_first=channels_first)


def _count_the_rest(builder: KerasBuilder, model: LayerConfig, why: Diagnostic) -> bool:
    """Add the weights of the layers that were not reached to the total, if they are known."""
    layers = [each for each in model.walk() if each.layers is None and each.kind != "InputLayer"]
    counted = {each.shared_id for each in builder.done}
    rest: list[structure.KerasWeight] = []
    for layer in layers:
        if layer in builder.done or (layer.shared_id is not None and layer.shared_id in counted):
            continue
        if layer.weights is None and layer.kind != "Lambda" and ".ops" not in (layer.module or ""):
            return False
        counted.add(layer.shared_id)
        is_trained = layer.config.get("trainable", True) and model.config.get("trainable", True)
        rest += (e if is_trained else e._replace(is_trained=False) for e in layer.weights or ())
    for sizes in structure.sizes_by_dtype(rest):
        builder.count_as_unused(*sizes)
    builder.end_short(why)
    return True
