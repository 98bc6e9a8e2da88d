"""PyTorch's basic steps, and the steps of each layer."""

from collections.abc import Sequence
from functools import partial, reduce
from math import prod, sqrt
from typing import Any

from convcalc.core import layers
from convcalc.core.engine.analysis import Row
from convcalc.core.layers import Layer, Window
from convcalc.core.layers.base import LayerDispatch
from convcalc.core.layers.resize import Sides
from convcalc.exporters import common
from convcalc.exporters.code import Brackets, Code, Const, Keyword, call, infix, join, list_of
from convcalc.exporters.common import along_axes, overhangs
from convcalc.exporters.translator import CodeStep, Steps, Translator, compact, nested, subscript
from convcalc.pasted.calls import pytorch_signature

STEPS = LayerDispatch(common.COMMON_STEPS)
BUFFER = "torch.tensor"
"""A tensor that is made by this call is registered as a buffer."""
_SPELLINGS = {
    "max": "nn.{kind}MaxPool{}d",
    "mean": "nn.{kind}AvgPool{}d",
    "dropout": "nn.Dropout",
    "dropout of maps": "nn.Dropout{}d",
    "identity": "nn.Identity",
    "power": "pow",
}
_REDUCTIONS = {"mean": "mean", "sum": "sum", "max": "amax", "l2": "linalg.vector_norm"}
_PADS = {"reflect": "Reflection", "replicate": "Replication", "circular": "Circular"}


class PyTorch(Translator):
    channels_first = True
    functions = "torch"
    spellings = _SPELLINGS
    table = STEPS
    signature = staticmethod(pytorch_signature)

    def permuted(self, axes: tuple[int, ...], suffix: str) -> CodeStep:
        return CodeStep(suffix, function=lambda x: call(join(x, ".permute"), *map(str, (0, *axes))))

    def reshaped(self, sizes: Sequence[int], suffix: str) -> CodeStep:
        given = [Const(size, "size") for size in sizes]
        return CodeStep(suffix, function=lambda x: call(join(x, ".reshape"), "-1", *given))

    def flattened(self, suffix: str) -> CodeStep:
        module = call("nn.Flatten")
        return CodeStep(suffix, module, lambda x: call("torch.flatten", x, "1"), can_nest=True)

    def reduction(self, mode: str, axes: Const, keepdims: bool) -> CodeStep:
        name, keep = f"torch.{_REDUCTIONS[mode]}", "True" if keepdims else None
        return CodeStep(function=lambda x: call(name, x, dim=axes, keepdim=keep))

    def weighted(self, module: Brackets, suffix: str = "", **start: Any) -> CodeStep:
        """Return the step of a module with weights. `start` gives initial tensors by name."""
        if given := {name: Const(values, name) for name, values in start.items() if values}:
            module = call(self.helper("starting_from"), module, **given)
        if not self.is_trained:
            module = call(self.helper("frozen"), module)
        return CodeStep(suffix, module, has_weights=True)

    def multiplied(self, factors: Any, suffix: str) -> CodeStep:
        return self.constant("*", factors, suffix)

    def constant(self, operator: str, values: Any, suffix: str) -> CodeStep:
        if not isinstance(values, list):
            number = Const(values, suffix)
            return CodeStep(suffix, function=lambda x: infix(operator, x, number))
        buffer = call(BUFFER, Const(values, "values"))
        return CodeStep(suffix, function=partial(infix, operator), tensor=buffer)

    def padding(
        self, sides: Sides, suffix: str, mode: str = "zeros", value: Code | None = None
    ) -> CodeStep:
        kind = _PADS.get(mode, "Constant" if value else "Zero")
        cells = Const(compact([side for pair in reversed(sides) for side in pair]), "padding")
        return CodeStep(suffix, call(f"nn.{kind}Pad{len(sides)}d", cells, value))

    def cropping(self, sides: Sides, suffix: str) -> CodeStep:
        step = self.padding([(-before, -after) for before, after in sides], suffix)
        return step._replace(note="Negative padding crops.")


_CLASSES = """
    ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Mish Hardswish Sigmoid Hardsigmoid Tanh Softplus
    Softsign Softmax LogSoftmax
"""
_FUNCTIONS = {name.lower(): name for name in _CLASSES.split()}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "average": "+"}
_SOFTMAX_NOTE = "The final softmax is left to the loss: nn.CrossEntropyLoss takes scores."


