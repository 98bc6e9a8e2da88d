"""The values that people type for keys: how each is read, and the type that declares it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from itertools import pairwise
from typing import Annotated, Any, NamedTuple
from unicodedata import normalize

from convcalc.wording import excerpt, listed

LARGEST_ARGUMENT = 2**31 - 1
MOST_AXES = 8

AxisPairs = tuple[tuple[int, int], ...]
"""The cells before and after, for each axis."""


class BeyondLimit(ValueError):
    """A well-formed value that is larger than convcalc takes."""


def squeezed(shape: Iterable[int]) -> list[int]:
    """Return the shape without its axes of size 1."""
    return [size for size in shape if size != 1]


class Numbers(NamedTuple):
    """An array that was typed out, flat and in row-major order."""

    shape: tuple[int, ...]
    flat: tuple[float, ...]

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Return whether it has `shape`, apart from axes of size 1."""
        return squeezed(self.shape) == squeezed(shape)


@lru_cache(maxsize=4096)
def normalized(name: str) -> str:
    """Return a name as it is looked up: in lower case, without `_`, `-` and spaces."""
    return re.sub(r"[-_\s]", "", normalize("NFKC", name).lower())


_COUNT = re.compile(
    r"([-+]?)(\d{1,3}(?:[, \u00a0\u202f]\d{3})+|\d+(?:_\d+)*)(?:\.(\d+))?"
    r"(?:e\+?(\d{1,3})|\s*([kmgt])?(i?b)?)",
    re.IGNORECASE,
)
_LONGEST_NUMBER = 60


def _integer(value: object, *, in_bytes: bool = False) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    text = str(value).strip() if isinstance(value, str | float) else ""
    if text.isdecimal() and len(text) < _LONGEST_NUMBER:
        return int(text)
    found = _COUNT.fullmatch(text.replace("−", "-"))
    if found and len(text) >= _LONGEST_NUMBER:
        raise BeyondLimit(f"is a number of {len(text):,} digits, which is too large")
    if found:
        sign, whole, decimals, exponent, prefix, unit = (part or "" for part in found.groups())
        if unit and not in_bytes:
            # Of a count, only "1.5B" has a reading: billions.
            prefix = "g" if unit == "B" and not prefix else "?"
        if re.fullmatch(r"\d{1,3}\.000", text):
            raise ValueError(f"is {text}, which may mean {whole} or {whole}000: write one of them")
        if prefix != "?":
            base = 1024 if unit.lower() == "ib" else 1000
            scaled = int(re.sub(r"\D", "", whole) + decimals) * 10 ** int(exponent or 0)
            scaled *= base ** " kmgt".index(prefix.lower() or " ")
            result, rest = divmod(scaled, 10 ** len(decimals))
            if not rest or (in_bytes and prefix):
                return int(-result if sign == "-" else result)
    kind = "a size such as 256KiB or 4MB" if in_bytes else "a whole number"
    raise ValueError(f"must be {kind}, not {excerpt(value)}")


def argument(value: object, least: int = 1) -> int:
    """Read a whole number that is a layer's setting, such as its filters or stride."""
    number = _integer(value)
    if abs(number) > LARGEST_ARGUMENT:
        raise BeyondLimit(f"is {excerpt(value)}, but a layer's arguments must be below 2³¹")
    if number < least:
        raise ValueError(f"must be at least {least}, not {number}")
    return number


def signed(value: object) -> int:
    return argument(value, -LARGEST_ARGUMENT)


def total(value: object) -> int:
    """Read a count that may be 0 or very large, such as a number of parameters."""
    if (number := _integer(value)) < 0:
        raise ValueError(f"must be at least 0, not {number}")
    return number


def byte_count(value: object) -> int:
    return total(_integer(value, in_bytes=True))


def real(value: object) -> float:
    text = str(value).replace("−", "-") if isinstance(value, str | int | float) else ""
    top, slash, bottom = text.partition("/")
    try:
        number = float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"must be a number, not {excerpt(value)}")
    return number


def real_or_infinite(value: object) -> float:
    word = str(value).strip().lower().replace(".inf", "inf")
    return float(word) if word in ("inf", "+inf", "-inf") else real(value)


def positive(value: object) -> float:
    if (number := real(value)) <= 0:
        raise ValueError(f"must be above 0, not {excerpt(value)}")
    if number > LARGEST_ARGUMENT:
        raise BeyondLimit(f"is {excerpt(value)}, but a layer's arguments must be below 2³¹")
    return number


def fraction(value: object) -> float:
    if not 0 <= (number := real(value)) <= 1:
        raise ValueError(f"must be between 0 and 1, not {excerpt(value)}")
    return number


_FLAGS = dict.fromkeys(["true", "yes", "on", "1"], True)
_FLAGS |= dict.fromkeys(["false", "no", "off", "0"], False)


