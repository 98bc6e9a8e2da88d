"""Keras programs, drawn at random in the ways that people write them. Some cannot be built."""

import random

IMPORTS = [
    ("import keras\nfrom keras import layers", "layers.", "keras."),
    ("import tensorflow as tf", "tf.keras.layers.", "tf.keras."),
    ("from tensorflow import keras\nimport tensorflow.keras.layers as L", "L.", "keras."),
    (
        "from keras.models import *\nfrom keras.layers import *\nfrom keras.optimizers import *",
        "",
        "",
    ),
]


class Program:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        head, self.L, self.K = self.pick(IMPORTS)
        self.lines = [head, f"width = {self.pick([2, 4, 6])}"]
        self.shape = (self.pick([9, 12, 16, 21]), self.pick([12, 16]), self.pick([1, 3]))
        self.pick([self.listed, self.added, self.functional, self.functional])()
        self.afterwards()

    def __str__(self):
        return "\n".join(self.lines) + "\n"

    def layer(self):
        pick, L = self.pick, self.L
        kernel, stride = pick(["1", "3", "(3, 2)", "5"]), pick(["1", "1", "2", "(1, 2)"])
        padding = pick(["'same'", "'valid'", "'SAME'"])
        return L + pick(
            [
                f"Conv2D(width, {kernel}, {stride}, {padding}, activation={pick(['None', repr('relu')])})",
                f"Convolution2D(filters=width * 2, kernel_size={kernel}, use_bias={pick([0, True])})",
                f"Conv2D(4, 3, padding='same', groups={pick([1, 2])}, dilation_rate={pick([1, 2])})",
                f"Conv2D(3, 1, activation={L}{pick(['LeakyReLU(0.1)', 'ReLU(6)'])}, trainable=False)",
                f"SeparableConv2D(width, {kernel}, padding={padding}, depth_multiplier=2)",
                f"DepthwiseConv2D({kernel}, padding={padding})",
                f"Conv2DTranspose(width, {kernel}, {stride}, {padding})",
                f"{pick(['MaxPool2D', 'MaxPooling2D', 'AvgPool2D'])}({pick(['2', '(3, 3), 2'])})",
                f"{pick(['ZeroPadding2D', 'Cropping2D'])}({pick(['1', '(1, 2)', '((0, 1), (2, 0))'])})",
                f"UpSampling2D({pick(['', '(1, 2)'])})",
                f"BatchNormalization({pick(['', 'scale=False', 'axis=1'])})",
                pick(
                    ["LayerNormalization()", "GroupNormalization(2)", "PReLU(shared_axes=[1, 2])"]
                ),
                pick(["Dropout(0.2)", "Activation('tanh')", "RandomFlip('horizontal')"]),
                f"Lambda(lambda t: {pick(['t / 255 - 0.5', 't[:, 1:]', 't[..., : t.shape[-1] // 2 + 1]'])})",
                f"TimeDistributed({L}Conv1D(3, 2))",
            ]
        )

    def head(self):
        ways = [
            ["Flatten()", "Dense(5, 'relu')"],
            ["GlobalAveragePooling2D()"],
            [
                f"TimeDistributed({self.L}Flatten())",
                f"Bidirectional({self.L}{self.pick(['GRU', 'LSTM'])}(3))",
            ],
        ]
        return [self.L + each for each in (*self.pick(ways), "Dense(3, activation='softmax')")]

    def stack(self):
        return [*(self.layer() for _ in range(self.pick([1, 2, 4]))), *self.head()]

    def listed(self):
        layers = ", ".join([f"{self.K}Input({self.shape})", *self.stack()])
        self.lines.append(f"model = {self.K}Sequential([{layers}])")

    def added(self):
        self.lines += [
            f"model = {self.K}Sequential()",
            f"model.add({self.L}Conv2D(2, 1, input_shape={self.shape}))",
            f"for _ in range({self.pick([1, 2])}):\n    model.add({self.layer()})",
            *(f"model.add({layer})" for layer in self.stack()),
            self.pick(["pass", "model.pop()", f"model.add({self.L}Dense(model.output_shape[-1]))"]),
        ]

    def functional(self):
        L, K = self.L, self.K
        self.lines += [
            f"def block(x):\n    y = {self.layer()}(x)\n    return {L}Conv2D(x.shape[-1], 1)(y)",
            f"x = image = {K}Input(shape={self.shape})",
        ]

        def name():
            return f"name='part{self.random.getrandbits(30)}'"

        steps = [
            lambda: f"x = {self.layer()}(x)",
            lambda: "x = x + block(x)",
            lambda: f"x = {L}concatenate([{self.layer()}(x), block(x)])",
            lambda: f"x = {L}Multiply()([x, {L}Dense(x.shape[-1])({L}GlobalMaxPooling2D()(x))])",
            lambda: f"twice = {L}Conv2D(x.shape[-1], 3)\nx = twice(twice(x))",
            lambda: f"inner = {K}Sequential([{self.layer()}, {self.layer()}])\nx = inner(x)",
            lambda: f"part = {K}Input(x.shape[1:])\nx = {K}Model(part, block(part), {name()})(x)",
            lambda: f"base = {K}Model(image, x := block(x))\nbase.trainable = False",
        ]
        self.lines += [self.pick(steps)() for _ in range(self.pick([2, 3, 5]))]
        self.lines += [f"x = {layer}(x)" for layer in self.head()]
        self.lines.append(f"model = {K}Model(inputs=image, outputs=x)")

    def afterwards(self):
        ways = [
            "model.trainable = False",
            f"for layer in model.layers[:{self.pick([2, 4, -2])}]:\n    layer.trainable = False",
            f"for layer in model.layers:\n    layer.trainable = not isinstance(layer, {self.L}Conv2D)",
            "model.get_layer(index=-1).trainable = False",
            "model.compile('adam', 'mse')",
            "print(model.name)",
        ]
        self.lines += self.random.sample(ways, self.pick([0, 1, 2]))
