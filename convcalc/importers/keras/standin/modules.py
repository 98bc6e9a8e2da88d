"""The modules of `keras` and `tensorflow`: their data sets, their functions, and every path they have had."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from convcalc.importers.datasets import KERAS_SETS
from convcalc.importers.keras.layers import MERGES
from convcalc.importers.keras.signatures import ACTIVATIONS, ALIASES, AUGMENTATIONS, KERAS_CLASSES
from convcalc.importers.keras.standin import layers, symbols
from convcalc.importers.keras.standin.symbols import ACTIVE, NeedsKeras, Placeholder
from convcalc.importers.keras.structure import is_keras_own, map_leaves
from convcalc.importers.keras.wiring import as_saved, is_symbol, symbols_in
from convcalc.importers.scripts.failures import Refusal
from convcalc.importers.scripts.run.patches import finding_first

_MOST_CELLS = 2**25


class ShapeOnlyArray:
    """An array that has a shape, and no values."""

    def __init__(self, shape: Sequence[int], classes: int | None = None) -> None:
        self.shape, self.ndim, self.classes = tuple(shape), len(shape), classes

    def __len__(self) -> int:
        return self.shape[0]

    def _empty_view(self) -> Any:
        import numpy as np

        return np.broadcast_to(np.uint8(0), self.shape)

    def reshape(self, *sizes: Any) -> "ShapeOnlyArray":
        return ShapeOnlyArray(self._empty_view().reshape(*sizes).shape, self.classes)

    def __getitem__(self, key: Any) -> "ShapeOnlyArray":
        return ShapeOnlyArray(self._empty_view()[key].shape)

    def astype(self, *args: Any, **kwargs: Any) -> "ShapeOnlyArray":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.classes = None

    def _combined(self, other: Any) -> "ShapeOnlyArray":
        import numpy as np

        return ShapeOnlyArray(np.broadcast_shapes(self.shape, getattr(other, "shape", ())))

    __add__ = __sub__ = __mul__ = __truediv__ = __rmul__ = _combined

    def mean(self, axis: Any = None) -> "ShapeOnlyArray":
        gone = range(self.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
        kept = (at for at in range(self.ndim) if at not in gone and at - self.ndim not in gone)
        return ShapeOnlyArray([self.shape[at] for at in kept])

    std = max = min = mean

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ == "unique" and self.classes and not (args[1:] or kwargs):
            return ShapeOnlyArray([self.classes])
        if function.__name__ in ("mean", "std", "max", "min"):
            return self.mean(*args[1:], **kwargs)
        if function.__name__ not in ("expand_dims", "reshape", "squeeze", "transpose"):
            self._values()
        return ShapeOnlyArray(function(self._empty_view(), *args[1:], **kwargs).shape, self.classes)

    def _values(self, *args: Any, **kwargs: Any) -> NoReturn:
        advice = "write out the sizes that the model takes from the data"
        raise Refusal("download-refused", "the model needs the values of a data set", advice)

    __array__ = __iter__ = __bool__ = __eq__ = __lt__ = __gt__ = _values
    __int__ = __index__ = __float__ = _values


def load_data(name: str, data_format: Callable[[], str], *args: Any, **kwargs: Any) -> Any:
    """Return one of Keras's image data sets as shapes alone, so that nothing is downloaded."""
    channels, side, classes, count = KERAS_SETS[name]
    image, label = ([side, side, 3], [1]) if channels == 3 else ([side, side], [])
    if data_format() == "channels_first" and image[2:]:
        image = image[::-1]
    if "coarse" in (*args, *kwargs.values()):
        classes = 20
    return tuple(
        (ShapeOnlyArray([n, *image]), ShapeOnlyArray([n, *label], classes)) for n in (count, 10_000)
    )


