"""Scripts as students write them, given with no name and no options."""

from pathlib import Path

import pytest

TORCH = "import copy, glob, os, torch\nfrom torch import nn\n"
KERAS = "import keras\nfrom keras import layers\n"
LINEAR = "nn.Sequential(nn.Linear(4, 3))"
DENSE = "keras.Sequential([keras.Input((4,)), layers.Dense(3)])"
PARAMS = 4 * 3 + 3
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), 0.1)
history = {"rate": []}
for x in open("absent.csv"):
    model(x).sum().backward()
    rate = optimizer.param_groups[0]["lr"]
    history["rate"].append(rate)
"""
PLOTTING = """
import matplotlib.pyplot as plt
names = ["cat", "dog", "cow"]
figure, axes = plt.subplots(2)
for axis, label in zip(axes.flat, open("absent.csv")):
    axis.set_title(names[label])
model = nn.Sequential(nn.Linear(4, len(names)))
"""


@pytest.fixture
def first_try(cli):
    def read(text, name=""):
        Path("net.py").write_text(text)
        return cli(f"table net.py{name} --json --forward off")

    return read


def error_line(ran):
    [error] = ran.errors
    return Path(error["file"]).read_text().splitlines()[error["line"] - 1].strip()


@pytest.mark.parametrize(
    "text",
    [
        f"{TORCH}model = {LINEAR}{TRAINING}",
        TORCH + PLOTTING,
        "import tensorflow as tf\nlog = tf.summary.create_file_writer('logs')\n"
        "net = tf.keras.Sequential([tf.keras.Input((4,)), tf.keras.layers.Dense(3)])",
        f"{TORCH}class Zoo:\n    class Small:\n        def make(self): return {LINEAR}\n"
        "net = Zoo.Small().make()",
        f"{TORCH}def sizes():\n    sizes = torch.ones(3)\n    return len(sizes)\n"
        "model = nn.Sequential(nn.Linear(4, sizes()))",
        f"{KERAS}flips = keras.Sequential([layers.RandomFlip()])\nmodel = {DENSE}",
        f"{TORCH}import mlflow\nwith mlflow.start_run():\n    model = {LINEAR}",
        f"{TORCH}import poutyne\nnet = {LINEAR}\npoutyne.Model(net, 'sgd').fit(open('absent'))",
        f"{TORCH}one = nn.Sequential(nn.Linear(4, 3), nn.ReLU())\n"
        "two = nn.Sequential(nn.Linear(4, 3), nn.ReLU())",
        f"{KERAS}model = {DENSE}\nbest = keras.models.load_model('absent.h5')",
        f"{KERAS}model = {DENSE}\nmodel.save('a.h5')\nmodel = keras.models.load_model('a.h5')",
        "import keras\nL = keras.layers\nnet = keras.Sequential([keras.Input((4,))])\n"
        "net.add(L.Dense(3, kernel_regularizer=keras.regularizers.l2(1)))",
        f"{TORCH}net = {LINEAR}\nagain = {LINEAR}.requires_grad_(False)\n"
        "again.load_state_dict(torch.load('absent.pt'))",
        f"{TORCH}import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('extras', nargs='*')\n"
        "model = nn.Sequential(nn.Linear(4, 3 + len(parser.parse_args().extras)))",
        f"{TORCH}from torchvision.datasets import MNIST\ndigits = MNIST('absent')\n"
        "model = nn.Sequential(nn.Linear(4, 3 if digits.train else 9))",
        f"{TORCH}import absent_trainer\nmodel = {LINEAR}\n"
        "model = type(model).load_from_checkpoint(absent_trainer.best)",
        "from keras.layers import Dense\nmodel = Sequential()\n"
        "model.add(Dense(3, input_shape=(4,)))\ndisplay(SVG(model_to_dot(model)))",
    ],
)
def test_the_table_is_of_the_model_that_is_built(first_try, text):
    totals = first_try(text).json["totals"]
    assert (totals["params"], totals["trainable"]) == (PARAMS, PARAMS)


@pytest.mark.parametrize("change", ["model.append(nn.Linear(3, 9))", "model.trainable = False"])
def test_a_model_that_is_loaded_and_then_altered_is_not_shown_as_it_was(first_try, change):
    loading = "model = torch.load('a.pt')"
    ran = first_try(f"{TORCH}model = {LINEAR}\ntorch.save(model, 'a.pt')\n{loading}\n{change}")
    assert error_line(ran) == loading


def test_a_function_that_only_picks_a_class_gives_the_list(first_try):
    text = f"{TORCH}class Small(nn.Linear): pass\nclass Large(nn.Linear): pass\n"
    text += "def build(name):\n    if name: return Small(4, 3)\n    return Large(4, 9)"
    assert "several models, Small and Large" in first_try(text).err


def test_a_model_from_a_missing_package_is_found_in_main(first_try):
    text = f"{TORCH}import absent_zoo\ndef main():\n    net = absent_zoo.unet()\n"
    text += "    torch.optim.SGD(net.parameters())\nmain()"
    assert error_line(first_try(text)) == "import absent_zoo"


def test_a_method_that_is_only_named_like_training_runs(first_try):
    text = f"{TORCH}model = {LINEAR}\nmodel.train_adapter('head')"  # in `adapters`, this freezes
    assert error_line(first_try(text)) == "model.train_adapter('head')"


def test_augmentation_is_not_shown_in_place_of_an_absent_model(first_try):
    pytest.importorskip("keras")
    loading = "model = keras.models.load_model('absent.h5')"
    ran = first_try(f"{KERAS}flips = keras.Sequential([layers.RandomFlip()])\n{loading}")
    assert error_line(ran) == loading


def test_tensorflow_without_keras_is_told_what_to_give(first_try):
    ran = first_try("import tensorflow as tf\nweights = tf.Variable(tf.zeros((4, 3)))")
    assert (ran.code, "TensorFlow without Keras" in ran.err) == (2, True)


def test_an_absent_folder_is_named_at_the_line_that_reads_it(first_try):
    text = f"{TORCH}names = os.listdir('photos')\nkinds = []\nfor name in names:\n"
    ran = first_try(text + "    kinds.append(name)\nmodel = nn.Linear(4, len(kinds))")
    assert error_line(ran) == "names = os.listdir('photos')"
    assert "needs photos, which is not there" in ran.out and "as a number" in ran.out


def test_an_image_generator_counts_the_classes_in_its_folder(first_try):
    pytest.importorskip("keras")
    text = f"{KERAS}from tensorflow.keras.preprocessing.image import ImageDataGenerator\n"
    text += "photos = ImageDataGenerator().flow_from_directory('photos')\n"
    text += "model = " + DENSE.replace("3", "photos.num_classes")
    assert "needs photos, which is not there" in first_try(text).out
    for name in ("cat", "dog", "cow"):
        Path("photos", name).mkdir(parents=True)
    assert first_try(text).json["totals"]["params"] == PARAMS


@pytest.mark.parametrize(
    "text",
    [
        "width = 9\nfor width in map(int, open('sizes.txt')): pass\n"
        "model = nn.Sequential(nn.Linear(4, width))",
        f"model = {LINEAR}\nfor file in glob.glob('*.absent'):\n"
        "    model = nn.Sequential(nn.Linear(4, 9))",
        "sizes = [0]\nfor line in open('sizes.txt'):\n    same = sizes\n    same.append(0)\n"
        "model = nn.Sequential(nn.Linear(4, len(sizes)))",
    ],
)
def test_a_loop_over_data_runs_in_full_where_its_turns_count(first_try, text):
    Path("sizes.txt").write_text("5\n3\n")
    assert first_try(TORCH + text).json["totals"]["params"] == PARAMS


@pytest.mark.parametrize(("train", "images"), [(True, 60_000), (False, 10_000)])
def test_a_known_data_set_is_split_without_being_loaded(first_try, train, images):
    ran = first_try(f"""{TORCH}from torchvision.datasets import KMNIST
