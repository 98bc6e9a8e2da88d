"""Every command against `table lenet`, and how cost grows with size: python benchmarks/commands.py"""

import random
import tempfile
from pathlib import Path

from timing import convcalc, in_turn, once, python

BASE = "table lenet"
COMMANDS = [
    "--help",
    "specs",
    "schema",
    "table 32x32x3 conv 6 f=5 pool 2 fc 10",
    *(f"table {name}" for name in ("resnet50", "unet", "vit")),
    *(f"table resnet50 --columns all --format {name}" for name in ("json", "latex")),
    "table HxWx3 conv K f=3 pool 2 fc 10",
    "table resnet50 --set stage4.shortcut.stride=1",
    "table resnet50 --set stage4.main.conv2.padding=0",
    "table unet --input 1x250x250",
    "table vgg16 --input 32x32x3 --set dense1.in_features=25088",
    "explain lenet",
    "explain resnet50",
    "solve unet --for input",
    "solve resnet50 --for input",
    "solve resnet50 --for stage2.width",
    "solve activity1d --for width --set budget.params=50k",
    "compare resnet18 resnet50 vgg16 mobilenet_v2",
    "run cat-dog",
    "run lenet",
    "check many",
    "diff resnet18 resnet50",
    *(f"convert resnet50 --to {name}" for name in ("yaml", "pytorch", "keras")),
    *(f"{command} densenet201.yaml" for command in ("table", "explain", "diff resnet50")),
    "solve densenet201.yaml --for input",
    "draw resnet50 -o net.mmd",
    "draw lenet -o net.svg",
]
GROWING = [
    "table chain{}.yaml",
    "table chain{}.yaml --json",
    "table wide{}.yaml",
    "table broken{}.yaml",
    "explain chain{}.yaml",
    "diff chain{0}.yaml wide{0}.yaml",
    "convert chain{}.yaml --to pytorch",
]
API = "import convcalc; convcalc.analyze(convcalc.load('{}'))"
BARE = """
import typer, yaml, numpy.random, rich.console
def command(name: str, json: bool = False): print(name)
typer.run(command)
"""
SIZES = (1_000, 10_000)


def write_specs(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "many").mkdir()
    for number in range(1000):
        layers = [
            *({"type": kind, **keys} for _ in range(2) for kind, keys in [
                ("conv", {"filters": rng.randint(4, 16), "kernel": rng.choice([3, 5]), "activation": "relu"}),
                ("maxpool", {"kernel": 2}),
            ]),
            *({"type": "dense", "units": rng.randint(low, 2 * low)} for low in (80, 50, 5)),
        ]  # fmt: skip
        (folder / "many" / f"{number}.yaml").write_text(spec([32, 32, 3], layers))
    for size in SIZES:
        convs = [
            {
                "type": "conv",
                "filters": rng.randint(4, 32),
                "kernel": rng.choice([1, 3]),
                "padding": "same",
            }
            for _ in range(size)
        ]
        join = {"type": "concat", "from": [f"conv{number + 1}" for number in range(size)]}
        stale = {"type": "dense", "units": 10, "in_features": 7}
        wide = [*({**conv, "from": "input"} for conv in convs), join]
        for name, layers in {"chain": convs, "wide": wide, "broken": [*convs, stale]}.items():
            (folder / f"{name}{size}.yaml").write_text(spec([16, 16, 3], layers))


def spec(shape: list[int], layers: list[dict]) -> str:
    return f"input: {shape}\nlayers:\n" + "".join(
        f"  - {layer}\n".replace("'", "") for layer in layers
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_specs(folder)
        densenet = (
            "convert torchvision.models:densenet201 --input 3x224x224 --to yaml -o densenet201.yaml"
        )
        once(convcalc(densenet), folder)
        commands = {
            BASE: convcalc(BASE),
            "a bare Typer command with our imports": [*python(BARE), "lenet"],
            "Python: analyze(load('lenet'))": python(API.format("lenet")),
            **{line: convcalc(line) for line in COMMANDS},
        }
        costs = in_turn(commands, folder, rounds=5)
        print(f"| Command | Time ÷ `{BASE}` |\n|---|---|")
        for line, cost in costs.items():
            print(f"| `{line}` | {cost.seconds / costs[BASE].seconds:.2f} |", flush=True)

        print(f"\n| Command | 1,000 layers ÷ `{BASE}` | 10,000 ÷ 1,000: time | memory |")
        print("|---|---|---|---|")
        for line in [*GROWING, API.format("chain{}.yaml")]:
            make = python if line.startswith("import") else convcalc
            sized = {str(size): make(line.format(size)) for size in SIZES}
            base, small, large = in_turn({BASE: convcalc(BASE), **sized}, folder, rounds=3).values()
            ratios = (
                small.seconds / base.seconds,
                large.seconds / small.seconds,
                large.mebibytes / small.mebibytes,
            )
            print(
                f"| `{line.format('N')}` | "
                + " | ".join(f"{ratio:.1f}" for ratio in ratios)
                + " |",
                flush=True,
            )


if __name__ == "__main__":
    main()
