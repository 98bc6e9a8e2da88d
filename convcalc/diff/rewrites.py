"""Runs of operations that compute what one other does, brought to that one form."""

from dataclasses import replace
from typing import Any

from convcalc.diff.operations import Operation, in_order, reader_counts

_RISING = ("relu", "relu6", "sigmoid", "tanh")


def simplified(outputs: list[Operation]) -> list[Operation]:
    """The same outputs; the operations that lead to them are changed in place."""
    operations = in_order(outputs)
    readers = reader_counts(operations, outputs)
    for operation in operations:
        for source in [*operation.inputs]:
            if readers[source] == 1 and source.inputs:
                _absorb(operation, source)
        operation.measure_depth()
    return outputs


def _absorb(operation: Operation, source: Operation) -> None:
    """`source` is read by `operation` alone."""
    outer: Any = operation.form
    inner: Any = source.form
    match operation.kind, source.kind:
        case ("add", "add") | ("multiply", "multiply"):
            operation.inputs.remove(source)
            operation.inputs += source.inputs
        case "multiply", "sigmoid" if operation.inputs in (
            [source, *source.inputs],
            [*source.inputs, source],
        ):
            operation.form, operation.inputs = inner.but(type="silu"), source.inputs
        case function, "maxpool" if function in _RISING:
            # The two commute, so the function always comes first.
            first = replace(operation, inputs=source.inputs)
            vars(operation).update(vars(source), inputs=[first])
        case "global_avgpool" | "global_maxpool", "reshape" if (
            inner.shape[0] == source.inputs[0].row.output.channels
        ):
            operation.inputs = source.inputs
        case "global_avgpool", "reduce" if inner.mode == "mean" and 0 not in inner.axis:
            operation.inputs = source.inputs
        case "pad", "conv_transpose" if max(map(max, outer.padding)) <= 0:
            # Cells cut from a transposed convolution's result are what its padding cuts.
            pairs = zip(inner.padding, outer.padding, strict=True)
            trims = tuple((own[0] - cut[0], own[1] - cut[1]) for own, cut in pairs)
            vars(operation).update(vars(source), form=inner.but(padding=trims))
