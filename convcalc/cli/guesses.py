"""Command lines as people guess them, answered with the line to type."""

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from convcalc.diagnostics import UsageError
from convcalc.wording import nearest

_COMMANDS = {
    "table": "analyze analyse calc calculate compute count describe info inspect params "
    "parameters print shape shapes show size stats summarize summarise",
    "table --columns flops": "flops",
    "table --columns macs": "macs profile",
    "table --columns memory": "memory",
    "table --columns receptive_field": "rf receptive-field",
    "explain": "steps why work",
    "check": "lint test validate verify",
    "solve": "find search",
    "draw": "graph plot render visualize visualise viz",
    "convert": "export generate",
    "run": "forward",
    "mark": "grade",
    "specs": "examples init list ls models new",
}
# `{}` stands for the option's value; without it, the option takes none.
_OPTIONS = {
    "--input {}": "i in shape size input-size input-shape input-dim input-dims image-size img-size",
    "--batch {}": "b batch-size bs",
    "--set budget.params={}": "max-params max-parameters budget",
    "--set budget.macs={}": "max-macs",
    "--set budget.weight_bytes={}": "max-size max-bytes max-weights",
    "--set convention={}": "convention framework",
    "--set layout={}": "layout data-format",
    "--set dtype={}": "dtype precision",
    "--set padding={}": "padding",
    "--set convention=keras": "keras tensorflow tf",
    "--set convention=pytorch": "pytorch torch",
    "--set layout=channels_first": "channels-first chw nchw",
    "--set layout=channels_last": "channels-last hwc nhwc",
    "--columns flops": "flops",
    "--columns macs": "macs mult-adds",
    "--columns memory": "memory mem",
    "--columns receptive_field": "rf receptive-field",
    "--columns all": "all v verbose",
    "--format csv": "csv",
    "--format markdown": "markdown md",
    "--format latex": "latex tex",
    "--format {}": "to output-format",
    "> {}": "o out output save",
    "{}": "c config file model spec",
    "": "params parameters shapes summary table",
}
_IN_WORDS = "32x32x3 conv 6 f=5 s=1 p=0 pool 2"
_NUMBER = re.compile(r"[(\[]?\d+[,)\]]*|[x×]")


def _meaning(word: str, meanings: Mapping[str, str]) -> str | None:
    word = word.lower().replace("_", "-")
    return next((meant for meant, words in meanings.items() if word in words.split()), None)


def _try(problem: str, *args: str) -> UsageError:
    line = " ".join(arg if arg == ">" else shlex.quote(arg) for arg in args)
    return UsageError(f"{problem}; try: convcalc {line}")


def check_command(args: Sequence[str], commands: Sequence[str]) -> None:
    """`args` start with no command, so they are a SOURCE unless the first word is meant as one."""
    word, *rest = args
    if not re.fullmatch(r"[A-Za-z][A-Za-z-]+", word) or os.path.isfile(word):
        return
    from convcalc.spec.bundled import find_bundled
    from convcalc.spec.words import looks_like_words

    if find_bundled(word) or looks_like_words(" ".join(args)):
        return
    has_source = bool(rest) and rest[0][:1] != "-"
    meant = _meaning(word, _COMMANDS) or nearest(word.lower(), commands) or "table" * has_source
    if meant and not (os.path.isdir(word) and not has_source):
        command, *options = meant.split()
        source = [] if command == "specs" else rest or ["SOURCE"]
        raise _try(f"there is no command `{word}`", command, *source, *options)


def check_options(command: str, args: Sequence[str], takes_value: Mapping[str, bool]) -> None:
    """`takes_value` has each option of the command."""
    options: list[tuple[str, int, int]] = []
    words: list[int] = []
    at = 0
    while at < len(args) and args[at] != "--":
        name, equals, _ = args[at].partition("=")
        if not re.match(r"--?[A-Za-z]", name):
            words.append(at)
            end = at + 1
        elif name in takes_value or (name[1] != "-" and takes_value.get(name[:2])):
            end = at + 1 + (takes_value.get(name, False) and not equals)
            options.append((name, at, end))
        else:
            raise _unknown_option(command, args, at, takes_value)
        at = end
    _check_shapes(command, args, [place for name, *place in options if name == "--input"])
    if "--input" in takes_value and command not in ("check", "compare", "diff", "mark"):
        _check_one_source(command, args, words)


