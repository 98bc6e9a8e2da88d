"""Where Keras 3 and Keras 2 each keep what the reading of a live model needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from math import prod
from typing import Any

from convcalc.importers.keras.config import Weight
from convcalc.importers.scripts.patching import patched


class Keras3:
    def __init__(self, keras: Any) -> None:
        self.keras = keras

    def inner(self, module: str) -> Any:
        return import_module(f"{self.keras.__name__}.src.{module}")

    def entrances(self) -> list[tuple[type, str]]:
        """The methods that make and call layers and operators."""
        operation = self.keras.Operation
        return [
            (operation, "__init__"),
            (operation, "symbolic_call"),
            (self.keras.Layer, "__call__"),
        ]

    def global_state(self) -> Any:
        return vars(self.inner("backend.common.global_state").GLOBAL_STATE_TRACKER)

    @contextmanager
    def without_values(self) -> Iterator[None]:
        self.keras.config.disable_traceback_filtering()  # which puts escape codes into errors
        variable = self.inner("backend.common.variables").Variable
        with (
            patched(variable, "__init__", self._deferred(variable.__init__)),
            self.keras.StatelessScope(initialize_variables=False),
        ):
            yield

    def _deferred(self, make: Callable[..., None]) -> Callable[..., None]:
        """A StatelessScope refuses a variable that is given its value, and not an initializer."""

        def making(
            variable: Any, initializer: Any, shape: Any = None, *args: Any, **kwargs: Any
        ) -> None:
            if not (callable(initializer) or isinstance(initializer, str)):
                value = self.keras.ops.convert_to_tensor(initializer)
                initializer, shape = lambda *_, **__: value, tuple(value.shape)
            make(variable, initializer, shape, *args, **kwargs)

        return making

    def note_call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Records a call without making it, and returns its output."""
        self.inner("ops.node").Node(operation, args, kwargs, end := self.keras.KerasTensor(()))
        return end

    def ends(self, model: Any) -> tuple[Any, Any]:
        return model._inputs_struct, model._outputs_struct

    def parts(self, layer: Any) -> list[Any]:
        return list(layer._layers)

    def built_for(self, layer: Any) -> Any:
        """The batch shape, or several."""
        shapes = [*(layer._build_shapes_dict or {}).values()]
        return shapes if shapes[1:] else next(iter(shapes), getattr(layer, "batch_shape", None))

    def holds_weights_itself(self, layer: Any) -> bool:
        return bool(layer._trainable_variables or layer._non_trainable_variables)

    def weights(self, layer: Any) -> dict[int, Weight]:
        """By their variables' ids."""
        return {id(w): Weight(prod(w.shape), str(w.dtype), w.trainable) for w in layer.weights}


class Keras2(Keras3):
    """It answers the same questions."""

    def inner(self, module: str) -> Any:
        return import_module(
            self.keras.layers.Layer.__module__.replace("engine.base_layer", module)
        )

    def entrances(self) -> list[tuple[type, str]]:
        return [(self.keras.layers.Layer, "__init__"), (self.keras.layers.Layer, "__call__")]

    def global_state(self) -> Any:
        backend = self.inner("backend")
        return backend.get_default_graph_uid_map(), backend.OBSERVED_NAMES

    def without_values(self) -> Any:
        return nullcontext()  # it has no way to put them off

    def note_call(self, operation: Any, args: Any, kwargs: Any) -> Any:
        self.inner("engine.node").Node(operation, args, kwargs, end := self.keras.Input(()))
        return end

    def ends(self, model: Any) -> tuple[Any, Any]:
        return model._nested_inputs, model._nested_outputs

    def parts(self, layer: Any) -> list[Any]:
        return list(layer._flatten_layers(recursive=False, include_self=False))

    def built_for(self, layer: Any) -> Any:
        return getattr(layer, "_batch_input_shape", None) or layer._build_input_shape

    def holds_weights_itself(self, layer: Any) -> bool:
        return bool(layer._trainable_weights or layer._non_trainable_weights)

    def weights(self, layer: Any) -> dict[int, Weight]:
        """Freezing a layer leaves its variables as they were."""
        if not layer.built:  # a model then refuses to list them
            return {}
        trained = {*map(id, layer.trainable_weights)}
        return {id(w): Weight(prod(w.shape), w.dtype.name, id(w) in trained) for w in layer.weights}


def version_of(keras: Any) -> Keras3:
    return Keras3(keras) if hasattr(keras, "Operation") else Keras2(keras)