def one_hot(x: Any, num_classes: int | None = None, **_: Any) -> Any:
    """Stand for `to_categorical`, which drops a last axis of size 1."""
    import numpy as np

    labels: Any = x if isinstance(x, ShapeOnlyArray) else np.asarray(x, int)
    labels = labels[..., 0] if labels.shape[1:][-1:] == (1,) else labels
    count = num_classes or getattr(x, "classes", None) or int(labels.max()) + 1
    if isinstance(x, ShapeOnlyArray) or labels.size * count > _MOST_CELLS:
        return ShapeOnlyArray([*labels.shape, count])
    return (labels[..., None] == np.arange(count)).astype("float32")


_REDUCING = "mean sum max amax reduce_mean reduce_sum reduce_max"
# Each function has these arguments after its first. Those after a `*` are other names for them.
_ARGUMENTS = {
    " ".join(ACTIVATIONS): "",
    "abs absolute exp log sqrt rsqrt square negative reciprocal identity stop_gradient": "",
    "add subtract multiply divide true_divide maximum minimum pow power": "y * x2",
    "matmul": "b transpose_a transpose_b * x2",
    _REDUCING: "axis keepdims",
    "concat concatenate stack expand_dims squeeze softmax log_softmax l2_normalize": "axis",
    "relu": "negative_slope max_value threshold * alpha",
    "leaky_relu": "negative_slope * alpha",
    "elu": "alpha",
    "gelu": "approximate",
    "clip clip_by_value": "x_min x_max * clip_value_min clip_value_max",
    "cast": "dtype",
    "reshape": "shape * newshape",
    "transpose permute_dimensions": "axes * perm",
    "roll": "shift axis",
    "pad": "pad_width mode constant_values * paddings",
    "resize": "size interpolation * method antialias",
    "depth_to_space": "block_size",
}
_FUNCTIONS = {name: keys for names, keys in _ARGUMENTS.items() for name in names.split()}
# These defaults of a library differ from those that `operators` assumes.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "backend.concatenate": {"axis": -1},
    "backend.expand_dims": {"axis": -1},
    "ops.gelu": {"approximate": True},
}


