"""`convcalc.summary`: `table`, called from a script, a prompt or a notebook."""

import dis
import sys
import weakref
from collections.abc import Mapping, Sequence
from traceback import walk_stack
from types import FrameType
from typing import Any, Literal

from convcalc import _without_collecting, output
from convcalc.api import Summary, analyze, load
from convcalc.core.checks.confirmation import DEFAULT_MAX_MEMORY, ForwardMode
from convcalc.core.layers.values import byte_count
from convcalc.diagnostics import UsageError

# The last four say how torchinfo runs and prints, and change no figure here.
_TORCHINFO_KEYWORDS = (
    *("input_size", "input_data", "input_shape", "col_names", "verbose"),
    *("device", "col_width", "row_settings", "cache_forward_pass"),
)
_TORCHINFO_COLUMNS = {
    "input_size": "shape",
    "output_size": "shape",
    "num_params": "params",
    "params_percent": "params",
    "kernel_size": "settings",
    "groups": "settings",
    "mult_adds": "macs",
}
_INSTEAD = {
    "batch_size": "write `batch`",
    "batch_dim": "leave it out, as the shape may come with or without its batch axis",
    "dtypes": "give example inputs of those types, as in summary(model, (images, tokens))",
    "mode": "leave it out, as the model is always read in evaluation mode",
}


def summary(
    model: Any,
    input: Any = None,
    *,
    columns: str | Sequence[str] = "",
    depth: int | Literal["all"] | None = None,
    human: bool = False,
    batch: int = 1,
    forward: ForwardMode = "auto",
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    set: Mapping[str, Any] | None = None,
    args: Mapping[str, Any] | None = None,
    **torchinfo: Any,
) -> Summary:
    """Show the table of a live PyTorch or Keras model, or of any SOURCE, and return its analysis.

    `input` is a shape, with or without the batch axis, or example inputs. The other keywords are
    the options of `table`; torchinfo's work too. The model is left exactly as it was.
    """
    if name := next((name for name in torchinfo if name not in _TORCHINFO_KEYWORDS), None):
        advice = _INSTEAD.get(name, f"an argument of the model goes in args={{{name!r}: …}}")
        raise UsageError(f"summary has no keyword `{name}`: {advice}")
    input = _one_input(input, torchinfo)
    columns = columns or [
        _TORCHINFO_COLUMNS.get(name, name) for name in torchinfo.get("col_names") or ()
    ]
    is_depth = depth in (None, "all") or (isinstance(depth, int) and depth >= 0)
    if batch < 1 or not is_depth or forward not in ("auto", "values", "shapes", "off"):
        raise UsageError(
            "batch is at least 1, depth at least 0 or all, and forward auto, values, shapes or off"
        )
    try:
        most_bytes = byte_count(max_memory)
    except ValueError as error:
        raise UsageError(f"max_memory {error}") from None
    with _without_collecting():
        network = load(model, input=input, set=set, args=args)
        analysis = analyze(network, forward=forward, batch=batch, max_memory=most_bytes)
        analysis.columns, analysis.depth, analysis.human = columns, depth, human
        if torchinfo.get("verbose") == 0 or _goes_to_print(sys._getframe(1)):
            return analysis
        _show(analysis)
    sys.displayhook = _WithoutEcho(analysis)
    return analysis


def _one_input(input: Any, torchinfo: Mapping[str, Any]) -> Any:
    others = [torchinfo.get(name) for name in ("input_size", "input_data", "input_shape")]
    # For torchinfo a list holds the arguments of `forward`, and is not itself one.
    inputs = [input, *(tuple(each) if isinstance(each, list) else each for each in others)]
    given = [each for each in inputs if each is not None]
    if len(given) > 1:
        raise UsageError("the input is given twice: keep one of input, input_size and input_data")
    return given[0] if given else None


def _goes_to_print(caller: FrameType) -> bool:
    """Return whether the call is `print(summary(...))`, which shows the table by itself."""
    if "print" not in caller.f_code.co_names:
        return False
    # Each instruction knows where its expression starts, and a call starts with its function.
    steps = [
        (step, step.positions or dis.Positions()) for step in dis.get_instructions(caller.f_code)
    ]
    following, place = next(each for each in steps if each[0].offset > caller.f_lasti)
    return following.opname in ("PRECALL", "CALL") and any(
        step.argval == "print" and (at.lineno, at.col_offset) == (place.lineno, place.col_offset)
        for step, at in steps
    )


def _show(analysis: Summary) -> None:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if hasattr(shell, "kernel"):
        text, html = repr(analysis), analysis.to_html()
        shell.display_pub.publish({"text/plain": text, "text/html": html})  # type: ignore[union-attr]
    elif not sys.stdout.isatty():
        print(output.encodable(repr(analysis)))
    else:
        output.show(lambda width: map(_encodable, analysis.lines(width)))


def _encodable(line: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(output.encodable(text), style) for text, style in line]


class _WithoutEcho:
    """Keeps a prompt from showing the analysis again, as the value of the statement that showed it.

    It stands in for `sys.displayhook` until that is next called.
    """

    def __init__(self, analysis: Summary) -> None:
        hook = sys.displayhook
        self.hook: Any = hook.hook if isinstance(hook, _WithoutEcho) else hook
        self.analysis = weakref.ref(analysis)
        self.running = [frame.f_code for frame, _ in walk_stack(sys._getframe())]

    def __call__(self, value: object) -> None:
        sys.displayhook = self.hook
        statement = sys._getframe(1).f_code
        if value is not self.analysis() or not any(code is statement for code in self.running):
            self.hook(value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.hook, name)  # IPython's hook is an object that others talk to
