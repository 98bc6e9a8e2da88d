"""Command lines as people guess them, answered with the line to type."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import typer

from convcalc.cli.options import read_overrides
from convcalc.core.engine.analysis import compute
from convcalc.core.spec.document import HOW_TO_WRITE
from convcalc.core.spec.notations import looks_like_words
from convcalc.diagnostics import SpecError, UsageError
from convcalc.importers.formats import format_named, runs_code
from convcalc.sources import find_bundled, read_source
from convcalc.wording import listed, nearest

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
    "--input {}": "i in n shape size input-size input-shape input-dim input-dims image-size img-size",
    "--batch {}": "b batch-size bs",
    "--arg {}": "args kwargs model-args",
    "--arg num_classes={}": "num-classes",
    "--set budget.params={}": "max-params max-parameters budget",
    "--set budget.macs={}": "max-macs",
    "--set budget.weight_bytes={}": "max-size max-bytes max-weights",
    "--set expect.params={}": "expect-params expected-params assert-params",
    "--set expect.shape={}": "expect-output expect-shape expected-output expected-shape",
    "--set expect.FIGURE={}": "answer answers check expect expected verify",
    "--set convention={}": "convention framework",
    "--set layout={}": "layout data-format",
    "--set dtype={}": "dtype precision",
    "--set padding={}": "padding pad p",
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
    "{}": "c m config file model spec layers",
    "": "params parameters shapes summary table q quiet r recursive",
}
_KEYS_OF_A_CONV = {
    "f": "k kernel kernel-size filter-size",
    "s": "s stride strides",
    "d": "dilation",
    "filters": "filters num-filters out-channels",
}
_FORMATS = {".csv": "csv", ".json": "json", ".md": "markdown", ".tex": "latex"}
_NUMBER = re.compile(r"[(\[]?\d+[,)\]]*|[x×]")
_NO_OPTION = "there is no option "
_NOT_CODE = "a shape is its sizes alone"
_CAPITALS = "a size that is a letter is a capital"
_MOST_CORRECTIONS = 20
# This is Click's UsageError, whose module depends on the version of Typer.
_PARSER_ERROR: Any = typer.BadParameter.__base__

Options = Mapping[str, bool]
"""A command's options, and whether each takes a value."""


class Correction(NamedTuple):
    problem: str
    line: Sequence[str]
    """The command and its arguments, with that one problem mended."""


class _Option(NamedTuple):
    name: str
    value: str
    before: Sequence[str]
    after: Sequence[str]


def check_line(line: Sequence[str], commands: Sequence[str], parser: Callable[[str], Any]) -> None:
    """Raise UsageError if the line holds guesses, with the corrected line if that would run.

    `parser` returns the Click command of a name.
    """
    problems = []
    for _ in range(_MOST_CORRECTIONS):
        if line[0] in commands:
            found = next(_corrections(line, _options_of(parser(line[0]))), None)
        elif not (found := _correct_command(line, commands)):
            line = ["table", *line]
            continue
        if found:
            problems.append(found.problem)
            line = found.line
        elif problems and (formula := _as_formula(line)):
            line = formula
        else:
            break
    if problems:
        advice = f"try: convcalc {' '.join(map(_quoted, line))}"
        if obstacle := _obstacle(line, parser(line[0])):
            advice = f"also, {obstacle}"
        raise UsageError(f"{_in_one_sentence(problems)}; {advice}")


def _options_of(command: Any) -> Options:
    return {"--help": False, "-h": False} | {
        name: not getattr(option, "is_flag", False)
        for option in command.params
        for name in (*option.opts, *option.secondary_opts)
        if name.startswith("-")
    }


def _as_formula(line: Sequence[str]) -> list[str] | None:
    """Return `explain n=7 f=3` for a convolution whose input is one number."""
    text = " ".join(line[1:]).replace("--set padding=", "p=")
    if not ("conv" in line and (size := re.search(r"--input[ =](\d+)(?= |$)", text))):
        return None
    rest = [word for word in text.replace(size[0], "").split() if word != "conv"]
    return ["explain", f"n={size[1]}", *rest]


