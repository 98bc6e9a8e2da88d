"""The input of a script that is given none."""

from pathlib import Path

import pytest
import torchvision
from PIL import Image
from support import DATA, cases, check_case
from torch import nn
from torchvision import transforms

import convcalc
from convcalc.importers.scripts.inputs import input_clues
from convcalc.importers.scripts.session import Script

HEAD = "import torch\nfrom torch import nn\nfrom torchvision import datasets, transforms as T\n"
DIGITS = "data = datasets.MNIST('d', download=True, transform=T.ToTensor())\n"
LOOP = "for step, (x, y) in enumerate(torch.utils.data.DataLoader(data)):\n    "
ANY_SIZE = "model = nn.Sequential(nn.Conv2d(1, 2, 3))\n"
# It takes 30 × 30, as 2 × 28 × 28 = 1568.
NOT_FOR_DIGITS = "model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(1568, 2))\n"
MLP = "model = nn.Sequential(nn.Linear(784, 2))\n"
UNKNOWN = DIGITS.replace("T.ToTensor()", "T.Compose([T.ToTensor(), T.Lambda(abs)])")


@pytest.fixture
def script(cli):
    def read(text, command="table"):
        Path("net.py").write_text(HEAD + text)
        return cli(f"{command} net.py --json")

    return read


@pytest.mark.parametrize("case", cases("first_try"), ids=lambda case: case["args"][0])
def test_first_try(cli, monkeypatch, case):
    monkeypatch.chdir(DATA / "first_try")
    check_case(cli("table", *case["args"], "--json"), case)


@pytest.mark.parametrize(
    "steps",
    [
        "Resize(40), RandomHorizontalFlip()",
        "Resize(size=(20, 30)), Grayscale()",
        "Pad(2), Pad((1, 3)), Pad((1, 2, 3, 4))",
        "Resize(64), CenterCrop(56), Grayscale(num_output_channels=3)",
        "RandomCrop(24, padding=4), RandomRotation(9)",
        "Compose([RandomResizedCrop((9, 7))]), ColorJitter()",
    ],
)
def test_transforms_give_the_shape_that_torchvision_does(tmp_path, steps):
    text = f"Compose([{steps}, ToTensor()])"
    real = eval(text, vars(transforms).copy())(Image.new("RGB", (32, 32))).shape
    (file := tmp_path / "net.py").write_text(f"{HEAD}datasets.CIFAR10('d', transform={text})")
    best = input_clues(Script(str(file)).selection, "model", "net.py")[0]
    assert (best.axes, best.is_sure) == (real, True)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        (MLP + DIGITS + LOOP + "model(x.view(-1, 28 * 28).to('cpu'))", [784]),
        (MLP + DIGITS, [784]),
        (MLP + UNKNOWN + LOOP + "model(x)", [784]),
        (ANY_SIZE + "SIDE = 9\nx = torch.rand(2, 1, SIDE, 2 * SIDE)\nmodel(x)", [1, 9, 18]),
        (
            ANY_SIZE + "import torchinfo\ntorchinfo.summary(model, input_size=(4, 1, 9, 8))",
            [1, 9, 8],
        ),
        (ANY_SIZE + "from torchsummary import summary\nsummary(model, (1, 9, 8))", [1, 9, 8]),
        (ANY_SIZE + "class Cfg:\n  side = 50\nT.Compose([T.Resize(Cfg.side)])", [1, 50, 50]),
        (ANY_SIZE + DIGITS + "model(torch.rand(1, 1, 9, 9))\n" + LOOP + "model(x)", [1, 28, 28]),
        (NOT_FOR_DIGITS, [1, 30, 30]),
        ("model = nn.Sequential(nn.Flatten(), nn.Linear(784, 2))", [1, 28, 28]),
        ("model = nn.Sequential(nn.ConvTranspose2d(100, 8, 4))", [100, 1, 1]),
    ],
)
def test_the_input_is_what_the_author_meant(script, text, shape):
    ran = script(text)
    assert (ran.code, ran.json["layers"][0]["shape"]) == (0, shape)


@pytest.mark.parametrize(
    "text",
    [
        MLP + DIGITS + LOOP + "model(x)",
        NOT_FOR_DIGITS + DIGITS + "def train(net, data):\n  " + LOOP + "net(x)\ntrain(model, data)",
    ],
)
def test_a_model_that_is_wrong_for_its_data_gets_that_error(script, text):
    [error] = script(text).errors
    assert error["code"] == "in-features-mismatch"


@pytest.mark.parametrize(
    "text",
    [
        UNKNOWN,
        DIGITS + LOOP + "model(torch.nn.functional.pad(x, (1, 1, 1, 1)))",
        DIGITS + "other = datasets.CIFAR10('d', transform=T.ToTensor())",
    ],
)
def test_where_the_file_is_unsure_the_user_is_asked_and_not_blamed(script, text):
    ran = script(NOT_FOR_DIGITS + text)
    assert (ran.code, "--input 1x28x28" in ran.err) == (2, True)


def test_the_data_and_its_size_may_be_in_other_modules(script):
    Path("config.py").write_text("SIDE = 20")
    resized = DIGITS.replace("T.ToTensor()", "T.Compose([T.Resize(config.SIDE), T.ToTensor()])")
    Path("digits.py").write_text(f"{HEAD}import config\ndef load():\n  {resized}  return data")
    training = "import digits\ndata = digits.load()\n" + LOOP + "model(x)"
    assert script(ANY_SIZE + training).json["layers"][0]["shape"] == [1, 20, 20]
    assert script(NOT_FOR_DIGITS + training).errors[0]["code"] == "in-features-mismatch"


def test_no_size_is_guessed_for_a_lazy_layer(script):
    ran = script(NOT_FOR_DIGITS.replace("Linear(1568, ", "LazyLinear("))
    assert (ran.code, "--input" in ran.err) == (2, True)


def test_a_script_that_imports_pytorch_among_others_is_run(cli):
    Path("net.py").write_text("import os, torch\nfor n in [4]:\n  net = torch.nn.Linear(n, 2)")
    assert cli("table net.py --json").json["totals"]["params"] == 4 * 2 + 2


def test_a_verdict_may_rest_on_the_file_but_not_on_a_guess(script):
    assert script(ANY_SIZE + DIGITS, "diff net.py").code == 0
    ran = script(ANY_SIZE, "diff net.py")
    assert (ran.code, "--input 1x28x28" in ran.err) == (2, True)


def test_a_live_model_gets_the_size_that_it_was_made_for():
    small = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1))
    patches = nn.Sequential(nn.Conv2d(3, 4, 2, 32), nn.AdaptiveAvgPool2d(1))
    for model, side in (torchvision.models.resnet18(), 224), (patches, 224), (small, 32):
        assert convcalc.analyze(model, forward="off").rows[0].shape == (3, side, side)
