"""Keras code and Keras files, whole process, as ratios to `convcalc table lenet`."""

import json
import tempfile
from pathlib import Path

from timing import convcalc, in_turn

DATA = Path(__file__).parent.parent / "tests" / "data"
DEEP = """\
import keras
from keras import layers

x = image = keras.Input((224, 224, 3))
for stage, blocks in enumerate((3, 4, 6, 3)):
    x = layers.Conv2D(64 * 2**stage, 3, strides=2, padding="same")(x)
    for _ in range(blocks):
        y = x
        for _ in range(2):
            y = layers.Conv2D(x.shape[-1], 3, padding="same")(y)
            y = layers.ReLU()(layers.BatchNormalization()(y))
        x = layers.Add()([x, y])
model = keras.Model(image, layers.Dense(1000)(layers.GlobalAveragePooling2D()(x)))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "deep.py").write_text(DEEP)
        shown = [{"data": {"image/png": "A" * 2**20}}] * 50
        cell = {"cell_type": "code", "source": DEEP, "outputs": shown}
        (folder / "pictures.ipynb").write_text(json.dumps({"cells": [cell]}))
        commands = {
            "lenet": "lenet",
            "Sequential script": f"{DATA}/scripts/keras_sequential.py",
            "U-Net script": f"{DATA}/scripts/keras_unet.py --arg size=96",
            "broken U-Net script, with fixes": f"{DATA}/scripts/keras_unet.py",
            "script of 119 layers": "deep.py",
            "the same, with 50 MB of pictures": "pictures.ipynb",
            ".keras file": f"{DATA}/keras/keras3/nested.keras",
        }
        costs = in_turn(
            {key: convcalc(f"table {each}") for key, each in commands.items()}, folder, 7
        )
    for key, cost in costs.items():
        print(f"{key:34} {cost.seconds / costs['lenet'].seconds:5.2f}x")


if __name__ == "__main__":
    main()