def _obstacle(line: Sequence[str], command: Any) -> str | None:
    """Return why a corrected line would fail too. No code is run, and no pipe is read, to find out.

    A mistake in the user's own file is no obstacle, as the line will then report it.
    """
    from convcalc.homework.letters.substitution import Letters

    before_redirection = takewhile(lambda arg: arg != ">", line[1:])
    args = [arg for arg in before_redirection if arg not in ("--help", "-h")]
    try:
        given = command.make_context(line[0], args).params
        overrides = read_overrides(given.get("input"), given.get("settings"))
        sources = given.get("source") or given.get("paths") or ()
        if sources and ("source" in given or looks_like_words(" ".join(sources))):
            sources = [" ".join(sources)]
        for source in sources:
            if source == "-" or os.path.isdir(source) or runs_code(source):
                continue
            network = read_source(source, overrides, bundled=line[0] != "check")
            if given.get("layer"):
                network.find(given["layer"])
            if not (line[0] == "solve" or Letters(network).keys):
                raise SpecError(*compute(network).errors)
    except SpecError as error:
        in_file = [each for each in error.diagnostics if each.span and each.span.source.is_file]
        return next((each.message for each in error.diagnostics if each not in in_file), None)
    except UsageError as error:
        return str(error)
    except _PARSER_ERROR as error:
        return f"`convcalc {line[0]} --help` says what it needs: {error.format_message()}"
    return None


def _in_one_sentence(problems: Sequence[str]) -> str:
    options = [each.removeprefix(_NO_OPTION) for each in problems if each.startswith(_NO_OPTION)]
    others = [each for each in problems if not each.startswith(_NO_OPTION)]
    unknown = [_NO_OPTION + listed(options, "or")] if options else []
    return "; ".join(dict.fromkeys(unknown + others))


def _quoted(arg: str) -> str:
    if "'" in arg and not re.search(r'["$`\\!]', arg):
        return f'"{arg}"'
    return arg if arg == ">" else shlex.quote(arg)


def _meaning(word: str, meanings: Mapping[str, str]) -> str | None:
    word = word.lower().replace("_", "-").lstrip("-")
    return next((meant for meant, words in meanings.items() if word in words.split()), None)


def _correct_command(line: Sequence[str], commands: Sequence[str]) -> Correction | None:
    """Correct a first word that is meant as a command. Any other is the start of a SOURCE."""
    word, *rest = line
    if not re.fullmatch(r"[A-Za-z][A-Za-z-]+", word) or os.path.isfile(word) or find_bundled(word):
        return None
    from convcalc.cli.rewrites import in_capitals, is_prose

    if looks_like_words(in_capitals(text := " ".join(line))) or is_prose(text):
        return None
    has_source = bool(rest) and rest[0][:1] != "-"
    meant = _meaning(word, _COMMANDS) or nearest(word.lower(), commands)
    if has_source and not meant:
        meant = "table"
    if not meant or (os.path.isdir(word) and not has_source):
        return None
    command, *options = meant.split()
    source = [] if command == "specs" else rest
    return Correction(f"there is no command `{word}`", [command, *source, *options])


def _corrections(line: Sequence[str], known: Options) -> Iterator[Correction]:
    """Yield corrections of the line. Only the first is of use, as it changes the line."""
    options: list[_Option] = []
    words: list[int] = []
    at = 1
    while at < len(line) and line[at] not in ("--", ">"):
        name, equals, value = line[at].partition("=")
        end = at + 1
        if not re.match(r"--?[A-Za-z]", name):
            words.append(at)
        elif name in known or (name[1] != "-" and known.get(name[:2])):
            if known.get(name) and not equals:
                value, end = "".join(line[end : end + 1]), end + 1
            options.append(_Option(name, value, line[:at], line[end:]))
        else:
            yield _correct_option(_Option(name, value, line[:at], line[end:]), known)
        at = end
    yield from _correct_values(options)
    for at in words:
        if (source := _as_model(line[at])) and not os.path.exists(line[at]):
            problem = "a model is named with a colon, and takes its arguments from --arg"
            yield Correction(problem, [*line[:at], *source, *line[at + 1 :]])
    if "--input" not in known or {"--", "--help", "-h"} & {*line}:
        return
    if options and not words and not sys.stdin.isatty():
        yield Correction("no network is named, and `-` reads a pipe", [line[0], "-", *line[1:]])
    if words and not any(os.path.exists(line[at]) for at in words):
        yield from _correct_words(line, words)
    if len(words) > 1 and line[0] not in ("check", "compare", "diff", "mark"):
        yield from _correct_stray_word(line, words)


