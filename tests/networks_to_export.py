"""The networks that the exporters are tested on, with and without a framework."""

import random

from random_networks import FUNCTIONS, KINDS, random_spec
from support import analyze

HOSTILE = [
    '"); import os; ("',
    "a\nimport os",
    '"""\nimport os\n"""',
    "'''",
    "# coding: utf-7",
    "back\\",
    "{__import__('os')}",
    "\x1b[31m\u202e\u200b",
    "a/b",
    "a b",
    "a-b",
    "a_b",
    "ﬁ",
    "fi",
    "卷积层",
    "1st",
    "²",
    "!!!",
    "class",
    "None ",
    "forward",
    "training",
    "_modules",
    "__init__",
    "self",
    "x",
    "y",
    "i",
    "name",
    "inputs",
    "outputs",
    "range",
    "super",
    "torch",
    "nn",
    "F",
    "keras",
    "layers",
    "build",
    "frozen",
    "yes",
    "007",
    "long" * 40,
    "long" * 40 + "er",
]


def net(shape, *layers, **header):
    return {"input": shape, "dims": len(shape) - 1 or 2, "layers": list(layers), **header}


def conv(name, filters=2, **keys):
    return {"type": "conv", "name": name, "filters": filters, "kernel": 3, "padding": 1, **keys}


def hostile(*, joined):
    layers = [conv(name, activation="tanh") for name in HOSTILE]
    if joined:
        layers += [{"type": kind, "name": kind, "from": HOSTILE} for kind in ("add", "concat")]
    text = " ".join(HOSTILE)
    return net([4, 5, 2], *layers, name=text, description=text, classes=HOSTILE)


def hostile_blocks():
    names = [name for name in HOSTILE if name not in ("a-b", "a_b", "fi", "name")]
    inner = [conv(name, "$class", activation="tanh") for name in ("x", "class", "self", "build")]
    inner.append({"type": "add", "from": ["x", "class", "self", "build"]})
    blocks = {name: {"args": {"class": 2, "x": 1}, "layers": inner} for name in names}
    uses = [{"type": name, "name": name, "class": 3} for name in names[::3]]
    return net([4, 5, 2], *uses, blocks=blocks, name="torch")


BLOCKS = {
    "pair": {
        "args": {"filters": 2, "stride": 1, "act": "relu"},
        "layers": [
            conv("a", "$filters", stride="$stride", activation="$act"),
            {"type": "batchnorm", "name": "bn"},
            conv("b", "$filters"),
        ],
    },
    "residual": {
        "args": {"filters": 2, "times": 2},
        "layers": [
            {"type": "pair", "name": "main", "filters": "$filters", "repeat": "$times"},
            {"type": "add", "from": ["main", "input"], "activation": "relu"},
        ],
    },
    "join": {
        "args": {"skip": None},
        "layers": [
            {"type": "crop", "name": "cut", "from": "$skip", "like": "input"},
            {"type": "concat", "from": ["cut", "input"]},
            conv("mix", 3),
        ],
    },
    "any": {"args": {"what": "relu"}, "layers": [{"type": "$what", "name": "it"}]},
    "head": [{"type": "flatten"}, {"type": "softmax", "units": 3}],
}


def in_blocks(*layers, **header):
    return net([6, 7, 2], *layers, blocks=BLOCKS, **header)


def use(block, name, **keys):
    return {"type": block, "name": name, **keys}


def towers(**keys):
    return {
        "blocks": BLOCKS,
        "layers": [
            {"type": "input", "name": "left", "shape": [6, 7, 2]},
            use("pair", "one"),
            {"type": "input", "name": "right", "shape": [6, 7, 2]},
            use("pair", "two", shares="one", **keys),
            {"type": "subtract", "from": ["one", "two"]},
        ],
    }


def one_layer(shape, /, **keys):
    """In both layouts, which between them move every axis."""
    return [net(shape, keys, layout=f"channels_{end}") for end in ("first", "last")]


