"""The Typer application, and what becomes of anything that a command raises."""

import sys
from importlib import import_module
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from convcalc import __version__
from convcalc.cli import output
from convcalc.cli.exits import Code
from convcalc.diagnostics import SpecError, UsageError

_GROUPS = {
    "Start here": ("table", "specs"),
    "Learning and teaching": ("explain", "run", "mark"),
    "Designing a network": ("solve", "compare", "draw", "convert"),
    "In a repository and CI": ("check", "diff", "schema"),
}
COMMANDS = tuple(name for names in _GROUPS.values() for name in names)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if len(args) > 1:
            from convcalc.cli.guesses import check_options

            takes_value = {
                name: not getattr(option, "is_flag", False)
                for option in self.get_params(ctx)
                for name in (*option.opts, *option.secondary_opts)
                if name.startswith("-")
            }
            check_options(str(self.name), args, takes_value)
        # Unknown options have been refused, so what still looks like one is a number such as -1.
        ctx.ignore_unknown_options = len(args) > 1
        return super().parse_args(ctx, args)


class _Commands(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in COMMANDS:
            return None
        one = typer.Typer(rich_markup_mode=None, add_completion=False)
        one.command(cmd_name, cls=_Command)(import_module(f"convcalc.cli.{cmd_name}").command)
        return typer.main.get_command(one)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        longest = max(map(len, COMMANDS))
        for title, names in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [
                        (name.ljust(longest), self.get_command(ctx, name).get_short_help_str(100))
                        for name in names
                    ]
                )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _with_command(args))


def _with_command(args: list[str]) -> list[str]:
    if not args or args[0] in (*COMMANDS, "--help", "-h", "--version"):
        return args
    first, *rest = args
    if first == "summary":
        return ["table", *rest]
    if first == "help":
        return [*(name for name in rest[:1] if name in COMMANDS), "--help"]
    if first in ("version", "-v", "-V") and not rest:
        return ["--version"]
    if "=" in first:
        from convcalc.spec.words import is_one_formula

        if is_one_formula(" ".join(takewhile(lambda arg: arg[:1] != "-", args))):
            return ["explain", *args]
    elif first[:1].isalpha() and "." not in first:
        from convcalc.cli.guesses import check_command

        check_command(args, COMMANDS)
    return ["table", *args]


app = typer.Typer(
    cls=_Commands,
    rich_markup_mode=None,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["--help", "-h"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        output.write(f"convcalc {__version__}\n")
        raise typer.Exit


@app.callback()
def _convcalc(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Shapes and parameters of convolutional networks, exactly.

    \b
    Give a network, and it gets its table:
      convcalc lenet.yaml                       a spec; lenet is bundled
      convcalc 32x32x3 conv 6 f=5 pool 2 fc 10  a network in words
      convcalc train.py --input 3x32x32         PyTorch or Keras code, or a notebook
      convcalc model.onnx                       an ONNX or Keras file
      convcalc - < layers.txt                   pasted layers
    """


def run(args: list[str]) -> int:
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