def _correct_words(line: Sequence[str], words: Sequence[int]) -> Iterator[Correction]:
    text = " ".join(line[at] for at in words)
    if " " not in text or os.path.exists(text):
        return
    from convcalc.cli import rewrites

    command, first, *rest = line[0], *(line[at] for at in words)
    options = [arg for at, arg in enumerate(line) if at and at not in words]
    if rewrites.is_prose(text):
        problem = "convcalc does not read sentences"
        if not (meant := rewrites.question_in_words(text)):
            column = " --columns receptive_field" if "receptive" in text.lower() else ""
            raise UsageError(f"{problem}; {HOW_TO_WRITE}{column}")
        problem += ", and can only guess at this one"
        yield Correction(problem, ["explain", *meant, *options])
    if command in ("compare", "diff", "mark") or "\n" in text:
        return
    if rest and (shape := rewrites.shape_in(first)) and first.startswith(("torch.", "np.")):
        yield Correction(_NOT_CODE, [command, shape, *rest, *options])
    if rest and re.match(r"\d+x\d", first) and re.match(r"\[[\w.]+\(", rest[0]):
        problem = "a list of calls takes its shape from --input"
        yield Correction(problem, [command, *rest, "--input", first, *options])
    for problem, rewrite in rewrites.REWRITES.items():
        if (words_meant := rewrite(text)) != text:
            yield Correction(problem, [command, *words_meant.split(), *options])
    if command in ("table", "explain") and (capitals := rewrites.in_capitals(text)) != text:
        yield Correction(_CAPITALS, [command, *capitals.split(), *options])


def _as_model(word: str) -> list[str]:
    """Rewrite a call, such as `timm.create_model('resnet18')` or `net.py:Net(width=8)`."""
    if found := re.fullmatch(r"(\S+\.(?:py|ipynb):\w+)\((.*)\)", word):
        return [found[1], *_as_args(found[2])]
    call = re.sub(r"""^timm\.create_model\(\s*["']([\w.]+)["'],?""", r"timm.\1(", word)
    library = r"torchvision|timm|keras\.applications"
    found = re.fullmatch(rf"(?:tf\.)?({library})[./](?:models\.)?([\w.]+)(?:\((.*)\))?", call)
    if not found or found[2].endswith(("py", "yaml")):
        return []
    # Trained weights change no figure.
    untrained = ["--arg", "weights=None"] if found[1].startswith("keras") else []
    return [f"{found[1]}:{found[2]}", *_as_args(found[3], "pretrained=", "weights="), *untrained]


def _as_args(arguments: str | None, *left_out: str) -> list[str]:
    pairs = [pair.replace(" ", "") for pair in re.split(r",(?=\s*\w+\s*=)", arguments or "")]
    kept = [pair for pair in pairs if pair and not pair.startswith(left_out)]
    return [word for pair in kept for word in ("--arg", pair)]


def _correct_option(option: _Option, known: Options) -> Correction:
    name, value, (command, *before), after = option
    problem = _NO_OPTION + name
    if name == "--strict" and command == "table":
        return Correction(problem, ["check", *before, *after, name])
    if name == "--explain":
        return Correction(problem, ["explain", *before, *after])
    meant = _meaning(name, _OPTIONS)
    if key := _meaning(name, _KEYS_OF_A_CONV):
        meant = key + "={}" if "conv" in before else "conv " + key + "={}"
    elif layer := re.fullmatch("--(conv|(max|avg)?pool|fc|dense)", name):
        meant = layer[1] + " {}"
    if meant is None or (meant.startswith("--") and meant.split()[0] not in known):
        if close := nearest(name, list(known)):
            return Correction(problem, [command, *before, *filter(None, [close, value]), *after])
        advice = f"`convcalc {command} --help` lists its options"
        raise UsageError(f"`{command}` has no option {name}; {advice}")
    if "{}" in meant and not value:
        value, *after = after or [""]
    meant = meant.replace("FIGURE", "shape" if "x" in value else "params")
    words = [word.replace("{}", value) for word in meant.split()]
    if meant != "> {}":
        return Correction(problem, [command, *before, *words, *after])
    ending = os.path.splitext(value)[1].lower()
    if ending in (".png", ".svg", ".pdf"):
        return Correction(problem, ["draw", *before, *after, "-o", value])
    has_format = any(re.match("--format|-f$|--json", word) for word in [*before, *after])
    format = ["--format", _FORMATS[ending]] if ending in _FORMATS and not has_format else []
    return Correction(problem, [command, *before, *after, *format, *words])


