"""Models that run, against PyTorch's own parameters, MACs and shapes."""

import sys
from types import ModuleType

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from frameworks.importers.pytorch.reference import differences
from support import analyze
from torch import nn

import convcalc


class Net(nn.Module):
    """A model from a function of itself and the input, and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


@pytest.fixture
def read(monkeypatch):
    def call(factory, shape, **options):
        monkeypatch.setitem(sys.modules, "held", ModuleType("held"))
        sys.modules["held"].build = factory
        return analyze("held:build", input=list(shape), **options)

    return call


def rows(analysis):
    return [(row.name, row.layer.type) for row in analysis.rows[1:]]


def conv(channels=3, filters=4, kernel=3, **keys):
    return nn.Conv2d(channels, filters, kernel, **keys)


def weight(*shape):
    return nn.Parameter(torch.ones(shape))


def tutorial_forward(net, x):
    x = F.max_pool2d(F.relu(net.conv(x)), (2, 2))
    features = 1
    for size in x.size()[1:]:
        features *= size
    return F.log_softmax(net.fc(x.view(-1, features)), dim=1)


def tutorial():
    return Net(tutorial_forward, conv=conv(), fc=nn.Linear(4 * 5 * 7, 10))


def branching_forward(net, x):
    assert x.dim() == 4 and x.shape[1] == 3 and isinstance(x, torch.Tensor)
    while x.shape[-1] > 4:
        x = net.conv(x)
    return x.reshape(len(x), int(x.size(1)), -1).view(int(x.size(0)), -1)


def padding_unet_forward(net, x):
    skip = net.down(x)
    up = net.up(F.max_pool2d(skip, 2))
    high, wide = skip.size(2) - up.size(2), skip.size(3) - up.size(3)
    up = F.pad(up, [wide // 2, wide - wide // 2, high // 2, high - high // 2])
    return net.out(torch.cat([skip, up], dim=1))


def cropping_unet_forward(net, x):
    skip = net.down(x)
    up = net.up(net.low(F.max_pool2d(skip, 2)))
    top, left = (skip.size(2) - up.size(2)) // 2, (skip.size(3) - up.size(3)) // 2
    return torch.cat([skip[:, :, top : top + up.size(2), left : left + up.size(3)], up], 1)


def cropping_unet():
    up = nn.ConvTranspose2d(4, 2, 2, 2)
    return Net(cropping_unet_forward, down=conv(), low=conv(4, 4), up=up)


def autoencoder_forward(net, x):
    mean, log_variance = net.encode(x.flatten(1)).chunk(2, dim=1)
    deviation = torch.exp(0.5 * log_variance)
    code = mean + torch.randn_like(deviation) * deviation
    return net.decode(code).sigmoid().view_as(x), mean, log_variance


def attention_forward(net, x):
    b, c, _, _ = x.size()
    x = x * net.fc(F.adaptive_avg_pool2d(x, 1).view(b, c)).view(b, c, 1, 1).expand_as(x)
    peak, _ = torch.max(x, dim=1, keepdim=True)
    return x * net.conv(torch.cat([x.mean(1, keepdim=True), peak], 1)).sigmoid()


def own_norm_forward(net, x):
    mean = x.mean(1, keepdim=True)
    x = (x - mean) / torch.sqrt((x - mean).pow(2).mean(1, keepdim=True) + 1e-6)
    return net.gain[:, None, None] * x + net.shift[:, None, None]


def in_place_forward(net, x):
    y = net.conv(x)
    y.relu_()
    y += x
    y *= 2
    y.unsqueeze_(1)
    return y


def summing_forward(net, x):
    total = torch.zeros(x.size(0), 4, 10, 14, device=x.device)
    total += net.conv(x)
    return total


def frozen(module, *names):
    for name in names:
        module.get_parameter(name).requires_grad_(False)
    return module


def tied_convolutions():
    model = nn.Sequential(conv(3, 3), conv(3, 3), conv(3, 3))
    model[1].weight = model[2].weight = model[0].weight
    model[2].bias = model[0].bias
    return model


def measuring():
    """Finds its in_features by running its own layers."""
    features = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten())
    return nn.Sequential(features, nn.Linear(features(torch.rand(2, *IMAGE)).shape[1], 2))


def initialised():
    model = nn.Sequential(conv(), nn.Flatten(), nn.Linear(560, 2))
    model[0].weight.data = torch.randn(4, 3, 3, 3)
    model[0].bias.data.fill_(0)
    nn.init.orthogonal_(model[2].weight)
    return model.to("cpu")


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * torch.sigmoid(x)


def of(function):
    """A convolution, and then `function`."""
    return lambda: Net(lambda net, x: function(net.conv(x)), conv=conv())


def after_conv(layer, *args, **keys):
    return lambda: nn.Sequential(conv(), layer(*args, **keys))


IMAGE = (3, 12, 16)
ON_IMAGES = {
    "tutorial": tutorial,
    "bare layer": conv,
    "shape-dependent code": lambda: Net(branching_forward, conv=conv(3, 3, stride=2, padding=1)),
    "cropping U-Net": cropping_unet,
    "attention": lambda: Net(attention_forward, fc=nn.Linear(3, 3), conv=conv(2, 1, padding=1)),
    "variational": lambda: Net(
        autoencoder_forward, encode=nn.Linear(576, 8), decode=nn.Linear(4, 576)
    ),
    "own norm": lambda: Net(own_norm_forward, gain=weight(3), shift=weight(3)),
    "in place": lambda: Net(in_place_forward, conv=conv(3, 3, padding="same")),
    "sum into zeros": lambda: Net(summing_forward, conv=conv()),
    "measuring": measuring,
    "initialised": initialised,
    "frozen weight": lambda: frozen(conv(), "weight"),
    "frozen norm bias": lambda: frozen(nn.BatchNorm2d(3), "bias"),
    "frozen dense bias": lambda: frozen(nn.Linear(16, 5), "bias"),
    "frozen layer": lambda: frozen(tutorial(), "conv.weight", "conv.bias"),
    "frozen and unused": lambda: Net(
        lambda net, x: net.conv(x), conv=conv(), spare=frozen(nn.Linear(5, 7), "bias")
    ),
    "result unused": lambda: Net(lambda net, x: [net.a(x), net.b(x)][1], a=conv(), b=conv(3, 5)),
    "tied convolutions": tied_convolutions,
    "tied autoencoder": lambda: Net(
        lambda net, x: F.linear(net.fc(x.flatten(1)), net.fc.weight.t(), net.bias),
        fc=nn.Linear(576, 8),
        bias=weight(576),
    ),
    "tied transpose": lambda: Net(
        lambda net, x: F.conv_transpose2d(net.conv(x), net.conv.weight), conv=conv()
    ),
    "matrix": lambda: Net(
        lambda net, x: x.flatten(1) @ net.w + net.b, w=weight(576, 3), b=weight(3)
    ),
    "one factor": lambda: Net(
        lambda net, x: net.gain * x - net.at, gain=weight(), at=weight(1, *IMAGE)
    ),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(conv()),
    "weight norm, transposed": lambda: nn.utils.parametrizations.weight_norm(
        nn.ConvTranspose2d(3, 5, 2)
    ),
    "spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(conv())),
    "frozen batch norm": after_conv(torchvision.ops.FrozenBatchNorm2d, 4),
    "normalised input": lambda: nn.Sequential(
        torchvision.transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.4]), conv()
    ),
    "reflecting": lambda: nn.Sequential(conv(padding=(1, 2), padding_mode="reflect")),
    "transposed": after_conv(nn.ConvTranspose2d, 4, 6, (3, 2), 2, (1, 0), (1, 0), 2, False, (1, 2)),
    "old style": of(lambda x: torch.autograd.Variable(x).type(torch.FloatTensor).relu()),
    "own function": of(Swish.apply),
    "checkpoint": of(lambda x: torch.utils.checkpoint.checkpoint(F.relu, x, use_reentrant=False)),
    "several outputs": of(lambda x: {"maps": x.relu(), "scores": [x.mean((2, 3))]}),
    "channel padding": of(lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2))),
    "slices": of(lambda x: x[..., 1:-1, None, -3:][:, 0]),
    "split": of(lambda x: sum(torch.split(x, [2, 2], 1)) * x.split(3, dim=1)[1]),
    "stack": of(lambda x: torch.stack([x, -x], dim=1).sum(1)),
    "stack in front": of(lambda x: torch.stack([x, x.relu(), 1 - x]).mean(0)),
    "unbind": of(lambda x: torch.stack(x.unbind(1), -1).movedim(-1, 1).narrow(2, 1, 3)),
    "repeat": of(lambda x: x[:, :1].repeat(1, 3, 1, 2).expand(-1, 3, -1, -1)),
    "one score": of(lambda x: x.amax((1, 2, 3), keepdim=True).view(-1, 1).squeeze(1).sigmoid()),
    "squeeze": of(lambda x: F.avg_pool2d(x, x.shape[2:]).squeeze()),
    "statistics": of(lambda x: F.normalize(x.std((2, 3)) + x.flatten(2).var(dim=-1))),
    "coordinates": of(
        lambda x: torch.cat([x, torch.ones(1, 2, 10, 14).repeat(len(x), 1, 1, 1)], 1)
    ),
    "area": of(lambda x: F.interpolate(x, scale_factor=0.5, mode="area")),
    **{
        f"{layer.__name__}{args}": after_conv(layer, *args)
        for layer, *args in [
            (nn.MaxPool2d, 3, 2, 1, 1, False, True),
            (nn.AvgPool2d, (3, 2), 2, 1, True, False),
            (nn.LPPool2d, 2, 2),
            (nn.AdaptiveAvgPool2d, (None, 3)),
            (nn.AdaptiveMaxPool2d, 1),
            (nn.Upsample, None, 0.7, "bicubic"),
            (nn.UpsamplingBilinear2d, (5, 30)),
            (nn.PixelShuffle, 2),
            (nn.PixelUnshuffle, 2),
            (nn.ChannelShuffle, 2),
            (nn.ZeroPad2d, (1, 2, -1, 0)),
            (nn.ReplicationPad2d, 2),
            (nn.BatchNorm2d, 4, 1e-3, None, False),
            (nn.SyncBatchNorm, 4),
            (nn.InstanceNorm2d, 4),
            (nn.InstanceNorm2d, 4, 1e-5, 0.1, True),
            (nn.InstanceNorm2d, 4, 1e-5, 0.1, True, True),
            (nn.GroupNorm, 2, 4),
            (nn.LayerNorm, (10, 14)),
            (nn.LayerNorm, 14, 1e-5, False),
            (nn.RMSNorm, 14),
            (nn.LocalResponseNorm, 3),
            (nn.PReLU, 4),
            (nn.Unflatten, 1, (2, 2)),
            (nn.GLU, 1),
            *zip([nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.RReLU, nn.Mish, nn.Softplus, nn.Softsign]),
            *zip([nn.LogSigmoid, nn.Hardtanh, nn.Softmax2d, nn.Dropout2d, nn.AlphaDropout]),
        ]
    },
}
MODELS = {
    **{name: (factory, IMAGE) for name, factory in ON_IMAGES.items()},
    "padding U-Net": (
        lambda: Net(
            padding_unet_forward, down=conv(), up=nn.ConvTranspose2d(4, 2, 2, 2), out=conv(6, 1, 1)
        ),
        (3, 13, 17),
    ),
    "generator": (
        lambda: Net(
            lambda net, z: net.up(net.norm(net.fc(z)).view(-1, 8, 4, 4)).tanh(),
            fc=nn.Linear(10, 128),
            norm=nn.BatchNorm1d(128),
            up=nn.ConvTranspose2d(8, 3, 4, 2, 1),
        ),
        (10,),
    ),
    "sequence": (
        lambda: Net(
            lambda net, x: F.max_pool1d(net.conv(x.transpose(1, 2))[:, :, :-2], 3).max(2).values,
            conv=nn.Conv1d(6, 4, 3, padding=2),
        ),
        (20, 6),
    ),
    "image without channels": (
        lambda: Net(lambda net, x: net.conv(x.unsqueeze(1)), conv=conv(1)),
        (12, 16),
    ),
    "video": (lambda: torchvision.models.video.r2plus1d_18(), (3, 4, 32, 48)),
    **{
        name: (
            lambda name=name: torchvision.models.get_model(name, weights_backbone=None),
            (3, 64, 96),
        )
        for name in ("deeplabv3_mobilenet_v3_large", "lraspp_mobilenet_v3_large", "fcn_resnet50")
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_figures_are_pytorchs(read, name):
    factory, shape = MODELS[name]
    analysis = read(factory, shape)
    assert differences(analysis, factory(), shape, in_steps=True) == []
    assert analysis.forward != "off"


def test_lazy_modules_fit_what_arrives_and_claim_nothing(read):
    def lazy():
        return nn.Sequential(
            nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.Flatten(), nn.LazyLinear(2)
        )

    assert read(lazy, IMAGE).totals.params == (27 + 1) * 4 + 8 + (4 * 10 * 14 + 1) * 2
    resized = read(lazy, IMAGE, set={"input": [1, 5, 5]})
    assert resized.totals.params == (9 + 1) * 4 + 8 + (4 * 3 * 3 + 1) * 2


def test_rows_are_named_by_module_path(read):
    block = nn.Sequential(tutorial(), nn.Identity(), nn.ReLU())
    assert rows(read(lambda: block, IMAGE)) == [
        ("0.conv", "conv"),
        ("0.relu", "relu"),
        ("0.maxpool", "maxpool"),
        ("0.flatten", "flatten"),
        ("0.fc", "dense"),
        ("0.log_softmax", "log_softmax"),
        ("2", "relu"),
    ]


def test_a_module_called_twice_counts_once(read):
    analysis = read(lambda: Net(lambda net, x: net.conv(net.conv(x)), conv=conv(3, 3)), IMAGE)
    assert [(row.name, row.params) for row in analysis.rows[1:]] == [("conv", 84), ("conv_2", 0)]
    assert analysis.totals.macs == 81 * (10 * 14 + 8 * 12)


def test_auxiliary_heads_are_counted_apart():
    analysis = analyze("torchvision.models:googlenet", input="3x224x224")
    model = torchvision.models.googlenet(init_weights=False)
    heads = [*model.aux1.parameters(), *model.aux2.parameters()]
    assert analysis.totals.unused_params == sum(each.numel() for each in heads)


def test_dead_operations_are_dropped_and_outputs_are_not_warned_of(read):
    analysis = read(of(lambda x: (x.tanh().abs(), x.relu(), x.mean(1))[1:]), IMAGE)
    assert rows(analysis) == [("conv", "conv"), ("relu", "relu"), ("reduce", "reduce")]
    assert analysis.diagnostics == []


def same_padded():
    from timm.layers.conv2d_same import Conv2dSame
    from timm.layers.pool2d_same import AvgPool2dSame, MaxPool2dSame

    return nn.Sequential(Conv2dSame(3, 4, 3, 2), MaxPool2dSame(3, 2), AvgPool2dSame(3, 2))


@pytest.mark.parametrize(
    "factory",
    [
        cropping_unet,
        same_padded,
        ON_IMAGES["attention"],
        ON_IMAGES["squeeze"],
        of(lambda x: x.view(x.size(0), -1)),
        of(lambda x: x.view(-1, x.size(1) * x.size(2) * x.size(3))),
        of(lambda x: x.view(len(x), x.size(1), x.size(2) * x.size(3))),
        of(lambda x: torchvision.models.shufflenetv2.channel_shuffle(x, 2)),
        of(lambda x: x + F.interpolate(F.max_pool2d(x, 3), size=x.shape[-2:])),
        of(lambda x: F.interpolate(x, size=(x.size(2) * 2, x.size(3) * 3))),
    ],
)
def test_rows_stay_true_on_another_input(read, factory):
    other = (3, 25, 19)
    analysis = read(factory, IMAGE, set={"input": list(other)})
    assert differences(analysis, factory(), other) == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x[..., :2], (1, 0, 0, 1, 2, 0), value=0.5),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.pixel_unshuffle(x, 2),
        lambda x: x.view(-1, 2, 2, 4, 6).transpose(1, 2).reshape(x.shape),
        lambda x: x[:, -3:, 1::2, :-1][..., 2].movedim(1, 2),
        lambda x: torch.stack([1 - x, 2 / (x.abs() + 1), x / 4]).mean(0),
        lambda x: torch.stack(x.chunk(3, dim=-1), 2).amax(3),
        lambda x: torch.addcmul(x, x, x.exp(), value=3).sub(x, alpha=2),
        lambda x: (x - torch.arange(4.0).view(4, 1, 1)) / torch.arange(1.0, 5).view(1, 4, 1, 1),
        lambda x: F.elu(x, 2) + F.logsigmoid(x) + F.softsign(x) + F.softplus(x),
        lambda x: x.clamp(-0.2, 0.3) * F.rms_norm(x, [6]),
        lambda x: F.normalize(x.mean((2, 3))) + F.normalize(0 * x.sum((2, 3))),
        lambda x: torch.minimum(x.roll((1, -2), (2, 3)), x) @ x.mT,
        lambda x: F.scaled_dot_product_attention(x, x.tanh(), -x),
        lambda x: F.max_pool2d(x.view(-1, 2, 4, 6), 2).view(len(x), -1),
        lambda x: x.permute(2, 0, 1, 3)[1:].softmax(0).sum(0),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
        lambda x: x * torch.arange(6.0) - torch.arange(4.0)[:, None],
        lambda x: F.relu(F.dropout(x, training=False), inplace=True).tanh() + x,
        lambda x: x.mean(2, keepdim=True).expand_as(x).repeat(1, 2, 1, 1).softmax(-1),
        lambda x: x.clone().relu_() + x,
        lambda x: F.relu(x, inplace=True) + x,
    ],
)
def test_translations_give_pytorchs_values(cli, read, function):
    sample = torch.randn(1, 4, 4, 6, generator=torch.Generator().manual_seed(0))
    np.save("x.npy", sample.numpy())
    read(lambda: Net(lambda net, x: function(x)), (4, 4, 6))
    ran = cli("run held:build --input 4x4x6 --data x.npy --json")
    values = np.ravel(ran.json["layers"][-1]["values"])
    np.testing.assert_allclose(values, function(sample.clone()).flatten(), atol=1e-4)


def test_a_rare_function_is_a_custom_row_of_pytorchs_shape(read):
    analysis = read(lambda: Net(lambda net, x: F.glu(x, 1).clamp_max(1)), (4, 4, 6))
    assert rows(analysis) == [("glu", "custom"), ("clamp_max", "custom")]
    assert analysis.rows[-1].shape == (2, 4, 6)


def test_an_operation_in_place_on_a_slice_keeps_its_row(read):
    assert ("relu", "relu") in rows(read(of(lambda x: [x[:, :2].relu_(), x][1]), IMAGE))


def test_several_inputs(read):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = conv(), nn.Linear(5, 4)

        def forward(self, image, label, scale=2):
            return self.conv(image) * self.fc(label)[:, :, None, None] * scale

    analysis = read(Pair, ["3x12x16", 5])
    assert [row.name for row in analysis.rows[:2]] == ["image", "label"]
    assert differences(analysis, Pair(), IMAGE, (5,), in_steps=True) == []
    with pytest.raises(convcalc.UsageError, match="takes image and label"):
        read(Pair, IMAGE)


def test_half_precision_halves_the_bytes(read):
    assert read(lambda: conv().half(), IMAGE).totals.weight_bytes == 2 * (27 + 1) * 4


def test_weights_take_no_memory(read):
    huge = read(lambda: nn.Linear(10**6, 10**6), [10**6], forward="off")
    assert huge.totals.params == 10**12 + 10**6