def _function(kind: str, *settings: Code) -> CodeStep:
    name = f"torch.{kind}" if kind in ("sigmoid", "tanh") else f"F.{kind}"
    module = call(f"nn.{_FUNCTIONS[kind.replace('_', '')]}", *settings)
    return CodeStep(layer=module, function=lambda x: call(name, x, *settings), can_nest=True)


@STEPS.of(layers.Dense)
def dense(to: PyTorch, layer: layers.Dense) -> Steps:
    features = layer.features(to.input)
    module = to.new("nn.Linear", to.channels(features), to.key("units"), bias=to.has_bias)
    weight = layer.weights and nested(layer.weights.flat, (features, layer.units), (1, 0))
    return common.around_dense(to, layer, to.weighted(module, weight=weight, bias=to.typed_bias))


@STEPS.of(layers.Activation, layers.LeakyRelu, layers.Gelu, layers.Clip)
def activation(to: PyTorch, layer: Layer) -> Steps:
    match layer:
        case Layer(type="identity") | layers.Clip(min=None, max=None):
            return [to.identity()]
        case layers.Clip():
            return [to.function("clamp", *(to.option(key, default=None) for key in ("min", "max")))]
        case layers.LeakyRelu(type="elu"):
            return [_function("elu", to.option("alpha", default=1.0))]
        case layers.LeakyRelu():
            return [_function("leaky_relu", to.option("negative_slope", default=0.01))]
        case layers.Gelu(approximate=True):
            return [_function("gelu", 'approximate="tanh"')]
    return [_function(layer.type) if layer.type in _FUNCTIONS else to.function(layer.type)]


@STEPS.of(layers.Softmax)
def softmax(to: PyTorch, layer: layers.Softmax) -> Steps:
    at, position = to.row.position, to.input.position(layer.axis)
    [axis] = to.axes([position])
    is_last = not (layer.activation or to.readers[at]) and at in to.outputs
    is_of_classes = axis == 1 and position == to.input.channel_axis
    if layer.type == "softmax" and is_of_classes and is_last and not to.rows[at].layer.per_frame:
        return [CodeStep(note=_SOFTMAX_NOTE)]
    return [_function(layer.type, to.option("dim", axis))]


@STEPS.of(layers.PRelu)
def prelu(to: PyTorch, layer: layers.PRelu) -> Steps:
    shape = to.output
    own = [at for at in layer.slope_axes(shape) if shape.axes[at] > 1]
    count = prod(shape.axes[at] for at in own)
    step = to.weighted(call("nn.PReLU", to.channels(count) if own else None))
    return [step] if own in ([], to.order(shape)[:1]) else common.as_channels(to, own, step)


@STEPS.of(layers.Rescale)
def rescale(to: PyTorch, layer: layers.Rescale) -> Steps:
    positions, steps = to.input.positions(layer.axis), []
    if set(layer.factor) != {1}:
        steps.append(to.constant("*", to.laid_along(positions, layer.factor), "factor"))
    if set(layer.offset) != {0}:
        steps.append(to.constant("+", to.laid_along(positions, layer.offset), "offset"))
    return steps or [to.identity()]


@STEPS.of(layers.Normalize)
def normalize(to: PyTorch, layer: layers.Normalize) -> Steps:
    positions = to.input.positions(layer.axis)
    if layer.mean or layer.variance:
        deviation = [max(sqrt(max(each, 0)), 1e-7) for each in layer.variance or [1.0]]
        centred = to.constant("-", to.laid_along(positions, layer.mean or [0.0]), "mean")
        return [centred, to.constant("/", to.laid_along(positions, deviation), "std")]
    note = "Set these to minus the data's mean, and to 1 over its deviation."
    shift = learned(to, positions, "bias", is_trained=False)
    return [shift._replace(note=note), learned(to, positions, "weight", is_trained=False)]


def learned(to: PyTorch, positions: Sequence[int], name: str, *, is_trained: bool) -> CodeStep:
    """Return a step that applies a `weight` of ones or a `bias` of zeros along `positions`."""
    fill, operator = ("ones", "*") if name == "weight" else ("zeros", "+")
    first, *rest = (to.output.axes[at] if at in positions else 1 for at in to.order(to.output))
    start = call(f"torch.{fill}", to.channels(first), *(Const(size, "size") for size in rest))
    tensor = call("nn.Parameter", start, requires_grad=None if is_trained else "False")
    return CodeStep(name, function=partial(infix, operator), tensor=tensor, has_weights=True)