def _correct_values(options: Sequence[_Option]) -> Iterator[Correction]:
    for name, value, before, after in options:
        if name == "-f" and value.isdecimal():
            as_kernel = _correct_option(_Option("--kernel", value, before, after), {})
            yield Correction("-f is short for --format", as_kernel.line)
        sizes = list(takewhile(_NUMBER.fullmatch, [value, *after]))
        if name == "--input" and len(sizes) > 1:
            shape, rest = "x".join(re.findall(r"\d+", " ".join(sizes))), after[len(sizes) - 1 :]
            yield Correction("a shape is one word", [*before, name, shape, *rest])
        if name == "--input" and re.search("[a-wyz]", value):
            from convcalc.cli.rewrites import in_capitals, shape_in

            if meant := shape_in(value):
                yield Correction(_NOT_CODE, [*before, name, meant, *after])
            if (capitals := in_capitals(value)) != value:
                yield Correction(_CAPITALS, [*before, name, capitals, *after])
        if name in ("--arg", "--set") and re.fullmatch(r"[\w.]+=\S+?(,[\w.]+=\S+)+", value):
            pairs = re.split(r",(?=[\w.]+=)", value)
            if all(pair.count("(") == pair.count(")") and "{" not in pair for pair in pairs):
                apart = (word for pair in pairs for word in (name, pair))
                yield Correction(f"each value takes its own {name}", [*before, *apart, *after])
    if [option.name for option in options].count("--input") > 1:
        raise UsageError(
            "--input is given twice: keep one, or for a model with several inputs list them, "
            "as in --input '[3x32x32, 10]'"
        )


def _is_named_in(script: str, word: str) -> bool:
    if not (word.isidentifier() and script.endswith((".py", ".ipynb")) and os.path.isfile(script)):
        return False
    defined = rf"(?:class|def) +{word}\b|\b{word} *=(?!=)|import [\w, ]*\b{word}\b"
    return bool(re.search(defined, Path(script).read_text(encoding="utf-8", errors="replace")))


def _correct_stray_word(line: Sequence[str], words: Sequence[int]) -> Iterator[Correction]:
    """Correct a word after a file or a bundled spec, which would be taken for more of its name."""

    def is_source(word: str) -> bool:
        return os.path.isfile(word) or bool(find_bundled(word) or format_named(word))

    first, at = line[words[0]], words[1]
    (command, *before), stray, after = line[:at], line[at], line[at + 1 :]
    has_spaces = os.path.exists(" ".join(line[each] for each in words))
    is_named = is_source(first) or _is_named_in(stray, first)
    if has_spaces or not (re.search(r"[A-Za-z]{2}", first) and is_named):
        return
    problem = f"`{stray}` cannot follow {first}"
    instead: list[str] = []
    if _is_named_in(first, stray) or _is_named_in(stray, first):
        script, name = (first, stray) if runs_code(first) else (stray, first)
        problem, before[words[0] - 1] = "a script's model is named with a colon", f"{script}:{name}"
    elif is_source(stray):
        problem, command, instead = f"`{command}` takes one network", "compare", [stray]
    elif re.fullmatch(r"[(\[]?\d[\dx×, ]*[)\]]?", stray):
        instead = ["--input", stray]
    elif setting := re.fullmatch(r"([\w.]+)=(.+)", stray):
        option = "--arg" if runs_code(first) and "." not in setting[1] else "--set"
        instead = ["--input", setting[2]] if setting[1] == "input" else [option, stray]
    elif stray in _FORMATS.values():
        instead = ["--format", stray]
    elif stray in ("explain", "solve", "run", "check", "draw", "convert", "table"):
        problem, command = "the command comes first", stray
    elif runs_code(first) and stray.isidentifier() and ":" not in first:
        before[words[0] - 1] = f"{first}:{stray}"
    elif command == "explain":
        instead = ["--layer", stray]
    yield Correction(problem, [command, *before, *instead, *after])
