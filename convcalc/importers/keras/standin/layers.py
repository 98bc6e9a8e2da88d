"""Keras's layer and model classes, which only keep their settings and their calls."""

import re
from functools import cache, partial
from typing import Any, ClassVar

from convcalc.importers.keras import signatures, wiring
from convcalc.importers.keras.layers import MERGES
from convcalc.importers.keras.signatures import Signature
from convcalc.importers.keras.standin import symbols
from convcalc.importers.keras.standin.symbols import ACTIVE, KerasNode, NeedsKeras, Symbol
from convcalc.importers.keras.structure import LayerConfig, map_leaves
from convcalc.wording import counted, listed

_IGNORED_ATTRIBUTES = """
    compile summary save save_weights load_weights set_weights export fit fit_generator evaluate
    predict train_on_batch reset_states adapt optimizer
""".split()  # noqa: SIM905


class Layer(symbols.Operation):
    _module = "keras.layers"
    _signature: ClassVar[Signature | None] = None

    def __init_subclass__(cls) -> None:
        if not cls.__module__.startswith("convcalc."):
            raise NeedsKeras(f"the subclass `{cls.__name__}`")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        state, signature = ACTIVE[-1], self._signature
        kwargs.pop("weights", None)  # their values change no figure
        args, kwargs = wiring.as_saved([args, kwargs])
        if signature:
            kwargs = state.misspellings.respelled(self, signature, kwargs)
            kwargs = signatures.layer_settings(signature, signature.bind(args, kwargs))
        elif args:  # an augmentation, whose settings change no figure
            kwargs["arguments"] = args
        config = {"trainable": True, **kwargs, "dtype": kwargs.get("dtype") or state.dtype}
        if "data_format" in config:
            config["data_format"] = config["data_format"] or state.data_format
        super().__init__(type(self).__name__, config, config.pop("name", None))
        if not isinstance(self._name, str):
            raise TypeError(f"the name of a layer must be text, not {self._name!r}")

    @property
    def layers_within(self) -> "list[Layer]":
        return [each for each in self._config.values() if isinstance(each, Layer)]

    @property
    def trainable(self) -> bool:
        return bool(self._config["trainable"])

    @trainable.setter
    def trainable(self, value: Any) -> None:
        for layer in self.layers_within:
            layer.trainable = value
        self._config["trainable"] = bool(value)

    @property
    def given_shape(self) -> Any:
        """The batch shape that it was made with, for a model that begins with it."""
        inner = next((each.given_shape for each in self.layers_within), None)
        return signatures.given_batch_shape(wiring.as_saved(self._config)) or inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = args[0] if args else next(iter(kwargs.values()), None)
        if not wiring.symbols_in([args, kwargs]):
            if isinstance(first, Layer):
                raise TypeError(f"`{self.name}` is given the layer `{first.name}`, not its output")
            raise NeedsKeras(f"calling `{self.name}` on values")
        if isinstance(first, list | tuple) != (self._kind in MERGES) and self._signature:
            takes = "one list of tensors" if self._kind in MERGES else "one tensor, not a list"
            if "return_state" not in self._config and "layer" not in self._config:
                raise TypeError(f"`{self.name}` takes {takes}")
        return self._record(args, kwargs)

    def _record(self, args: Any, kwargs: Any) -> Any:
        cell = self._config.get("layer", self)
        states = (2 if "LSTM" in cell._kind else 1) if cell._config.get("return_state") else 0
        count = 1 + states * (2 if self._kind == "Bidirectional" else 1)
        count += self._config.get("merge_mode", "") is None
        count += bool(kwargs.get("return_attention_scores"))
        return _one_or_all(KerasNode(self, args, kwargs, count).outputs)

    def to_config(self) -> LayerConfig:
        saved = super().to_config()
        if self._kind == "TimeDistributed":
            saved.layers = [self._config["layer"].to_config()]
        saved.config = {key: _setting_as_saved(key, value) for key, value in saved.config.items()}
        return saved

    def _first_call(self) -> KerasNode:
        if not self._inbound_nodes:
            raise AttributeError(f"the layer `{self.name}` has never been called")
        return self._inbound_nodes[0]

    @property
    def input(self) -> Any:
        return _one_or_all(wiring.inputs_of(self._first_call()) or self._first_call().outputs)

    @property
    def output(self) -> Any:
        return _one_or_all(self._first_call().outputs)

    @property
    def input_shape(self) -> Any:
        return map_leaves(wiring.as_saved(self.input), lambda x: x.shape)

    @property
    def output_shape(self) -> Any:
        return map_leaves(wiring.as_saved(self.output), lambda x: x.shape)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("layers", "shape", "input", "output"):
            raise AttributeError(f"{type(self).__name__} has no `{name}` here")
        if name in self._config:
            return tuple(value) if isinstance(value := self._config[name], list) else value
        if name in _IGNORED_ATTRIBUTES:
            return symbols.Placeholder(f"`{name}`")
        needs = NeedsKeras(f"`{name}` of a layer")
        needs.is_final = name in ("add_weight", "enable_lora", "quantize")  # these change weights
        raise needs

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "trainable" or name not in vars(self).get("_config", ()):
            super().__setattr__(name, value)
        elif re.search("activation$|rate$|momentum|regularizer|constraint|initializer", name):
            self._config[name] = value
        else:
            raise NeedsKeras(f"changing `{name}` of a layer")