def _apply(library: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    positional, _, others = (part.split() for part in _FUNCTIONS[name].partition("*"))
    kwargs.pop("name", None)
    if name in ("cast", "sqrt") and args and isinstance(args[0], int | float):
        return args[0] if name == "cast" else args[0] ** 0.5
    given = _DEFAULTS.get(f"{library}.{name}", {}) | dict(zip(positional, args[1:], strict=False))
    given |= kwargs
    operands = [given.pop(key) for key in ("y", "x2", "b") if key in given]
    has_unknown = args[len(positional) + 1 :] or kwargs.keys() - {*positional, *others}
    if has_unknown or symbols_in(given) or not symbols_in(args):
        raise NeedsKeras(f"this call of `{name}`")
    kind = "transpose" if name == "permute_dimensions" else name
    given = map_leaves(as_saved(given), lambda x: None if isinstance(x, Placeholder) else x)
    return symbols.operator(kind, args[0], *operands, **given)


def _split(key: str, x: Any, parts: Any = None, axis: int = 0, **named: Any) -> Any:
    """Record a split. TensorFlow takes the parts' sizes, and Keras the positions between them."""
    parts = named.get(key, parts)
    count = parts if isinstance(parts, int) else len(parts) + (key == "indices_or_sections")
    return symbols.operator("split", x, count=count, axis=axis, **{key: parts})


def _shape_when_run(x: Any) -> Any:
    """Stand for `tf.shape`, whose open sizes are known only once the model runs."""
    if not is_symbol(x):
        return x.shape
    return x.tracked([size or Placeholder("an open size") for size in x.sizes()])


def tensor_function(library: str, name: str) -> Any:
    """Return a function of the `library` "ops", "backend", "activations" or "tf", or None."""
    if name == "shape" and library != "ops":
        return _shape_when_run
    if name in ("shape", "int_shape", "ndim"):
        return lambda x: x.ndim if name == "ndim" else x.shape
    if name == "split":
        return partial(_split, "num_or_size_splits" if library == "tf" else "indices_or_sections")
    vars(function := partial(_apply, library, name))["__name__"] = name
    return function if name in _FUNCTIONS else None


_ROOT = re.compile(r"(tensorflow\.(compat\.v\d\.|python\.|contrib\.)?|tf_)keras\b(\.src\b)?")
_LIBRARIES = {
    **dict.fromkeys(["keras.ops", "keras.ops.nn", "keras.ops.numpy", "keras.ops.image"], "ops"),
    **dict.fromkeys(["tensorflow", "tensorflow.nn", "tensorflow.math", "tensorflow.image"], "tf"),
    "tensorflow.linalg": "tf",
    "keras.backend": "backend",
    "keras.activations": "activations",
}
# These modules change no figure. Each has the names that `import *` is likely to be wanted for.
_IRRELEVANT = {
    "optimizers": "Adam AdamW SGD RMSprop Adadelta Adagrad Adamax Nadam schedules",
    "callbacks": """Callback ModelCheckpoint EarlyStopping ReduceLROnPlateau LearningRateScheduler
        TensorBoard CSVLogger""",
    "regularizers": "l1 l2 l1_l2 L1 L2 L1L2",
    "initializers": """RandomNormal RandomUniform TruncatedNormal Constant Zeros Ones
        VarianceScaling HeNormal HeUniform GlorotNormal GlorotUniform he_normal he_uniform
        glorot_normal glorot_uniform""",
    "constraints": "max_norm MaxNorm non_neg NonNeg unit_norm UnitNorm",
    "losses": """binary_crossentropy categorical_crossentropy sparse_categorical_crossentropy
        mean_squared_error BinaryCrossentropy CategoricalCrossentropy SparseCategoricalCrossentropy""",
    "metrics": "AUC Precision Recall MeanIoU categorical_accuracy top_k_categorical_accuracy",
}
_IS_IRRELEVANT = re.compile(
    rf"\.({'|'.join(_IRRELEVANT)}|distribute|logging)\.|\.(plot_model|set_random_seed|set_seed"
    r"|name_scope|device|\w+_initializer|set_learning_phase)$"
)
_NEED_KERAS = """AdditiveAttention Attention EinsumDense GRUCell GroupQueryAttention LSTMCell Masking
    RNN SpectralNormalization TextVectorization Wrapper"""
_DTYPES = re.compile(r"tensorflow\.(b?float|u?int)\d+$")


def _set(key: str, value: Any) -> None:
    setattr(ACTIVE[-1], key, value)


def _merge(kind: str, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    made = layers.layer_class(kind)
    assert made
    return made(*args, **kwargs)(inputs)


_MODEL_CLASSES = layers.InputLayer, layers.Layer, layers.Lambda, layers.Model, layers.Sequential
_MODEL_PARTS: dict[str, Any] = {
    "Input": lambda *args, **kwargs: layers.InputLayer(*args, **kwargs).output,
    **{kind.__name__: kind for kind in _MODEL_CLASSES},
}
_UTILITIES: dict[str, Any] = {
    "image_data_format": lambda: ACTIVE[-1].data_format,
    "set_image_data_format": partial(_set, "data_format"),
    "floatx": lambda: ACTIVE[-1].dtype.rpartition("_")[2],
    "set_floatx": partial(_set, "dtype"),
    "set_global_policy": partial(_set, "dtype"),
    "set_dtype_policy": partial(_set, "dtype"),
    "clear_session": lambda **_: ACTIVE[-1].names.clear(),
    "epsilon": lambda: 1e-7,
    "to_categorical": one_hot,
}
_MERGING = {kind.lower(): partial(_merge, kind) for kind in MERGES}


def _in_layers(name: str) -> Any:
    if found := _MERGING.get(name) or layers.layer_class(name):
        return found
    if close := next((each for each in KERAS_CLASSES if each.lower() == name.lower()), None):
        return None if name.islower() else partial(_misspelt, name, close)
    return None


def _misspelt(name: str, close: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise AttributeError(f"Keras has no layer `{name}`; did you mean `{close}`?")


def look_up(dotted: str) -> Any:
    """Return what the stand-in has under a name such as `tensorflow.keras.layers.Dense`, or None."""
    dotted = _ROOT.sub("keras", dotted, count=1)
    owner, _, name = dotted.rpartition(".")
    if _IS_IRRELEVANT.search(dotted):
        return Placeholder(f"`{dotted}`")
    if _DTYPES.match(dotted):
        return name
    if dotted == "keras.backend.backend":
        return lambda: "tensorflow"
    if name == "load_data" and (data_set := owner.removeprefix("keras.datasets.")) in KERAS_SETS:
        return partial(load_data, data_set, _UTILITIES["image_data_format"])
    if owner.startswith("keras") and ".applications" not in owner:
        if found := _MODEL_PARTS.get(name) or _UTILITIES.get(name):
            return found
        if owner.startswith("keras.layers"):
            return _in_layers(name)
    return tensor_function(_LIBRARIES[owner], name) if owner in _LIBRARIES else None


def _star_names(module: str) -> list[str]:
    """Return the names that `from module import *` gives."""
    area = module.rpartition(".")[2]
    names = _IRRELEVANT.get(area, "").split()
    if area in ("keras", "layers", "models"):
        names += _MODEL_PARTS
    if ".layers" in module:
        kinds = [*KERAS_CLASSES, *_MERGING, *AUGMENTATIONS, *_NEED_KERAS.split()]
        aliases = (name.replace(own, alias) for name in kinds for alias, own in ALIASES.items())
        names += {*kinds, *aliases}
    return names


class _MissingModule(ModuleType):
    """A module, or something in one, that only the real package has."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        dotted = f"{self.__name__}.{name}"
        return name if _DTYPES.match(dotted) else type(self)(dotted)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NeedsKeras(f"`{self.__name__}`")

    __mro_entries__ = __iter__ = __call__


class _StandInModule(_MissingModule):
    """A module with what the stand-in has under its name."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return _star_names(self.__name__)
        if name == "__version__":
            return "2.16.0" if self.__name__ == "tensorflow" else "3.0.0"
        found = None if name.startswith("__") else look_up(f"{self.__name__}.{name}")
        return super().__getattr__(name) if found is None else found


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if is_keras_own(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandInModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _pop_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in filter(is_keras_own, list(sys.modules))}


@contextmanager
def standing_in(state: symbols.GlobalState) -> Iterator[None]:
    real = _pop_modules()
    ACTIVE.append(state)
    try:
        with finding_first(_Finder()):
            yield
    finally:
        ACTIVE.pop()
        _pop_modules()
        sys.modules.update(real)


@contextmanager
def around_keras(keras: ModuleType) -> Iterator[None]:
    """Let code that imports `tensorflow.keras` run on a Keras 3 that has another backend."""
    # Keras remembers its first answer to this, which must not be about the shell.
    _ = sys.modules["keras.src.utils.module_utils"].tensorflow.available
    shell: dict[str, Any] = {name: _MissingModule(name) for name in ("tensorflow", "tensorflow.nn")}
    vars(shell["tensorflow"]).update(keras=keras, nn=shell["tensorflow.nn"], __path__=[])
    for name in filter(partial(hasattr, keras.ops), ACTIVATIONS):
        setattr(shell["tensorflow.nn"], name, getattr(keras.ops, name))
    for name in filter(is_keras_own, list(sys.modules)):
        shell[f"tensorflow.{name}"] = sys.modules[name]
    sys.modules.update(shell)
    try:
        yield
    finally:
        for name in shell:
            sys.modules.pop(name, None)
