"""`convcalc.summary`: `table`, called from a script, a prompt or a notebook."""

import gc
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from traceback import walk_stack
from typing import Any

from convcalc.api import Summary, analyze, load
from convcalc.checks.confirmation import DEFAULT_MAX_MEMORY, Mode
from convcalc.cli import output
from convcalc.diagnostics import UsageError
from convcalc.layers.values import byte_count


def summary(
    model: Any,
    input: Any = None,
    *,
    columns: str | Sequence[str] = "",
    depth: int | None = None,
    batch: int = 1,
    forward: Mode = "auto",
    max_memory: int | str = DEFAULT_MAX_MEMORY,
    set: Mapping[str, Any] | None = None,
    args: Mapping[str, Any] | None = None,
    input_size: Any = None,
    input_data: Any = None,
) -> Summary:
    """Shows the table of a live PyTorch or Keras model, or of any SOURCE, and returns its analysis.

    `input` is a shape, with or without the batch axis, or example inputs; `input_size` and
    `input_data` are torchinfo's names for it. The other keywords are the options of `table`.
    The model is left exactly as it was.
    """
    # For torchinfo a list holds the arguments of `forward`, and is not itself one.
    others = (tuple(each) if isinstance(each, list) else each for each in (input_size, input_data))
    given = [each for each in (input, *others) if each is not None]
    if len(given) > 1:
        raise UsageError("the input is given twice: keep one of input, input_size and input_data")
    if batch < 1 or (depth or 0) < 0 or forward not in ("auto", "values", "shapes", "off"):
        raise UsageError(
            "batch is at least 1, depth at least 0, and forward auto, values, shapes or off"
        )
    with _without_collecting():
        network = load(model, input=given[0] if given else None, set=set, args=args)
        analysis = analyze(network, forward=forward, batch=batch, max_memory=byte_count(max_memory))
        analysis.columns, analysis.depth = columns, depth
        _show(analysis)
    sys.displayhook = _WithoutEcho(analysis)
    return analysis


@contextmanager
def _without_collecting() -> Iterator[None]:
    """With a framework loaded, one full garbage collection takes as long as the whole call."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _show(analysis: Summary) -> None:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if hasattr(shell, "kernel"):
        text, html = repr(analysis), analysis.to_html()
        shell.display_pub.publish({"text/plain": text, "text/html": html})  # type: ignore[union-attr]
    elif not sys.stdout.isatty():
        print(output.encodable(repr(analysis)))
    else:
        output.show(
            lambda width: [
                [(output.encodable(text), style) for text, style in line]
                for line in analysis.lines(width)
            ]
        )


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
