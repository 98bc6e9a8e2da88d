"""The layers that Keras lacks, as classes for the written module.

Each is registered under a type's name, and takes that type's keys, so that it can be read back.
"""

_CLASSES = {
    "scale": '''
class Scale(layers.Layer):
    """A learned factor and offset for each cell of `axis`."""

    def __init__(self, axis=(-1,), scale=True, bias=False, **options):
        super().__init__(**options)
        self.axis, self.scale, self.bias = axis, scale, bias

    def build(self, shape):
        own = [axis % len(shape) for axis in self.axis]
        size = [shape[axis] if axis in own else 1 for axis in range(1, len(shape))]
        self.gamma = self.add_weight(size, "ones") if self.scale else 1.0
        self.beta = self.add_weight(size, "zeros") if self.bias else 0.0

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return x * self.gamma + self.beta
''',
    "parameter": '''
class Parameter(layers.Layer):
    """A learned tensor, once for each sample of what it is called on."""

    def __init__(self, shape, **options):
        super().__init__(**options)
        self.table = self.add_weight((1, *shape), "random_normal")
        self.built = True

    def compute_output_shape(self, shape):
        return (shape[0], *self.table.shape[1:])

    def call(self, x):
        return keras.ops.repeat(self.table, keras.ops.shape(x)[0], axis=0)
''',
    "conv_transpose": '''
class ConvTranspose(layers.Layer):
    """Keras's own has no groups, and takes a stride or a dilation but not both."""

    def __init__(
        self,
        filters,
        kernel,
        stride,
        dilation,
        padding,
        groups=1,
        bias=True,
        weights=None,
        **options,
    ):
        super().__init__(**options)
        self.filters, self.window, self.groups = filters, kernel, groups
        self.stride, self.dilation, self.padding = stride, dilation, padding
        self.typed = {"kernel": weights, "bias": bias}

    def build(self, shape):
        size = (*self.window, shape[-1] // self.groups, self.filters)
        self.kernel = self.add_weight(size, "glorot_uniform")
        self.bias = self.add_weight(size[-1:], "zeros") if self.typed["bias"] else 0.0
        if self.typed["kernel"]:
            self.kernel.assign(np.moveaxis(np.array(self.typed["kernel"]), 0, -1))
        if not isinstance(self.typed["bias"], bool):
            self.bias.assign(np.array(self.typed["bias"]))

    def compute_output_shape(self, shape):
        axes = zip(shape[1:], self.window, self.stride, self.dilation)
        sizes = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes]
        return (shape[0], *(n - 2 * self.padding for n in sizes), self.filters)

    def call(self, x):
        # Zeros set the cells a stride apart, and the flipped filters slide over them.
        for axis, step in enumerate(self.stride, start=1):
            size = x.shape[axis]
            spread = np.eye(size * step - step + 1, dtype="float32")[::step]
            x = keras.ops.matmul(keras.ops.moveaxis(x, axis, -1), spread)
            x = keras.ops.moveaxis(x, -1, axis)
        sides = [(k - 1) * d - self.padding for k, d in zip(self.window, self.dilation)]
        x = keras.ops.pad(x, [(0, 0), *zip(sides, sides), (0, 0)])
        flipped = keras.ops.flip(self.kernel, tuple(range(len(sides))))
        return keras.ops.conv(x, flipped, dilation_rate=self.dilation) + self.bias
''',
    "maxpool": '''
class DilatedMaxPool(layers.Layer):
    """Keras's pooling has no dilation, so this takes the maximum of shifted slices."""

    def __init__(self, kernel, stride, dilation, **options):
        super().__init__(**options)
        self.windows = tuple(zip(kernel, stride, dilation))

    def compute_output_shape(self, shape):
        axes = zip(shape[1:], self.windows)
        sizes = [(n - (k - 1) * d - 1) // s + 1 for n, (k, s, d) in axes]
        return (shape[0], *sizes, shape[-1])

    def call(self, x):
        for axis, (k, s, d) in enumerate(self.windows, start=1):
            starts = np.arange(0, x.shape[axis] - (k - 1) * d, s)
            cells = [keras.ops.take(x, starts + i * d, axis) for i in range(k)]
            x = keras.ops.max(keras.ops.stack(cells), axis=0)
        return x
''',
    "max_unpool": '''
class MaxUnpool(layers.Layer):
    """Puts each value where a max pool of `source` found its window's largest."""

    def __init__(self, kernel, **options):
        super().__init__(**options)
        self.window = kernel

    def compute_output_shape(self, shapes):
        return shapes[1]

    def call(self, inputs):
        x, source = inputs
        sizes = list(zip(x.shape[1:-1], self.window))
        places = list(np.ndindex(*self.window))
        cuts = [[slice(i, n * k, k) for i, (n, k) in zip(at, sizes)] for at in places]
        cells = [source[(slice(None), *cut)] for cut in cuts]
        largest = keras.ops.argmax(keras.ops.stack(cells), axis=0)
        for axis, k in enumerate(self.window, start=1):
            x, largest = (keras.ops.repeat(each, k, axis) for each in (x, largest))
        own = np.arange(len(places)).reshape(self.window)
        own = np.tile(own, [n for n, _ in sizes])
        x = keras.ops.where(keras.ops.equal(largest, own[..., None]), x, 0.0)
        rest = [(0, a - b) for a, b in zip(source.shape[1:], x.shape[1:])]
        return keras.ops.pad(x, [(0, 0), *rest])
''',
    "upsample": '''
class Upsample(layers.Layer):
    """Samples where PyTorch does; Keras's own resizing takes other places."""

    def __init__(self, mode, size=None, scale=None, align_corners=False, **options):
        super().__init__(**options)
        self.mode, self.size, self.scale = mode, size, scale
        self.align_corners = align_corners

    def shares(self, old, new, step):
        """What each new cell takes of each old one."""
        cells, shares = np.arange(new), np.zeros((old, new), "float32")
        if self.mode == "nearest":
            nearest = (cells.astype("float32") * np.float32(step)).astype(int)
            shares[nearest.clip(0, old - 1), cells] = 1
            return shares
        places = (cells + 0.5) * step - 0.5
        if self.align_corners:
            places = cells * (old - 1) / max(new - 1, 1)
        for offset in (0, 1) if self.mode == "linear" else (-1, 0, 1, 2):
            neighbours = np.floor(places).astype(int) + offset
            d = abs(places - neighbours)
            near, far = (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2
            share = 1 - d if self.mode == "linear" else np.where(d <= 1, near, far)
            shares[neighbours.clip(0, old - 1), cells] += share
        return shares

    def compute_output_shape(self, shape):
        sizes = self.size or [int(n * by) for n, by in zip(shape[1:], self.scale)]
        return (shape[0], *sizes, shape[-1])

    def call(self, x):
        sizes = zip(x.shape[1:-1], self.compute_output_shape(x.shape)[1:-1])
        for i, (old, new) in enumerate(sizes):
            step = old / new if self.size else 1 / self.scale[i]
            x = keras.ops.moveaxis(x, i + 1, -1)
            x = keras.ops.matmul(x, self.shares(old, new, step))
            x = keras.ops.moveaxis(x, -1, i + 1)
        return x
''',
    "lrn": '''
class LocalResponseNorm(layers.Layer):
    """Divides each value by the mean square of the channels around it."""

    def __init__(self, size, alpha, beta, k, **options):
        super().__init__(**options)
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        margin = (self.size // 2, (self.size - 1) // 2)
        squares = keras.ops.pad(x * x, [(0, 0)] * (len(x.shape) - 1) + [margin])
        total = sum(squares[..., i : i + x.shape[-1]] for i in range(self.size))
        return x / (self.k + self.alpha * total / self.size) ** self.beta
''',
}

HELPERS = {
    text.split()[1].partition("(")[0]: (
        f'@keras.saving.register_keras_serializable("convcalc", "{kind}"){text}'
    )
    for kind, text in _CLASSES.items()
}
"""This maps each class's name to its code."""
