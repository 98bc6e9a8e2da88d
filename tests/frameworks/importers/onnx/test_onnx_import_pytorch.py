"""Files from PyTorch's two exporters, against the models behind them and onnxruntime."""

import copy
import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from support import DATA, analyze
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

pytestmark = pytest.mark.filterwarnings("ignore")
ZOO = {
    model["name"]: model
    for model in json.loads((DATA / "zoo.json").read_text())
    if model["framework"] == "torch"
}
BOTH = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


def export(model, shape, folder, dynamo, batch=None, **options):
    """With a dynamic batch, unless one is given."""
    if batch is None and dynamo:
        options.setdefault("dynamic_shapes", ({0: "N"},))
    elif batch is None:
        options.setdefault("dynamic_axes", {"x": {0: "N"}})
    path, x = folder / "net.onnx", torch.zeros(batch or 2, *shape)
    torch.onnx.export(
        model.eval(), (x,), path, dynamo=dynamo, input_names=["x"], verbose=False, **options
    )
    return path


def parameters(model):
    return sum(each.numel() for each in model.parameters())


def macs(model, shape):
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, *shape))
    return counter.get_total_flops() // 2


def check_shapes(path, analysis):
    """The rows with weights, in order, and every other row, have shapes that onnxruntime gives."""
    model = onnx.load(path)
    names = [name for node in model.graph.node for name in node.output if name]
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n not in declared)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    batch = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or 1
    x = np.zeros((batch, *analysis.rows[0].shape), "float32")
    arrays = session.run(names, {"x": x})
    shapes = {name: np.shape(array)[1:] for name, array in zip(names, arrays, strict=True)}
    weighted = ("Conv", "ConvTranspose", "Gemm", "MatMul")
    assert [row.shape for row in analysis.rows if row.macs] == [
        shapes[node.output[0]] for node in model.graph.node if node.op_type in weighted
    ]
    steps = ("reshape", "permute", "slice", "pad")  # one node may take several of these
    layers = [row for row in analysis.rows[1:] if row.layer.type not in steps]
    assert {row.shape for row in layers} <= set(shapes.values())
    assert analysis.rows[-1].shape in [shapes[name] for name in declared]


def unet(net, x):
    skip = net.down(x)
    deep = net.middle(F.max_pool2d(skip, 2))
    up = net.up(deep)
    rows, columns = skip.size(2) - up.size(2), skip.size(3) - up.size(3)
    up = F.pad(up, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])
    resized = F.interpolate(deep, size=skip.shape[2:], mode="bilinear")
    return net.out(torch.cat([skip, up, resized], 1))


def make_unet():
    return Net(
        unet,
        down=nn.Conv2d(3, 4, 3, padding=1),
        middle=nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"),
        up=nn.ConvTranspose2d(8, 4, 2, 2),
        out=nn.Conv2d(16, 2, 1),
    )


def make_lenet():
    def run(net, x):
        x = F.max_pool2d(net.conv2(F.max_pool2d(net.conv1(x).relu(), 2)).relu(), 2)
        return net.fc(x.view(x.size(0), -1))

    return Net(run, conv1=nn.Conv2d(1, 6, 5), conv2=nn.Conv2d(6, 16, 5), fc=nn.Linear(400, 10))


def idioms(net, x):
    x = net.conv((x - net.mean) / net.std)[:, :, 1:-1, ::2]
    x = F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2)) * net.gain.view(1, -1, 1, 1)
    a, b = x.chunk(2, 1)
    x = net.fc((a * b.sigmoid()).flatten(2).transpose(1, 2))
    return F.normalize(x[:, 0] * net.alpha + x[:, -1] + x.sum(1))


def attention(net, x):
    x = net.conv(x)
    maps = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
    x = x * net.where(maps).sigmoid()
    gate = net.which(F.adaptive_avg_pool2d(x, 1).squeeze(-1).squeeze(-1)).sigmoid()
    return 1 - x * gate[:, :, None, None].expand_as(x)


def written_out_norm(net, x):
    x = net.conv(x)
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
    return net.weight[:, None, None] * x + net.bias[:, None, None]


