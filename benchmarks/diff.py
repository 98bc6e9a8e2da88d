"""`diff` of two folders against `check` of one, and `diff` of ever longer chains."""

import json
import tempfile
from pathlib import Path

from timing import convcalc, in_turn

SPECS = Path(__file__).parent.parent / "specs"
KINDS = ("lenet", "cifar10", "alexnet", "vgg16", "resnet18", "unet", "mobilenet_v2", "dcgan")
COUNT = 160


def write_folders(top: Path) -> None:
    """Beside `old`: a copy, one with a comment in every spec, and one with every network changed."""
    for name in "old", "copied", "reworded", "changed":
        (top / name).mkdir()
    for number in range(COUNT):
        text = (SPECS / f"{KINDS[number % len(KINDS)]}.yaml").read_text(encoding="utf-8")
        versions = {"old": text, "copied": text, "reworded": f"{text}# tidied\n"}
        for name, each in (versions | {"changed": text.replace("relu", "tanh")}).items():
            (top / name / f"net{number}.yaml").write_text(each, encoding="utf-8")


def write_chain(path: Path, count: int) -> None:
    adds = [{"type": "add", "name": f"n{n + 1}", "from": [f"n{n}", "input"]} for n in range(count)]
    path.write_text(json.dumps({"input": [8], "layers": ["relu name=n0", *adds]}))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        write_folders(top)
        lines = ["check old --forward off", "check old"]
        lines += (f"diff old {new} --format markdown" for new in ("copied", "reworded", "changed"))
        for count in 800, 8000:
            write_chain(top / f"adds{count}.json", count)
            lines.append(f"diff adds{count}.json adds{count}.json")
        costs = in_turn({line: convcalc(line) for line in lines}, top, rounds=1)
    for line, cost in costs.items():
        ratio = cost.seconds / costs["check old"].seconds
        print(f"{line:40} {cost.seconds:6.2f} s {ratio:5.2f} × check {cost.mebibytes:5.0f} MiB")


if __name__ == "__main__":
    main()
