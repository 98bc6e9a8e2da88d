"""A call of a PyTorch function: its kind, and the tensors in its arguments and its result."""

from collections.abc import Callable
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch

from convcalc.importers.pytorch.graph.values import TracedSize
from convcalc.importers.pytorch.ops import FUNCTIONS, TRANSLATIONS, Translation

# Most arguments are of these types, and `isinstance` is slow to say that they hold no tensor.
_PLAIN = {int, float, bool, str, type(None), slice, torch.Size, TracedSize}
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def tensors_in(value: object, kind: type = torch.Tensor) -> list[Any]:
    """Return the tensors, or the instances of `kind`, inside nested lists, tuples and dicts."""
    if isinstance(value, kind):
        return [value]
    found: list[Any] = []
    if isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _PLAIN:
                found += [item] if isinstance(item, kind) else tensors_in(item, kind)
    return found


def with_tensors(value: Any, change: Callable[[Any], Any], kind: Any = torch.Tensor) -> Any:
    """Return a call's arguments or result, with `change` made to each tensor, or each `kind`."""
    if isinstance(value, kind):
        return change(value)
    if not isinstance(value, (tuple, list, dict)):
        return value
    items = [
        each if type(each) in _PLAIN else with_tensors(each, change, kind)
        for each in (value.values() if isinstance(value, dict) else value)
    ]
    if isinstance(value, dict):
        return dict(zip(value, items, strict=True))
    return getattr(value, "_make", type(value))(items)


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def is_from_extension(self) -> bool:
        """Return whether an extension defines the operation, as torchvision does `nms`."""
        is_operator = isinstance(self.func, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
        return is_operator and not str(self.func).startswith("aten.")

    @property
    def is_training(self) -> bool:
        """Return whether a call of dropout drops anything."""
        by_position = self.args[2:] != (False,)
        return bool(self.kwargs.get("training", self.kwargs.get("train", by_position)))

    def changed(self, change: Callable[[torch.Tensor], Any]) -> "Call":
        """Return the call with `change` made to each tensor."""
        return Call(self.func, *with_tensors(self[1:], change))

    def run(self) -> Any:
        try:
            return self.func(*self.args, **self.kwargs)
        except RuntimeError:
            # The CPU lacks some kernels for half precision that the model's own device has.
            types = {each.dtype for each in tensors_in(self)}
            floats = {each.to_real() for each in types if each.is_floating_point or each.is_complex}
            if floats not in ({torch.float16}, {torch.bfloat16}):
                raise
        narrow = {torch.float32: floats.pop(), torch.complex64: torch.complex32}
        wide = {half: single for single, half in narrow.items()}
        args, kwargs = _converted(self[1:], wide)
        return _converted(self.func(*args, **kwargs), narrow)


def _converted(value: Any, types: dict[torch.dtype, torch.dtype]) -> Any:
    return with_tensors(value, lambda each: each.to(types.get(each.dtype, each.dtype)))


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class OpKind(Enum):
    METADATA = auto()
    """It reads no values, so it makes no row and does not use a parameter."""
    SIZE = auto()
    """It gives sizes or the device, which the tracer answers itself."""
    VIEW = auto()
    """It only picks or reorders cells, which costs nothing on the meta device."""
    CELLWISE = auto()
    """Its result lies in memory as its input does."""
    IMAGE = auto()
    """Its result is contiguous, unless its input has the channels last in memory."""
    CONTIGUOUS = auto()
    """Its result is contiguous."""
    SEQUENCE = auto()
    """Its result may not be contiguous, whatever its input is."""
    OTHER = auto()


_NAMES = {
    OpKind.METADATA: """dim ndim ndimension stride dtype layout requires_grad grad grad_fn
        element_size hash repr names version base storage_offset itemsize dir untyped_storage
        output_nr result_type set_grad_enabled""",
    OpKind.SIZE: "shape size len numel nelement device get_device format is_meta is_cpu",
    OpKind.VIEW: """view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze
        permute transpose swapaxes swapdims t T mT movedim moveaxis expand expand_as broadcast_to
        narrow select unbind split split_with_sizes tensor_split chunk contiguous detach data
        diagonal as_strided getitem to type type_as cpu cuda float double half bfloat16 long int
        bool clone""",
    OpKind.CELLWISE: f"""{" ".join(FUNCTIONS)} add radd sub subtract rsub mul multiply rmul div
        divide truediv true_divide rdiv rtruediv maximum minimum pow clamp clip clamp_min clamp_max
        hardtanh hardsigmoid leaky_relu rrelu elu celu gelu prelu threshold log_sigmoid erf sin cos
        sign round floor ceil where masked_fill lerp addcmul addcdiv lt le gt ge eq ne nan_to_num
        hardshrink softshrink tanhshrink zeros_like ones_like full_like dropout dropout1d dropout2d
        dropout3d alpha_dropout feature_alpha_dropout""",
    OpKind.IMAGE: """conv# conv_transpose# max_pool# avg_pool# adaptive_avg_pool# adaptive_max_pool#
        batch_norm group_norm interpolate pad pixel_shuffle pixel_unshuffle channel_shuffle cat
        concat concatenate""",
    OpKind.CONTIGUOUS: """linear matmul mm bmm addmm baddbmm layer_norm softmax log_softmax cumsum
        embedding repeat lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""",
    OpKind.SEQUENCE: f"""{" ".join(RECURRENT)} einsum multi_head_attention_forward
        scaled_dot_product_attention""",
}
_KINDS = {
    name.replace("#", f"{dims}d"): kind
    for kind, names in _NAMES.items()
    for name in names.split()
    for dims in (1, 2, 3)
}
# `float(x)` reads a value, and `x.float()` does not.
_CONVERSIONS = {"__float__", "__int__", "__bool__"}
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor"
_AUGMENTED = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}