def flag(value: object) -> bool:
    if isinstance(value, (str, bool)) and (word := str(value).strip().lower()) in _FLAGS:
        return _FLAGS[word]
    raise ValueError(f"must be true or false, not {excerpt(value)}")


def frame_axes(value: object) -> int:
    """Read how many leading axes count frames. True is one."""
    word = str(value).strip().lower()
    if word not in (*_FLAGS, "2", "3"):
        wanted = "true or false, or 2 or 3 for that many axes"
        raise ValueError(f"must be {wanted}, not {excerpt(value)}")
    return int(_FLAGS.get(word, word))


def text(value: object) -> str:
    if isinstance(value, list | dict) or value is None or not str(value).strip():
        raise ValueError(f"must be text, not {excerpt(value)}")
    return str(value)


def items(value: object) -> list[Any]:
    """Return the parts of a list, `5x5`, `5×5` or `(5, 5)`. Anything else is one part."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, str) or value.isdecimal():
        return [value]
    inner = value.strip()
    if inner[:1] + inner[-1:] in ("()", "[]"):
        inner = inner[1:-1].strip().removesuffix(",")
        if inner_lists := re.findall(r"[(\[][^()\[\]]*[)\]]", inner):
            rest = re.sub(r"[(\[][^()\[\]]*[)\]]|[\s,]", "", inner)
            return [value] if rest else inner_lists
    elif re.search(r"[x×*]\s*-?\d", inner, re.IGNORECASE):
        return re.split("[x×*]", inner, flags=re.IGNORECASE)
    elif re.fullmatch(r"\d{1,3}(,\d{3})+", inner):
        # 1,024 is a count and 3,224,224 a shape, but 32,128 could be either.
        if ",0" in inner:
            return [inner]
        if inner.count(",") == 1:
            readings = f"{inner.replace(',', '')} or {inner.replace(',', 'x')}"
            raise ValueError(f"is {inner}, which may be one number or several: write {readings}")
    return inner.split(",")


def several(value: object, read: Callable[[Any], Any], *, most: int = MOST_AXES) -> tuple[Any, ...]:
    parts = items(value)
    if any(isinstance(part, str) and part.count("(") != part.count(")") for part in parts):
        raise ValueError("has a ( ) that [ ] cuts in two at its comma: write [ ] for both")
    if not 0 < len(parts) <= most:
        raise ValueError(f"must have 1 to {most} numbers, not {len(parts)}")
    for before, part in pairwise(parts):
        if follows_thousands(before, part):
            advice = f"write {before}{part}"
            raise ValueError(f"has {before},{part}, which [ ] cuts in two at its comma: {advice}")
    return tuple(map(read, parts))


def follows_thousands(before: object, part: object) -> bool:
    """Return whether two neighbours in a list look like one number, as in [1,024]."""
    return (
        isinstance(before, str)
        and isinstance(part, str)
        and re.fullmatch(r"[1-9]\d{0,2},0\d\d", f"{before},{part}") is not None
        and getattr(before, "abuts", lambda _: False)(part)
    )


def sizes(value: object) -> tuple[int, ...]:
    return several(value, argument)


def is_open_size(value: object) -> bool:
    """Return whether an axis's size is left open, as by null, None or -1."""
    word = str(value).strip().lower() if isinstance(value, str | int | None) else ""
    return word in ("none", "null", "-1", "?")


def open_sizes(value: object) -> tuple[int | None, ...]:
    return several(value, lambda part: None if is_open_size(part) else argument(part))


def axis(value: object) -> int:
    if (number := signed(value)) == 0:
        raise ValueError("is 0, the batch axis: a sample's axes count from 1, and -1 is the last")
    return number


def axes(value: object) -> tuple[int, ...]:
    return () if value in ([], ()) else several(value, axis)


def pairs(value: object, least: int = 0) -> AxisPairs:
    def pair(part: object) -> tuple[int, int]:
        sides = [argument(side, least) for side in items(part)]
        if len(sides) not in (1, 2):
            raise ValueError(f"takes [before, after] for an axis, not {excerpt(part)}")
        return sides[0], sides[-1]

    return several(value, pair)


_PADDING_WORDS = ("same", "valid", "full", "causal")


def padding(value: object) -> str | AxisPairs:
    if not (isinstance(value, str) and value.strip().isalpha()):
        return pairs(value)
    if normalized(value) not in _PADDING_WORDS:
        raise ValueError(f"must be a number, {listed(_PADDING_WORDS, 'or')}, not {excerpt(value)}")
    return normalized(value)


def numbers(value: object) -> Numbers:
    shape: list[int] = []
    level = [value]
    while isinstance(level[0], list | tuple):
        size = len(level[0])
        if not size or any(not isinstance(row, list | tuple) or len(row) != size for row in level):
            raise ValueError("must be a grid of numbers, with rows of one length")
        if len(level) * size > 2_500_000 or len(shape) > MOST_AXES:
            raise BeyondLimit("holds more numbers than a spec can")
        shape.append(size)
        level = [cell for row in level for cell in row]  # type: ignore[attr-defined]
    return Numbers(tuple(shape), tuple(map(real, level)))


