"""Reading live models, and code that the stand-in cannot read, with the installed Keras."""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from convcalc.core.spec.document import Document
from convcalc.diagnostics import Diagnostic, Source, SpecError, UsageError
from convcalc.importers import Reader
from convcalc.importers.builder import Tensor, Unread
from convcalc.importers.datasets import KERAS_SETS
from convcalc.importers.keras import structure, wiring
from convcalc.importers.keras.live.recorder import Keras2, Recorder, failed_call
from convcalc.importers.keras.rows import map_tensors, tensors_in
from convcalc.importers.keras.signatures import KERAS_CLASSES, keras_signature
from convcalc.importers.keras.standin import modules
from convcalc.importers.keras.standin.symbols import Misspellings, Placeholder
from convcalc.importers.keras.structure import Arguments, KerasWeight, LayerConfig, ModelConfig
from convcalc.importers.keras.translation import translate
from convcalc.importers.options import Translate, with_settings
from convcalc.importers.scripts.session import Script, Session
from convcalc.importers.time_limit import OutOfTime, time_limit

_SKIPPED_METHODS = (
    "compile fit evaluate predict train_on_batch summary save save_weights load_weights export"
)


def read_model(model: Any) -> Reader:
    """Return the reader of a live model of `keras` or `tf_keras`."""
    modules_of_bases = (each.__module__ for each in type(model).__mro__)
    package = next(filter(structure.is_keras_own, modules_of_bases))
    keras = import_module(package[: package.index("keras")] + "keras")
    recorder = Recorder(Source(model.name, is_file=False), keras)

    def translated(input: Any, overrides: Mapping[str, Any]) -> Document:
        try:
            with recorder.recording(model), time_limit():
                return _Describer(recorder, model).translate(model.name, input, overrides)
        except OutOfTime as error:
            raise SpecError(recorder.failure(error, f"while calling {model.name}")) from None

    return partial(with_settings, translated)