def is_in_place(name: str) -> bool:
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


class OpInfo(NamedTuple):
    name: str
    """A function, its method, its operator and its in-place form all have the same name."""
    kind: OpKind
    is_in_place: bool
    translation: Translation | None

    def gives_view(self, call: Call) -> bool:
        """Return whether the call gives a view. An index with a list or a tensor gives a copy."""
        if self.name != "getitem":
            return self.kind is OpKind.VIEW
        index = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
        return not any(isinstance(item, list | torch.Tensor) for item in index)

    def target(self, call: Call) -> torch.Tensor | None:
        """Return the tensor that the call writes into, if any."""
        kwargs = call.kwargs
        if self.is_in_place or kwargs.get("inplace"):
            target = call.args[0] if call.args else kwargs.get("input", kwargs.get("tensor"))
        else:
            target = kwargs.get("out")
        return target if isinstance(target, torch.Tensor) else None

    def may_draw(self, call: Call) -> bool:
        """Return whether the call may draw random numbers. Of the layers, only dropout does."""
        if "dropout" in self.name:
            return call.is_training
        is_plain = self.kind is not OpKind.OTHER and self.name != "rrelu"
        is_plain |= self.name == "setitem"
        return bool(call.kwargs.get("dropout_p")) or not (self.translation or is_plain)


@cache
def op_info(func: Callable[..., Any]) -> OpInfo:
    name = getattr(func, "__name__", "script").partition(".")[0]
    in_place = is_in_place(name)
    if name == "__set__":
        return OpInfo(func.__self__.__name__, OpKind.OTHER, True, None)  # type: ignore[attr-defined]
    if name == "__get__":
        name = func.__self__.__name__  # type: ignore[attr-defined]
    elif in_place and name.startswith("__i"):
        name = name[3:]
    name = name if name in _CONVERSIONS else name.strip("_")
    is_question = name.startswith("is_") and name != "is_nonzero"
    kind = _KINDS.get(name, OpKind.METADATA if is_question else OpKind.OTHER)
    if name == "requires_grad" and in_place:
        kind = OpKind.VIEW
    return OpInfo(name, kind, in_place, TRANSLATIONS.get(name))