def siamese(net, x):
    def tower(half):
        return net.mix(net.norm(net.conv(half)).transpose(1, 3)).mean((1, 2))

    return net.fc(net.fc((tower(x[:, :2]) - tower(x[:, 2:])).abs()))


def trained(model):
    for each in model.parameters():
        nn.init.uniform_(each, 0.1, 0.9)
    return model


def twins():
    conv = nn.Conv2d(4, 4, 3)
    return nn.Sequential(conv, copy.deepcopy(conv), nn.GroupNorm(2, 4), nn.GroupNorm(2, 4))


def zero_gain():
    gain = nn.Parameter(torch.zeros(80))
    return Net(lambda net, x: x + x * net.gain.view(1, -1, 1, 1), gain=gain)


def zero_biases():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(36, 1))
    for layer in model[0], model[2]:
        nn.init.zeros_(layer.bias)
    return model


ACTIVATIONS = {
    "gelu": nn.GELU(),
    "silu": nn.SiLU(),
    "mish": nn.Mish(),
    "softsign": nn.Softsign(),
    "hardswish": nn.Hardswish(),
    "relu6": nn.ReLU6(),
    "hardsigmoid": nn.Hardsigmoid(),
    "prelu": nn.PReLU(4),
    "elu": nn.ELU(),
    "selu": nn.SELU(),
    "softplus": nn.Softplus(),
    "leaky_relu": nn.LeakyReLU(),
    "clip": nn.Hardtanh(),
    "lrn": nn.LocalResponseNorm(3),
    "groupnorm": nn.GroupNorm(2, 4),
    "layernorm": nn.LayerNorm([5, 6]),
}

MODELS = {
    "lenet": (make_lenet, (1, 32, 32)),
    "unet": (make_unet, (3, 13, 15)),
    "norms": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 8, 3),
            nn.GroupNorm(2, 8),
            nn.GroupNorm(4, 8, affine=False),
            nn.GroupNorm(1, 8),
            nn.GroupNorm(8, 8),
            nn.InstanceNorm2d(8),
            nn.InstanceNorm2d(8, affine=True),
            nn.BatchNorm2d(8),
            nn.PReLU(),
            nn.BatchNorm2d(8, affine=False),
            nn.LayerNorm([8, 10, 12]),
            nn.LayerNorm(12, elementwise_affine=False),
            nn.LayerNorm(12, bias=False),
        ),
        (3, 12, 14),
    ),
    "generator": (
        lambda: nn.Sequential(
            nn.Linear(10, 96),
            Net(lambda _, x: x.view(x.size(0), 8, 3, 4)),
            nn.ConvTranspose2d(8, 12, 3, 2, 1, 1, groups=2, bias=False),
            nn.Upsample(scale_factor=1.5),
            nn.PixelShuffle(2),
            nn.Conv2d(3, 3, 3, padding=1, padding_mode="replicate"),
            nn.PixelUnshuffle(3),
            nn.Tanh(),
        ),
        (10,),
    ),
    "sequence": (
        lambda: nn.Sequential(
            nn.Conv1d(2, 6, 4, padding="same"),
            nn.MaxPool1d(3, 2, 1, ceil_mode=True),
            nn.GroupNorm(3, 6),
            nn.ConvTranspose1d(6, 4, 3, 2, dilation=2),
            nn.AdaptiveMaxPool1d(1),
            nn.Flatten(),
            nn.Linear(4, 3),
            nn.LogSoftmax(1),
        ),
        (2, 20),
    ),
    "volume": (
        lambda: nn.Sequential(
            nn.Conv3d(1, 4, (1, 3, 5), (1, 2, 1)),
            nn.AvgPool3d(2, ceil_mode=True),
            nn.Upsample(scale_factor=2, mode="trilinear"),
            nn.AdaptiveAvgPool3d(1),
            nn.Flatten(),
        ),
        (1, 5, 9, 11),
    ),
    "idioms": (
        lambda: Net(
            idioms,
            mean=torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1),
            std=torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1),
            conv=nn.Conv2d(3, 4, 3),
            gain=nn.Parameter(torch.rand(8)),
            fc=nn.Linear(4, 5),
            alpha=nn.Parameter(torch.tensor(0.3)),
        ),
        (3, 13, 11),
    ),
    "attention": (
        lambda: Net(
            attention,
            conv=nn.Conv2d(3, 4, 3),
            where=nn.Conv2d(2, 1, 3, padding=1),
            which=nn.Linear(4, 4),
        ),
        (3, 7, 9),
    ),
    "written_out_norm": (
        lambda: Net(
            written_out_norm,
            conv=nn.Conv2d(3, 4, 3),
            weight=nn.Parameter(torch.rand(4)),
            bias=nn.Parameter(torch.rand(4)),
        ),
        (3, 7, 9),
    ),
    "siamese": (
        lambda: trained(
            Net(
                siamese,
                conv=nn.Conv2d(2, 4, 3),
                norm=nn.GroupNorm(2, 4),
                mix=nn.Linear(4, 6),
                fc=nn.Linear(6, 6),
            )
        ),
        (4, 7, 9),
    ),
    "tied": (
        lambda: Net(
            lambda net, x: F.linear(net.encode(x).relu(), net.encode.weight.t(), net.bias),
            encode=nn.Linear(12, 5),
            bias=nn.Parameter(torch.rand(12)),
        ),
        (12,),
    ),
    "blur": (
        lambda: Net(
            lambda net, x: F.conv2d(net.conv(x), net.blur, stride=2, groups=4),
            conv=nn.Conv2d(3, 4, 3),
            blur=torch.ones(4, 1, 2, 2) / 4,
        ),
        (3, 8, 10),
    ),
    "untrained_and_called_twice": (
        lambda: Net(
            lambda net, x: net.act(net.norm(net.conv(net.act(net.norm(x))))),
            norm=nn.GroupNorm(2, 4),
            act=nn.PReLU(4),
            conv=nn.Conv2d(4, 4, 3),
        ),
        (4, 7, 9),
    ),
    "equal_gains": (lambda: nn.Sequential(zero_gain(), zero_gain()), (80, 2, 3)),
    "equal_but_not_shared": (twins, (4, 7, 9)),
    "zero_biases": (zero_biases, (3, 5, 5)),
}


