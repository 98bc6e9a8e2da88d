"""The tracer for `diff` and `convert`, which also sees what changes no figure of the table."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from convcalc.importers.pytorch.calls import Call, OpInfo, tensors_in
from convcalc.importers.pytorch.graph.custom_rows import custom_row
from convcalc.importers.pytorch.graph.values import upstream_rows
from convcalc.importers.pytorch.trace.tracer import Tracer


class StrictTracer(Tracer):
    """Marks where gradients stop, and notes what `forward` does that no row can hold."""

    def follow(self, operation: OpInfo, call: Call) -> Any:
        graph, derivation = self.graph, self.graph.weights.derivation
        detaches = operation.name in ("detach", "data") or not torch.is_grad_enabled()
        varies = any(self.labels.traced(each) or derivation(each) for each in tensors_in(call))
        with torch.no_grad():
            result = super().follow(operation, call)
        is_numbers = isinstance(result, int | float | list | np.ndarray) and not tensors_in(result)
        if varies and is_numbers:
            graph.note_unwritten("reads the values of a tensor")
        target = operation.target(call) if operation.name != "requires_grad" else None
        if target is not None and (source := derivation(target)):
            storages = (each.untyped_storage() for each in source.parameters)
            if target.untyped_storage() in storages:
                graph.note_unwritten("edits its weights")
        if target is not None and graph.weights.is_in_buffer(target):
            graph.note_unwritten("edits a buffer")
        if varies and any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            graph.note_unwritten("rounds under `autocast`")
        if graph.training and not torch._C._is_fwd_grad_enabled():  # inside an autograd.Function
            graph.note_unwritten("has a backward pass of its own")
        for tensor in tensors_in(result) if graph.training and detaches else ():
            self._stop_gradient(tensor)
        return result

    def _stop_gradient(self, tensor: torch.Tensor) -> None:
        """Mark the tensor as detached, if it was made from weights that would otherwise train."""
        x, weights = self.labels.traced(tensor), self.graph.weights
        if x and any(row.weights_key and row.keys.get("trainable", 1) for row in upstream_rows(x)):
            made = custom_row(self.graph, "detach", [x], {}, x.form, is_cellwise=True)
            self.labels.attach(tensor, made, is_new=False)
        source = None if weights.owns(tensor) else weights.derivation(tensor)
        if source and any(each.requires_grad for each in source.parameters):
            setattr(tensor, weights.label, replace(source, recipe=f"{source.recipe}.data", form=""))