def affine_by_hand(to: PyTorch, layer: layers.Affine) -> Steps:
    positions = layer.feature_axes(to.output)
    has = {"weight": layer.scale, "bias": layer.bias}
    names = [name for name in has if layer.affine and has[name]]
    return [learned(to, positions, name, is_trained=layer.trainable) for name in names]


@STEPS.of(layers.Scale)
def scale(to: PyTorch, layer: layers.Scale) -> Steps:
    return affine_by_hand(to, layer) or [to.identity()]


def norm(to: PyTorch, layer: layers.Affine, name: str, *sizes: Code, **settings: Any) -> Steps:
    """Return a norm's steps. In PyTorch 2.4 only LayerNorm can have a scale but no bias."""
    is_native = layer.affine and layer.scale and (layer.bias or name == "nn.LayerNorm")
    affine = {"elementwise_affine" if name == "nn.LayerNorm" else "affine": is_native}
    bias = "False" if is_native and not layer.bias else None
    module = to.new(name, *sizes, **settings, eps=to.key("eps"), **affine, bias=bias)
    return [to.weighted(module), *([] if is_native else affine_by_hand(to, layer))]


@STEPS.of(layers.BatchNorm)
def batchnorm(to: PyTorch, layer: layers.BatchNorm) -> Steps:
    if layer.renorm:
        raise to.refusal("has `renorm`, which PyTorch lacks; turn it off for plain batch norm")
    shape = to.output
    positions = layer.feature_axes(shape)
    is_usual = positions == to.order(shape)[:1] and len(shape.spatial) <= 3
    name = f"nn.BatchNorm{max(len(shape.spatial), 1) if is_usual else 1}d"
    features = to.channels(prod(layer.features(shape)))
    tracking = None if layer.track_running_stats else "False"
    statistics = {"momentum": to.momentum(layer), "track_running_stats": tracking}
    step, *after = norm(to, layer, name, features, **statistics)
    return [*([step] if is_usual else common.as_channels(to, positions, step)), *after]


@STEPS.of(layers.LayerNorm)
def layernorm(to: PyTorch, layer: layers.LayerNorm) -> Steps:
    shape = to.output
    chosen = [at for at in to.order(shape) if at in layer.feature_axes(shape)]
    sizes = tuple(shape.axes[at] for at in chosen) or (1,)
    size = to.channels(sizes[0]) if len(sizes) == 1 else Const(sizes, "shape")
    step, *after = norm(to, layer, "nn.LayerNorm", size)
    if not chosen:
        whole = to.reshaped(to.sizes(shape), "split")
        return [to.reshaped([shape.size, 1], "merge"), step, whole, *after]
    order = [*(at for at in to.order(shape) if at not in chosen), *chosen]
    return [*common.in_order(to, order, [step]), *after]


@STEPS.of(layers.GroupNorm)
def groupnorm(to: PyTorch, layer: layers.GroupNorm) -> Steps:
    return norm(to, layer, "nn.GroupNorm", to.key("groups"), to.channels())


@STEPS.of(layers.InstanceNorm)
def instancenorm(to: PyTorch, layer: layers.InstanceNorm) -> Steps:
    channels, spatial = to.channels(), to.output.spatial
    if all(prod(each.one_frame.output.spatial) > 1 for each in to.sharers(to.row)):
        return norm(to, layer, f"nn.InstanceNorm{len(spatial)}d", channels)
    # InstanceNorm refuses a map of one cell; a group per channel is the same function.
    return norm(to, layer, "nn.GroupNorm", channels, channels)


@STEPS.of(layers.LocalResponseNorm)
def lrn(to: PyTorch, layer: layers.LocalResponseNorm) -> Steps:
    settings = {"alpha": layer.alpha, "beta": layer.beta, "k": layer.k}
    step = to.step("nn.LocalResponseNorm", to.key("size"), **settings)
    if len(to.output.axes) > 3:  # the module takes a `view` of a volume
        return [CodeStep("contiguous", function=lambda x: call(join(x, ".contiguous"))), step]
    return [step] if to.output.spatial else common.as_channels(to, [0], step)


@STEPS.of(layers.Arithmetic)
def arithmetic(to: PyTorch, layer: layers.Arithmetic) -> Steps:
    def joined(*inputs: Code) -> Code:
        operands = common.operands(to, row, inputs)
        if operator := _OPERATORS.get(layer.type):
            return infix(operator, *operands)
        return reduce(lambda a, b: to.applied(layer.type, a, b), operands)

    row, step = to.row, CodeStep(function=joined)
    if layer.type == "average":
        return [step, to.constant("/", len(row.arriving), "count")]
    return [step]