def _unknown_option(
    command: str, args: Sequence[str], at: int, known: Collection[str]
) -> UsageError:
    name, equals, value = args[at].partition("=")
    problem, before, after = f"`{command}` has no option {name}", args[:at], args[at + 1 :]
    meant = _meaning(name.lstrip("-"), _OPTIONS)
    if name == "--explain":
        return _try(problem, "explain", *before, *after)
    if re.fullmatch("--?(conv|kernel|filter|stride|pool).*|-[kfsp]", name):
        return _try(f"{problem}, as layers are written in words", command, *_IN_WORDS.split())
    if meant is None or (meant.startswith("--") and meant.split()[0] not in known):
        if close := nearest(name, list(known)):
            return _try(problem, command, *before, close + equals + value, *after)
        return UsageError(f"{problem}; `convcalc {command} --help` lists its options")
    if "{}" in meant and not equals:
        count = _numbers_at(after) if "--input" in meant else 0
        value = _as_shape(after[:count]) if count > 1 else after[0] if after else "VALUE"
        after = after[max(count, 1) :]
    if meant == "> {}" and value.lower().endswith((".png", ".svg", ".pdf")):
        return _try(problem, "draw", *before, *after, "-o", value)
    options = [word.replace("{}", value) for word in meant.split()]
    if meant == "> {}":
        format = {".csv": "csv", ".json": "json", ".md": "markdown", ".tex": "latex"}
        ending = os.path.splitext(value)[1]
        options[:0] = ["--format", format[ending]] if ending in format else []
        return _try(problem, command, *before, *after, *options)
    return _try(problem, command, *before, *options, *after)


def _numbers_at(args: Sequence[str]) -> int:
    return next((at for at, arg in enumerate(args) if not _NUMBER.fullmatch(arg)), len(args))


def _as_shape(words: Sequence[str]) -> str:
    return "x".join(re.findall(r"\d+", " ".join(words)))


def _check_shapes(command: str, args: Sequence[str], places: Sequence[Sequence[int]]) -> None:
    for start, end in places:
        value = args[end - 1].removeprefix("--input=") if end <= len(args) else ""
        if _NUMBER.fullmatch(value) and (count := _numbers_at(args[end:])):
            shape = _as_shape([value, *args[end : end + count]])
            line = [*args[:start], "--input", shape, *args[end + count :]]
            raise _try("a shape is one word", command, *line)
    if len(places) > 1:
        raise UsageError(
            "--input is given twice: keep one, or for a model with several inputs list them, "
            "as in --input '[3x32x32, 10]'"
        )


def _check_one_source(command: str, args: Sequence[str], words: Sequence[int]) -> None:
    """Words after a file or a bundled spec would be taken for more of its name."""
    if len(words) < 2 or os.path.exists(" ".join(args[at] for at in words)):
        return
    from convcalc.importers.formats import format_named, runs_code
    from convcalc.spec.bundled import find_bundled

    def is_source(word: str) -> bool:
        return os.path.isfile(word) or bool(find_bundled(word) or format_named(word))

    first, at = args[words[0]], words[1]
    stray, before, after = args[at], args[:at], args[at + 1 :]
    problem = f"`{stray}` cannot follow {first}"
    if not re.search(r"[A-Za-z]{2}", first) or not is_source(first):
        return
    if is_source(stray):
        raise _try(f"`{command}` takes one network", "compare", *(args[each] for each in words))
    if re.fullmatch(r"[(\[]?\d[\dx×, ]*[)\]]?", stray):
        count = _numbers_at(after)
        raise _try(
            problem, command, *before, "--input", _as_shape([stray, *after[:count]]), *after[count:]
        )
    if re.fullmatch(r"[\w.]+=.+", stray):
        key, _, value = stray.partition("=")
        option = "--arg" if runs_code(first) and "." not in key else "--set"
        given = ["--input", value] if key == "input" else [option, stray]
        raise _try(problem, command, *before, *given, *after)
    if runs_code(first) and stray.isidentifier() and ":" not in first:
        raise _try(
            problem,
            command,
            *(f"{first}:{stray}" if arg == first else arg for arg in before),
            *after,
        )
    if stray in ("json", "csv", "markdown", "latex"):
        raise _try(problem, command, *before, "--format", stray, *after)
    if stray in ("explain", "solve", "run", "check", "draw", "convert", "table"):
        raise _try("the command comes first", stray, *before, *after)
    raise _try(problem, command, *before, *["--layer", stray] * (command == "explain"), *after)
