"""Writes the Keras files beside it, and what Keras says of their models.

Run it once per KERAS_BACKEND; tensorflow needs tf2onnx, and jax needs jax2onnx.
"""

import json
from pathlib import Path

import keras
import numpy as np
from keras import layers

HERE = Path(__file__).parent


def mnist():
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(6, 3, activation="relu"),
            layers.AveragePooling2D(2),
            layers.Flatten(),
            layers.Dense(10, activation="softmax"),
        ]
    )


def sequence():
    return keras.Sequential(
        [
            keras.Input((30, 4)),
            layers.Conv1D(6, 3, padding="causal", dilation_rate=2, activation="relu"),
            layers.MaxPooling1D(),
            layers.Conv1D(7, 3),
            layers.AveragePooling1D(2),
            layers.Dense(5),
            layers.GlobalMaxPooling1D(),
            layers.Dense(1),
        ]
    )


def mixed():
    image = keras.Input((20, 24, 3))
    x = layers.Rescaling(1 / 255)(image)
    x = layers.Conv2D(8, 3, strides=2, padding="same", activation="relu", name="stem")(x)
    x = layers.BatchNormalization()(x)
    y = layers.SeparableConv2D(8, 3, padding="same", activation="gelu")(x)
    exports_norms = keras.backend.backend() != "torch"
    x = layers.Add()([x, layers.LayerNormalization()(y) if exports_norms else y])
    x = layers.DepthwiseConv2D(3, padding="same", activation="hard_silu")(x)
    x = layers.GroupNormalization(2)(x) if exports_norms else x
    gate = layers.Dense(8, activation="sigmoid")(layers.GlobalAveragePooling2D()(x))
    x = layers.MaxPooling2D()(layers.Multiply()([x, layers.Reshape((1, 1, 8))(gate)]))
    up = layers.Conv2DTranspose(4, 3, strides=2, padding="same", activation="silu")(x)
    x = layers.Concatenate()([layers.UpSampling2D()(x), up])
    x = layers.Cropping2D(2)(layers.ZeroPadding2D(1)(x))
    x = layers.PReLU(shared_axes=[1, 2])(x)
    x = layers.AveragePooling2D(3, 2, padding="same")(x)
    return keras.Model(image, layers.Dense(10, name="head")(layers.Flatten()(x)))


for build in mnist, sequence, mixed:
    model, random = build(), np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 0.9, each.shape) for each in model.get_weights()])
    model(np.zeros((1, *model.input_shape[1:]), "float32"))
    path = HERE / f"keras_{keras.backend.backend()}_{build.__name__}.onnx"
    model.export(path, format="onnx", verbose=False)
    facts = {
        "trainable": sum(int(np.prod(each.shape)) for each in model.trainable_weights),
        "shapes": [layer.output.shape[1:] for layer in model.layers],
    }
    path.with_suffix(".json").write_text(json.dumps(facts) + "\n")
