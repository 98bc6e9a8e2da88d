"""The Typer application, and what becomes of anything that a command raises."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from convcalc import __version__
from convcalc.cli import output
from convcalc.cli.exits import Code
from convcalc.diagnostics import SpecError, UsageError
from convcalc.wording import nearest

COMMANDS = (
    "table",
    "explain",
    "solve",
    "run",
    "check",
    "diff",
    "draw",
    "convert",
    "mark",
    "specs",
    "schema",
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # A -1 among words is a number, not an option; any other unknown option is still refused.
        has_negative = any(arg[:1] == "-" and arg[1:2].isdigit() for arg in args)
        ctx.ignore_unknown_options = has_negative and self.name not in ("specs", "schema")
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

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] not in (*COMMANDS, "--help", "-h", "--version"):
            if (
                len(args) > 1
                and args[0].isalpha()
                and args[1][:1] != "-"
                and (close := nearest(args[0], COMMANDS))
            ):
                raise UsageError(f"there is no command `{args[0]}`; did you mean `{close}`?")
            args = ["table", *args]
        return super().parse_args(ctx, args)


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

    A SOURCE is a YAML or JSON spec, - for standard input, a bundled spec's name, a network in
    words, or a model (net.onnx, net.keras, model.py:Net). With no command, it gets its table.

    \b
    Examples:
      convcalc lenet
      convcalc explain 14x14x6 conv 16 f=5
      convcalc check models/ --strict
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
