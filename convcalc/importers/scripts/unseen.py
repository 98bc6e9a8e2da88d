"""Writes and processes that raise no audit event of their own, made to raise one for the guard."""

import os
import sys
from collections.abc import Callable
from typing import Any

from convcalc.importers.scripts.patching import Around, Patches
from convcalc.importers.scripts.places import is_library


# These two run among the globals of the function that they replace, so they import `sys` anew.
def _saver(*args: Any, **kwargs: Any) -> None:
    __import__("sys").audit("convcalc.save")


def _launcher(*args: Any, **kwargs: Any) -> None:
    __import__("sys").audit("convcalc.process")


def _database_opener(original: Callable[..., Any]) -> Callable[..., Any]:
    def opener(file: Any, flag: str = "r", *args: Any, **kwargs: Any) -> Any:
        if flag != "r":
            sys.audit("convcalc.write", file)
        return original(file, flag, *args, **kwargs)

    return opener


def _hdf5_opener(original: Callable[..., None]) -> Callable[..., None]:
    def opener(file: object, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "r" and isinstance(name, str | bytes | os.PathLike):
            sys.audit("convcalc.write", name)
        original(file, name, mode, *args, **kwargs)

    return opener


def _thread_starter(start: Callable[..., None]) -> Callable[..., None]:
    """A thread of the user's could go on to write after the guard has ended."""

    def starter(thread: object) -> None:
        if not is_library(sys._getframe(1).f_code.co_filename):
            sys.audit("convcalc.process")
        start(thread)

    return starter


def _savers(names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), _saver)


UNSEEN: Patches = {
    "torch.serialization": _savers("save"),
    "torch._C": _savers("""
        PyTorchFileWriter.__init__ ScriptModule.save ScriptFunction.save
        ScriptModule._save_for_mobile _save_jit_module _save_mobile_module
    """),
    "torch.jit._serialization": _savers("save save_jit_module_to_flatbuffer"),
    "torch.onnx": _savers("export dynamo_export"),
    "torch.onnx.utils": _savers("export"),
    "torch.export": _savers("save"),
    "torch.distributed.checkpoint.state_dict_saver": _savers("save async_save save_state_dict"),
    "torchvision.io.image": _savers("write_file"),
    "safetensors": _savers("serialize_file"),
    **{f"safetensors.{kind}": _savers("save_file save_model") for kind in ("torch", "numpy")},
    "keras.src.saving.saving_api": _savers("save_model save_weights"),
    "tensorflow.python.lib.io.file_io": _savers("FileIO._prewrite_check delete_file_v2"),
    "tensorflow.python.saved_model.save": _savers("save"),
    "tensorflow.python.checkpoint.checkpoint": _savers("Checkpoint.write Checkpoint.save"),
    "tensorflow.python.ops.gen_io_ops": _savers("write_file"),
    "cv2": _savers("imwrite VideoWriter"),
    "pyarrow.parquet.core": _savers("ParquetWriter.__init__"),
    "pyarrow.feather": _savers("write_feather"),
    "h5py._hl.files": {"File.__init__": Around(_hdf5_opener)},
    "dbm": {"open": Around(_database_opener)},
    "threading": {"Thread.start": Around(_thread_starter)},
    "multiprocessing.process": {"BaseProcess.start": _launcher},
}