def bias(value: object) -> bool | Numbers:
    if isinstance(value, list | tuple):
        return numbers(value)
    if isinstance(value, str | bool) and str(value).strip().lower() in _FLAGS.keys() - {"0", "1"}:
        return flag(value)
    # 0 and 1 could be a switch or the bias's value, and the counts would differ.
    raise ValueError(f"must be true, false or a list of values such as [1], not {excerpt(value)}")


def channel_range(value: object) -> tuple[int | None, int | None]:
    bounds = items(value)
    if len(bounds) != 2:
        raise ValueError(f"must be [start, stop], not {excerpt(value)}")
    start, stop = (None if bound is None else signed(bound) for bound in bounds)
    return start, stop


def names(value: object) -> tuple[str, ...]:
    return tuple(map(text, value if isinstance(value, list | tuple) else [value]))


class ValueReader(NamedTuple):
    """Annotates a field with its reader, and with the JSON types besides text that it takes."""

    read: Callable[[Any], Any]
    json_types: str = ""


def choice(*names: str, **aliases: str) -> ValueReader:
    """Return a reader that takes one of `names`, or a spelling that `aliases` maps to one."""
    known: Mapping[str, str] = {normalized(name): name for name in names} | aliases

    def read(value: object) -> str:
        if isinstance(value, str) and normalized(value) in known:
            return known[normalized(value)]
        raise ValueError(f"must be {listed(names, 'or')}, not {excerpt(value)}")

    return ValueReader(read)


def _reader_of_several(read: Callable[[Any], Any], json_type: str = "integer") -> ValueReader:
    return ValueReader(partial(several, read=read), f"{json_type} array")


_ONE_TO_THREE = choice("1", "2", "3")

Count = Annotated[int, ValueReader(argument, "integer")]
Total = Annotated[int, ValueReader(total, "integer")]
Bytes = Annotated[int, ValueReader(byte_count, "integer")]
Dims = Annotated[int, ValueReader(lambda value: int(_ONE_TO_THREE.read(str(value))), "integer")]
Real = Annotated[float, ValueReader(real, "number")]
Positive = Annotated[float, ValueReader(positive, "number")]
Fraction = Annotated[float, ValueReader(fraction, "number")]
Flag = Annotated[bool, ValueReader(flag, "boolean")]
Name = Annotated[str, ValueReader(text, "number")]
Names = Annotated[tuple[str, ...], ValueReader(names, "integer array")]
Sizes = Annotated[tuple[int, ...], ValueReader(sizes, "integer array")]
Totals = Annotated[tuple[int, ...], _reader_of_several(total)]
SizesOrZero = Annotated[tuple[int, ...], _reader_of_several(partial(argument, least=0))]
OpenSizes = Annotated[tuple[int | None, ...], ValueReader(open_sizes, "integer array")]
Factors = Annotated[tuple[float, ...], _reader_of_several(positive, "number")]
Reals = Annotated[tuple[float, ...], ValueReader(lambda value: numbers(value).flat, "number array")]
Axis = Annotated[int, ValueReader(axis, "integer")]
Axes = Annotated[tuple[int, ...], ValueReader(axes, "integer array")]
Pairs = Annotated[AxisPairs, ValueReader(pairs, "integer array")]
SignedPairs = Annotated[
    AxisPairs, ValueReader(partial(pairs, least=-LARGEST_ARGUMENT), "integer array")
]
WindowPadding = Annotated[str | AxisPairs, ValueReader(padding, "integer array")]
Range = Annotated[tuple[int | None, int | None], ValueReader(channel_range, "array")]
Array = Annotated[Numbers, ValueReader(numbers, "number array")]
Bias = Annotated[bool | Numbers, ValueReader(bias, "boolean array")]
PadMode = Annotated[
    str, choice("zeros", "reflect", "replicate", "circular", constant="zeros", edge="replicate")
]
Shifts = Annotated[tuple[int, ...], _reader_of_several(signed)]
FrameAxes = Annotated[int, ValueReader(frame_axes, "boolean integer")]

DTYPE_BITS = {
    **{f"float{bits}": bits for bits in (64, 32, 16, 8, 4)},
    "bfloat16": 16,
    **{f"{kind}{bits}": bits for kind in ("int", "uint") for bits in (64, 32, 16, 8, 4, 2)},
    **{f"complex{bits}": bits for bits in (128, 64)},
    "bool": 8,
}
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp8": "float8"}
Dtype = Annotated[str, choice(*DTYPE_BITS, **_SHORT_DTYPES, half="float16", double="float64")]


def stored_bytes(count: int, dtype: str) -> int:
    """Return the bytes of `count` values. Those narrower than a byte are packed."""
    return -(-count * DTYPE_BITS[dtype] // 8)
