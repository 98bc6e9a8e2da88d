"""Users' text as identifiers, strings and docstrings, in which it can do no harm."""

import builtins
import keyword
import re
import textwrap
import unicodedata
from collections import Counter
from collections.abc import Container

KEYWORDS = frozenset(keyword.kwlist)
# `l`, `O` and `I` are names that linters refuse.
TAKEN_BY_PYTHON = KEYWORDS | {*dir(builtins), "exit", "quit", "help", "self", "l", "O", "I"}
# Short enough that no statement needs parentheses of its own to fit a line.
LONGEST_ATTRIBUTE = 44
LONGEST_VARIABLE = 24


def identifier(text: str, fallback: str = "layer") -> str:
    # Python reads identifiers in this normal form, so names that differ only outside it collide.
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text))
    name = "_".join(word for word in words if f"_{word}".isidentifier())
    return name if name.isidentifier() else f"{fallback}_{name}".rstrip("_")


def class_name(text: str) -> str:
    """resnet_block and ResNet-50 become ResnetBlock and ResNet50."""
    name = "".join(word[0].upper() + word[1:] for word in identifier(text, "net").split("_"))
    return identifier(name, "Net")


class Names:
    """The names of one scope, each given out once."""

    def __init__(self, *reserved: Container[str], longest: int = LONGEST_VARIABLE) -> None:
        self.reserved = reserved
        self.longest = longest
        self.given: set[str] = set()
        self.tries: Counter[str] = Counter()

    def __contains__(self, name: object) -> bool:
        return name in self.given or any(name in names for names in self.reserved)

    def claim(self, wanted: str) -> str:
        name = stem = identifier(wanted)[: self.longest]
        if any(name in names for names in self.reserved):
            name = stem = f"{stem}_"
        while name in self:
            self.tries[stem] += 1
            joint = "" if stem.isalpha() and stem[0].isupper() else "_"
            number = f"{joint}{self.tries[stem] + 1}"
            name = stem[: self.longest - len(number)] + number
        self.given.add(name)
        return name


def _escaped(text: str, quote: str) -> str:
    text = text.replace("\\", "\\\\").replace(quote, f"\\{quote}")
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


def quoted(text: str) -> str:
    quote = "'" if text.count('"') > text.count("'") else '"'
    return f"{quote}{_escaped(text, quote)}{quote}"


def docstring(title: str, *paragraphs: str) -> str:
    """The second line stays empty: a comment there could set the file's encoding."""
    title, *rest = (_escaped(" ".join(text.split()), '"') for text in (title, *paragraphs))
    wrapped = [
        textwrap.fill(text, 80, break_long_words=False, break_on_hyphens=False)
        for text in rest
        if text
    ]
    return '"""' + "\n\n".join([title, *wrapped]) + '\n"""'
