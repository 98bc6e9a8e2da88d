"""`compare` against one table, and `solve` and fixes against the number of layers."""

import tempfile
from pathlib import Path

from timing import convcalc, in_turn

ROUNDS = 5


def listing(values: range) -> str:
    return ",".join(map(str, values))


def deep(layers: int, last: str) -> str:
    convolutions = [f"conv {4 + at % 50} f=3 p=1" for at in range(layers)]
    return f"input: 32x32x3\nlayers: [{', '.join(convolutions)}, flatten, {last}]\n"


def main() -> None:
    ten_by_ten = f"--vary input={listing(range(64, 384, 32))} --vary stage2.width={listing(range(16, 176, 16))}"
    pairs = {
        "compare 100 input sizes / table": (
            f"compare resnet50 --vary input={listing(range(125, 225))}",
            "table resnet50",
        ),
        "compare 10 sizes × 10 widths / table": (
            f"compare resnet50 {ten_by_ten}",
            "table resnet50",
        ),
        "solve, 1,000 layers / 100": ("solve 1000.yaml --for input", "solve 100.yaml --for input"),
        "fixes, 10,000 layers / 1,000": ("check 10000-broken.yaml", "check 1000-broken.yaml"),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for layers in 100, 1000, 10_000:
            (folder / f"{layers}.yaml").write_text(deep(layers, "fc 10"))
            (folder / f"{layers}-broken.yaml").write_text(deep(layers, "fc 10 in=77"))
        for label, lines in pairs.items():
            more, less = in_turn({line: convcalc(line) for line in lines}, folder, ROUNDS).values()
            print(f"{label}: {more.seconds / less.seconds:.1f}× ({more.seconds:.2f} s)")


if __name__ == "__main__":
    main()
