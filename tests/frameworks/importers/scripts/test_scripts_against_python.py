"""Generated scripts give the model that plain Python builds, and without their data no other."""

import random
from pathlib import Path
from textwrap import indent

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

HEAD = """
import argparse, copy, functools, itertools, random, numpy, torch
from torch import nn

def freeze(module):
    for each in module.parameters():
        each.requires_grad = False
def thaw(module):
    if isinstance(module, nn.Linear):
        module.weight.requires_grad_(True)
def grow(module, n):
    module.append(block(n))
    return module
def block(n):
    return nn.Sequential(nn.Linear(4, n), nn.Linear(n, 4))
def push(n):
    sizes.append(n)
def bump():
    global width
    width += 1
def report(module):
    return sum(each.numel() for each in module.parameters())
class Holder:
    def __init__(self, module):
        self.module = module
    def strip(self):
        self.module[0][0].bias = None
class Late(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=width % 2 == 0)
    def forward(self, x):
        return super().forward(x) if depth % 2 else super().forward(super().forward(x))

def twice(function):
    @functools.wraps(function)
    def wrapper(*args):
        function(*args)
        return function(*args)
    return wrapper
@twice
def extend(module):
    module.append(block(1))
REGISTRY = {}
def register(function):
    REGISTRY[function.__name__] = function
    return function
@register
def wide():
    return block(width * 2)
@functools.cache
def shared():
    return {"width": 2}
class Settings:
    width = 3
    more = [2]
    def widen(self, n):
        self.more.append(n)
def added(module):
    new = block(2)
    module.append(new)
    return new
def pair():
    inner = block(3)
    return inner, nn.Sequential(inner)

random.seed(1)
settings = Settings()
nested = {"net": {"width": 2}}
actions = {"freeze": freeze, "grow": extend}
nets = []
width, depth = 3, 2
sizes = [2]
config = {"width": 5, "more": [1]}
args = argparse.Namespace(width=6, other=1)
stream = iter(range(1, 99))
layers = [block(1)]
model = nn.Sequential(block(2))
other = nn.Sequential(block(3))
alias = model
part = model[0]
holder = Holder(other)
"""
STATEMENTS = """
width = {n}
width += {n}
depth = {n}
bump()
push({n})
sizes.append({n})
sizes += [{n}]
sizes[0] = {n}
sizes = sizes + [{n}]
same = sizes; same.insert(0, {n})
config["width"] = {n}
config.update(width={n})
config["more"].append({n})
for values in (sizes, config["more"]): values.append({n})
args.width = {n}
args.other = {n}
setattr(args, "width", {n})
vars(args)["width"] = {n}
unused = next(stream)
unused = random.random()
layers.append(block({size}))
layers += [block({size})]
layers = [block(n) for n in sizes]
for n in sizes: layers.append(block(n))
{m} = nn.Sequential(*layers)
{m} = nn.Sequential(block({size}), {m})[::-1][::-1][:1]
{m} = nn.Sequential({m}[0], block({size}))
{m} = copy.deepcopy({m})
{m} = {m}.to("cpu")
{m} = grow({m}, {size})
unused = grow({m}, {size})
alias = {m}
part = {m}[0]
part = next({m}.children())
part = {m}.get_submodule("0")
part[1] = nn.Linear(part[0].out_features, 4, bias=False)
{m}.append(block({size}))
{m}.append(Late())
{m}[0] = block({size})
{m}.add_module(str(len({m})), block({size}))
{m}.extra = nn.Linear({size}, 1).weight
setattr({m}[0][0], "bias", None)
{m}[0][1].weight.requires_grad = False
{m}.requires_grad_(False)
freeze({m})
freeze(part)
freeze(layers[-1])
{m}.apply(thaw)
list(map(freeze, {m}))
[each.requires_grad_(False) for each in part.parameters()]
functools.partial(freeze, {m})()
act = freeze; act({m})
for name, each in {m}.named_parameters(): each.requires_grad = "bias" in name
for at, each in enumerate({m}): each.requires_grad_(at > 0)
holder = Holder({m})
holder.strip()
holder.module.append(block({size}))
both = {{"a": model, "b": other}}; freeze(both["a"])
trial = nested.copy(); trial["net"]["width"] = {n}
inner = nested["net"]; inner.update(width={n})
nested = copy.deepcopy(nested)
for key, value in dict(width={n}).items(): setattr(settings, key, value)
Settings.width = {n}
Settings().widen({n})
shared()["width"] = {n}
globals().update(depth={n})
first = second = []; second.append({n}); sizes = first
nets.append({m})
nets = [{m}, *nets]
for net in nets: freeze(net[-1])
for net, n in zip(nets, sizes): net.append(block(n))
for each in itertools.chain({m}[0].parameters(), part.parameters()): each.requires_grad = False
actions["freeze"]({m})
actions["grow"]({m})
actions["now"] = bump; actions["now"]()
extend({m})
{m}.append(REGISTRY["wide"]())
part = added({m})
part, {m} = pair()
model, other = other, model
{m}.apply(lambda each: setattr(each, "bias", None) if isinstance(each, nn.Linear) else None)
print(report({m}))
optimizer = torch.optim.SGD({m}.parameters())
""".strip().splitlines()
SIZES = """
    width sizes[-1] len(sizes) config['width'] sum(config['more']) args.width next(stream)
    random.randint(1,9) len(other) report(part)%7+1 nested['net']['width'] settings.width
    sum(settings.more) shared()['width']
""".split()  # noqa: SIM905
WRAPPERS = [
    "if width % 2:\n    {a}\nelse:\n    {b}",
    "for i in range(3):\n    {a}\n    if i == depth:\n        break\n    {b}",
    "with torch.no_grad():\n    {a}\n    {b}",
    "try:\n    {a}\n    1 / (width % 2)\nexcept ZeroDivisionError:\n    {b}",
    "count = 0\nwhile count < 2:\n    {a}\n    count += 1",
]


