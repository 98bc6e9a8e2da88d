"""Saves the models of this folder and writes down Keras's own answers. Run it once with Keras 2.15
and once with Keras 3: python tests/data/keras/make.py"""

import json
from importlib.metadata import version
from pathlib import Path

import keras
from keras import layers

VERSION = version("keras")
if IS_KERAS2 := VERSION.startswith("2"):
    import tensorflow as tf


def sequential():
    return keras.Sequential(
        [
            keras.Input((12, 10, 1), name="image"),
            layers.Conv2D(2, 3, activation="hard_sigmoid", name="conv"),
            layers.BatchNormalization(epsilon=0.1, name="norm", trainable=False),
            layers.LeakyReLU(0.1, name="leaky"),
            layers.MaxPooling2D(name="pool"),
            layers.Flatten(name="flat"),
            layers.Dense(3, name="scores"),
        ],
        name="small",
    )


def operators():
    image = keras.Input((6, 4, 3), name="image")
    x = keras.applications.resnet50.preprocess_input(image) / 255
    y = layers.DepthwiseConv2D(3, padding="same", name="depthwise")(x)
    x = layers.Add(name="joined")([x, 1 - 2 * (x + y)])[:, 1:, ::2]
    if IS_KERAS2:
        x = tf.concat(tf.split(tf.nn.leaky_relu(x, 0.1), [1, -1], -1)[::-1], -1)
        x = tf.reshape(tf.reduce_mean(x, 1), [tf.shape(x)[0], 6])
    else:
        ops = keras.ops
        x = ops.concatenate(ops.split(ops.leaky_relu(x, 0.1), [1], -1)[::-1], -1)
        x = ops.reshape(ops.mean(x, 1), [-1, 6])
    return keras.Model(image, x, name="operators")


def nested():
    """Two inputs, a frozen nested model that is called twice, and one that is an output."""
    inner = keras.Input((6, 2), name="inner")
    x = layers.Conv1D(2, 3, name="conv")(inner)
    tower = keras.Model(inner, layers.GlobalMaxPooling1D(name="pool")(x), name="tower")
    tower.trainable = False
    head = keras.Sequential([layers.Dense(2, name="dense")], name="head")
    left, right = keras.Input((6, 2), name="left"), keras.Input((6, 2), name="right")
    twice = layers.Dense(2, name="twice")
    both = layers.Subtract(name="gap")([tower(left), twice(head(twice(tower(right))))])
    end = keras.Input((2,), name="end")
    last = keras.Model(end, layers.Dense(1, name="dense")(end), name="last")
    return keras.Model([left, right], [both, last(both)], name="nested")


def shared_between_models():
    dense = layers.Dense(2, name="dense")
    inner, x = keras.Input((2,), name="inner"), keras.Input((2,), name="x")
    first = keras.Model(inner, dense(inner), name="first")
    second = keras.Sequential([dense], name="second")
    return keras.Model(x, second(first(x)), name="shared")


def channels_first():
    first = {"data_format": "channels_first"}
    return keras.Sequential(
        [
            keras.Input((2, 5, 6, 7), name="volume"),
            layers.ZeroPadding3D(((0, 1), (1, 1), (2, 0)), name="pad", **first),
            layers.Conv3DTranspose(3, (1, 2, 3), strides=2, name="up", **first),
            layers.BatchNormalization(axis=1, name="norm"),
            layers.LayerNormalization(name="last_axis"),
            layers.GlobalAveragePooling3D(name="pool", **first),
        ],
        name="volume",
    )


def attention():
    steps = keras.Input((5, 4), name="steps")
    x = layers.MultiHeadAttention(2, 3, name="attention")(steps, steps)
    return keras.Model(steps, x, name="attending")


FILES = {
    sequential: ["keras", "h5", "json"],
    operators: ["h5", "json"],
    nested: ["keras", "h5", "json"],
    shared_between_models: ["keras"],
    channels_first: ["json"],
    attention: ["json"],
}


def save(model, path):
    if path.suffix == ".json":
        path.write_text(model.to_json())
    else:
        model.save(path)
    return path


if __name__ == "__main__":
    from answers import describe

    folder = Path(__file__).parent / f"keras{VERSION[0]}"
    folder.mkdir(exist_ok=True)
    answers = []
    for build, suffixes in FILES.items():
        model = build()
        # TensorFlow cannot run channels-first layers on a CPU.
        answer = describe(model, values=not (IS_KERAS2 and build is channels_first))
        files = [save(model, folder / f"{build.__name__}.{suffix}").name for suffix in suffixes]
        answers.append({"files": files, "keras_version": VERSION, **answer})
    (folder / "answers.jsonl").write_text("".join(json.dumps(each) + "\n" for each in answers))