class _Describer:
    """It describes a live model. In a script, that may be the exception that stopped its building."""

    def __init__(self, recorder: Recorder, model: Any) -> None:
        self.recorder, self.version, self.model = recorder, recorder.version, model
        self.keras = self.version.keras
        self._operands: dict[int, Any] = {}
        """For each weight that operators read, the first of those operators."""

    def translate(self, name: str, input: Any, overrides: Mapping[str, Any]) -> Document:
        if isinstance(self.model, BaseException):
            saved = wiring.model_up_to(failed_call(self.model), self.describe)
            saved.failure = self.recorder.failure(self.model, f"while building {name}")
        else:
            saved = self.describe(self.model)
        saved.name, is_keras2 = name, isinstance(self.version, Keras2)
        config = ModelConfig(saved, is_keras2, "Keras", self.unused, self.recorder.misspellings)
        return translate(config, self.recorder.source, input, overrides)

    def describe(self, layer: Any) -> LayerConfig:
        kind, module = type(layer).__name__, type(layer).__module__
        saved = LayerConfig(layer.name, kind, {}, module, identity=layer)
        saved.span, saved.size_uses = self.recorder.span_of(layer), self.recorder.size_uses[layer]
        saved.is_custom = not structure.is_keras_own(module)
        registered = self.keras.utils.get_registered_name(type(layer))
        if registered.startswith(structure.EXPORTED):
            saved.kind, saved.is_custom = registered, False
        stock, method = "" if saved.is_custom else kind, type(layer).call
        call = method.__qualname__ if structure.is_keras_own(method.__module__) else ""
        if stock == "InputLayer":
            saved.batch_shape = wiring.as_saved(self.version.build_shape(layer))
        elif call == "Sequential.call" or stock == "Pipeline":
            parts = _sublayers(layer)[:1]
            first = (each for each in parts if isinstance(each, self.keras.layers.InputLayer))
            saved.layers = [*map(self.describe, dict.fromkeys([*first, *layer.layers]))]
            for start in saved.layers[:1]:
                start = start.layers[0] if start.inputs and start.layers else start
                saved.batch_shape = start.batch_shape
        elif call == "Functional.call":
            wiring.fill_functional(saved, *self.version.inputs_and_outputs(layer), self.describe)
        elif stock == "TimeDistributed":
            saved.layers = [self.describe(layer.layer)]
        else:
            self._describe_single(layer, saved)
        # Keras 3.0 trains the weights that a layer makes after it was frozen.
        is_trained = any(each.is_trained for each in saved.weights or ())
        saved.config["trainable"] = getattr(layer, "trainable", True) or is_trained
        return saved

    def _describe_single(self, layer: Any, saved: LayerConfig) -> None:
        saved.config, saved.measure = _settings(layer), partial(self.measure, layer, saved)
        if not self._is_layer(layer):
            held = self._weights(self.model)
            arguments = wiring.as_saved(wiring.arguments_of(layer._inbound_nodes[0]))
            operands = map(id, structure.leaves(arguments))
            readers = {key: self._operands.setdefault(key, layer) for key in held.keys() & operands}
            saved.weights = [held[key] for key in readers if readers[key] is layer]
            return
        saved.weights = [*self._weights(layer).values()] if layer.built else None
        saved.batch_shape = wiring.as_saved(self.version.build_shape(layer))
        if saved.is_custom or saved.kind == "Lambda":
            saved.trace = partial(self._trace, layer, saved)
            for each in _all_sublayers(layer):
                layout = {"data_format": vars(each).get("data_format")}
                saved.sublayers.append(LayerConfig("", type(each).__name__, layout))

    def _is_layer(self, each: Any) -> bool:
        """Tell layers from operators, which Keras 2 wraps in layers."""
        is_operator = type(each).__name__ in structure.TF_OPERATORS
        return isinstance(each, self.keras.layers.Layer) and not is_operator

    def _weights(self, each: Any) -> dict[int, KerasWeight]:
        return self.version.weights(each) if self._is_layer(each) else {}

    def measure(self, layer: Any, saved: LayerConfig, call: Arguments) -> list[Any]:
        """Call the layer on symbolic tensors, which also builds it, and return its outputs' shapes."""
        # A size shows whether the layer keeps the batch, which None would hide.
        batch = next(structure.leaves(saved.batch_shape)) or 2
        args, kwargs, _ = _symbolic_arguments(self.keras, layer, call, batch)
        try:
            shapes = [list(each.shape) for each in wiring.symbols_in(layer(*args, **kwargs))]
        except Exception as error:
            raise Unread(self._failure(error, saved)) from None
        if self._is_layer(layer):
            saved.weights = [*self._weights(layer).values()]
        return [[None, *shape[1:]] if shape[:1] == [batch] else shape for shape in shapes]

    def _failure(self, error: Exception, saved: LayerConfig) -> Diagnostic:
        return self.recorder.failure(error, f"in `{saved.name}` ({saved.kind})")

    def _trace(self, layer: Any, saved: LayerConfig, call: Arguments) -> LayerConfig | None:
        model = LayerConfig(saved.name, saved.kind, {})
        try:
            if any(shape[:1] != [None] or 0 in shape for shape in self.measure(layer, saved, call)):
                message = f"`{saved.name}` changes the batch axis, or gives nothing"
                model.failure = Diagnostic("unsupported-operation", message, saved.span)
        except Unread as stop:
            model.failure = stop.why
        # Symbolic calls do not show all that a layer does with weights of its own.
        has_own = self.version.has_own_weights(layer)
        if has_own and layer is not self.model and not model.failure:
            return None
        args, kwargs, inputs = _symbolic_arguments(self.keras, layer, call)
        if "training" in inspect.signature(layer.call).parameters and len(args) == 1:
            kwargs.setdefault("training", False)
        try:
            outputs = wiring.symbols_in(layer.call(*args, **kwargs))
            return wiring.fill_functional(model, inputs, outputs, self.describe)
        except Exception as error:
            if not model.failure:
                return None  # it needs values, or its backend's own functions
            # This error is the plain one, without the text that Keras wraps around it.
            model.failure = self._failure(error, saved)
            if (end := failed_call(error)) is None:
                raise Unread(model.failure) from None
            return wiring.fill_functional(model, inputs, end, self.describe)

    def unused(self, done: Set[LayerConfig]) -> list[KerasWeight]:
        """Return the weights that no row has."""
        used = {key for saved in done for key in self._weights(saved.identity)}
        readers = {saved.identity for saved in done}
        used |= {key for key, reader in self._operands.items() if reader in readers}
        layers = getattr(self.model, "layers", ())
        names = {key: layer.name for layer in layers for key in self._weights(layer)}
        left = {key: each for key, each in self._weights(self.model).items() if key not in used}
        return [weight._replace(layer=names.get(key, "")) for key, weight in left.items()]


