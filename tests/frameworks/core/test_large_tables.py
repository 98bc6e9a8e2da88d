"""Large models in a table: their modules' classes, and the sums of their folded rows."""

import pytest

import convcalc
from convcalc.core.table.folding import Tree, shown_rows

torch = pytest.importorskip("torch")
nn = torch.nn


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)

    def forward(self, x):
        return x + self.norm(self.conv(x))


def classes_of(source, **options):
    return convcalc.load(source, **options).document.model_facts.classes


def test_pytorch_and_its_onnx_files_give_each_modules_class(tmp_path):
    pytest.importorskip("onnxscript")
    model = nn.Sequential(nn.Sequential(Unit()), nn.ReLU()).eval()
    torch.onnx.export(model, (torch.zeros(1, 4, 8, 8),), tmp_path / "net.onnx", verbose=False)
    expected = {"0": "Sequential", "0.0": "Unit", "1": "ReLU"}
    assert classes_of(model, input=(4, 8, 8)).items() >= expected.items()
    assert classes_of(tmp_path / "net.onnx").items() >= expected.items()


def test_keras_gives_the_class_of_a_nested_model():
    keras = pytest.importorskip("keras")
    inner = keras.Sequential([keras.layers.Dense(3, name="a"), keras.layers.ReLU()], name="head")
    classes = classes_of(keras.Sequential([keras.Input((4,)), inner]))
    assert (classes["head"], classes["head.a"]) == ("Sequential", "Dense")


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("resnet50", "Bottleneck × 5"),
        ("densenet121", "_DenseLayer × 24"),
        ("efficientnet_b0", "MBConv × 3"),
        ("vit_b_32", "EncoderBlock × 12"),
    ],
)
def test_a_model_fits_a_screen_and_its_blocks_have_pytorchs_sums(name, stage):
    with torch.device("meta"):
        model = pytest.importorskip("torchvision").models.get_model(name)
    analysis = convcalc.summary(model, (3, 224, 224), forward="off", verbose=0)
    for width in 80, 120:
        lines = ["".join(text for text, _ in line).rstrip() for line in analysis.lines(width)]
        assert len(lines) <= 60 and max(map(len, lines)) <= width
        assert any(stage in line for line in lines)
    blocks = [row for row in shown_rows(Tree(analysis).folded(40)) if row.kind or row.run]
    assert blocks
    for row in blocks:
        modules = [model.get_submodule(each.prefix[:-1]) for each in row.run or [row] if each.kind]
        assert row.total("params") == count(nn.ModuleList(modules))


def count(module):
    return sum(each.numel() for each in module.parameters())


def test_shared_weights_count_once_and_their_macs_each_time():
    from torch.utils.flop_counter import FlopCounterMode

    stage = nn.Sequential(*(Unit() for _ in range(10)))
    again = nn.Sequential(*(Unit() for _ in range(10)))
    for unit, first in zip(again, stage, strict=True):
        unit.conv.weight, unit.conv.bias = first.conv.weight, first.conv.bias
    model = nn.Sequential(stage, again).eval()
    with FlopCounterMode(display=False) as counter:
        again(torch.zeros(1, 4, 8, 8))
    _, first, second = Tree(convcalc.summary(model, (4, 8, 8), verbose=0)).folded(40)
    assert (first.total("params"), second.total("params")) == (
        count(stage),
        count(model) - count(stage),
    )
    assert first.figure("macs") == second.figure("macs") == counter.get_total_flops() // 2
    assert second.settings == "Unit × 10, shared weights"


def test_a_block_that_ends_in_a_reshape_has_the_shape_that_it_returns():
    class Tokens(Unit):
        def forward(self, x):
            return super().forward(x).reshape(x.shape[0], 4, -1)

    class Head(nn.Module):
        def forward(self, x):
            return x.reshape(x.shape[0], 16, -1)

    analysis = convcalc.summary(nn.Sequential(Tokens(), Head()), (4, 8, 8), depth=1, verbose=0)
    assert analysis.to_dict()["layers"][1]["shape"] == [4, 8 * 8]


def test_a_model_has_macs_on_a_screen_alone_and_names_what_it_never_uses():
    model = Unit()
    model.aux, model.spare = Unit(), nn.Parameter(torch.zeros(3))
    analysis = convcalc.summary(model, (4, 8, 8), verbose=0)
    assert ">MACs</th>" in analysis.to_html() and "MACs" in repr(analysis).splitlines()[2]
    assert "macs" not in analysis.to_csv() and "MACs" not in analysis.to_markdown()
    unused = f"{count(model.aux) + 3} of them are in no row, as the forward pass never uses spare and aux"
    assert unused in repr(analysis)


def test_keras_names_a_layer_that_it_never_uses():
    keras = pytest.importorskip("keras")

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.used, self.aux = keras.layers.Dense(3), keras.layers.Dense(2, name="aux")
            self.aux.build((None, 4))

        def call(self, x):
            return self.used(x)

    assert "never uses aux" in repr(convcalc.summary(Net(), (4,), verbose=0))
