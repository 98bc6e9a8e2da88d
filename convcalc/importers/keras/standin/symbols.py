"""The stand-in's symbolic tensors, the calls that make them, and the state that Keras would keep."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from convcalc.core.layers import Shape
from convcalc.core.spec.document import MOST_LAYERS
from convcalc.diagnostics import Diagnostic, Source, SpecError
from convcalc.importers.builder import Tensor, Unread
from convcalc.importers.keras import structure
from convcalc.importers.keras.rows import LayerCall, tensors_in
from convcalc.importers.keras.signatures import Signature
from convcalc.importers.keras.structure import Arguments, LayerConfig, SizeUse, TrackedShape
from convcalc.importers.keras.translation import new_builder, run_call
from convcalc.importers.keras.wiring import as_saved, is_symbol, node_of, nodes_before, symbols_in
from convcalc.importers.scripts.failures import Interruption, Refusal
from convcalc.importers.scripts.places import Places


class NeedsKeras(Interruption):
    def __init__(self, what: str) -> None:
        super().__init__("model-error", what)


class Misspellings(dict[Hashable, Diagnostic]):
    """The error of each layer that was given a keyword which Keras lacks.

    The code goes on with the right spelling, so that the table has the rows before that layer.
    """

    def __init__(self, places: Places) -> None:
        self._places = places

    def respelled(self, layer: Any, signature: Signature, kwargs: dict[str, Any]) -> dict[str, Any]:
        for key, meant in signature.misspelt(kwargs).items():
            span = self._places.span(self._places.here())
            self.setdefault(layer, Diagnostic("model-error", signature.complaint(key, meant), span))
            kwargs = {meant: kwargs[key], **kwargs} if meant else dict(kwargs)
            del kwargs[key]
        return kwargs


@dataclass
class GlobalState:
    """What Keras keeps for the whole process."""

    places: Places
    misspellings: Misspellings
    data_format: str = "channels_last"
    dtype: str = "float32"
    names: Counter[str] = field(default_factory=Counter)

    def name_for(self, kind: str) -> str:
        name = structure.snake_case(kind)
        self.names[name] += 1
        check_count(self.names[name])
        return name if self.names[name] == 1 else f"{name}_{self.names[name] - 1}"


ACTIVE: list[GlobalState] = []
"""Its last item is the state of the code that is running."""


def check_count(layers: int) -> None:
    if layers > MOST_LAYERS:
        raise Refusal("limit", f"the model has more than {MOST_LAYERS:,} layers")


class Placeholder:
    """It stands for an optimizer, a callback or the like. Code may pass it around, but not read it."""

    def __init__(self, what: str = "", *args: Any, **kwargs: Any) -> None:
        self._what = what

    def __getattr__(self, name: str) -> "Placeholder":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "Placeholder":
        return self._needs_value() if symbols_in([args, kwargs]) else self

    def __getitem__(self, key: Any) -> "Placeholder":
        return self

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (Placeholder,)

    def __enter__(self) -> "Placeholder":
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __format__(self, form: str) -> str:
        return "..."

    def _needs_value(self, *other: Any) -> NoReturn:
        raise NeedsKeras(getattr(self, "_what", "") or "this object")

    __bool__ = __len__ = __iter__ = __int__ = __float__ = __index__ = _needs_value
    __eq__ = __lt__ = __gt__ = __le__ = __ge__ = _needs_value
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __rmul__ = _needs_value
    __hash__ = object.__hash__


# An open size is tried at both, and whatever differs between them is open too.
_TRIAL_SIZES = (512, 1024)


class UnbuildableShape(Interruption):
    """The code asks for a shape that does not exist, as Keras would have refused an earlier layer."""

    def __init__(self, symbol: "Symbol") -> None:
        message = "the code, as it is written, stops at this shape of a layer that cannot be built"
        advice = "make the change in the code, as --input and --set do not run it again"
        super().__init__("model-error", message, advice)
        self.symbol = symbol


class KerasNode:
    """One call of a layer or an operator."""

    def __init__(self, operation: "Operation", args: Any, kwargs: Any, count: int = 1) -> None:
        self.operation, self.arguments = operation, Arguments(as_saved(args), as_saved(kwargs))
        call = len(operation._inbound_nodes)
        self.outputs = [Symbol(operation, call, position) for position in range(count)]
        operation._inbound_nodes.append(self)

    def try_sizes(self) -> None:
        tried = [self._outputs_at(index) for index in range(len(_TRIAL_SIZES))]
        for symbol, *tensors in zip(self.outputs, *tried, strict=False):
            if not all(x.shape for x in tensors):
                raise UnbuildableShape(symbol)
            symbol.trial_shapes = [x.shape.axes for x in tensors]

    def _outputs_at(self, index: int) -> list[Tensor]:
        saved = self.operation.to_config()
        builder = new_builder(saved, Source(""))

        def tensor(value: Any) -> Any:
            if not is_symbol(value):
                return value
            if value.frames[index]:
                builder.folded[str(id(value))] = value.frames[index]
            shape = Shape(value.trial_shapes[index], builder.context.channels_first)
            return Tensor(str(id(value)), shape)

        try:
            arguments = Arguments(*structure.map_leaves(list(self.arguments), tensor))
            results = tensors_in(run_call(LayerCall(builder, saved, saved.name), arguments))
        except (Unread, SpecError) as stop:
            if isinstance(stop, Unread) and stop.why.code != "bad-model":
                raise NeedsKeras(f"the shape that `{saved.name}` gives") from None
            raise UnbuildableShape(self.outputs[0]) from None
        for symbol, x in zip(self.outputs, results, strict=False):
            symbol.frames[index] = builder.folded.get(x.name, ())
        return results


class Operation:
    """An operator such as `+`. As in Keras, it is also the base class of layers."""

    _module = "keras.ops"

    def __init__(self, kind: str, config: dict[str, Any], name: str | None = None) -> None:
        settings = ACTIVE[-1]
        self._kind, self._config, self._name = kind, config, name or settings.name_for(kind)
        self._inbound_nodes: list[KerasNode] = []
        self._place = settings.places.here()
        self._size_uses: list[SizeUse] = []

    @property
    def name(self) -> str:
        return self._name

    @name.setter
    def name(self, name: str) -> None:
        self._name = name

    def to_config(self) -> LayerConfig:
        saved = LayerConfig(self.name, self._kind, as_saved(self._config), self._module)
        saved.span = ACTIVE[-1].places.span(self._place)
        saved.identity, saved.size_uses = self, self._size_uses
        return saved


def config_of(operation: Operation) -> LayerConfig:
    return operation.to_config()


def operator(kind: str, *args: Any, count: int | None = None, **config: Any) -> Any:
    outputs = KerasNode(Operation(kind, config), args, {}, count or 1).outputs
    return outputs if count else outputs[0]


def _arithmetic(kind: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda x, y: operator(kind, x, y), lambda x, y: operator(kind, y, x)


class Symbol:
    __array_ufunc__ = None  # so that `array * x` comes here
    dtype = "float32"

    def __init__(self, operation: Operation, call: int, position: int) -> None:
        self._keras_history = operation, call, position
        self.trial_shapes: list[tuple[int, ...]] = []
        self.frames: list[tuple[int, ...]] = [() for _ in _TRIAL_SIZES]
        """The axes that a reshape has moved into its batch, at each of the tried sizes."""

    @property
    def name(self) -> str:
        return self._keras_history[0].name

    def take_shape(self, sizes: Any) -> None:
        self.trial_shapes = [tuple(size or each for size in sizes) for each in _TRIAL_SIZES]

    def sizes(self) -> list[int | None]:
        for node, is_done in nodes_before(self, lambda each: bool(each.trial_shapes)):
            if is_done and not any(map(is_symbol, structure.leaves(list(node.arguments)))):
                if not node.operation.take_shape():
                    raise ValueError("the model has no input shape yet: begin it with keras.Input")
            elif is_done:
                node.try_sizes()
        pairs = zip(*self.trial_shapes, strict=True)
        return [None, *(one if one == other else None for one, other in pairs)]

    def tracked(self, sizes: list[Any]) -> TrackedShape:
        (operation, _, position), places = self._keras_history, ACTIVE[-1].places
        use = SizeUse(position, TrackedShape(sizes), places.span(places.here()))
        operation._size_uses.append(use)
        return use.sizes

    @property
    def shape(self) -> TrackedShape:
        return self.tracked(self.sizes())

    _keras_shape = shape

    def get_shape(self) -> TrackedShape:
        return self.shape

    @property
    def ndim(self) -> int:
        return len(self.sizes())

    def __repr__(self) -> str:
        return f"<KerasTensor name={node_of(self).operation.name}>"

    def __getitem__(self, key: Any) -> Any:
        return operator("GetItem", self, key=key)

    def __neg__(self) -> Any:
        return operator("Negative", self)

    def __abs__(self) -> Any:
        return operator("Absolute", self)

    __add__, __radd__ = _arithmetic("Add")
    __sub__, __rsub__ = _arithmetic("Subtract")
    __mul__, __rmul__ = _arithmetic("Multiply")
    __truediv__, __rtruediv__ = _arithmetic("TrueDivide")
    __pow__, __rpow__ = _arithmetic("Power")
    __matmul__, __rmatmul__ = _arithmetic("Matmul")
    __floordiv__, __rfloordiv__ = _arithmetic("FloorDivide")
    __mod__, __rmod__ = _arithmetic("Mod")
    __lt__, __gt__ = _arithmetic("Less")
    __le__, __ge__ = _arithmetic("LessEqual")

    def __bool__(self) -> NoReturn:
        raise TypeError("a symbolic tensor is neither true nor false, and cannot be iterated over")

    __iter__ = __bool__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise NeedsKeras(f"`{name}` of a tensor")
