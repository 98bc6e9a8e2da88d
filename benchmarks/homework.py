"""Times `mark`, letters and `run --layer` against `table lenet`, and measures chance slips.

python benchmarks/homework.py
"""

import random
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import convcalc
from convcalc.teaching.feedback import slips_behind

RUNS = 5


def cpu_seconds(*args: object) -> float:
    """The least processor time, of the whole process, in a few runs."""
    times = []
    for _ in range(RUNS):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-m", "convcalc", *map(str, args)], capture_output=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return min(times)


def class_sheet(students: int) -> str:
    """Each student gets about a third of LeNet's figures wrong, in a way of their own."""
    chance, lines = random.Random(0), ["student,layer,shape,size,params"]
    rows = convcalc.analyze(convcalc.load("lenet"), forward="off").rows[1:]

    def answer(right: int, spread: int) -> int:
        return max(right + chance.randint(-spread, spread) * (chance.random() < 0.35), 0)

    for student in range(students):
        for row in rows:
            side = answer(row.shape[0], 3)
            shape = [side, side, row.shape[-1]] if row.output.spatial else [side]
            cells = "x".join(map(str, shape)), answer(row.size, 50), answer(row.params, 20)
            lines.append(",".join(map(str, [f"Student {student}", row.name, *cells])))
    return "\n".join(lines)


def chance_of_a_slip(source: str, figure: str) -> float:
    """For a wrong count drawn log-uniformly within a factor of ten; the mean over the layers."""
    analysis, shares = convcalc.analyze(convcalc.load(source)), []
    for row in analysis.rows[1:]:
        if right := getattr(row, figure):
            drawn = Counter(round(right * 10 ** (step / 5000)) for step in range(-5000, 5000))
            del drawn[right]
            named = [n for n in drawn if slips_behind(analysis, [row], figure, n, right)]
            shares.append(sum(map(drawn.get, named)) / drawn.total())
    return sum(shares) / len(shares)


def main() -> None:
    table = cpu_seconds("table", "lenet")
    print(f"table lenet: {table:.3f} s of processor time. As a multiple of that:")
    with tempfile.TemporaryDirectory() as folder:
        for students in 1, 300, 3000:
            sheet = Path(folder, "class.csv")
            sheet.write_text(class_sheet(students))
            for format in "rich", "json":
                ratio = cpu_seconds("mark", "lenet", sheet, "-f", format) / table
                print(f"{ratio:5.2f}  mark, {students:,} students, {format}")
    for command in (
        "HxWxC conv K f=3 p=1",
        "resnet50 --input 3xHxW",
        "explain lenet",
        "run edges --layer edges",
    ):
        print(f"{cpu_seconds(*command.split()) / table:5.2f}  {command}")
    print("Random wrong counts that get a slip:")
    for source in (
        "lenet",
        "6x6x3 conv 2 f=3 pool 2 fc 4",
        "6x6x2 conv 1 f=3",
        "6x6x1 conv 1 f=3",
    ):
        shares = (
            f"{each} {chance_of_a_slip(source, each):.2%}" for each in ("params", "macs", "size")
        )
        print(f"  {source}: {', '.join(shares)}")


if __name__ == "__main__":
    main()