@pytest.mark.parametrize(
    ("dynamo", "options"),
    [(False, {}), (False, {"opset_version": 11, "batch": 3}), (True, {})],
    ids=["torchscript", "opset11-batch3", "dynamo"],
)
@pytest.mark.parametrize("name", MODELS)
def test_figures_are_the_models(name, dynamo, options, tmp_path):
    make, shape = MODELS[name]
    path = export(model := make(), shape, tmp_path, dynamo, **options)
    analysis = analyze(path)
    assert not analysis.errors
    assert (analysis.totals.params, analysis.totals.macs) == (parameters(model), macs(model, shape))
    assert "unused-layer" not in [found.code for found in analysis.diagnostics]
    check_shapes(path, analysis)


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 9), (False, 13), (False, 20), (True, 20)])
def test_a_layer_that_was_spelled_out_is_one_row(dynamo, opset, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), *ACTIVATIONS.values(), nn.GELU("tanh"))
    analysis = analyze(export(model, (3, 7, 8), tmp_path, dynamo, opset_version=opset))
    assert [row.layer.type for row in analysis.rows] == ["input", "conv", *ACTIVATIONS, "gelu"]
    assert [analysis.rows[at].layer.approximate for at in (2, -1)] == [False, True]
    assert analysis.totals.params == parameters(model)


class Text(nn.Module):
    def __init__(self, kind, reads_state, **options):
        super().__init__()
        self.words, self.reads_state = nn.Embedding(50, 6), reads_state
        self.cells = kind(6, 4, batch_first=True, **options)
        self.head = nn.Linear(8 if options.get("bidirectional") and not reads_state else 4, 3)

    def forward(self, x):
        steps, state = self.cells(self.words(x.long()))
        return self.head(state[-1] if self.reads_state else steps[:, -1])