whole = KMNIST("data", train={train}, download=True)
most, few = torch.utils.data.random_split(whole, [len(whole) - 100, 100])
net = nn.Sequential(nn.Flatten(), nn.Linear(784, len(most.dataset.classes) + len(most) // 100))
""")
    assert ran.json["totals"]["params"] == (784 + 1) * (10 + (images - 100) // 100)


@pytest.mark.parametrize(
    "reading",
    [
        "class Config:\n    def __init__(self): self.__dict__ = json.load(open('c.json'))\nc = Config()",
        "def read(into):\n    vars(into).update(json.load(open('c.json')))\nread(c)",
        "for key, value in json.load(open('c.json')).items():\n    vars(c)[key] = value",
    ],
)
def test_a_configuration_is_read_from_its_file_and_never_guessed(first_try, reading):
    text = f"{TORCH}import argparse, json\nc = argparse.Namespace(width=9)\n{reading}\n"
    text += "model = nn.Sequential(nn.Linear(4, c.width))"
    assert "needs c.json" in first_try(text).out
    Path("c.json").write_text('{"width": 3}')
    assert first_try(text).json["totals"]["params"] == PARAMS


@pytest.mark.parametrize(
    ("text", "trainable"),
    [
        (
            "try:\n    model.load_state_dict(torch.load('absent.pt'))\n"
            "    model.requires_grad_(False)\nexcept FileNotFoundError:\n    pass",
            PARAMS,
        ),
        (
            "model.requires_grad_(False)\ngroups = torch.optim.SGD([model[0].bias]).param_groups\n"
            "for each in groups[0]['params']: each.requires_grad = True",
            3,
        ),
        (
            "def tune(net):\n    net[0].weight.requires_grad = False\n"
            "    return open('absent.csv')\nloss, score = tune(model)",
            3,
        ),
        ("shadow = copy.deepcopy(model).requires_grad_(False)", PARAMS),
    ],
)
def test_freezing_beside_training_is_as_python_leaves_it(first_try, text, trainable):
    assert first_try(f"{TORCH}model = {LINEAR}\n{text}").json["totals"]["trainable"] == trainable


def test_a_size_that_a_hook_measures(first_try):
    ran = first_try(f"""{TORCH}body, sizes = nn.Flatten(), []
body.register_forward_hook(lambda layer, x, y: sizes.append(y.shape[1]))
body(torch.zeros(1, 2, 2))
model = nn.Sequential(nn.Linear(sizes[-1] if sizes else 512, 3))""")
    assert ran.json["totals"]["params"] == PARAMS


@pytest.mark.parametrize(
    "text",
    [
        f"{TORCH}model = {LINEAR}\ntorch.save(model, 'a.pt')\n"
        "if os.path.exists('a.pt'): model.requires_grad_(False)",
        f"{KERAS}class Freeze(keras.callbacks.Callback):\n"
        "    def on_epoch_end(self, *args): self.model.trainable = False\n"
        f"model = {DENSE}\nmodel.fit(x, y, callbacks=[Freeze()])",
    ],
)
def test_freezing_that_follows_from_saving_or_training_is_an_error(first_try, text):
    assert error_line(first_try(text)) == text.splitlines()[-1]
