"""The formats that a model can come in. A spec is whatever is none of them."""

import os
import re
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from convcalc.diagnostics import Source, UsageError, missing_extra
from convcalc.importers import KERAS_PACKAGES, Reader

_CODE = re.compile(r"(.+\.(?:py|ipynb)|[A-Za-z_]\w*(?:\.\w+)*):([^\W\d][\w.]*)", re.IGNORECASE)
PART_OF_FILE = re.compile(r"(.+\.(?:ya?ml|json)):([\w.-]+)", re.IGNORECASE)


class ReadRequest(NamedTuple):
    source: Source
    """It holds a file's first bytes, if the file was recognised by those."""
    args: Mapping[str, Any]
    model: Any = None
    """The live model, if one was handed over."""


class Format(NamedTuple):
    open: Callable[[ReadRequest], Reader]
    suffixes: tuple[str, ...] = ()
    start: re.Pattern[str] | None = None
    """It matches the beginning of its text, whatever the file is called."""
    drops: frozenset[str] = frozenset()
    """What a model in it may lack although the network has it, so that `diff` lets it pass."""


def _open_code(request: ReadRequest) -> Reader:
    from convcalc.importers.scripts.process import isolated

    return isolated(_run_code, request, request.source.name)


def _run_code(request: ReadRequest) -> Reader:
    from convcalc.importers.scripts.session import Script

    script = Script(request.source.name, request.args)
    if script.is_keras:
        from convcalc.importers.keras.code import read_code

        return read_code(script, request.args)
    if script.where in ("timm", "torchvision") and not find_spec(script.where):
        raise UsageError(f"{script.source} needs {script.where}: run pip install {script.where}")
    if not find_spec("torch"):
        raise missing_extra("pytorch", "reading a PyTorch model")
    from convcalc.importers.pytorch.build.loading import script_reader

    return script_reader(script, request.args)


def _open_keras(request: ReadRequest) -> Reader:
    from convcalc.importers.keras.saved import read_file

    return read_file(request.source)


def _open_onnx(request: ReadRequest) -> Reader:
    from convcalc.importers.onnx import read_onnx

    return partial(read_onnx, Path(request.source.name))


def _open_live_pytorch(request: ReadRequest) -> Reader:
    from convcalc.importers.pytorch.reading import live_reader

    return live_reader(request.model, request.args)


def _open_live_keras(request: ReadRequest) -> Reader:
    from convcalc.importers.keras.live.reading import read_model

    return read_model(request.model)


LIVE_PYTORCH, LIVE_KERAS = Format(_open_live_pytorch), Format(_open_live_keras)
CODE = Format(_open_code, (".py", ".ipynb"), drops=frozenset({"final softmax"}))
_KERAS_JSON = re.compile(r'\s*"?\s*\{.*?"(class_name|modelTopology|weightsManifest)\\?"\s*:')
_NOT_IN_ONNX = frozenset({"final softmax", "training", "dropout", "freezing"})
FORMATS = (
    CODE,
    Format(_open_keras, (".keras", ".h5", ".hdf5"), _KERAS_JSON),
    Format(_open_onnx, (".onnx",), drops=_NOT_IN_ONNX),
)

_TO_ONNX = "give the .onnx file"
_REWRITE = f"write its layers as a spec, or convert it to ONNX and {_TO_ONNX}"
# Each has what such a file is, and what to give instead.
_NOT_READ = {
    ".pt .pth .pkl .pickle .ckpt .bin .joblib": (
        "a pickle, which could run code when opened",
        "name the model's class, as in model.py:Net",
    ),
    ".safetensors .npz .gguf": (
        "a file of weights alone, which does not say how they are connected",
        "give the code that builds the model, as in model.py:Net",
    ),
    ".tflite": (
        "a TFLite model, which convcalc does not read",
        "give the Keras model that it came from, or convert it with "
        f"`python -m tf2onnx.convert --tflite FILE --output model.onnx` and {_TO_ONNX}",
    ),
    ".pb .pbtxt": (
        "a TensorFlow graph or SavedModel, which convcalc does not read",
        f"save the Keras model as model.keras, or convert it with tf2onnx and {_TO_ONNX}",
    ),
    ".cfg .weights": ("a Darknet model, which convcalc does not read", _REWRITE),
    ".prototxt .caffemodel": ("a Caffe model, which convcalc does not read", _REWRITE),
    ".mlmodel .mlpackage .engine .trt .plan .pte .ptl .torchscript": (
        "a model compiled for deployment, which convcalc does not read",
        "give the PyTorch code, Keras model or ONNX file that it came from",
    ),
    ".png .jpg .jpeg .svg .pdf .docx .xlsx": (
        "a picture or a document, which convcalc does not read",
        "type the network in words, as in `convcalc 32x32x3 conv 6 f=5 pool 2 fc 10`",
    ),
}


def check_is_read(path: Path) -> None:
    """Refuse a format that convcalc does not read, before it is taken for a broken spec."""
    suffix = ".pb" if (path / "saved_model.pb").exists() else path.suffix.lower()
    for suffixes, (what, way_round) in _NOT_READ.items():
        if suffix in suffixes.split():
            raise UsageError(f"{path} is {what}; {way_round}")


def format_named(source: str) -> Format | None:
    """Return the format that a SOURCE's name tells."""
    if _CODE.fullmatch(source) and not (os.path.exists(source) or PART_OF_FILE.fullmatch(source)):
        return CODE
    return next((each for each in FORMATS if source.lower().endswith(each.suffixes)), None)


def format_of_live(model: object) -> Format | None:
    """Return a live model's format. Keras comes first, as its models may be PyTorch modules too."""
    classes = {(each.__module__.partition(".")[0], each.__name__) for each in type(model).__mro__}
    if any(name == "Layer" and package in KERAS_PACKAGES for package, name in classes):
        return LIVE_KERAS
    return LIVE_PYTORCH if ("torch", "Module") in classes else None


def format_of(text: Source) -> Format | None:
    """Return the format that the beginning of a text tells."""
    start = "".join(Source("", text.data[:2000]).lines)
    return next((each for each in FORMATS if each.start and each.start.match(start)), None)


def runs_code(source: str) -> bool:
    return format_named(source) is CODE and not os.path.isdir(source)


def lost_in_format(source: str) -> frozenset[str]:
    return found.drops if (found := format_named(source)) else frozenset()
