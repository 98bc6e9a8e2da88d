"""Networks as people first type them, rewritten as words. A rewrite is only ever offered."""

import re

from convcalc.core.layers.catalog import spelling_of

_SIZE = r"(?:[A-Za-wyz](?:_[a-zA-Z\d]+?|\d*)|\d+)"
_SHAPE = re.compile(rf"[(\[]?{_SIZE}(?: ?[x×,] ?{_SIZE})+[)\]]?(?= |$)")
_LETTER = r"[a-z](?:_\w+)?"
# A letter may be the value of a key that takes numbers, or follow a type as its main number.
_LETTERS = re.compile(
    rf"(?:\b(?:[nfkspdg]|filters|units|kernel|stride|padding)=|\b(?:conv\w*|\w*pool|fc|dense) )"
    rf"\d*(?P<letter>{_LETTER})(?=$| [^\d=])"
)
_EXAMPLE = re.compile(
    r"(?:(?P<maker>[\w.]+)\(|\w*(?:shape|size) ?=)(?:\w+=)?(?P<sizes>[\d\s,()\[\]-]+)"
)

_ENGLISH = re.compile(r"(?i)(?<!\S)(?:what|how|why|the|is|of|with|does|an|after)(?!\S)")
_FILTERS = r"(?:conv\w* )?(?:filters?|kernels?)"
_IS = r"(?: size)?(?: of| is| ?[=:])? ?"
_SIDES = r"\d+(?:x\d+)+"
# The phrases are taken out of a question in this order.
_PHRASES = (
    rf"\b(?P<filters>\d+) (?P<f>{_SIDES}) {_FILTERS}",
    rf"\b(?P<filters>\d+) {_FILTERS}(?:,? (?:that are )?(?:each )?(?:of )?(?:size )?(?P<f>{_SIDES}))?",
    rf"(?P<f>{_SIDES}) (?:{_FILTERS}|conv\w*|(?:max|average)[ -]?pool\w*)",
    rf"(?:filter|kernel|window)(?: of)?{_IS}(?P<f>{_SIDES}|\d+)",
    rf"strides?{_IS}(?P<s>\d+)",
    rf"pad(?:ding)?{_IS}(?P<p>\d+|same|valid)",
    r"(?P<p>same|valid|no|without) (?:pad\w*|conv\w*)",
    rf"(?P<input>{_SIDES})(?:(?: input| image)?(?: with| and|,)? (?P<channels>\d+) channels?)?",
)
_GIVES_OUTPUT = re.compile(
    r"(?:gives?|gets?|produces?|output(?: \w+)? is)(?: an?)? \d|\dx\d+ output"
)
# A question that still holds one of these says more than the phrases cover.
_MORE = re.compile(
    r"\d|pad|strid|dilat|atrous|transpos|group|bias|connected|layers|then|follow|twice|rgb|colou?r"
    r"|\b(?:two|three|four|five|six|seven|eight|nine|ten|\w+teen|\w+ty|hundred)\b"
)


def shape_in(code: str) -> str | None:
    """Return 3x32x32 for `torch.randn(1, 3, 32, 32)`, and 28x28x1 for `Input(shape=(28, 28, 1))`."""
    found = _EXAMPLE.fullmatch(code.replace("None", "-1"))
    if not (found and (sizes := re.findall(r"-?\d+", found["sizes"]))):
        return None
    is_tensor = re.match(r"(torch|np|numpy|tf|jnp)\.(?!keras|nn)", found["maker"] or "")
    if found["maker"] and not (is_tensor or found["maker"].endswith("Input")):
        return None
    has_batch = sizes[0] == "-1" or (is_tensor and (len(sizes) > 3 or sizes[:-1] == ["1"]))
    return "x".join(sizes[bool(has_batch) :])


def in_capitals(words: str) -> str:
    """Write `nxnx3 conv k f=3` as `NxNx3 conv K f=3`, unless that would make two letters one."""
    places = [found.start("letter") for found in _LETTERS.finditer(words)]
    shape = _SHAPE.match(words)
    if shape and not spelling_of(shape[0]):
        starts = re.finditer(r"(?<![^x×,(\[ ])[a-wyz]", shape[0])
        places += [found.start() for found in starts]
    if any(re.search(rf"(?<![A-Z_]){words[at].upper()}(?![A-Za-wyz=])", words) for at in places):
        return words
    raised = "".join(each.upper() if at in places else each for at, each in enumerate(words))
    end = shape.end() if shape and places else 0
    return raised[:end].replace(" ", "") + raised[end:]


