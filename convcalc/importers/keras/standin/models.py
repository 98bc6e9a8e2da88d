"""Functional and Sequential models."""

from typing import Any

from convcalc.importers.keras.config import Saved
from convcalc.importers.keras.standin.layers import InputLayer, Layer, call_like, one_or_all
from convcalc.importers.keras.standin.symbols import Symbol, saved_of
from convcalc.importers.keras.standin.unknown import ACTIVE, Inert, check_count
from convcalc.importers.keras.wiring import calls_between, functional, node_of, plain, symbols_in
from convcalc.wording import counted, listed


class Model(Layer):
    def __init__(
        self, inputs: Any = None, outputs: Any = None, name: Any = None, **kwargs: Any
    ) -> None:
        inputs, outputs = kwargs.pop("input", inputs), kwargs.pop("output", outputs)
        for what, ends in ("inputs", inputs), ("outputs", outputs):
            if not symbols_in(ends):
                raise ValueError(f"the `{what}` of a Model must be tensors that come from an Input")
        super().__init__(name=name or ACTIVE[-1].name_for("Functional"))
        self._inputs, self._outputs = plain(inputs), plain(outputs)
        layers = calls_between(inputs, outputs)
        self._layers = [each for each in layers if isinstance(each, Layer)]
        if not all(isinstance(node_of(x).operation, InputLayer) for x in self.inputs):
            self._layers.insert(0, InputLayer())
        self.saved()  # which refuses what Keras would
        if "trainable" in kwargs:
            self.trainable = kwargs["trainable"]

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers)

    layers_within = layers

    @property
    def inputs(self) -> list[Symbol]:
        return symbols_in(self._inputs)

    @property
    def outputs(self) -> list[Symbol]:
        return symbols_in(self._outputs)

    @property
    def input(self) -> Any:
        return self._inputs if isinstance(self._inputs, dict) else one_or_all(self.inputs)

    @property
    def output(self) -> Any:
        return self._outputs if isinstance(self._outputs, dict) else one_or_all(self.outputs)

    @property
    def given_shape(self) -> Any:
        return node_of(self.inputs[0]).operation.saved().batch_shape

    def get_layer(self, name: str | None = None, index: int | None = None) -> Layer:
        if index is not None:
            return self.layers[index]
        for layer in self.layers:
            if layer.name == name:
                return layer
        names = listed([layer.name for layer in self.layers], most=12)
        raise ValueError(f"the model has no layer named `{name}`; it has {names}")

    def build(self, input_shape: Any = None) -> None:
        pass

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not symbols_in(inputs) and not isinstance(inputs, Layer):
            self.build(getattr(inputs, "shape", None))
            return Inert(f"what `{self.name}` gives for values")
        return super().__call__(inputs)

    def _record(self, args: Any, kwargs: Any) -> Any:
        if (given := len(symbols_in(args))) != len(self.inputs):
            raise ValueError(f"`{self.name}` has {counted(len(self.inputs), 'input')}, not {given}")
        return call_like(self, args, self.output)

    def saved(self) -> Saved:
        saved = functional(super().saved(), self._inputs, self._outputs, saved_of)
        check_count(saved.size)
        return saved


class Sequential(Model):
    """Its layers are called as they are added, or else once something needs their outputs."""

    def __init__(self, layers: Any = None, trainable: Any = True, name: Any = None) -> None:
        Layer.__init__(self, name=name, trainable=trainable)
        self._layers, self._names = [], set[str]()
        self._results: list[Any] = []
        """The input, and what each layer gives."""
        for layer in layers or ():
            self.add(layer)

    def add(self, layer: Any) -> None:
        if isinstance(layer, Symbol) and isinstance(node_of(layer).operation, InputLayer):
            layer = node_of(layer).operation
        if not isinstance(layer, Layer):
            raise TypeError(f"a Sequential model takes layers, not {layer!r}")
        if isinstance(layer, InputLayer):
            if self._results:
                raise ValueError("an Input can only come first in a Sequential model")
            self._results = [layer.output]
            return
        if layer.name in self._names and layer not in self._layers:
            raise ValueError(f"two layers of the model are named `{layer.name}`")
        self._results = self._results or [InputLayer(batch_shape=layer.given_shape).output]
        self._layers.append(layer)
        self._names.add(layer.name)
        if self._first._batch_shape:
            self._connect()

    def _connect(self) -> Any:
        while len(self._results) <= len(self._layers):
            self._results.append(self._layers[len(self._results) - 1](self._results[-1]))
        return self._results[-1]

    def _record(self, args: Any, kwargs: Any) -> Any:
        if self._first._like is None:
            self._first._like = symbols_in(args)[0]
        return super()._record(args, kwargs)

    def pop(self) -> Layer:
        del self._results[len(self._layers) :]
        self._names.discard(self._layers[-1].name)
        return self._layers.pop()

    def build(self, input_shape: Any = None) -> None:
        self._first._batch_shape = self._first._batch_shape or plain(input_shape)
        self._connect()

    @property
    def _first(self) -> Any:
        return node_of(self._inputs).operation

    @property
    def _inputs(self) -> Any:
        if not self._results:
            raise ValueError(f"`{self.name}` has no layers")
        return self._results[0]

    @property
    def _outputs(self) -> Any:
        return self._connect()

    def saved(self) -> Saved:
        self._connect()
        saved = Layer.saved(self)
        saved.layers = [each.saved() for each in (self._first, *self._layers)]
        saved.batch_shape = saved.layers[0].batch_shape
        saved.size += sum(layer.size for layer in saved.layers)
        check_count(saved.size)
        return saved