@pytest.mark.parametrize(("dynamo", "batch"), [(False, None), (False, 3), (True, 1)])
@pytest.mark.parametrize(
    ("model", "kinds", "products"),
    [
        (Text(nn.GRU, True), ["gru"], 3 * 4 * (6 + 4) * 7 + 4 * 3),
        (
            Text(nn.LSTM, False, num_layers=2, bidirectional=True),
            ["lstm", "lstm"],
            2 * 4 * 4 * ((6 + 4) + (8 + 4)) * 7 + 8 * 3,
        ),
    ],
    ids=["gru", "lstm"],
)
def test_recurrent_models(model, kinds, products, dynamo, batch, tmp_path):
    analysis = analyze(export(model, (7,), tmp_path, dynamo, batch))
    assert [row.layer.type for row in analysis.rows if row.params] == ["embedding", *kinds, "dense"]
    assert (analysis.totals.params, analysis.totals.macs) == (parameters(model), products)


def frames(net, x):
    maps = net.norm(net.conv(x.flatten(0, 1)).relu())
    return net.fc(F.max_pool2d(maps, 2).reshape(x.size(0), 5, -1)).mean(1)


@pytest.mark.parametrize(("dynamo", "batch"), [(False, None), (False, 3), (True, 1), (True, 2)])
@pytest.mark.parametrize("name", ["vit", "swin", "frames"])
def test_models_that_fold_other_axes_into_the_batch(name, dynamo, batch, tmp_path):
    shape = (5, 3, 8, 8) if name == "frames" else (3, 16, 16)
    parts = {"conv": nn.Conv2d(3, 4, 3), "norm": nn.BatchNorm2d(4), "fc": nn.Linear(36, 2)}
    model = {
        "vit": lambda: torchvision.models.VisionTransformer(16, 4, 1, 2, 12, 20, num_classes=5),
        "swin": lambda: torchvision.models.SwinTransformer([2, 2], 8, [2], [2], [4, 4]),
        "frames": lambda: Net(frames, **parts),
    }[name]()
    options = {} if dynamo else {"do_constant_folding": False}
    analysis = analyze(export(trained(model), shape, tmp_path, dynamo, batch, **options))
    assert analysis.rows[0].shape == shape
    # In training mode and without the fused kernel, PyTorch's counter sees attention's products.
    with sdpa_kernel(SDPBackend.MATH):
        assert analysis.totals.macs == macs(model.train(), shape)
    # The newer exporter stores Swin's two tables of 49 biases per head looked up, as 16×16.
    grown = 2 * 2 * (16 * 16 - 49) if name == "swin" and dynamo else 0
    assert analysis.totals.params == parameters(model) + grown
    assert len(analysis.custom_rows) <= (3 if name == "swin" else 0)


def folded_away(model, path):
    """A folded batch norm loses its two tensors, and gives its convolution a bias."""
    kept = sum(node.op_type == "BatchNormalization" for node in onnx.load(path).graph.node)
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    assert kept == 0
    return sum(norm.num_features for norm in norms)


FAMILIES = (
    "convnext_tiny efficientnet_b0 mobilenet_v3_small resnet18 shufflenet_v2_x0_5 squeezenet1_1"
)
MORE_FAMILIES = "alexnet mnasnet0_5 mobilenet_v2 regnet_y_400mf"


@pytest.mark.parametrize(
    ("name", "dynamo"),
    [(name, False) for name in f"{FAMILIES} {MORE_FAMILIES}".split()]
    + [(name, True) for name in FAMILIES.split()],
)
def test_torchvision(name, dynamo, tmp_path):
    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.bias, 0.1, 0.9)
    path = export(model, ZOO[name]["input"], tmp_path, dynamo)
    analysis, lost = analyze(path), folded_away(model, path)
    assert analysis.totals.params == ZOO[name]["total"] - lost
    assert analysis.totals.macs == ZOO[name]["macs"]
    assert ("folded-batchnorm" in [found.code for found in analysis.diagnostics]) == (lost > 0)
    assert {row.name for row in analysis.rows if row.is_weight_layer} == {
        name for name, each in model.named_modules() if isinstance(each, nn.Conv2d | nn.Linear)
    }
    if name.startswith("shufflenet"):
        assert sum(row.layer.type == "channel_shuffle" for row in analysis.rows) == 4 + 8 + 4
    check_shapes(path, analysis)


