"""The arguments that commands share, and reading a network from them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import typer

from convcalc.diagnostics import UsageError

if TYPE_CHECKING:
    from convcalc.api import Summary
    from convcalc.ci.discovery import Target
    from convcalc.core.spec.network import Network
    from convcalc.solver.variants import Variants
    from convcalc.sources import Overrides


def option(usage: str, help: str, default: Any = None, **rules: Any) -> Any:
    """Declare an option as it is typed, such as `--output -o FILE`. The default `...` requires it."""
    *names, last = usage.split()
    if last.startswith("-"):
        return typer.Option(default, *names, last, help=help, **rules)
    return typer.Option(default, *names, metavar=last, help=help, **rules)


def argument(name: str, help: str, default: Any = ...) -> Any:
    return typer.Argument(default, metavar=name, help=help)


flag = partial(option, default=False)

TableFormat = Literal["rich", "json", "csv", "markdown", "latex"]
Forward = Literal["auto", "values", "shapes", "off"]

SOURCE = argument(
    "SOURCE",
    "The network: a YAML spec, words such as 32x32x3 conv 6 f=5, pasted layers, "
    "a script or a model file. - reads standard input.",
)
INPUT = option("--input SHAPE", "Use this input, such as 64x64x3.")
SETTINGS = option("--set KEY=VALUE", "Change a setting, as in conv2.padding=1. Repeatable.")
ARGS = option("--arg NAME=VALUE", "An argument of a Python model. Repeatable.")
EVAL = flag("--eval", "Leave out what happens only in training.")
FORMAT = option("--format -f", "The output's format.", "rich", case_sensitive=False)
JSON = flag("--json", "Short for --format json.")
DEPTH = option("--depth N", "1 shows a row per block; `all` shows every layer.")
BATCH = option("--batch N", "The batch size, for the memory figures.", 1, min=1, max=2**31 - 1)
MAX_MEMORY = option("--max-memory SIZE", "The most memory that NumPy may use.", "4GiB")
FORWARD = option(
    "--forward", "How NumPy checks the table; auto computes values if that is quick.", "auto"
)
EXCLUDE = option("--exclude GLOB", "Skip files and folders of this name. Repeatable.")


def read_overrides(
    input: str | None, settings: Sequence[str] | None, args: Sequence[str] | None = None
) -> "Overrides":
    """Parse the values of `--input`, `--set` and `--arg`."""
    from convcalc.core.spec.overrides import read_argument, read_option, read_setting
    from convcalc.sources import Overrides

    shape = None if input is None else read_option(input, "--input")
    changes = [*map(read_setting, settings or ())]
    return Overrides(shape, changes, dict(map(read_argument, args or ())))


def read_network(
    words: Sequence[str],
    input: str | None,
    settings: Sequence[str] | None,
    args: Sequence[str] | None,
    *,
    may_guess_input: bool = False,
) -> "Network":
    from convcalc.sources import read_source

    overrides = replace(read_overrides(input, settings, args), may_guess_input=may_guess_input)
    return read_source(" ".join(words), overrides)


def working_analysis(network: "Network", batch: int = 1) -> "Summary":
    """Analyse a network without the NumPy pass, and raise its errors if it is broken."""
    from convcalc.api import analyze

    return analyze(network, forward="off", batch=batch).checked()


def variants_of(target: "Target", overrides: "Overrides") -> "Variants":
    """Read `target` so that `solve` and `compare` can vary its settings."""
    from convcalc.importers.formats import runs_code
    from convcalc.solver.variants import Variants

    def read(settings: dict[str, Any], args: dict[str, Any]) -> "Network | None":
        pairs = [*overrides.settings, *settings.items()]
        extended = replace(overrides, settings=pairs, args={**overrides.args, **args})
        return target.read(extended, bundled=True)

    return Variants(target.name, read, is_code=target.is_named and runs_code(target.name))


def read_depth(text: str | None) -> int | Literal["all"] | None:
    if text is None or text.lower() == "all":
        return "all" if text else None
    if not (text.isdecimal() and len(text) < 10):
        raise UsageError(f"--depth takes a number from 0 up, or all, not {text!r}")
    return int(text)


def memory_limit(text: str) -> int:
    from convcalc.core.layers.values import byte_count

    try:
        return byte_count(text)
    except ValueError as error:
        raise UsageError(f"--max-memory {error}") from None
