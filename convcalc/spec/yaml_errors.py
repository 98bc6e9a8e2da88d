"""The YAML parser's complaints, with the cause that a person would recognise."""

import re

import yaml

from convcalc.diagnostics import Source, Span, SpecError, refuse
from convcalc.spec.document import MOST_NESTING

# What the parser only trips over on the same line or the next, and what to do about it.
_CAUSES = {
    r"^[ -]*\t": ("the line is indented with a tab", "indent with spaces"),
    r"(?:^\s*?|[:-])\xa0": ("the line has a no-break space, as web pages do", "use plain spaces"),
    r"^```": ("the line is a Markdown fence", "remove the ``` lines"),
    r"^\s*//": ("the line is a // comment", "a comment starts with #"),
}


def too_deep(span: Span) -> SpecError:
    return refuse("limit", f"the spec nests more than {MOST_NESTING} levels deep", span)


def encoding_error(source: Source, error: yaml.reader.ReaderError) -> SpecError:
    before = source.data[: error.position]
    span = Span(source, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
    message = f"the file is not UTF-8 text ({error.reason} at byte {error.position:,})"
    return refuse("encoding", message, span, "save it as UTF-8, without control characters")


def syntax_error(source: Source, error: yaml.MarkedYAMLError) -> SpecError:
    lines, problem, within = source.lines, error.problem or "", error.context or ""

    def place(mark: yaml.Mark | None) -> Span:
        # The end of the text counts as a line of its own.
        return (
            Span(source, min(mark.line + 1, len(lines)), mark.column + 1)
            if mark
            else Span(source, 1, 1)
        )

    span, start = place(error.problem_mark), place(error.context_mark)
    if "nesting depth" in problem:  # the parser's own limit, met while it looks ahead
        return too_deep(span)
    if "flow" in within or "quoted" in within:
        opener = lines[start.line - 1][start.column - 1 : start.column]
        advice = "close every bracket and quote"
        if "escape" in problem:
            advice = "inside double quotes, write a backslash twice"
        elif opener and opener in "[{'\"":
            advice = f"check that the {opener} on line {start.line} is closed, and its commas"
            span = span if span.line == start.line else start
    elif "simple key" in within:
        span, advice = start, "write `key: value`, with a colon and a space"
    else:
        advice = "check the line's indentation, and put quotes around text that has `: ` in it"
    suspects = () if "flow" in within else (span.line, max(span.line - 1, 1))
    for number in suspects:
        for pattern, (cause, remedy) in _CAUSES.items():
            if found := re.search(pattern, lines[number - 1]):
                return refuse("yaml-syntax", cause, Span(source, number, found.end()), remedy)
    return refuse("yaml-syntax", f"this is not valid YAML: {problem}", span, advice)
