"""Every type name that a spec may use, and the class behind it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from convcalc.core import layers
from convcalc.core.layers.base import Layer, Spatial
from convcalc.core.layers.values import normalized

_RECTIFIERS = "relu relu6 selu silu/swish mish hardswish/hard_silu"
_PLAIN_FUNCTIONS = f"{_RECTIFIERS} sigmoid hardsigmoid tanh softplus softsign exp log abs identity"
_ARITHMETIC = "add/sum subtract multiply/mul divide maximum minimum average"

# A type's own name comes first, and each of its other names follows a slash.
_ACTIVATIONS: dict[str, type[Layer]] = {
    **dict.fromkeys(_PLAIN_FUNCTIONS.split(), layers.Activation),
    "leaky_relu/lrelu": layers.LeakyRelu,
    "elu": layers.LeakyRelu,
    "gelu": layers.Gelu,
    "clip/clamp": layers.Clip,
    "power/pow": layers.Power,
    "prelu": layers.PRelu,
    "softmax": layers.Softmax,
    "log_softmax": layers.Softmax,
}

_TYPES: dict[str, type[Layer]] = {
    "input": layers.Input,
    "conv/convolution/convolutional/lazyconv": layers.Conv,
    "depthwise_conv/depthwise/dwconv": layers.DepthwiseConv,
    "separable_conv/separable/sepconv": layers.SeparableConv,
    "conv_transpose/transposed_conv/transpose_conv/deconv/upconv": layers.ConvTranspose,
    "maxpool/max_pooling": layers.MaxPool,
    "avgpool/avg_pooling/average_pool/average_pooling/mean_pool": layers.AvgPool,
    "global_avgpool/gap/global_average_pool/global_average_pooling/global_avg_pooling": layers.GlobalPool,
    "global_maxpool/global_max_pooling": layers.GlobalPool,
    "adaptive_avgpool/adaptive_average_pooling": layers.AdaptivePool,
    "adaptive_maxpool/adaptive_max_pooling": layers.AdaptivePool,
    "max_unpool/unpool/max_unpooling": layers.MaxUnpool,
    "dense/fc/fully_connected": layers.Dense,
    "embedding/embed": layers.Embedding,
    "parameter/learned": layers.LearnedTensor,
    "rnn": layers.Recurrent,
    "gru": layers.Gru,
    "lstm": layers.Recurrent,
    "attention/multi_head_attention/self_attention/mha": layers.Attention,
    **_ACTIVATIONS,
    "dropout": layers.Dropout,
    "rescale": layers.Rescale,
    "batchnorm/bn": layers.BatchNorm,
    "layernorm": layers.LayerNorm,
    "groupnorm": layers.GroupNorm,
    "instancenorm": layers.InstanceNorm,
    "lrn/local_response_normalization": layers.LocalResponseNorm,
    "scale": layers.Scale,
    "normalize": layers.Normalize,
    "flatten/flat": layers.Flatten,
    "reshape": layers.Reshape,
    "permute": layers.Permute,
    "slice": layers.Slice,
    "channel_shuffle": layers.ChannelShuffle,
    "roll": layers.Roll,
    "reduce": layers.Reduce,
    "pad": layers.Pad,
    "crop": layers.Crop,
    "upsample/upsampling/resize/interpolate": layers.Upsample,
    **dict.fromkeys(_ARITHMETIC.split(), layers.Arithmetic),
    "concat/cat": layers.Concat,
    "matmul/bmm": layers.MatMul,
    "custom": layers.Custom,
}

ACTIVATIONS = {names.split("/")[0]: kind for names, kind in _ACTIVATIONS.items()}
TYPES = {names.split("/")[0]: kind for names, kind in _TYPES.items()}
POOL_MODES = {"max": "maxpool", **dict.fromkeys(["avg", "average", "mean"], "avgpool")}

# Names that only one framework has, with `#` where it writes 1D, 2D or 3D.
_FRAMEWORK_NAMES = {
    "keras": {
        "input": "InputLayer",
        "depthwise_conv": "DepthwiseConv#",
        "separable_conv": "SeparableConv#",
        "conv_transpose": "Conv#Transpose",
        "maxpool": "MaxPooling#",
        "avgpool": "AveragePooling#",
        "global_avgpool": "GlobalAveragePooling#/GlobalAvgPool#",
        "global_maxpool": "GlobalMaxPooling#/GlobalMaxPool#",
        "dropout": "SpatialDropout#",
        "rescale": "Rescaling",
        "batchnorm": "BatchNormalization",
        "layernorm": "LayerNormalization",
        "groupnorm": "GroupNormalization",
        "normalize": "Normalization",
        "pad": "ZeroPadding#",
        "crop": "Cropping#",
        "upsample": "UpSampling#",
        "concat": "Concatenate",
        "rnn": "SimpleRNN",
    },
    "pytorch": {
        "conv_transpose": "ConvTranspose#",
        "maxpool": "MaxPool#",
        "avgpool": "AvgPool#",
        "adaptive_avgpool": "AdaptiveAvgPool#",
        "adaptive_maxpool": "AdaptiveMaxPool#",
        "max_unpool": "MaxUnpool#",
        "dense": "Linear/LazyLinear",
        "dropout": "Dropout#",
        "batchnorm": "BatchNorm#",
        "instancenorm": "InstanceNorm#",
        "lrn": "LocalResponseNorm",
        "pad": "ZeroPad#/ReflectionPad#/ReplicationPad#",
    },
}

_PRESETS: Mapping[str, Mapping[str, str]] = {
    **{name: {"whole_channels": "true"} for name in ("dropout#", "spatialdropout#")},
    "reflectionpad#": {"mode": "reflect"},
    "replicationpad#": {"mode": "replicate"},
}


# Keys that mean something else under this name; "" is the bare value.
_RENAMES: Mapping[str, Mapping[str, str]] = {
    "upsampling": {"size": "scale"},
    "upsampling#": {"size": "scale"},
    "resize": {"": "size"},
    "interpolate": {"": "size"},
}


class Spelling(NamedTuple):
    """What a type name tells: `Conv2DTranspose` is Keras's `conv_transpose`, in two dimensions."""

    type: str
    framework: str | None = None
    dims: int | None = None
    preset: Mapping[str, str] = {}
    renames: Mapping[str, str] = {}


