"""Reading YAML and JSON from the parser's events, which keeps positions and repeated keys."""

import json
import re
from typing import Any

import yaml

from convcalc.core.spec import document
from convcalc.core.spec.document import Document, Fields, Items, RepeatedKey, Text, span_of
from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.wording import excerpt, listed

# What the parser only trips over on the same line or the next, and what to do about it.
_CAUSES = {
    r"^[ -]*\t": ("the line is indented with a tab", "indent with spaces"),
    r"(?:^\s*?|[:-])\xa0": ("the line has a no-break space, as web pages do", "use plain spaces"),
    r"^```": ("the line is a Markdown fence", "remove the ``` lines"),
    r"^\s*//": ("the line is a // comment", "a comment starts with #"),
}


def too_deep(span: Span) -> SpecError:
    return refuse("limit", f"the spec nests more than {document.MOST_NESTING} levels deep", span)


def encoding_error(source: Source, error: yaml.reader.ReaderError) -> SpecError:
    before = source.data[: error.position]
    span = Span(source, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
    message = f"the file is not UTF-8 text ({error.reason} at byte {error.position:,})"
    return refuse("encoding", message, span, "save it as UTF-8, without control characters")


def syntax_error(source: Source, error: yaml.MarkedYAMLError) -> SpecError:
    lines, problem, within = source.lines, error.problem or "", error.context or ""

    def place(mark: yaml.Mark | None) -> Span:
        # The end of the text counts as a line of its own.
        line, column = (mark.line, mark.column) if mark else (0, 0)
        return Span(source, min(line + 1, len(lines)), column + 1)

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


# As many values as the largest file could spell out without aliases.
_MOST_VALUES = document.MOST_BYTES // 2
_new_tuple = tuple.__new__  # skips Span's own Python constructor, once for every scalar
_AFTER_COLONS = "put a space after each colon, as in `input: [32, 32, 3]`"
_LONGEST_CALL = 1000
_NULLS = frozenset({"null", "Null", "NULL", "~"})
_SURROGATE_PAIR = re.compile(rb"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
_PLAIN_TAGS = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|null|seq|map|python/tuple)")


def read_yaml(source: Source, key: str = "") -> Document:
    """Read a spec. `key`, which may be dotted, names it inside a larger file."""
    reader = YamlReader(source)
    root = reader.read()
    if root is None or root == "":
        message = "the spec is empty: it needs `input` and `layers`"
        raise refuse("empty-spec", message, Span(source, 1, 1))
    for part in filter(None, key.split(".")):
        root = _value_under(part, root, source)
    if isinstance(root, list):
        root = Fields.at({"layers": root}, span_of(root))
    if not isinstance(root, dict):
        message = f"a spec is a mapping with `input` and `layers`, not the text {excerpt(root)}"
        advice = _AFTER_COLONS if re.search(r"\w:\S", str(root)) else document.HOW_TO_WRITE
        raise refuse("bad-value", message, span_of(root), advice)
    return Document(root, source, key=key, anchor_keys=frozenset(reader.anchor_keys))


def _value_under(key: str, root: Any, source: Source) -> Any:
    keys = list(root) if isinstance(root, dict) else []
    if key not in keys:
        has = f"; it has {listed(f'`{excerpt(each)}`' for each in keys)}" if keys else ""
        raise UsageError(f"{source.name} has no key `{key}`{has}")
    return root[key]


def _as_one_escape(pair: re.Match[bytes]) -> bytes:
    """Join the two escapes that JSON writes for an emoji, as YAML 1.1 refuses them."""
    return b"\\U%08X" % ord(json.loads(b'"%s"' % pair[0]))


def _is_cut_at_comma(start: object, rest: object) -> bool:
    """Return whether YAML cut a value at the comma in (3, 3), as it does inside [ ] and { }."""
    if type(start) is not Text or "(" not in start or type(rest) is not Text:
        return False
    is_plain = start.span is not None and start.span.length <= len(start) < _LONGEST_CALL
    return is_plain and start.count("(") > start.count(")")


def _joined(start: Text, rest: Text) -> Text:
    text = f"{start}, {rest}"
    return Text.at(text, start.span and start.span._replace(length=len(text)))


class _PythonLoader(yaml.SafeLoader):
    """The parser for a PyYAML that was built without libyaml."""

    def scan_to_next_token(self) -> None:
        """Pass over tabs wherever libyaml does: anywhere but in a line's indentation."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()


class YamlReader:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.anchors: dict[str, tuple[Any, int, int, str]] = {}
        self.anchor_keys: set[str] = set()
        self.top_key = ""
        self.values = 0
        self.deepest = 0

    def read(self) -> Any:
        if len(self.source.data) > document.MOST_BYTES:
            raise refuse("limit", "the spec is larger than 5 MB", Span(self.source))
        data = _SURROGATE_PAIR.sub(_as_one_escape, self.source.data)
        documents = []
        try:
            self.next_event = getattr(yaml, "CSafeLoader", _PythonLoader)(data).get_event
            while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
                if isinstance(event, yaml.NodeEvent) and (value := self.value(event, 0)) != "":
                    documents.append(value)
                if len(documents) > 1:
                    message = "the file holds several YAML documents, but a spec is one"
                    advice = "remove the `---` line, or give each network a file of its own"
                    raise refuse("yaml-syntax", message, span_of(documents[1]), advice)
        except yaml.MarkedYAMLError as error:
            raise syntax_error(self.source, error) from None
        except yaml.reader.ReaderError as error:
            raise encoding_error(self.source, error) from None
        return documents[0] if documents else None

    def value(self, event: Any, depth: int) -> Any:
        self.values += 1
        if type(event) is yaml.AliasEvent:
            return self.alias(event, depth)
        if event.anchor:
            return self.anchored(event, depth)
        mark = event.start_mark
        made: Any
        if type(event) is yaml.ScalarEvent:
            text = event.value
            made = Text(text)
            length = len(text) + 2 if event.style else len(text)
            made.span = _new_tuple(Span, (self.source, mark.line + 1, mark.column + 1, length))
            if text in _NULLS and not event.style:
                return None
        else:
            span = _new_tuple(Span, (self.source, mark.line + 1, mark.column + 1, 1))
            self.reach(depth + 1, span)
            read = self.mapping if type(event) is yaml.MappingStartEvent else self.sequence
            made = read(depth + 1, span, event.flow_style)
            made.span = span
        if event.tag and not _PLAIN_TAGS.fullmatch(event.tag):
            message = f"the YAML tag {excerpt(event.tag)} has no meaning here"
            raise refuse("yaml-syntax", message, made.span)
        return made

    def anchored(self, event: Any, depth: int) -> Any:
        """Read a value with an anchor, and note its size and depth, which each alias adds again."""
        name, event.anchor = event.anchor, None
        values_before, deepest_before, self.deepest = self.values, self.deepest, depth
        self.anchors.pop(name, None)
        made = self.value(event, depth)
        self.anchors[name] = made, self.values - values_before, self.deepest - depth, self.top_key
        self.deepest = max(self.deepest, deepest_before)
        return made

    def reach(self, depth: int, span: Span) -> None:
        if depth > self.deepest:
            self.deepest = depth
            if depth > document.MOST_NESTING:
                raise too_deep(span)

    def alias(self, event: Any, depth: int) -> Any:
        mark = event.start_mark
        span = Span(self.source, mark.line + 1, mark.column + 1, len(event.anchor) + 1)
        if event.anchor not in self.anchors:
            so_far = "\n".join(self.source.lines[: span.line])
            if re.search(rf"&{re.escape(event.anchor)}\b", so_far):
                raise refuse("limit", f"the alias *{event.anchor} lies inside its own anchor", span)
            raise refuse("yaml-syntax", f"no anchor &{event.anchor} comes before this alias", span)
        value, size, height, top_key = self.anchors[event.anchor]
        self.anchor_keys.add(top_key)
        self.reach(depth + height, span)
        self.values += size
        if self.values > _MOST_VALUES:
            raise refuse("limit", f"the aliases expand to more than {_MOST_VALUES:,} values", span)
        return value

    def sequence(self, depth: int, span: Span, in_brackets: bool) -> Items:
        items = Items()
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            item = self.value(event, depth)
            if in_brackets and items and _is_cut_at_comma(items[-1], item):
                item = _joined(items.pop(), item)
            items.append(item)
            if len(items) > document.MOST_LAYERS:
                message = f"the list has more than {document.MOST_LAYERS:,} items"
                raise refuse("limit", message, span)
        return items

    def mapping(self, depth: int, span: Span, in_brackets: bool) -> Fields:
        fields = Fields()
        merged: list[Any] = []
        last = ""
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            key = self.value(event, depth)
            if type(key) is not Text:
                where = span_of(key) or span
                raise refuse("yaml-syntax", f"a key must be a word, not {excerpt(key)}", where)
            if key.startswith("\xa0"):
                message = "the line is indented with no-break spaces"
                raise refuse("yaml-syntax", message, key.span, "use plain spaces")
            if depth == 1:
                self.top_key = key
            value = self.value(self.next_event(), depth)
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            elif in_brackets and value == "" and _is_cut_at_comma(fields.get(last), key):
                fields[last] = _joined(fields[last], key)
            else:
                last = RepeatedKey.at(key, key.span) if key in fields else key
                fields[last] = value
            if len(fields) > document.MOST_LAYERS:
                message = f"the mapping has more than {document.MOST_LAYERS:,} keys"
                raise refuse("limit", message, span)
        for other in merged:
            if not isinstance(other, dict):
                raise refuse("yaml-syntax", f"`<<` merges mappings, not {excerpt(other)}", span)
            fields.update({key: value for key, value in other.items() if key not in fields})
        return fields
