"""Whole-process time and peak memory, with the commands run in turn."""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

CONVCALC = str(Path(sys.executable).with_name("convcalc"))


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def once(command: list[str], folder: Path) -> Cost:
    start = time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, cwd=folder, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    # Exit code 1 is a diagnosis, which is timed too; from any other program it is a crash.
    if process.returncode not in (0, int(command[0] == CONVCALC)):
        raise RuntimeError(f"{command} exited with {process.returncode}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)


def in_turn(commands: dict[str, list[str]], folder: Path, rounds: int) -> dict[str, Cost]:
    """Medians, after a round that only warms the disk cache."""
    runs = [
        {name: once(each, folder) for name, each in commands.items()} for _ in range(rounds + 1)
    ]
    return {
        name: Cost(*map(median, zip(*(run[name] for run in runs[1:]), strict=True)))
        for name in commands
    }


def convcalc(line: str) -> list[str]:
    return [CONVCALC, *line.split()]


def python(code: str) -> list[str]:
    return [sys.executable, "-c", code]
