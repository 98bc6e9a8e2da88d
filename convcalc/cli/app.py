"""The Typer application, and what becomes of anything that a command raises."""

import re
import sys
from functools import cache
from importlib import import_module
from itertools import takewhile
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from convcalc import __version__, output
from convcalc.cli import Code
from convcalc.cli.options import flag
from convcalc.diagnostics import SpecError, UsageError

# Each module of this package, with its title in the help and its commands.
_GROUPS = {
    "table": ("Start here", ["table", "specs"]),
    "learning": ("Learning and teaching", ["explain", "run", "mark"]),
    "designing": ("Designing a network", ["solve", "compare", "draw", "convert"]),
    "repository": ("In a repository and CI", ["check", "diff", "schema"]),
}
COMMANDS = {name: module for module, (_, names) in _GROUPS.items() for name in names}
# Typer adds Python's types and the ranges of numbers to the help, which only puzzle a reader.
_CLUTTER = re.compile(r" <(list\[)?str\]?>|  \[x>=\d\]|; (\d<=x<=\d+|x>=\d)")


class _Command(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = filter(None, (param.get_help_record(ctx) for param in self.get_params(ctx)))
        with formatter.section("Arguments and options"):
            formatter.write_dl(
                [(_CLUTTER.sub("", name), _CLUTTER.sub("", text)) for name, text in rows]
            )


@cache
def _command(name: str) -> Any:
    one = typer.Typer(rich_markup_mode=None, add_completion=False)
    # Unknown options are refused beforehand, so what still looks like one is a number such as -1.
    register = one.command(name, cls=_Command, context_settings={"ignore_unknown_options": True})
    register(getattr(import_module(f"convcalc.cli.{COMMANDS[name]}"), name))
    return typer.main.get_command(one)


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        return _command(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        longest = max(map(len, COMMANDS))
        for title, names in _GROUPS.values():
            with formatter.section(title):
                summaries = {name: _command(name).get_short_help_str(100) for name in names}
                formatter.write_dl([(name.ljust(longest), summaries[name]) for name in names])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line = _in_our_names(args)
        if not line or line[0] in ("--help", "-h", "--version"):
            return super().parse_args(ctx, line)
        # The usual lines, as in `table lenet` and `table --help`, have nothing to correct.
        is_usual = len(line) == 2 and (line[1].isidentifier() or line[1] in ("--help", "-h"))
        if not (is_usual and line[0] in COMMANDS):
            from convcalc.cli.guesses import check_line

            check_line(line, [*COMMANDS], _command)
        return super().parse_args(ctx, line if line[0] in COMMANDS else ["table", *line])


def _in_our_names(args: list[str]) -> list[str]:
    """Put in the command that `summary`, `help`, `version` or `n=7 f=3` stands for."""
    first, *rest = args or [""]
    if first == "summary":
        return ["table", *rest]
    if first == "help":
        return [*(name for name in rest[:1] if name in COMMANDS), "--help"]
    if first in ("version", "-v", "-V") and not rest:
        return ["--version"]
    if "=" in first:
        from convcalc.core.spec.notations import is_one_formula

        if is_one_formula(" ".join(takewhile(lambda arg: arg[:1] != "-", args))):
            return ["explain", *args]
    return args


app = typer.Typer(
    cls=_Commands,
    subcommand_metavar="COMMAND [ARGS]...",
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
)


@app.callback(invoke_without_command=True)
def _convcalc(version: bool = flag("--version", "Print the version.")) -> None:
    """Shapes and parameters of convolutional networks, exactly.

    \b
    Print the table of a network that a YAML file describes:
      convcalc specs lenet > net.yaml           an example to start from
      convcalc net.yaml                         its shapes and parameters

    \b
    Or type the question, with kernel size f, stride s and padding p:
      convcalc n=7 f=3 s=2                      the output size for a 7x7 input
      convcalc 32x32x3 conv 6 f=5 pool 2 fc 10  6 filters, a pool and 10 units

    \b
    Or give a model:
      convcalc train.py                         PyTorch or Keras, or a notebook
      convcalc model.onnx                       an ONNX or Keras file
      convcalc - < layers.txt                   layers pasted from code
    """
    if version:
        output.write(f"convcalc {__version__}\n")
        raise typer.Exit


def run(args: list[str]) -> int:
    """Run one command line, and return its exit code."""
    output.prepare_streams()
    try:
        try:
            typer.main.get_command(app).main(args, "convcalc")
        finally:
            sys.stdout.flush()
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else Code.FINE
    except SpecError as error:
        output.report(error.diagnostics)
        return Code.WRONG_NETWORK
    except BrokenPipeError:
        return Code.FINE  # whoever was reading has had enough
    except (UsageError, OSError) as error:
        output.complain(str(error))
        return Code.WRONG_USE
    except MemoryError:
        output.complain("the machine ran out of memory")
        return Code.WRONG_USE
    except Exception as error:
        output.complain(f"this is a bug in convcalc; please report it with your spec: {error!r}")
        return Code.OUR_BUG
    return Code.FINE
