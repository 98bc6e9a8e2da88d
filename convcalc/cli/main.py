"""The `convcalc` command: it loads only the subcommand that was asked for."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress

from convcalc import importers
from convcalc.cli import Code


def main() -> None:
    # Nearly all that a run allocates lives until it ends, so collecting cycles only costs time.
    gc.disable()
    # Registered first, this runs after every other clean-up. It spares the interpreter's own
    # teardown, which takes a fifth of a second once PyTorch is loaded.
    code: int = Code.OUR_BUG
    atexit.register(lambda: os._exit(code))
    importers.may_run_here = "anything"
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        from convcalc.cli.app import run

        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = Code.INTERRUPTED
    with suppress(OSError):
        os.dup2(2, 1)  # whatever a model's libraries print at exit is not our output
    sys.exit(code)