@pytest.mark.parametrize(
    ("dynamo", "options"),
    [
        (False, {"do_constant_folding": False}),
        (False, {"do_constant_folding": False, "export_params": False}),
        (False, {"do_constant_folding": False, "keep_initializers_as_inputs": True}),
        (True, {"optimize": False}),
    ],
)
@pytest.mark.parametrize("name", ["norms", "siamese", "written_out_norm", "tied", "unet"])
def test_without_folding_every_parameter_is_counted(name, dynamo, options, tmp_path):
    make, shape = MODELS[name]
    model = nn.Sequential(make())
    if name == "unet":
        model.extend([nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)])
    analysis = analyze(export(model, shape, tmp_path, dynamo, **options))
    assert (analysis.totals.params, analysis.totals.macs) == (parameters(model), macs(model, shape))
    assert "folded-batchnorm" not in [found.code for found in analysis.diagnostics]


@pytest.mark.parametrize(
    ("dynamo", "options"), [(False, {}), (False, {"do_constant_folding": False}), (True, {})]
)
@pytest.mark.parametrize("name", ["norms", "siamese", "tied", "zero_biases"])
def test_the_total_is_exact_where_the_table_stops(name, dynamo, options, tmp_path):
    make, shape = MODELS[name]
    made = onnx.load(path := export(model := make(), shape, tmp_path, dynamo, **options))
    first = made.graph.input[0]
    unknown = onnx.helper.make_node("Mix", ["raw"], [first.name], domain="com.example")
    made.graph.node.insert(0, unknown)
    first.name = "raw"
    del made.graph.value_info[:]
    onnx.save(made, path)
    analysis = analyze(path)
    assert (len(analysis.rows), analysis.totals.params) == (1, parameters(model))


@pytest.mark.parametrize("name", ["shift", "running_mean"])
def test_a_tensor_that_is_subtracted_before_a_scaling_is_told_by_its_name(name, tmp_path):
    model = Net(
        lambda net, x: (net.conv(x) - getattr(net, name)) * net.gain,
        conv=nn.Conv2d(3, 4, 3),
        gain=nn.Parameter(torch.rand(4, 1, 1)),
    )
    register = model.register_parameter if name == "shift" else model.register_buffer
    register(name, nn.Parameter(torch.rand(4, 1, 1)).requires_grad_(name == "shift"))
    assert analyze(export(model, (3, 7, 9), tmp_path, False)).totals.params == parameters(model)


MASKED = {
    "mask": (torch.ones(6, 6).tril(), lambda x, mask: x * mask),
    "keep": (torch.arange(6.0) % 2, lambda x, mask: x * mask + (1 - mask)),
    "future": (torch.full((6, 6), -torch.inf).triu(1), lambda x, mask: (x + mask).softmax(-1)),
    "bias": (
        torch.ones(1, 200, 200).tril(),
        lambda x, mask: x.masked_fill(mask[:, : x.size(1), : x.size(1)] == 0, -1e4),
    ),
}


@pytest.mark.parametrize("folds", [True, False])
@pytest.mark.parametrize("name", MASKED)
def test_a_fixed_mask_is_no_weight(name, folds, tmp_path):
    mask, apply = MASKED[name]
    model = Net(
        lambda net, x: apply(net.fc(x @ net.turn) * net.gain, getattr(net, name)),
        fc=nn.Linear(6, 6),
        turn=nn.Parameter(torch.eye(6)),
        gain=nn.Parameter(torch.ones(6)),
    )
    model.fc.bias.data = torch.tensor([1.0, 0, 0, 0, 1, 0])  # as a spatial transformer starts
    model.register_buffer(name, mask)
    path = export(model, (6, 6), tmp_path, dynamo=False, do_constant_folding=folds)
    assert analyze(path).totals.params == parameters(model)