@STEPS.of(layers.Concat)
def concat(to: PyTorch, layer: layers.Concat) -> Steps:
    dim = to.key("axis", *to.axes([to.input.position(layer.axis)]))
    return [CodeStep(function=lambda *inputs: call("torch.cat", list_of(inputs), dim=dim))]


@STEPS.of(layers.Embedding)
def embedding(to: PyTorch, layer: layers.Embedding) -> Steps:
    step = to.weighted(call("nn.Embedding", to.key("vocabulary"), to.key("units")))
    if isinstance(to.rows[to.row.node.inputs[0]].layer, layers.Input):
        return [step]
    return [CodeStep("ids", function=lambda x: call(join(x, ".long"))), step]


@STEPS.of(layers.LearnedTensor)
def parameter(to: PyTorch, layer: layers.LearnedTensor) -> Steps:
    sizes = [Const(size, "size") for size in to.sizes(to.output)]
    start = infix("*", "0.02", call("torch.randn", "1", *sizes))
    tensor = call("nn.Parameter", start, requires_grad=None if layer.trainable else "False")

    def for_each_sample(x: Code, stored: Code) -> Code:
        return call(join(stored, ".expand"), call(join(x, ".size"), "0"), *["-1"] * len(sizes))

    return [CodeStep(function=for_each_sample, tensor=tensor, has_weights=True)]


@STEPS.of(layers.Recurrent)
def recurrent(to: PyTorch, layer: layers.Recurrent) -> Steps:
    name = f"nn.{layer.type.upper()}"
    if layer.type == "gru" and (not layer.reset_after or layer.bias_count == 1):
        raise to.refusal("has gates that nn.GRU lacks: it has `reset_after`, and two biases")
    if layer.nonlinearity != "tanh" and layer.type != "rnn":
        raise to.refusal(f"uses {layer.nonlinearity}, but {name} has only tanh")
    sizes = to.channels(to.input.axes[-1]), to.key("units")
    settings = to.option("nonlinearity", default="tanh"), to.option("bias", default=True)
    both_ways = "True" if layer.bidirectional else None
    module = call(name, *sizes, *settings, batch_first="True", bidirectional=both_ways)
    step = to.with_biases(layer, to.weighted(module), 2)
    if layer.return_sequences or not layer.bidirectional:
        steps = [step.used_by(lambda stored, x: subscript(call(stored, x), "0"))]
        last = CodeStep("last", function=lambda x: subscript(x, ":", "-1"))
        return steps if layer.return_sequences else [*steps, last]
    states = "[1][0]" if layer.type == "lstm" else "[1]"
    note = "The last state of each direction, side by side."
    last = CodeStep("last", function=lambda x: join(x, ".transpose(0, 1).flatten(1)"), note=note)
    return [step.used_by(lambda stored, x: join(call(stored, x), states)), last]


@STEPS.of(layers.Attention)
def attention(to: PyTorch, layer: layers.Attention) -> Steps:
    projections = layer.projections(*to.row.arriving)
    (features, _), (keys, _), (values, _), _ = projections
    settings = [to.option("dropout", default=0), to.option("bias", default=True)]
    if any(gives != features for _, gives in projections):
        sizes, causal = Const(projections, "projections"), "True" if layer.causal else None
        module = call(to.helper("Attention"), to.key("heads"), sizes, *settings, causal=causal)
        return common.over_steps(to, to.weighted(module).used_by(_called_on_three))
    settings.append(Keyword("kdim", Const(keys, "kdim"), features))
    settings.append(Keyword("vdim", Const(values, "vdim"), features))
    given = to.channels(features), to.key("heads")
    module = call("nn.MultiheadAttention", *given, *settings, batch_first="True")
    counts = [Const(count, "steps") for count in layer.steps(*to.row.arriving)]

    def attended(stored: Code, *inputs: Code) -> Code:
        options: dict[str, Code] = {"need_weights": "False"}
        if layer.causal:
            mask = call(to.helper("later_steps"), *counts, inputs[0])
            options |= {"attn_mask": mask, "is_causal": "True"}
        return _called_on_three(stored, *inputs, **options)

    first = CodeStep("result", function=lambda x: subscript(x, "0"), can_nest=not layer.causal)
    return common.over_steps(to, to.weighted(module).used_by(attended), first)


def _called_on_three(module: Code, query: Code, *context: Code, **options: Code) -> Code:
    """Return a call of an attention module on its queries, keys and values."""
    memory = context or (query,)
    return call(module, query, memory[0], memory[-1], **options)