def _one_or_all(tensors: list[Any]) -> Any:
    return tensors if tensors[1:] else tensors[0]


def _setting_as_saved(key: str, value: Any) -> Any:
    if isinstance(value, Layer):
        settings = value.to_config().config
        return {"module": value._module, "class_name": value._kind, "config": settings}
    if isinstance(value, partial) and value.func.__module__.startswith("convcalc."):
        return value.args[-1]  # one of Keras's functions is saved as its name
    if key.endswith("activation") and callable(value):
        return {"class_name": "own function", "config": getattr(value, "__name__", "function")}
    return None if isinstance(value, symbols.Placeholder) else value


class InputLayer(Layer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        signature = signatures.keras_signature("Input")
        assert signature
        given = signature.bind(args, kwargs)
        if given.get("tensor") is not None:
            raise NeedsKeras("an Input of a `tensor`")
        self._batch_shape = signatures.given_batch_shape(wiring.as_saved(given))
        super().__init__(name=given.get("name"))
        self._like: Symbol | None = None
        """The tensor that it stands for, in a Lambda or a nested Sequential without a shape."""
        KerasNode(self, (), {})

    def take_shape(self) -> bool:
        shape = self._batch_shape or (self._like is not None and self._like.sizes())
        if shape:
            self.output.take_shape(shape[1:])
        return bool(shape)

    def to_config(self) -> LayerConfig:
        saved = super().to_config()
        saved.batch_shape = self._batch_shape
        return saved


class Lambda(Layer):
    """A layer whose function is run on symbolic tensors, and so becomes a small model."""

    def __init__(
        self,
        function: Any,
        output_shape: Any = None,
        mask: Any = None,
        arguments: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._function, self._arguments = function, arguments or {}
        self._graph: tuple[Any, Any] | None = None

    def _record(self, args: Any, kwargs: Any) -> Any:
        if not self._graph:
            given = wiring.as_saved(args[0])
            inputs = map_leaves(given, lambda x: _argument(x) if wiring.is_symbol(x) else x)
            outputs = wiring.as_saved(self._function(inputs, **self._arguments))
            self._graph = wiring.symbols_in(inputs), outputs
            if not wiring.symbols_in(outputs):
                raise NeedsKeras(f"the function of `{self.name}`")
        return _record_like(self, [wiring.symbols_in(args[0])], self._graph[1])

    def to_config(self) -> LayerConfig:
        inputs, outputs = self._graph or ((), ())
        return wiring.fill_functional(super().to_config(), inputs, outputs, symbols.config_of)


def _argument(symbol: Symbol) -> Any:
    layer = InputLayer(name=ACTIVE[-1].name_for("argument"))
    layer._like = symbol
    return layer.output


def _record_like(layer: Layer, args: Any, outputs: Any) -> Any:
    """Record a call, and return its results nested as `outputs` are."""
    own = wiring.symbols_in(outputs)
    made = dict(zip(map(id, own), KerasNode(layer, args, {}, len(own)).outputs, strict=True))
    return map_leaves(outputs, lambda each: made.get(id(each), each))


@cache
def layer_class(name: str) -> type[Layer] | None:
    signature = signatures.keras_signature(name)
    if signature and signature.name != name:
        return layer_class(signature.name)
    if not (signature or name in signatures.AUGMENTATIONS):
        return None
    return type(name, (Layer,), {"_signature": signature, "__module__": __name__})


class Model(Layer):
    def __init__(
        self, inputs: Any = None, outputs: Any = None, name: Any = None, **kwargs: Any
    ) -> None:
        inputs, outputs = kwargs.pop("input", inputs), kwargs.pop("output", outputs)
        for what, ends in ("inputs", inputs), ("outputs", outputs):
            if not wiring.symbols_in(ends):
                raise ValueError(f"the `{what}` of a Model must be tensors that come from an Input")
        super().__init__(name=name or ACTIVE[-1].name_for("Functional"))
        self._inputs, self._outputs = wiring.as_saved(inputs), wiring.as_saved(outputs)
        layers = wiring.calls_between(inputs, outputs)
        self._layers = [each for each in layers if isinstance(each, Layer)]
        if not all(isinstance(wiring.node_of(x).operation, InputLayer) for x in self.inputs):
            self._layers.insert(0, InputLayer())
        self.to_config()  # this raises for a graph that Keras would refuse
        if "trainable" in kwargs:
            self.trainable = kwargs["trainable"]

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers)

    layers_within = layers

    @property
    def inputs(self) -> list[Symbol]:
        return wiring.symbols_in(self._inputs)

    @property
    def outputs(self) -> list[Symbol]:
        return wiring.symbols_in(self._outputs)

    @property
    def input(self) -> Any:
        return self._inputs if isinstance(self._inputs, dict) else _one_or_all(self.inputs)

    @property
    def output(self) -> Any:
        return self._outputs if isinstance(self._outputs, dict) else _one_or_all(self.outputs)

    @property
    def given_shape(self) -> Any:
        return wiring.node_of(self.inputs[0]).operation.to_config().batch_shape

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
        if not wiring.symbols_in(inputs) and not isinstance(inputs, Layer):
            self.build(getattr(inputs, "shape", None))
            return symbols.Placeholder(f"what `{self.name}` gives for values")
        return super().__call__(inputs)

    def _record(self, args: Any, kwargs: Any) -> Any:
        if (given := len(wiring.symbols_in(args))) != len(self.inputs):
            raise ValueError(f"`{self.name}` has {counted(len(self.inputs), 'input')}, not {given}")
        return _record_like(self, args, self.output)

    def to_config(self) -> LayerConfig:
        saved = super().to_config()
        wiring.fill_functional(saved, self._inputs, self._outputs, symbols.config_of)
        symbols.check_count(saved.size)
        return saved


class Sequential(Model):
    """A Sequential calls its layers as they are added, or else once their outputs are needed."""

    def __init__(self, layers: Any = None, trainable: Any = True, name: Any = None) -> None:
        Layer.__init__(self, name=name, trainable=trainable)
        self._layers, self._names = [], set[str]()
        self._results: list[Any] = []
        """The input, and what each layer gives."""
        for layer in layers or ():
            self.add(layer)

    def add(self, layer: Any) -> None:
        if isinstance(layer, Symbol) and isinstance(wiring.node_of(layer).operation, InputLayer):
            layer = wiring.node_of(layer).operation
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
            self._first._like = wiring.symbols_in(args)[0]
        return super()._record(args, kwargs)

    def pop(self) -> Layer:
        del self._results[len(self._layers) :]
        self._names.discard(self._layers[-1].name)
        return self._layers.pop()

    def build(self, input_shape: Any = None) -> None:
        self._first._batch_shape = self._first._batch_shape or wiring.as_saved(input_shape)
        self._connect()

    @property
    def _first(self) -> Any:
        return wiring.node_of(self._inputs).operation

    @property
    def _inputs(self) -> Any:
        if not self._results:
            raise ValueError(f"`{self.name}` has no layers")
        return self._results[0]

    @property
    def _outputs(self) -> Any:
        return self._connect()
