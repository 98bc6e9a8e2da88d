"""Which of a graph's inputs are samples, how they are laid out, and how large they are."""

from typing import Any

from convcalc.diagnostics import UsageError
from convcalc.importers.builder import Builder
from convcalc.importers.onnx.constants import COPIES, RESHAPES
from convcalc.importers.onnx.graph import GraphValue, OnnxGraph
from convcalc.importers.onnx.origins import RECURRENT, takes_weights
from convcalc.importers.onnx.problems import Malformed, NoBatch
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.views import View
from convcalc.wording import by

_SLIDING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


def split_inputs(graph: OnnxGraph) -> tuple[list[GraphValue], list[GraphValue]]:
    """The samples, and the weights that were exported without their values."""
    if not graph.inputs:
        raise Malformed("has no input that leads to an output")
    sources = {each.name: each.name for each in graph.inputs}
    stacks = {each.name for each in graph.inputs if len(each.sizes or ()) > 2}
    in_weight_slots: set[str | None] = set()
    for node in graph.nodes:
        if (
            node.op in (*COPIES, *RESHAPES, "Transpose")
            and node.inputs[:1]
            and node.inputs[0] in sources
        ):
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif node.op in RECURRENT:
            in_weight_slots.update(map(sources.get, node.inputs[1:4]))
        elif takes_weights(node):
            names = map(sources.get, node.inputs[1:])
            in_weight_slots.update(n for n in names if node.op != "MatMul" or n not in stacks)
    first, *rest = graph.inputs
    samples = [first]
    weights: list[GraphValue] = []
    has_weights = any(each.name in in_weight_slots for each in rest)
    for each in rest:
        # Exporters list the samples first, and a sample starts with the batch axis.
        is_batched = len(each.sizes or ()) > 1 and (each.sizes or ())[:1] == (first.sizes or ())[:1]
        is_weight = weights or each.name in in_weight_slots or not is_batched
        (weights if has_weights and each.is_fixed and is_weight else samples).append(each)
    return samples, weights


def _has_steps_first(graph: OnnxGraph, sample: GraphValue) -> bool:
    """Whether the input goes to a recurrent layer as it is, so that its batch comes second."""
    readers = [node for node in graph.readers[sample.name] if node.op != "Shape"]
    if len(readers) == 1 and readers[0].op == "Gather":  # an embedding
        readers = graph.readers[readers[0].outputs[0]]
    return len(sample.sizes or ()) > 1 and any(
        node.op in RECURRENT and not node.attributes.get("layout") for node in readers
    )


def batch_size(graph: OnnxGraph, first: GraphValue) -> int:
    """An open batch is a batch of one."""
    sizes = first.sizes or ()
    return (sizes[_has_steps_first(graph, first)] or 1) if sizes[1:] else 1


def _batch_first(graph: OnnxGraph, sample: GraphValue, batch: int) -> GraphValue:
    """An input without a batch axis, such as a state or a number, is all one sample's."""
    sizes = sample.sizes
    if sizes and _has_steps_first(graph, sample) and sizes[1] in (None, batch):
        return sample._replace(sizes=(sizes[1], sizes[0], *sizes[2:]))
    if sizes is None or (sizes and sizes[0] in (None, batch)):
        return sample
    if batch > 1:
        raise NoBatch
    return sample._replace(sizes=(1, *sizes))


def input_rows(rows: Rows, samples: list[GraphValue], given: Any) -> dict[str, View]:
    """`given` is what --input gave."""
    graph, views = rows.origins.graph, {}
    batched = [_batch_first(graph, sample, rows.batch) for sample in samples]
    shapes = _all_axes(rows.builder, batched, given)
    for sample, arranged, axes in zip(samples, batched, shapes, strict=True):
        label = sample.name.replace(".", "_").strip() if samples[1:] else ""
        x = rows.input(label or "input", axes)
        if sample.sizes is not None and len(sample.sizes) < x.rank:
            x = rows.viewed(x, [x.shape[0] * x.shape[1], *x.shape[2:]][: len(sample.sizes)])
        elif _has_steps_first(graph, sample) and (sample.sizes or ())[1] in (None, rows.batch):
            x = x.transposed([1, 0, *range(2, x.rank)])
        views[sample.name] = x
        declared = zip((arranged.sizes or ())[1:], axes, strict=False)
        graph.is_resized |= any(size not in (None, own) for size, own in declared)
    return views


def is_channels_last(graph: OnnxGraph, first: GraphValue) -> bool:
    """Whether the first sliding window needs the last axis moved forward, as under Keras."""
    sliding = next((node for node in graph.nodes if node.op in _SLIDING), None)
    if sliding is None:
        return False
    if graph.is_from_pytorch:
        # A model that permutes its input once is still a channels-first model.
        after = graph.only_reader(sliding.outputs[0])
        after = graph.only_reader(after.outputs[0]) if after and after.op == "Cast" else after
        if not (after and after.op == "Transpose"):
            return False
    node, is_reshaped = sliding, False
    while node.inputs and (before := graph.writers.get(node.inputs[0])):
        node = before
        order = node.attributes.get("perm") if node.op == "Transpose" else None
        if isinstance(order, list) and len(order) > 2:
            return bool(order[1] == len(order) - 1)
        is_reshaped |= node.op == "Reshape"
    # With one channel, a reshape does the work of the transpose.
    sizes = first.sizes or ()
    return is_reshaped and len(sizes) > 2 and sizes[-1] == 1 != sizes[1]


def sample_axes(builder: Builder, declared: GraphValue, given: Any) -> tuple[int, ...]:
    """One sample's shape. `given` is what --input gave."""
    sizes = None if declared.sizes is None else declared.sizes[1:]
    subject = f"the input `{declared.name}` of {builder.source.name}"
    if sizes == ():
        return (1,)
    if given is not None:
        axes = builder.given_axes(given, len(sizes) - 1 if sizes and 1 < len(sizes) < 5 else None)
        if sizes and len(axes) != len(sizes):
            raise UsageError(f"--input gives {by(axes)}, but {subject} is {_shown(sizes)}")
        return axes
    if sizes is None or None in sizes:
        channel = 0 if builder.context.channels_first else len(sizes or ()) - 1
        example = [n or (3 if at == channel else 224) for at, n in enumerate(sizes or [None] * 3)]
        raise UsageError(
            f"{subject} has {f'open sizes, {_shown(sizes)}' if sizes else 'no shape'}; "
            f"give the size of one sample, as in --input {'x'.join(map(str, example))}"
        )
    return tuple(filter(None, sizes))


def _all_axes(builder: Builder, samples: list[GraphValue], given: Any) -> list[tuple[int, ...]]:
    """--input sizes the first input; the others take their open sizes from it."""
    first = sample_axes(builder, samples[0], given)
    shapes = [first]
    for other in samples[1:]:
        sizes = other.sizes
        if sizes and len(sizes) == len(first) + 1:
            sizes = (sizes[0], *(own or size for own, size in zip(sizes[1:], first, strict=True)))
        if sizes is None or None in sizes[1:]:
            raise builder.unsupported(
                f"the open sizes of the input `{other.name}`, since --input sizes only the first",
                None,
                "export the model with fixed sizes",
            )
        shapes.append(sample_axes(builder, other._replace(sizes=sizes), None))
    return shapes


def _shown(sizes: tuple[int | None, ...]) -> str:
    return by(size or "?" for size in sizes)
