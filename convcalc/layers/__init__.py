"""Frozen layer descriptors: a file per family, with plain integer facts and no NumPy."""

from convcalc.layers.activation import (
    Activation,
    Cellwise,
    Clip,
    Dropout,
    Elementwise,
    Gelu,
    Leaky,
    Power,
    PRelu,
    Rescale,
    Softmax,
)
from convcalc.layers.base import Layer, Parameter, Shape, ShapeError, Spatial, per_axis
from convcalc.layers.conv import Conv, Convolution, ConvTranspose, DepthwiseConv, SeparableConv
from convcalc.layers.custom import Custom
from convcalc.layers.dense import Dense
from convcalc.layers.facts import Mark, Window
from convcalc.layers.frames import PerFrame
from convcalc.layers.input import Input
from convcalc.layers.merge import Arithmetic, Concat, MatMul, Merge
from convcalc.layers.norm import (
    Affine,
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LocalResponseNorm,
    Normalize,
    Scale,
)
from convcalc.layers.pool import (
    AdaptivePool,
    AvgPool,
    GlobalPool,
    MaxPool,
    MaxUnpool,
    Pool,
    Pooling,
)
from convcalc.layers.reshape import (
    ChannelShuffle,
    Flatten,
    Permute,
    Reduce,
    Regrouping,
    Reshape,
    Roll,
    Slice,
)
from convcalc.layers.resize import Crop, Pad, Upsample
from convcalc.layers.sequence import Attention, Embedding, Gru, Learned, Recurrent
from convcalc.layers.window import Sliding