IMAGE, VOLUME = [4, 5, 6], [4, 3, 5, 6]
# What the random networks never draw.
LAYERS = [
    *one_layer(IMAGE, type="batchnorm", axis=[1, 3], momentum=0.25),
    *one_layer(IMAGE, type="batchnorm", axis=2, scale=False),
    *one_layer(IMAGE, type="batchnorm", axis=[]),
    *one_layer(IMAGE, type="layernorm", axis=[1, 3], eps=0.01),
    *one_layer(IMAGE, type="layernorm", axis=[]),
    *one_layer(IMAGE, type="layernorm", normalized_shape=[5, 6]),
    *one_layer(IMAGE, type="scale", axis=[], bias=True, trainable=False),
    *one_layer(IMAGE, type="scale", axis=[1, 2], scale=False, bias=True),
    *one_layer(IMAGE, type="normalize", axis=[1, 3], mean=list(range(24)), variance=4),
    *one_layer(IMAGE, type="normalize", axis=[], mean=0.5),
    *one_layer(IMAGE, type="prelu", shared_axes=[]),
    *one_layer(IMAGE, type="reduce", axis=[1, 2, 3], mode="l2"),
    *one_layer(IMAGE, type="reduce", axis=[1, 3], mode="max"),
    *one_layer(IMAGE, type="reduce", axis=[], mode="l2"),
    *one_layer(IMAGE, type="pad", padding=[[1, 2], [-1, 1]], value=3),
    *one_layer(IMAGE, type="crop", size=[1, 2]),
    *one_layer(IMAGE, type="clip", max=0.25),
    *one_layer(IMAGE, type="slice", channels=[-3, None]),
    *one_layer(IMAGE, type="adaptive_avgpool", size=[None, 3]),
    *one_layer(IMAGE, type="reshape", shape=[2, 2, 5, 3, 2]),
    *one_layer(IMAGE, type="conv", filters=2, kernel=3, constant=True),
    *one_layer(IMAGE, type="dense", units=2, constant=True),
    *one_layer(IMAGE, type="conv_transpose", filters=2, kernel=2, dilation=3, output_padding=2),
    *one_layer(IMAGE, type="conv_transpose", filters=4, kernel=2, groups=2, activation="softmax"),
    *one_layer(IMAGE, type="upsample", mode="linear", align_corners=True),
    *one_layer(IMAGE, type="upsample", mode="cubic"),
    *one_layer([6], type="lrn", size=3, alpha=0.5),
    *one_layer([6], type="channel_shuffle", groups=2),
    *one_layer(IMAGE, type="rescale", axis=[1, 3], factor=list(range(24)), offset=2),
    *one_layer(IMAGE, type="dropout", whole_channels=True),
    *one_layer([4, 6], type="separable_conv", filters=2, kernel=3, padding="causal"),
    net(VOLUME, {"type": "permute", "axes": [3, 1, 4, 2]}, {"type": "lrn", "alpha": 0.5}),
    net([6], {"type": "softmax"}),
    net([1, 1, 3], {"type": "instancenorm"}, convention="keras"),
]
ONLY_FOR_KERAS = [
    *one_layer(VOLUME, type="upsample", mode="cubic", size=[4, 6, 7]),
    *one_layer([4, 6], type="upsample", mode="cubic"),
    *one_layer([4, 6], type="upsample", mode="cubic", scale=1.3),
]
ONLY_FOR_PYTORCH = [*one_layer(IMAGE, type="batchnorm", track_running_stats=False)]
STRUCTURES = {
    "arguments": in_blocks(
        use("pair", "p", filters=3, stride=2),
        use("pair", "q", filters=4, act="tanh"),
        use("pair", "r", filters=4, activation="sigmoid", trainable=False),
        use("residual", "s", filters=4, times=1),
        use("residual", "t", filters=4, times=3, repeat=2),
        use("any", "u", what="tanh"),
        use("any", "v", what="head"),
    ),
    "skips": in_blocks(
        conv("a"),
        conv("b", 4, padding=0),
        use("join", "j", skip="a"),
        conv("c", 5, padding=0),
        use("join", "k", skip="a"),
    ),
    "reached into": in_blocks(
        use("pair", "p", repeat=2),
        use("pair", "q"),
        {"type": "add", "from": ["p.1", "p.2.a", "q"]},
        use("pair", "r"),
        conv("again", shares="r.b"),
    ),
    "repeats": in_blocks(
        conv("a", 3, activation="tanh", repeat=6),
        conv("b", 3, repeat=2, shares="a.2"),
        {"type": "scale", "repeat": 2},
        {"type": "softmax", "units": 3, "repeat": 2},
    ),
    "top-level arguments": in_blocks(conv("a", "$width"), args={"width": 3}),
    "twins": towers(),
    "unlike twins": towers(act="tanh"),
    "shared but for activation and padding": net(
        [6, 7, 2],
        conv("a", padding="same", activation="relu", trainable=False),
        conv("b", padding=0, shares="a"),
        {"type": "conv", "shares": "a"},
    ),
    "shared with defaults": net(
        [6], {"type": "batchnorm", "name": "a"}, {"type": "batchnorm", "shares": "a", "bias": True}
    ),
    "outputs": net(
        [6, 7, 2],
        conv("trunk"),
        {"type": "softmax", "name": "classes", "units": 3},
        {"type": "softmax", "name": "pixels", "from": "trunk"},
        conv("size", padding=0, **{"from": "trunk"}),
        {"type": "upsample", "from": "trunk", "like": "size"},
        {"type": "input", "name": "spare", "shape": [4, 3], "dims": 1},
    ),
    "generator": net(
        [3],
        {"type": "dense", "units": 24, "activation": "relu"},
        {"type": "reshape", "shape": [3, 4, 2]},
        {"type": "conv_transpose", "filters": 2, "kernel": 3, "stride": 2, "padding": "same"},
    ),
    "every function": net(
        [3, 4, 2],
        {"type": "sigmoid", "name": "positive"},
        *({"type": kind, "name": f"{kind} alone", "from": "positive"} for kind in FUNCTIONS),
        {"type": "power", "exponent": 1.5, "from": "positive"},
        *(conv(kind, activation=kind, **{"from": "input"}) for kind in FUNCTIONS),
    ),
    "inputs with activations": {
        "layers": [
            {"type": "input", "name": "a", "shape": [3], "activation": "relu"},
            {"type": "input", "name": "b", "shape": [3], "activation": "tanh"},
            {"type": "subtract", "from": ["a", "b"]},
        ]
    },
    "named like operations": net(
        [4, 5, 2],
        {"type": "pad", "name": "pad", "mode": "reflect"},
        conv("pad_1", padding_mode="circular"),
        {"type": "slice", "name": "get_item", "channels": [0, 1]},
        {"type": "relu", "name": "pad 1"},
    ),
    "hostile chain": hostile(joined=False),
    "hostile graph": hostile(joined=True),
    "hostile blocks": hostile_blocks(),
}
STEPS, VIDEO = [5, 4], [3, 6, 6, 2]
SEQUENCES = [
    net([5], "embedding 4 vocabulary=3", "conv 2 f=3", "gap", dims=1),
    net([5], "embedding 4 vocabulary=3", "lstm 3", "fc 2", convention="keras", dims=1),
    net(STEPS, "gru 3 bidirectional=true", "rnn 2 nonlinearity=relu return_sequences=false"),
    net(STEPS, "lstm 3 bidirectional=true return_sequences=false", convention="pytorch"),
    net(STEPS, "gru 2 bidirectional=true bias=false", convention="keras"),
    net(STEPS, "layernorm", "attention 2 causal=true", "add from=input,attention1"),
    net(STEPS, "attention 2 key_dim=3 value_dim=1 units=5 bias=false"),
    net(
        STEPS,
        "conv 3 f=2 name=keys",
        "conv 2 f=1 name=values",
        "attention 1 from=input,keys,values",
    ),
    net(
        STEPS,
        "parameter 1x4 name=token",
        "concat from=token,input axis=1",
        "parameter 6x4",
        "add from=concat1,parameter2",
        "attention 2",
    ),
    net(STEPS, "permute 2x1", "matmul from=input,permute1", "minimum from=matmul1,matmul1"),
    net([7, 6, 2], "conv 3 f=1", "pool 2 name=down", "conv 3 f=1", "max_unpool like=down"),
    net(
        VIDEO,
        "conv 3 f=3 per_frame=true activation=relu",
        "flatten per_frame=true",
        "lstm 2",
        dims=None,
    ),
]
SETTINGS = {"s.main.1.a.kernel": 1, "s.main.1.a.padding": 0, "q.filters": 4, "p.b.bias": False}


