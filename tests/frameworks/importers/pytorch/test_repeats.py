"""A repeated call and a stock layer take short ways, which must give what the long way gives."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import convcalc
from convcalc.importers.pytorch.trace import attempts, tracer


class Net(nn.Module):
    def __init__(self, forward, **parts):
        super().__init__()
        self.run, self.parts = forward, nn.ModuleDict(parts)

    def forward(self, x):
        return self.run(x, **self.parts)


def rows(model, shape=(4, 6, 6)):
    document = convcalc.load(model, input=shape).document
    return document.root, document.model_facts.code_reads_sizes


def conv(**settings):
    return nn.Conv2d(4, 4, 1, **settings)


def frozen(module):
    module.bias.requires_grad = False
    return module


def with_inplace(model):
    for module in model.modules():
        module.inplace = True
    return model


def shuffled(x):
    return x.view(-1, 2, 2, 6, 6).transpose(1, 2).reshape(-1, 4, 6, 6)


def same_padded(x):
    return F.pad(x, [x.shape[2] - 5] * 4)


# In each, two calls have equal shapes and settings, and yet become other rows.
LOOKALIKES = {
    "shared weights": lambda: Net(lambda x, a, b: a(b(a(x))), a=conv(), b=conv()),
    "frozen bias": lambda: nn.Sequential(conv(), frozen(conv()), conv(), frozen(conv())),
    "settings": lambda: nn.Sequential(
        *(nn.BatchNorm2d(4, eps=eps, momentum=m) for eps in (0.1, 0.2) for m in (0.1, 0.3, None)),
        *(nn.LeakyReLU(slope) for slope in (0.1, 0.2, 0.1)),
        *(nn.Conv2d(4, 4, 3, 1, 1, padding_mode=mode) for mode in ("zeros", "reflect", "zeros")),
    ),
    "no weights": lambda: nn.Sequential(*(nn.BatchNorm2d(4, affine=False) for _ in range(2))),
    "pad before a pool": lambda: Net(
        lambda x: F.avg_pool2d(same_padded(x).relu(), 3, 1) + F.avg_pool2d(same_padded(x), 3, 1)
    ),
    "pad before a conv": lambda: Net(
        lambda x, a, b: (
            F.conv2d(same_padded(x).relu(), a.weight) + F.conv2d(same_padded(x), b.weight)
        ),
        a=nn.Conv2d(4, 4, 3),
        b=nn.Conv2d(4, 4, 3),
    ),
    "shuffle": lambda: Net(
        lambda x: x.view(-1, 2, 2, 6, 6).relu().transpose(1, 2).reshape(-1, 4, 6, 6) + shuffled(x)
    ),
    "stack": lambda: Net(lambda x: torch.stack([x, -x]).relu()[0] + torch.stack([x, -x])[0]),
    "zeros": lambda: Net(lambda x: (x * 2 + x) * (torch.zeros_like(x) + x)),
    "one operand twice": lambda: Net(lambda x: (x / x.clone()) + (x / x.relu()) + (x / x)),
    "stray attribute": lambda: with_inplace(Net(lambda x, a: a(x) + x, a=conv())),
    "fixed numbers": lambda: Net(lambda x: x * torch.tensor(2.0) * torch.tensor(3.0)),
    "sizes": lambda: Net(lambda x: x.view(-1, 4, 36).relu() + x.view(-1, x.shape[1], 36).relu()),
    "in place": lambda: Net(
        lambda x, a: a(x[:, :2]).sum() * a(x[:, 2:]).sum() + x, a=nn.ReLU(True)
    ),
    "one activation at two sizes": lambda: Net(lambda x, a: a(a(x)[:, :2]), a=nn.SiLU()),
    "whole numbers": lambda: Net(lambda x, a: a(a(x).long()).float(), a=nn.ReLU()),
    "no statistics": lambda: nn.Sequential(nn.BatchNorm2d(4, track_running_stats=False)),
    "reshape in a module": lambda: Net(
        lambda x, a: a(x).view(-1, 2, 72).relu() + x.flatten(1).view(-1, 2, 72), a=nn.Flatten()
    ),
    "two views of one row": lambda: Net(
        lambda x: (
            torch.stack([x.flatten(2), x.view(-1, 4, 36)])
            + torch.stack([x.relu().flatten(2), x.tanh().view(-1, 4, 36)])
        )
    ),
    "custom": lambda: Net(lambda x: x.sin().sin().erf()),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_the_short_ways_give_the_rows_of_the_long_way(name, monkeypatch):
    first, second = rows(LOOKALIKES[name]()), rows(LOOKALIKES[name]())
    monkeypatch.setattr(tracer, "RECIPES", {})
    monkeypatch.setattr(attempts, "STOCK", {})
    assert first == second == rows(LOOKALIKES[name]())


def halved(original):
    return lambda *args, **kwargs: original(*args, **kwargs)[:, :2]


CHANGES = {
    "function": lambda patch, layer: patch(F, "conv2d", halved(F.conv2d)),
    "class": lambda patch, layer: patch(nn.Conv2d, "forward", halved(nn.Conv2d.forward)),
    "method": lambda patch, layer: patch(layer, "_conv_forward", halved(layer._conv_forward)),
    "hook": lambda patch, layer: layer.register_forward_hook(lambda m, args, y: y[:, :2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_patched_or_hooked_layer_is_run(change, monkeypatch):
    model = nn.Sequential(conv())
    assert convcalc.summary(model, (4, 6, 6)).rows[-1].shape == (4, 6, 6)
    CHANGES[change](monkeypatch.setattr, model[0])
    assert convcalc.summary(model, (4, 6, 6)).rows[-1].shape == (2, 6, 6)


def test_a_norm_still_checks_its_rank():
    assert not convcalc.summary(nn.Sequential(nn.BatchNorm2d(4)), (4, 6, 6)).is_broken
    model = nn.Sequential(conv(), nn.BatchNorm1d(4))
    assert "expected 2D or 3D input" in convcalc.summary(model, (4, 6, 6)).errors[0].message


def test_what_is_remembered_keeps_no_model_alive():
    model = Net(lambda x, a: a(x).view(x.shape[0], x.shape[1], -1).relu(), a=conv())
    convcalc.load(model, input=(4, 5, 7))
    parts = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(each() is not None for each in parts)


def test_a_probe_in_miniature_keeps_an_axis_that_is_given_as_a_tensor():
    model = Net(lambda x: x.var(dim=torch.tensor(2)))
    expected = model(torch.zeros(2, 4, 6, 7)).shape[1:] or (1,)  # PyTorch 2.7 takes it for a flag
    assert convcalc.summary(model, (4, 6, 7)).rows[-1].shape == expected