def _pools_alike(row: Row, layer: layers.Pool, windows: list[Window], ceil_mode: bool) -> bool:
    """Return whether PyTorch's pool does the same, given the leading padding on both sides."""
    native = layer.copy_with(ceil_mode=ceil_mode)
    sizes = row.arriving[0].spatial
    axes = zip(sizes, row.output.spatial, windows, overhangs(row, windows), strict=True)
    for size, count, w, (_, reach) in axes:
        if w.before > w.kernel // 2 or native.positions(size, w._replace(after=w.before)) != count:
            return False
        if layer.counts_padding and min(w.before, reach) != w.after:
            return False
        if layer.summary == "mean" and len(sizes) == 3 and size < w.kernel:
            return False
    return True


def sliding(to: PyTorch, windows: list[Window], *, is_pool: bool = False) -> list[Code]:
    """Return the arguments for the kernel, stride and dilation. A pool's stride is its kernel."""
    kernel = along_axes(windows, "kernel")
    stride = to.option("stride", along_axes(windows, "stride"), kernel if is_pool else 1)
    dilation = to.option("dilation", along_axes(windows, "dilation"), 1)
    return [to.option("kernel_size", kernel), stride, dilation]


def _conv_module(
    to: PyTorch, layer: layers.Convolution, bias: Code | bool
) -> tuple[Steps, Brackets]:
    """Return any padding step that must come first, and the convolution module."""
    channels = filters = groups = to.channels()
    if isinstance(layer, layers.Conv):
        filters, groups = to.key("filters"), to.key("groups")
    elif (multiplier := getattr(layer, "multiplier", 1)) > 1:
        filters = Const(channels.literal * multiplier, "channels")
    windows = layer.windows(to.input)
    sides = [(w.before, w.after) for w in windows]
    padding, mode, steps = along_axes(windows, "before"), layer.padding_mode, []
    if any(before != after for before, after in sides):
        padding, mode, steps = 0, "zeros", [to.padding(sides, "pad", mode)]
    elif layer.padding == "same" and max(layer.stride) == 1:
        padding = "same"
    given = channels, filters, *sliding(to, windows)
    padded = {"padding": to.key("padding", padding), "padding_mode": to.key("padding_mode", mode)}
    return steps, to.new(f"nn.Conv{len(windows)}d", *given, **padded, groups=groups, bias=bias)


@STEPS.of(layers.Conv, layers.DepthwiseConv)
def convolution(to: PyTorch, layer: layers.Conv | layers.DepthwiseConv) -> Steps:
    steps, module = _conv_module(to, layer, to.has_bias)
    order = [0, *(at + 1 for at in to.order(to.input))]
    weight = layer.weights and nested(layer.weights.flat, layer.filter_bank(to.input), order)
    return [*steps, to.weighted(module, weight=weight, bias=to.typed_bias)]


@STEPS.of(layers.SeparableConv)
def separable_conv(to: PyTorch, layer: layers.SeparableConv) -> Steps:
    steps, spread = _conv_module(to, layer, to.has_bias if layer.depthwise_bias else "False")
    sizes = spread.items[1], to.key("filters")
    mix = to.new(f"nn.Conv{len(to.input.spatial)}d", *sizes, kernel_size="1", bias=to.has_bias)
    pointwise = to.weighted(mix, "pointwise", bias=to.typed_bias)
    return [*steps, to.weighted(spread, "depthwise"), pointwise]


@STEPS.of(layers.ConvTranspose)
def conv_transpose(to: PyTorch, layer: layers.ConvTranspose) -> Steps:
    windows = layer.windows(to.input)
    paddings, extras, cuts = [], [], []
    for w in windows:
        fits = 0 <= w.before - w.after < max(w.stride, w.dilation)
        padding = w.before if fits else max(min(w.before, w.after), 0)
        extra = max(padding - w.after, 0)
        paddings.append(padding)
        extras.append(extra)
        cuts.append((w.before - padding, w.after + extra - padding))
    name = f"nn.ConvTranspose{len(windows)}d"
    given = to.channels(), to.key("filters"), *sliding(to, windows)
    padded = {"padding": compact(paddings), "output_padding": compact(extras)}
    module = to.new(name, *given, **padded, groups=layer.groups, bias=to.has_bias)
    weight = None
    if layer.weights:
        # PyTorch holds, for each input channel, the filters of its group.
        _, *one = layer.filter_bank(to.input)
        channel, *kernel = (at + 2 for at in to.order(to.input))
        grouped = layer.groups, layer.filters // layer.groups, *one
        groups = nested(layer.weights.flat, grouped, [0, channel, 1, *kernel])
        weight = [filters for group in groups for filters in group]
    step = to.weighted(module, weight=weight, bias=to.typed_bias)
    return [step, to.cropping(cuts, "crop")] if any(map(any, cuts)) else [step]