@pytest.mark.parametrize("folds", [True, False])
def test_a_parameter_that_starts_as_ones_or_zeros_is_no_mask(folds, tmp_path):
    def forward(net, x):
        x = torch.cat([net.token.expand(x.size(0), -1, -1), net.fc(x)], 1) + net.positions
        x = (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()
        x = x * net.gain + net.shift
        return x + net.layer_scale * x.relu()

    model = Net(
        forward,
        fc=nn.Linear(6, 6),
        token=nn.Parameter(torch.zeros(1, 1, 6)),
        positions=nn.Parameter(torch.zeros(1, 5, 6)),
        gain=nn.Parameter(torch.ones(6)),
        shift=nn.Parameter(torch.zeros(6)),
        layer_scale=nn.Parameter(torch.ones(6)),
    )
    path = export(model, (4, 6), tmp_path, dynamo=False, do_constant_folding=folds)
    assert analyze(path).totals.params == parameters(model)


def test_spectral_norm_adds_no_parameters(tmp_path):
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(8, 256, 7)))
    path = export(model, (8, 9, 9), tmp_path, dynamo=True)
    assert analyze(path).totals.params == parameters(model)


def test_external_weights_are_not_needed(tmp_path):
    path = export(model := make_lenet(), (1, 32, 32), tmp_path, dynamo=True)
    (tmp_path / "net.onnx.data").unlink()
    assert analyze(path).totals.params == parameters(model)


def test_an_empty_rest_may_be_joined_on(tmp_path):
    model = Net(lambda net, x: torch.cat([net.fc(x[..., :6]), x[..., 6:]], -1), fc=nn.Linear(6, 2))
    analysis = analyze(export(model, (5, 6), tmp_path, dynamo=False))
    assert (analysis.last_output.shape, analysis.totals.params) == ((5, 2), (6 + 1) * 2)


def test_uneven_adaptive_pooling(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.AdaptiveAvgPool2d((3, 5)))
    rows = analyze(export(model, (3, 8, 9), tmp_path, dynamo=True)).rows
    assert (rows[2].layer.type, rows[2].shape, len(rows)) == ("adaptive_avgpool", (4, 3, 5), 3)


def test_open_sizes_need_input(cli, tmp_path):
    axes = {"x": {0: "N", 2: "H", 3: "W"}}
    path = export(model := make_unet(), (3, 8, 8), tmp_path, dynamo=False, dynamic_axes=axes)
    ran = cli("table", path)
    assert ran.code == 2
    assert "--input 3x224x224" in ran.err
    analysis = analyze(path, input="3x21x34")
    assert analysis.totals.macs == macs(model, (3, 21, 34))
    check_shapes(path, analysis)


@BOTH
def test_a_wrong_input_size_is_explained(dynamo, cli, tmp_path):
    path = export(make_lenet(), (1, 32, 32), tmp_path, dynamo)
    # The newer exporter writes the flatten as [-1, 400], and 32×52 gives twice that.
    too_wide = "reshape-mismatch" if dynamo else "in-features-mismatch"
    for size, code in ("1x3x3", "kernel-too-large"), ("1x32x52", too_wide):
        ran = cli("table", path, "--json", "--input", size)
        (error,) = ran.errors
        assert ran.code == 1
        assert ran.json["totals"] is None
        assert error["code"] == code


@BOTH
def test_several_outputs_are_not_unused_layers(dynamo, tmp_path):
    model = Net(lambda net, x: (net.a(x), net.b(x)), a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(3, 5, 1))
    analysis = analyze(export(model, (3, 8, 8), tmp_path, dynamo))
    assert analysis.diagnostics == []
    assert [row.shape for row in analysis.rows[1:]] == [(4, 6, 6), (5, 8, 8)]


@BOTH
def test_a_file_equals_its_spec(dynamo, cli, tmp_path):
    path = export(make_lenet(), (1, 32, 32), tmp_path, dynamo)
    words = "32x32x1 conv 6 f=5 relu pool 2 conv 16 f=5 relu pool 2 flatten fc {}"
    assert cli("diff", path, words.format(10), "--exit-code").code == 0
    assert cli("diff", path, words.format(11), "--exit-code").code == 1


@BOTH
def test_an_instance_norm_between_reshapes_keeps_its_parameters(dynamo, tmp_path):
    def run(net, x):
        return net.norm(x.reshape(-1, 4, 36)).reshape(-1, 4, 6, 6)

    model = Net(run, norm=nn.InstanceNorm1d(4, affine=True))
    assert analyze(export(model, (4, 6, 6), tmp_path, dynamo)).totals.params == parameters(model)