def working_networks(seeds, kinds=KINDS):
    specs = (random_spec(seed, kinds) for seed in seeds)
    return [spec for spec in specs if not analyze(spec, forward="off").is_broken]


def random_blocks(seed):
    """Nested and repeated blocks, read from within and shared, that keep one shape."""
    rng = random.Random(seed)
    blocks = {}

    def layers(inside):
        made = [conv("first", "$wide", activation="tanh"), conv("n0")] if inside else [conv("n0")]
        for number in range(1, rng.randint(2, 5)):
            names = [each["name"] for each in made if each["name"] != "first"] + ["input"]
            names += [
                f"{each['name']}.n0"
                for each in made
                if "wide" in each and "repeat" not in each and rng.random() < 0.2
            ]
            kind = rng.choice(["conv", "add", *["again"] * (number > 1), *blocks, *blocks])
            item = {"type": kind, "wide": rng.choice([2, 3, "$wide" if inside else 4])}
            if kind == "add":
                item = {"type": "average", "from": rng.choices(names, k=2)}
            elif kind == "conv":
                item = conv("", activation=rng.choice(["tanh", None]))
            elif kind == "again":
                twin = made[-1]
                item = {**twin, "shares": twin.get("shares", twin["name"])}
            if kind not in ("add", "again") and rng.random() < 0.3:
                item["repeat"] = rng.randint(1, 3)
            if kind != "add" and rng.random() < 0.2:
                item.setdefault("from", rng.choice(names))
            made.append({**item, "name": f"n{number}"})
        return made

    for number in range(rng.randint(1, 3)):
        blocks[f"block{number}"] = {"args": {"wide": 2}, "layers": layers(inside=True)}
    return net([3, 4, 2], *layers(inside=False), blocks=blocks)
