"""The layer types, a file for each family. They state integer facts, and need no NumPy."""

from convcalc.core.layers.activation import (
    Activation,
    Cellwise,
    Clip,
    Dropout,
    Elementwise,
    Gelu,
    LeakyRelu,
    Power,
    PRelu,
    Rescale,
    Softmax,
)
from convcalc.core.layers.base import Layer, Parameter, PerFrame, Shape, ShapeError, Spatial
from convcalc.core.layers.conv import Conv, Convolution, ConvTranspose, DepthwiseConv, SeparableConv
from convcalc.core.layers.dense import Dense
from convcalc.core.layers.facts import KeyTag, Window
from convcalc.core.layers.merge import Arithmetic, Concat, MatMul
from convcalc.core.layers.norm import (
    Affine,
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LocalResponseNorm,
    Normalize,
    Scale,
)
from convcalc.core.layers.pool import (
    AdaptivePool,
    AvgPool,
    GlobalPool,
    MaxPool,
    MaxUnpool,
    Pool,
    Pooling,
)
from convcalc.core.layers.reshape import (
    ChannelShuffle,
    Flatten,
    Permute,
    Reduce,
    Reshape,
    Reshaping,
    Roll,
    Slice,
)
from convcalc.core.layers.resize import Crop, Pad, Upsample
from convcalc.core.layers.sequence import Attention, Embedding, Gru, LearnedTensor, Recurrent
from convcalc.core.layers.stated import Custom, Input
from convcalc.core.layers.window import Sliding
