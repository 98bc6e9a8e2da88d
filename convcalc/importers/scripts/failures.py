"""What the model's code raises, and what we raise through it, as diagnostics."""

from dataclasses import replace
from traceback import format_exception_only

from convcalc.diagnostics import Source, Span, SpecError, refuse
from convcalc.importers.scripts.places import Place, Places


class Refusal(BaseException):
    """Stops the model's code. It is no Exception, so that an `except` there cannot swallow it."""

    def __init__(self, code: str, message: str, *advice: str) -> None:
        self.code = code
        self.message = message
        self.advice = advice
        self.is_final = code == "limit"
        """The script cannot go on without the line that raised it."""


class Interruption(Refusal):
    """A framework's reader raises it through the model's code, and catches it itself."""


class FailedStatement(Refusal):
    """The line at `place` could not run."""

    def __init__(self, cause: BaseException, place: Place | None = None) -> None:
        super().__init__("model-error", "")
        self.cause, self.place = cause, place
        self.changer: Place | None = None
        """This line then could not run either, and may change the model."""

    def blaming(self, changer: Place, *, is_final: bool = False) -> "FailedStatement":
        failure = FailedStatement(self.cause, self.place)
        failure.changer, failure.is_final = self.changer or changer, is_final
        return failure


FAILURES = (Exception, SystemExit, Refusal)


def explained(
    error: BaseException, doing: str, places: Places, whole: Source, place: Place | None = None
) -> SpecError:
    """`doing` says when or where it happened, as in "while importing model.py". The place is
    the traceback's, unless one is given."""
    if isinstance(error, SpecError):
        return error
    statement = None
    if isinstance(error, FailedStatement):
        if error.changer:
            return _at_changer(error, places, whole)
        statement, error = error.place, error.cause
    calls = []
    entry = error.__traceback__
    while entry:
        calls.append((entry.tb_frame.f_code, entry.tb_lasti))
        entry = entry.tb_next
    place = place or places.among(reversed(calls)) or statement
    text = format_exception_only(error)[0].strip()
    if isinstance(error, SyntaxError) and error.filename:
        start = max((error.offset or 1) - 1, 0)
        place = Place(error.filename, error.lineno or 0, start, start + 1)
        text = f"{type(error).__name__}: {error.msg}"
    span = places.span(place) or Span(whole)
    if isinstance(error, Refusal):
        return refuse(error.code, f"{error.message}, {doing}", span, *error.advice)
    if isinstance(error, FileNotFoundError) and error.filename:
        message = f"the model needs {error.filename}, which is not there"
        advice = "put the data there, or write the size that the model takes from it as a number"
        return refuse("model-error", message, span, advice)
    if isinstance(error, SystemExit):
        message = f"the model's code called sys.exit({error.code!r}) {doing}"
        return refuse("model-error", message, span)
    return refuse("model-error", f"the model's code failed {doing}: {text}", span)


def _at_changer(error: FailedStatement, places: Places, whole: Source) -> SpecError:
    doing = "in a statement that may change the model"
    [found] = explained(FailedStatement(error.cause, error.place), doing, places, whole).diagnostics
    span, cause = places.span(error.changer), found.span
    is_elsewhere = cause and cause.line and span and cause[:2] != span[:2]
    notes = (f"the cause is on line {cause.line} of {cause.source.name}",) if cause else ()
    return SpecError(replace(found, span=span, notes=notes if is_elsewhere else ()))
