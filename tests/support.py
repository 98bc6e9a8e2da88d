"""What the tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import convcalc

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BUNDLED = sorted(path.stem for path in (ROOT / "specs").glob("*.yaml"))


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def errors(self):
        return [found for found in self.json["diagnostics"] if found["severity"] == "error"]


def analyze(source, forward="auto", **options):
    return convcalc.analyze(convcalc.load(source, **options), forward=forward)


def process(*args, env=None, **options):
    """The command in a process of its own."""
    done = subprocess.run(
        [sys.executable, "-m", "convcalc", *map(str, args)],
        capture_output=True,
        env={**os.environ, **(env or {})},
        **{"encoding": "utf-8", "timeout": 120, **options},
    )
    return Ran(done.returncode, done.stdout, done.stderr)