def _with_repeats(words: str) -> str:
    """Return `words` with a group such as `[conv3-64] x2` written out."""
    group = r"(?<= )[(\[]([a-z]\w*[ -][^()\[\]]+)[)\]] ?[x×*] ?([2-9])(?= |$)"
    return re.sub(group, lambda found: " ".join([found[1]] * int(found[2])), words)


def _with_equal_signs(words: str) -> str:
    """Write `(pad 2)` and `stride 1 pad 2` as keys. A bare `pad 2` stays, as it may be a layer."""
    setting = r"(?:stride|pad|padding) \d+"
    run = rf"(?<= )(?:\({setting}(?:,? {setting})*\)|stride \d+(?:,? {setting})*)(?=$|[ ,;])"

    def as_keys(found: re.Match[str]) -> str:
        return " ".join(f"{key}={n}" for key, n in re.findall(r"([sp])\w+ (\d+)", found[0]))

    return re.sub(run, as_keys, words)


def _with_shape_first(text: str) -> str:
    """Write out a convolution that is in CS231n's letters: `W=32, D=3, K=10, F=5`."""
    pairs = [re.fullmatch(r"(\w+)=(\d+)", word) for word in text.lower().replace(",", " ").split()]
    given = {found[1]: found[2] for found in pairs if found}
    if len(given) < len(pairs) or "f" not in given:
        return text

    def take(*names: str) -> str | None:
        return next((given.pop(name) for name in names if name in given), None)

    width, height, filters = take("w", "n"), take("h"), take("k", "filters")
    depth = take("c", "channels", "depth", *(["d", "n_c"] if filters else []))
    if not (width and (filters or depth)) or given.keys() - {*"fsp"}:
        return text
    shape = f"{height or width}x{width}x{depth or 1}"
    return " ".join(filter(None, [shape, "conv", filters, *map("=".join, given.items())]))


REWRITES = {
    "a layer with channels follows its input's shape": _with_shape_first,
    "a setting is written with `=`": _with_equal_signs,
    "layers are repeated by `repeat`, or by typing them again": _with_repeats,
}


def is_prose(words: str) -> bool:
    is_code_or_file = re.search(r"""\n|\w\(|=["'\[]|\.[a-z]\w+$""", words)
    return len(words.split()) > 3 and bool(_ENGLISH.search(words)) and not is_code_or_file


def question_in_words(question: str) -> list[str] | None:
    """Return the words for one convolution or pool, if they use every number in the question."""
    text = question = re.sub(r"(?<=\d) ?(?:[x×*]|by) ?(?=\d)", "x", question.lower())
    said: dict[str, str] = {}
    for phrase in _PHRASES:
        if found := re.search(phrase, text):
            values = {key: value for key, value in found.groupdict().items() if value}
            if not values.keys() & said.keys():
                said |= values
                text = text.replace(found[0], " ", 1)
    spellings = filter(None, map(spelling_of, re.findall("[a-z]+", question)))
    kinds = {each.type for each in spellings} - {"input", "parameter", "average", "pad"}
    pools = re.findall(r"(max|average)[ -]?pool", question)
    allowed = {"pool", "maxpool"} if pools and "filters" not in said else {"conv"}
    if _MORE.search(text) or kinds - allowed or not {"input", "f"} <= said.keys():
        return None
    shape = "x".join(filter(None, [said.pop("input"), said.pop("channels", None)]))
    if shape.count("x") > 2 or _GIVES_OUTPUT.search(question):
        return None
    kind = {"max": "maxpool", "average": "avgpool"}[pools[0]] if pools else "conv"
    if said.get("p") in ("no", "without"):
        said["p"] = "0"
    keys = [f"{key}={said[key]}" for key in "fsp" if key in said]
    return [shape, kind, *filter(None, [said.get("filters")]), *keys]