def measure_recorded(package: str, saved: LayerConfig, call: Arguments) -> list[Any]:
    """Measure a call that the stand-in recorded, by making Keras's own layer or function anew."""
    # Settings that are None are left to Keras, unless None means something of its own.
    settings = {k: v for k, v in saved.config.items() if v is not None or k == "merge_mode"}
    # If Keras cannot be imported or refuses the call, the shape stays unknown.
    with suppress(Exception), Recorder(Source(""), keras := _import_keras(package)).recording():
        if saved.module == "keras.ops":
            args, _ = _with_inputs(keras, call, None)
            results = getattr(keras.ops, structure.snake_case(saved.kind))(*args, **settings)
            return [list(each.shape) for each in wiring.symbols_in(results)]
        layer = getattr(keras.layers, saved.kind).from_config(settings)
        return _Describer(Recorder(Source(""), keras), layer).measure(layer, saved, call)
    return [None]


def _sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(recursive=False, include_self=False))


def _all_sublayers(layer: Any) -> list[Any]:
    return [inner for each in _sublayers(layer) for inner in (each, *_all_sublayers(each))]


def _settings(layer: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    with suppress(Exception):  # a class of the user's need not have any
        config = wiring.as_saved(layer.get_config())
        text = json.dumps(config, default=lambda each: type(each).__name__)
        settings = json.loads(text, object_hook=structure.unwrapped)
    function = getattr(layer, "activation", None)
    if inspect.isfunction(function) and not structure.is_keras_own(str(function.__module__)):
        settings["activation"] = {"class_name": "own function", "config": function.__name__}
    return settings


def _with_inputs(keras: Any, call: Arguments, batch: int | None, like: Sequence[Any] = ()) -> Any:
    """Return the arguments with an Input for each tensor, of the dtype that it has in `like`."""
    dtypes = {x: each.dtype for x, each in zip(tensors_in(list(call)), like, strict=False)}

    def as_input(x: Tensor) -> Any:
        return keras.Input(x.shape.axes, batch, dtype=dtypes.get(x)) if x.shape else x

    return map_tensors(list(call), as_input)


def _symbolic_arguments(
    keras: Any, layer: Any, call: Arguments, batch: int | None = None
) -> tuple[list[Any], dict[str, Any], list[Any]]:
    """Return the call's arguments as Keras takes them, and the Inputs among those."""
    first_call = wiring.inputs_of(layer._inbound_nodes[0]) if layer._inbound_nodes else []
    args, kwargs = _with_inputs(keras, call, batch, first_call)
    parameters = inspect.signature(layer.call).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    if len(args) == 1 and isinstance(args[0], list) and len(required) == len(args[0]) > 1:
        args = args[0]  # the model's inputs, for `call(self, left, right)`
    return args, kwargs, wiring.symbols_in([args, kwargs])


def _import_keras(package: str) -> Any:
    """Import Keras on any installed backend, since they all give the same figures."""
    backend = next(filter(find_spec, ("tensorflow", "jax", "torch")), "tensorflow")
    os.environ.setdefault("KERAS_BACKEND", backend)
    try:
        return import_module(package)
    except Exception as error:
        wanted = "keras jax" if package == "keras" else package
        message = f"this code needs Keras, which cannot be imported ({error})"
        raise UsageError(f"{message}: run pip install {wanted}") from None


def _skipped_method(name: str) -> Callable[..., Placeholder]:
    return lambda *args, **kwargs: Placeholder(f"what `{name}` gives")


def _skip_training_and_downloads(keras: Any) -> None:
    """Replace those functions for good, since a script's process is thrown away."""
    get_file, to_categorical = keras.utils.get_file, keras.utils.to_categorical

    def get_file_but_weights(*args: Any, **kwargs: Any) -> Any:
        is_for_weights = ".applications." in sys._getframe(1).f_globals["__name__"]
        return "" if is_for_weights else get_file(*args, **kwargs)

    def to_categorical_of_any(y: Any, *args: Any, **kwargs: Any) -> Any:
        encode = modules.one_hot if isinstance(y, modules.ShapeOnlyArray) else to_categorical
        return encode(y, *args, **kwargs)

    replacements: dict[Any, Any] = {
        get_file: get_file_but_weights,
        to_categorical: to_categorical_of_any,
        keras.utils.plot_model: _skipped_method("plot_model"),
    }
    for name in KERAS_SETS:
        loader = getattr(keras.datasets, name).load_data
        replacements[loader] = partial(modules.load_data, name, keras.backend.image_data_format)
    # Each version gives these functions out under several paths, such as `tensorflow.keras`.
    for module in [module for path, module in sys.modules.items() if structure.is_keras_own(path)]:
        for function, replacement in replacements.items():
            if vars(module).get(name := function.__name__) is function:
                setattr(module, name, replacement)
    for name in _SKIPPED_METHODS.split():
        setattr(keras.Model, name, _skipped_method(name))
    if not hasattr(image := keras.preprocessing.image, "ImageDataGenerator"):
        # Keras 3 gives this out only through TensorFlow.
        legacy = import_module("keras.src.legacy.preprocessing.image")
        image.ImageDataGenerator = legacy.ImageDataGenerator


def _respell_keywords(kind: Any, name: str, misspellings: Misspellings) -> None:
    """Let a layer class try again with the right spelling, where it refuses a keyword."""
    original, signature = kind.__init__, keras_signature(name)

    def init(layer: Any, *args: Any, **kwargs: Any) -> None:
        try:
            original(layer, *args, **kwargs)
        except (TypeError, ValueError):
            if not (signature and signature.misspelt(kwargs)):
                raise
            original(layer, *args, **misspellings.respelled(layer, signature, kwargs))

    vars(init)["__signature__"] = inspect.signature(original)
    kind.__init__ = init


class KerasRunner:
    """It runs a script with the installed Keras."""

    def __init__(self, script: Script, package: str) -> None:
        self.keras = _import_keras(package)
        _skip_training_and_downloads(self.keras)
        self.recorder = Recorder(Source(script.source), self.keras)
        self.session = Session(script, self.recorder.places, self._context)
        for name in (KERAS_CLASSES.keys() - {"Input"}) & {*dir(self.keras.layers)}:
            _respell_keywords(getattr(self.keras.layers, name), name, self.recorder.misspellings)

    @contextmanager
    def _context(self) -> Iterator[None]:
        shell = nullcontext() if find_spec("tensorflow") else modules.around_keras(self.keras)
        with shell, self.recorder.recording():
            yield

    def translation(self, args: Mapping[str, Any]) -> Translate:
        session = self.session
        try:
            with self.recorder.tracking_sizes():
                model = session.built(args, self.keras.layers.Layer, "a Keras model")
        except SpecError as error:
            model = getattr(error.__context__, "cause", error.__context__)
            if failed_call(model) is None:
                raise

        def read(input: Any, overrides: Mapping[str, Any]) -> Document:
            with self.recorder.recording(model):
                return _Describer(self.recorder, model).translate(session.name, input, overrides)

        doing = f"while calling {session.name}"
        return lambda input, overrides: session.run(partial(read, input, overrides), doing)