# "pool" and "activation" are settled by a key: `mode` and `activation`.
_COMMON_NAMES = {names.split("/")[0]: names for names in (*_TYPES, "pool/pooling", "activation")}
NAMES = {
    name: Spelling(kind, framework, preset=_PRESETS.get(name, {}), renames=_RENAMES.get(name, {}))
    for framework, kinds in [(None, _COMMON_NAMES), *_FRAMEWORK_NAMES.items()]
    for kind, names in kinds.items()
    for name in map(normalized, names.split("/"))
}

_MODULE = re.compile(r"(?:torch\.)?nn\.|(?:(?:tf\.)?keras\.)?layers\.")


@lru_cache(maxsize=1024)
def spelling_of(name: str) -> Spelling | None:
    """Return what a type name such as `conv` or `nn.Conv2d` tells, or None if it is no type."""
    key = normalized(name)
    if prefix := _MODULE.match(key):
        key = key[prefix.end() :]
    if not (dims := re.search("([123])d", key)):
        return None if "#" in key else NAMES.get(key)
    own_name = NAMES.get(key.replace(dims[0], "#", 1))
    found = own_name or NAMES.get(key.replace(dims[0], "", 1))
    if found and issubclass(TYPES.get(found.type, layers.Pool), Spatial):
        return found._replace(dims=int(dims[1]))
    # BatchNorm1d and Dropout1d also take vectors, so they say nothing of the network.
    return own_name
