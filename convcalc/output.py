"""Standard output, standard error and files."""

import codecs
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from convcalc.diagnostics import Diagnostic, UsageError
from convcalc.wording import printable

if TYPE_CHECKING:
    from convcalc.core.table.styled import Line

T = TypeVar("T")

_STANDARD_INPUT = 0
_PLAIN = {
    **dict.fromkeys("─−–", "-"), **dict.fromkeys("█▉▊▋▌", "#"), **dict.fromkeys("▍▎▏", "|"),
    "⌊": "floor(", "⌈": "ceil(", "⌋": ")", "⌉": ")", "×": "x", "·": "*", "…": "...", "←": "<", "→": "->",
    "├": "|", "│": "|", "└": "`", "✓": "ok:", "✗": "no:", "³": "^3", "¹": "1",
}  # fmt: skip


def _in_plain_characters(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    symbols = error.object[error.start : error.end]
    return "".join(_PLAIN.get(symbol) or ascii(symbol)[1:-1] for symbol in symbols), error.end


def prepare_streams() -> None:
    """Use plain symbols on a console that lacks ours, and drop what goes to a closed stream."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    codecs.register_error("convcalc", _in_plain_characters)
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="convcalc")


def encodable(text: str) -> str:
    """Return `text` with plain symbols for those that standard output cannot encode."""
    codecs.register_error("convcalc", _in_plain_characters)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "convcalc").decode(encoding)


def show(render: Callable[[int], Iterable["Line"]], *, error: bool = False) -> None:
    """Print the lines that `render` makes for the width there is; a pipe has no width."""
    from rich.console import Console

    from convcalc.core.table.styled import UNLIMITED, segments

    console = Console(stderr=error)
    width = console.width if console.is_terminal or "COLUMNS" in os.environ else UNLIMITED
    console.print(segments(render(width)), crop=False, end="")


def write(text: str) -> None:
    """Print a document, in UTF-8 whatever the console's encoding."""
    sys.stdout.flush()
    sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
    sys.stdout.flush()


def report(diagnostics: Sequence[Diagnostic]) -> None:
    if diagnostics:
        from convcalc.core.table.findings import findings_lines

        gap: list[Line] = [[]] if sys.stdout.isatty() else []
        show(lambda width: [*gap, *findings_lines(diagnostics, width)], error=True)


def complain(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


@contextmanager
def progress_bar(
    description: str, *, wanted: bool = True
) -> Iterator[Callable[[int, int], None] | None]:
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def tracked(items: Iterable[T], description: str, count: int, *, wanted: bool) -> Iterator[T]:
    """Yield `items`, with a bar that shows how many of `count` are done."""
    with progress_bar(description, wanted=wanted) as progress:
        for done, item in enumerate(items):
            if progress:
                progress(done, count)
            yield item


def is_source(file: Path, *names: str) -> bool:
    """Return whether the network was read from `file`: under one of `names`, through a link,
    before a `:NAME`, as standard input, or as a module that the model imported."""
    modules = [getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]]
    files = (name.rpartition(":")[0] for name in names)
    for source in (*names, *files, *filter(None, modules), _STANDARD_INPUT):
        with suppress(OSError, ValueError):
            if file.is_file() and os.path.samestat(os.stat(source), file.stat()):
                return True
    return False


def save(path: Path, data: bytes) -> None:
    """Write beside the file and then rename, so that a failure leaves the old file whole."""
    if path.exists() and not os.access(path, os.W_OK):
        raise UsageError(f"cannot write {path}: it is read-only")
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a device or a pipe, which must not be replaced
            return
        try:
            draft.write_bytes(data)
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