# What these run, and how often, depends on a file.
DATA_WRAPPERS = [
    "if numpy.loadtxt('n.txt') > 2:\n    {a}\nelse:\n    {b}",
    "for line in open('n.txt'):\n    {a}\n    {b}",
    "for i in range(2):\n    {a}\n    if numpy.loadtxt('n.txt') > 2:\n        break\n    {b}",
    "width = int(open('n.txt').read())\n{a}",
    "push(int(numpy.loadtxt('n.txt')))\n{a}",
    "for i in range(2):\n    numpy.zeros(3)\n    {a}",
]


def script(rng, wrappers=WRAPPERS):
    def statement():
        text = rng.choice(STATEMENTS)
        names = (rng.choice(["model", "model", "other", "alias"]) for _ in range(9))
        while "{m}" in text:
            text = text.replace("{m}", next(names), 1)
        return text.format(n=rng.randint(1, 9), size=rng.choice(SIZES))

    lines = [
        rng.choice(wrappers).format(a=statement(), b=statement())
        if rng.random() < 0.2
        else statement()
        for _ in range(rng.randint(3, 14))
    ]
    return HEAD + "\n".join(lines) + "\n"


def within_main(text):
    """The models become locals of `main`, and all else stays global."""
    head, _, body = text.partition("model = nn.Sequential")
    body = "global width, depth, sizes, layers, nested, nets\nmodel = nn.Sequential" + body
    return f"{head}def main():\n{indent(body, '    ')}    return model\nmain()\n"


def true_figures(text):
    exec(text, names := {})
    parameters = list(names["model"].parameters())
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        names["model"](torch.zeros(1, 4))
    trainable = (each.numel() for each in parameters if each.requires_grad)
    return sum(each.numel() for each in parameters), sum(trainable), counter.get_total_flops() // 2


def our_figures(cli, text):
    """Return the totals, or None for an error at a line."""
    Path("train.py").write_text(text)
    ran = cli("table train.py:model --input 4 --json --forward off")
    if ran.code == 1 and ran.errors[0]["line"]:
        return None
    assert ran.code == 0, text.removeprefix(HEAD) + ran.out + ran.err
    return tuple(ran.json["totals"][key] for key in ("params", "trainable", "macs"))


@pytest.mark.parametrize("seed", range(12))
def test_the_model_is_the_one_that_python_builds(cli, seed):
    rng = random.Random(seed)
    for _ in range(40):
        text = plain = script(rng)
        if seed >= 10:
            text = within_main(text)
            plain = text.removesuffix("main()\n") + "model = main()"
        assert our_figures(cli, text) == true_figures(plain), text.removeprefix(HEAD)


@pytest.mark.parametrize("seed", [0, 2, 20, 28, 56])
def test_lines_that_depend_on_data_give_that_model_or_an_error(cli, seed):
    rng, tables = random.Random(seed), 0
    for _ in range(30):
        text = script(rng, DATA_WRAPPERS)
        Path("n.txt").write_text(rng.choice(["1", "3"]))
        truth, with_data = true_figures(text), our_figures(cli, text)
        Path("n.txt").unlink()
        assert {with_data, our_figures(cli, text)} <= {truth, None}, text.removeprefix(HEAD)
        tables += with_data is not None
    assert tables >= 15