@STEPS.of(layers.Pool)
def pool(to: PyTorch, layer: layers.Pool) -> Steps:
    windows = layer.windows(to.input)
    is_average, name = layer.summary == "mean", to.pool(layer, len(windows))
    window = sliding(to, windows, is_pool=True)[: 2 if is_average else 3]
    for ceil_mode in (layer.ceil_mode, not layer.ceil_mode):
        if _pools_alike(to.row, layer, windows, ceil_mode):
            settings = {"padding": along_axes(windows, "before"), "ceil_mode": ceil_mode}
            if is_average and settings["padding"] != 0 and not layer.counts_padding:
                settings["count_include_pad"] = "False"
            return [to.step(name, *window, **settings)]
    sides, step = overhangs(to.row, windows), to.step(name, *window)
    if isinstance(layer, layers.AvgPool):
        return common.average_by_hand(to, layer, step)
    return [to.padding(sides, "pad", value="-torch.inf"), step]


@STEPS.of(layers.GlobalPool)
def global_pool(to: PyTorch, layer: layers.GlobalPool) -> Steps:
    step = to.step(to.pool(layer, len(to.input.spatial), "Adaptive"), "1")
    return [step] if layer.keepdims else [step, to.flattened("flatten")]


@STEPS.of(layers.Pad)
def pad(to: PyTorch, layer: layers.Pad) -> Steps:
    sides = layer.sides(to.input)
    if layer.mode == "zeros":
        value = to.key("value") if layer.value else None
        return [to.padding(sides, "", value=value)]
    cuts, margins = common.cuts_and_margins(sides)
    step = to.padding(margins, "", layer.mode)
    return [to.cropping(cuts, "crop"), step] if any(map(any, cuts)) else [step]


@STEPS.of(layers.Upsample)
def upsample(to: PyTorch, layer: layers.Upsample) -> Steps:
    count = len(to.output.spatial)
    corners = "True" if layer.align_corners and layer.mode != "nearest" else None
    if layer.mode == "cubic" and count != 2:
        raise to.refusal("has `mode: cubic`, which PyTorch has only for images; use `linear`")
    if layer.size or len(to.row.arriving) > 1:
        target = to.option("size", compact(to.output.spatial))
    else:
        factors = [int(each) if each.is_integer() else each for each in layer.scale]
        target = to.option("scale_factor", compact(factors))
    prefix = "" if layer.mode == "nearest" else ("", "bi", "tri")[count - 1]
    mode = to.key("mode", prefix + layer.mode)
    return [to.step("nn.Upsample", target, mode=mode, align_corners=corners)]


@STEPS.of(layers.MaxUnpool)
def max_unpool(to: PyTorch, layer: layers.MaxUnpool) -> Steps:
    source, undone = common.undone_pool(to)
    windows = undone.windows(source.arriving[0])
    modes = [mode for mode in (False, True) if _pools_alike(source, undone, windows, mode)]
    # It takes an output size within a stride of (n - 1)·s - 2p + k.
    axes = zip(windows, source.output.spatial, to.output.spatial, strict=True)
    gaps = [(w._replace(dilation=1).overhang(size, n) - w.before, w.stride) for w, n, size in axes]
    if not modes or any(abs(gap) >= stride for gap, stride in gaps):
        raise to.refusal(f"undoes {source.name}, whose windows PyTorch cannot undo")
    to.row, to.layer = source, undone  # the pool's keys set these arguments
    kernel, stride, dilation = sliding(to, windows, is_pool=True)
    padding = Keyword("padding", Const(along_axes(windows, "before"), "padding"), 0)

    def unpooled(x: Code, pooled: Code) -> Code:
        name, ceil_mode = f"pool{len(windows)}d", "True" if modes[0] else None
        settings = pooled, kernel, stride, padding, dilation
        again = call(f"F.max_{name}", *settings, ceil_mode=ceil_mode, return_indices="True")
        indices, size = subscript(again, "1"), join(pooled, ".shape[2:]")
        return call(f"F.max_un{name}", x, indices, kernel, stride, padding, output_size=size)

    return [CodeStep(function=unpooled)]
