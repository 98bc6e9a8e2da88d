"""How numbers, shapes and lists are written in every message."""

import re
from collections.abc import Iterable, Sequence

# Controls, line separators, direction overrides and lone surrogates.
_UNPRINTABLE = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """Return `text` on one line, with whatever a terminal would obey written as an escape."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE, lambda found: ascii(found[0])[1:-1], text)


def format_shape(sizes: Iterable[object]) -> str:
    """Return sizes written as 6×6×16."""
    return "×".join(map(str, sizes))


def with_article(sizes: object) -> str:
    """Return sizes after their article, as in "a 5×5" or "an 8×8"."""
    return f"{'an' if re.match('8|1[18](?![0-9])', str(sizes)) else 'a'} {sizes}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Iterable[object], last: str = "and", most: int = 12) -> str:
    """Return items written as "a, b and c"."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return f" {last} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def in_full(count: int) -> str:
    return f"{count:,}"


def abbreviated(count: int) -> str:
    """Return the count to three figures, as in 25.6M. One too large for that is left whole."""
    if not 1000 <= count < 10**15 - 5 * 10**11:
        return in_full(count)
    unit = 10 ** (len(str(count)) - 3)
    digits = str((count + unit // 2) // unit * unit)
    thousands, point = divmod(len(digits) - 1, 3)
    return f"{digits[: point + 1]}.{digits[point + 1 : 3]}".rstrip(".") + " KMGT"[thousands]


def byte_size(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 6)
    if power == 0:
        return f"{count} B"
    whole, tenth = divmod((count * 10 + 1024**power // 2) // 1024**power, 10)
    return f"{whole:,}.{tenth} {'KMGTPE'[power - 1]}iB"


def percent(part: int, whole: int) -> str:
    """Return a rounded share, which is 0% or 100% only if it is exactly that."""
    rounded = (200 * part + whole) // (2 * whole)
    if rounded == 0 and part:
        return "<1%"
    return ">99%" if rounded == 100 and part != whole else f"{rounded}%"


def excerpt(value: object, most: int = 40) -> str:
    """Return a value as a message quotes it, which is short however large the value is."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        items = [
            "[…]" if isinstance(item, list | tuple) else excerpt(item) for item in value[:most]
        ]
        text = f"[{', '.join(items)}]"
    else:
        text = "null" if value is None else str(value) or '""'
    return text if len(text) <= most else text[: most - 1] + "…"


def nearest(word: str, choices: Sequence[str]) -> str | None:
    from difflib import get_close_matches

    matches = get_close_matches(word[:80], choices[-2000:], n=1, cutoff=0.7)
    return matches[0] if matches else None
