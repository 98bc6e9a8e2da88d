"""An answer sheet, read as each student's claims about a network.

A sheet has a row for each layer and a column for each figure. Or, as forms export it, it has a
row for each student and a column for each question, such as `conv1 shape`.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import islice, pairwise
from pathlib import PurePath
from typing import NamedTuple
from unicodedata import normalize

from convcalc.core.checks.claims import COUNT_NOUNS, claim_holds, right_value
from convcalc.core.engine.analysis import Analysis
from convcalc.core.layers import Dense, Input, Pool
from convcalc.core.layers.catalog import spelling_of
from convcalc.core.layers.values import normalized
from convcalc.core.spec.declarations import LayerExpect
from convcalc.core.spec.network import Claim, Network, PlacedItem
from convcalc.core.table.view import COLUMNS
from convcalc.diagnostics import Diagnostic, Fix, Source, Span, SpecError, refuse
from convcalc.homework.mark import spreadsheet
from convcalc.homework.mark.spreadsheet import DASHES, LONGEST_CELL, STRAY_BYTE
from convcalc.wording import excerpt, nearest

_MOST_ANSWERS = 250_000
_MOST_PROBLEMS = 100
_MOST_ROWS_ABOVE = 50

# What a column holds, by its bare heading, if that is none of the table's own.
_HEADINGS = {
    "layer": r"layers?|layername",
    "student": r"(your|first|last|full|sur|user)*name|(student|pupil)(s|name|id|number)?"
    r"|.{0,12}email.{0,12}|id(number)?",
    "ignored": r"|settings|type|share|comments?|notes|timestamp|stat(e|us)|started(on)?|completed"
    r"|timetaken|duration|institution|department|(total)?(score|grade|marks|points)(/.*)?"
    r"|(start|completion)time|(points|feedback).*|.*\[(score|feedback)\]|rightanswer\d+|q\.\d+/.*",
    "shape": r"(output|activation)?(volume)?(shapes?|dim(ension)?s?|volume)",
    "size": r"output(volume)?size|activations",
    "params": r"(total)?param(eter)?s?(count)?",
    "trainable": r"(trainable|learnable)param(eter)?s",
}
_NOT_FIGURES = ("layer", "student", "ignored")
_FILLERS = re.compile(
    "what|is|are|the|of|in|at|for|after|how|many|does|have|has|there|number|layer|#|-"
    "|give|find|compute|calculate|enter|write"
)
_TOTAL = re.compile(r"(totals?|sum|whole|network|model|(overall)?average)+(param(eter)?s)?")
_NOT_LAYERS = frozenset({"featureextraction", "classification", "(unused)", "layer", "name"})

Answers = dict[tuple[str, str], Claim]
"""Claims by layer and figure. A blank or unreadable one has no value, only what was `typed`."""


class Submission(NamedTuple):
    """One student's answers."""

    student: str
    answers: Answers
    own: list[Claim]
    """The answers that make no question for the others: a form's, and those that fit no layer."""

    def claims(self, questions: Answers) -> list[Claim]:
        """Return every answer. A student who lacks a row that others have has left it blank."""
        return [*(self.answers.get(key, blank) for key, blank in questions.items()), *self.own]


class Sheet(NamedTuple):
    submissions: list[Submission]
    questions: Answers
    """A blank claim for each layer and figure that some student has a row for."""
    problems: list[Diagnostic]


class _Cell(NamedTuple):
    line: int
    layer: str
    figure: str
    """It is empty if the sheet does not say what is asked."""
    text: str
    is_cut: bool


@lru_cache(maxsize=4096)
def _bare(name: str) -> str:
    """Return a heading or a name without what adds nothing, as in `Number of parameters (N)`."""
    word = normalized(name[:LONGEST_CELL])
    return re.sub(r"^(?:numberof|no\.of|whatis)|[#:*?]|\(.*\)$", "", word)


_TABLE_HEADINGS = LayerExpect.spellings() | {
    _bare(heading): key
    for key, column in COLUMNS.items()
    for heading in (key, column.heading, column.short_heading)
}


def _heading_role(heading: str) -> str | None:
    """Return the figure that a heading names, another key of `_HEADINGS`, or None."""
    word = _bare(heading[-LONGEST_CELL:])
    roles = (role for role, pattern in _HEADINGS.items() if re.fullmatch(pattern, word))
    return next(roles, _TABLE_HEADINGS.get(word))


def _readings(question: str) -> Iterator[tuple[str, str]]:
    """Yield each layer and figure that `conv1 shape` or `What is the shape of conv1?` may ask."""
    for sentence in *re.split(r"[.?!:]\s|\n", question[-1000:])[::-1], question[:LONGEST_CELL]:
        sentence = re.sub(
            r"(?i)^(q|question )?\d+[a-z]?[.):]? |[.-](?=shape|size|param)", " ", sentence
        )
        for text in re.sub(r"\(.*?\)", "", sentence), sentence:
            words = re.findall(r"[^\s_:,?()\[\]]+", re.sub(r"['’]s\b|\.\s*$", "", text))
            words = [word for word in words if not _FILLERS.fullmatch(word.lower())][:12]
            splits = [(words[:at], words[at:]) for at in range(1, len(words))]
            for layer, figure in splits + [split[::-1] for split in splits[::-1]]:
                if (role := _heading_role("".join(figure))) and role not in _NOT_FIGURES:
                    yield " ".join(layer), role


def _layers_by_name(network: Network) -> dict[str, list[PlacedItem]]:
    """Return the layers that answer to each name: their own, `pool2`, or a typed word like FC-10.

    POOL2 may be the second pool or each of three. The key `pool2*3` is for a sheet that has it
    three times.
    """
    modules: dict[str, PlacedItem] = {}
    typed: dict[str, list[PlacedItem]] = {}
    kinds: dict[str, list[PlacedItem]] = {"pool": [], "fc": []}
    for at, node in enumerate(network.nodes):
        placed, name = network.placed[node.name], node.name
        if "." not in name and "name" not in placed.keys.values:
            typed.setdefault(str(placed.raw.type).lower(), []).append(placed)
            if isinstance(node.layer, Pool | Dense):
                kinds["pool" if isinstance(node.layer, Pool) else "fc"].append(placed)
        # A model has no blocks, but `table --depth` folds its dotted names as if it had.
        while name := name.rpartition(".")[0]:
            module = modules.get(name) or placed._replace(name=name, rows=range(at, at))
            if module.rows.stop == at:
                modules[name] = module._replace(rows=range(module.rows.start, at + 1))
    own = {normalized(name): [each] for name, each in {**modules, **network.placed}.items()}
    numbered = {
        normalized(f"{word}{number}"): [placed]
        for word, layers in (*kinds.items(), *typed.items())
        for number, placed in enumerate(layers, 1)
    }
    # The only `flatten` needs no number.
    only = {name[:-1]: own[name] for name in own if name[-1:] == "1" and f"{name[:-1]}2" not in own}
    counted = {f"{normalized(word)}*{len(layers)}": layers for word, layers in typed.items()}
    return kinds | only | typed | numbered | counted | own


class SheetReader:
    def __init__(self, source: Source, analysis: Analysis) -> None:
        self.source, self.analysis = source, analysis
        self.layers = _layers_by_name(analysis.network)
        self.problems: dict[tuple[int, str], Diagnostic] = {}
        self.questions: Answers = {}
        self.asked_by = cache(self._asked_by)
        self.separator, self.header_line, self.headings, self.roles = self._find_header()
        self.is_form = "layer" not in self.roles

    def read(self, default_student: str) -> Sheet:
        """Read the sheet. Rows that name no student are `default_student`'s."""
        submissions = []
        for student, cells in self._cells_by_student(default_student):
            submissions.append(self._submission(student, cells))
            self._check_size(len(submissions) * max(len(self.questions), len(self.analysis.rows)))
        names = (each.student for each in submissions)
        if garbled := next((name for name in names if re.search(STRAY_BYTE, name)), None):
            message = f"{self.source.name} is not UTF-8, so a name is shown as {excerpt(garbled)}"
            self._complain(0, "", message, "save it as CSV UTF-8", "not-utf8")
        own = (claim for each in submissions for claim in each.own)
        if not (self.questions or any(not claim.subject or claim.subject.rows for claim in own)):
            self._complain(0, "", f"{self.source.name} has no answers to mark")
            raise SpecError(*self.problems.values())
        return Sheet(submissions, self.questions, [*self.problems.values()])

    def _check_size(self, answers: int) -> None:
        if answers > _MOST_ANSWERS:
            message = f"a sheet may ask for {_MOST_ANSWERS:,} answers"
            raise refuse("limit", message, Span(self.source), "split the class into several files")

    def _complain(
        self, line: int, cell: str, message: str, advice: str = "", code: str = "unreadable-answer"
    ) -> None:
        """Record a problem of a line, or with line 0 one of the whole file."""
        if len(self.problems) < _MOST_PROBLEMS or not line:
            column = line and self.source.lines[line - 1].find(cell) + 1
            span = Span(self.source, line, column, len(cell))
            fixes = (Fix(advice),) if advice else ()
            self.problems.setdefault((line, message), Diagnostic(code, message, span, fixes=fixes))

    def _find_header(self) -> tuple[str, int, list[str], list[str | None]]:
        """Find the first row that has a `layer` column and a figure, or a form's questions."""
        for separator in ",;\t|":
            rows = islice(spreadsheet.read_rows(self.source, separator), _MOST_ROWS_ABOVE)
            for (line, cells), (_, below) in pairwise([*rows, (0, [])]):
                roles, words = list(map(_heading_role, cells)), list(map(_bare, cells))
                asked = [each for each in map(self.asked_by, cells) if each]
                names_layers = any(figure and self._layers_named(name) for name, figure in asked)
                has_figures = set(roles) - {*_NOT_FIGURES, None}
                # The layers are under `name` in our own CSV, and under no heading in some courses.
                if "layer" not in roles and has_figures and not names_layers:
                    if "name" in words:
                        roles[words.index("name")] = "layer"
                    elif not words[0] and below and self._is_layer(below[0]):
                        roles[0] = "layer"
                is_form = asked if "student" in roles else names_layers and any(cells[1:])
                if has_figures if "layer" in roles else is_form:
                    return separator, line, cells, roles
        raise refuse(
            "unreadable-answer",
            f"{self.source.name} has no header that names the layers and a figure",
            Span(self.source),
            "start it with `layer,shape,size,params`, as `table --blank --format csv` does",
            "for a row per student, use `student,conv1 shape,...`, or Moodle's Responses report",
        )

    def _is_layer(self, name: str) -> bool:
        return bool(self._layers_named(name) or _TOTAL.fullmatch(_bare(name)))

    def _layers_named(self, name: str, count: int = 1) -> list[PlacedItem]:
        """Return the layers that `name` may mean, in a sheet that has it `count` times.

        Our own CSV may put a ' before a name, and a course's table may put settings after it.
        """
        placed = self.analysis.network.placed
        if found := placed.get(name) or placed.get(name.removeprefix("'")):
            return [found]
        word, spelling = _bare(name), spelling_of(_bare(name))
        kind = spelling.type if spelling else ""
        keys = f"{word}*{count}", name.lower(), normalized(name), word, kind
        return next(filter(None, map(self.layers.get, keys)), [])

    def _asked_by(self, heading: str) -> tuple[str, str] | None:
        """Return the layer and the figure of a form's question, or None if it is no question."""
        if _heading_role(heading) in _NOT_FIGURES:
            return None
        if readings := list(_readings(heading)):
            return next((each for each in readings if self._is_layer(each[0])), readings[0])
        is_question = re.match(r"(response|answer|question|q)\d|.*(shape|param)", _bare(heading))
        names_layer = any(map(self._is_layer, heading[:LONGEST_CELL].rstrip("?").split()))
        return (heading, "") if is_question or names_layer or _heading_role(heading) else None

    def _answer_columns(self) -> dict[int, int | None]:
        """Return the columns to mark, each with the column of its question if Moodle gives one."""
        columns: dict[int, int | None] = {}
        words = list(map(_bare, self.headings))
        for at, (heading, role) in enumerate(zip(self.headings, self.roles, strict=True)):
            question = words[at].replace("response", "question")
            if role in _NOT_FIGURES:
                continue
            if self.asked_by(heading) if self.is_form else role and self.roles.index(role) == at:
                columns[at] = words.index(question) if words[at] != question in words else None
            else:
                why = "repeats an earlier one" if role else "is not one of the table's figures"
                message = f"the column `{excerpt(heading)}` {why}, so it is not marked"
                advice = "" if role else "if it holds answers, head it as the table does"
                self._complain(self.header_line, heading, message, advice, "unmarked-column")
        return {at: question for at, question in columns.items() if at not in columns.values()}

    def _rows(self) -> Iterator[tuple[int, list[str], bool]]:
        """Yield each row below the header with its line, and whether a comma has cut an answer."""
        width = len(self.headings)
        for line, cells in spreadsheet.read_rows(self.source, self.separator):
            is_empty = not any(cell.strip("-:`") for cell in cells)
            if line <= self.header_line or is_empty or cells == self.headings:
                continue
            if self.separator == "," and len(cells) > width:
                cells = spreadsheet.with_brackets_whole(cells)
            if is_cut := self.separator == "," and spreadsheet.is_cut(cells, width):
                message = "this row has more cells than the header, so it is not marked"
                advice = 'put quotes around an answer with a comma, as in "48,120"'
                self._complain(line, "", message, advice)
            yield line, cells + [""] * (width - len(cells)), is_cut

    def _cells_by_student(self, student: str) -> list[tuple[str, list[_Cell]]]:
        columns, default, count = self._answer_columns(), student, 0
        names = [at for at, role in enumerate(self.roles) if role == "student"]
        students: dict[str, tuple[str, list[_Cell]]] = {}
        attempts: Counter[str] = Counter()
        for line, row, is_cut in self._rows():
            self._check_size(count := count + len(columns))
            name = " ".join(" ".join(row[at] for at in names).split())
            layer = "" if self.is_form else row[self.roles.index("layer")]
            if (not layer and _TOTAL.fullmatch(_bare(name))) or normalized(layer) in _NOT_LAYERS:
                continue  # It is a spreadsheet's sum of each column, or a section's title.
            # In merged cells, a name stands on its first row only.
            student = name or (default if self.is_form else student)
            key = normalize("NFKC", student).casefold().rstrip(".")
            attempts[key] += 1
            suffix = f" ({attempts[key]})" if self.is_form and attempts[key] > 1 else ""
            _, cells = students.setdefault(key + suffix, (student + suffix, []))
            for at, question in columns.items():
                figure, text = self.roles[at] or "", row[at]
                if self.is_form:
                    heading = self.headings[at] if question is None else row[question]
                    layer, figure = self.asked_by(heading) or (heading, "")
                    if self.headings[at].startswith("Response") and text.lstrip("'") == "-":
                        text = ""  # This is how Moodle writes that there is no answer.
                if layer.strip("'-") or text:
                    cells.append(_Cell(line, layer, figure, text, is_cut))
        return [*students.values()]

    def _submission(self, student: str, cells: list[_Cell]) -> Submission:
        answers: Answers = {}
        unmarked = []
        counts = Counter((_bare(cell.layer), cell.figure) for cell in cells)
        for cell in cells:
            name = _bare(cell.layer)
            layers = self._layers_named(cell.layer, counts[name, cell.figure])
            # A word that the network has several times, such as POOL-2, names its layers in order.
            if len(layers) > 1 and counts[name, cell.figure] == len(layers):
                layers = [each for each in layers if (each.name, cell.figure) not in answers][:1]
            key = layers[0].name if layers else "", cell.figure
            if self._is_unclear(student, cell, layers, is_repeat=key in answers):
                if cell.text or self.is_form:
                    unmarked.append(self._unmarked(cell))
                continue
            # Many courses call 28×28×6 the output's size.
            may_be_shape = cell.figure == "size" and not counts[name, "shape"]
            if not (claim := self._claim(cell, layers[0] if layers else None, may_be_shape)):
                continue
            answers[key] = self._unmarked(cell) if cell.is_cut else claim
            if not (self.is_form or key in self.questions or self._is_given(claim)):
                self.questions[key] = claim._replace(value=None, typed="")
        own = [*answers.values(), *unmarked] if self.is_form else unmarked
        return Submission(student, answers, own)

    def _is_unclear(
        self, student: str, cell: _Cell, layers: list[PlacedItem], is_repeat: bool
    ) -> bool:
        """Tell whether a cell answers no one question, and if so report why."""
        name, advice = excerpt(cell.layer), "`convcalc table` lists the names"
        if not cell.figure:
            message = f"`{name}` does not say which layer and figure it asks for"
            advice = "head the column like `conv1 shape`; in Moodle, download the question text too"
        elif len(layers) > 1:
            message = f"`{name}` may be any of {len(layers)} layers"
        elif not self._is_layer(cell.layer):
            message = f"the network has no layer named `{name}`"
            known = (key for key, each in self.layers.items() if each and "*" not in key)
            if len(self.problems) < _MOST_PROBLEMS and (close := nearest(_bare(name), [*known])):
                advice = f"did you mean `{self.layers[close][0].name}`?"
        elif is_repeat and self.is_form:
            message, advice = f"there is a second column for {name}; the first is marked", ""
        elif is_repeat:
            message = f"{excerpt(student)} has a second row for {name}; the first is marked"
            advice = ""
        else:
            return False
        self._complain(self.header_line if self.is_form else cell.line, cell.layer, message, advice)
        return True

    def _unmarked(self, cell: _Cell) -> Claim:
        """Return a claim about no rows, which counts in the score as an unmarked answer."""
        any_layer = next(iter(self.analysis.network.placed.values()))
        subject = any_layer._replace(name=excerpt(cell.layer), rows=range(0))
        return Claim(cell.figure, None, None, subject, cell.text)

    def _claim(self, cell: _Cell, subject: PlacedItem | None, may_be_shape: bool) -> Claim | None:
        """Return the cell's claim, or None where the table itself has nothing."""
        is_shape = may_be_shape and spreadsheet.looks_like_shape(cell.text)
        figure = "shape" if is_shape else cell.figure
        is_summed = figure in COUNT_NOUNS and figure != "size"
        # A dash says that a layer has none of something, and is no answer to the rest.
        text = cell.text if is_summed or cell.text not in DASHES else ""
        claim = Claim(figure, None, None, subject, text)
        if not (subject or is_summed or self.is_form):
            return None
        if (not text or text in DASHES) and right_value(self.analysis, claim) is None:
            return None
        if not text or cell.is_cut:
            return claim
        try:
            value, typed = spreadsheet.read_answer(figure, text, self.separator)
        except ValueError as error:
            self._complain(cell.line, text, f"`{figure}` of {excerpt(cell.layer)} {error}")
            return claim
        return Claim(figure, value, None, subject, typed)

    def _is_given(self, claim: Claim) -> bool:
        """Tell whether this is the input's row, which is not asked unless someone has it wrong."""
        layer = claim.subject and self.analysis.network.nodes[claim.subject.rows[-1]].layer
        is_input = isinstance(layer, Input)
        return is_input and (claim.value is None or claim_holds(self.analysis, claim))


def read_sheets(
    paths: Sequence[str], analysis: Analysis, read_bytes: Callable[[str, int], bytes]
) -> Sheet:
    """Read all the files as one sheet. One that cannot be read does not stop the others."""
    names = ["<stdin>" if path == "-" else path for path in paths]
    stems = Counter(PurePath(name).stem for name in names)
    whole = Sheet([], {}, [])
    for path, name in zip(paths, names, strict=True):
        # A course's site may give each student a folder, with the same file name in each.
        student = name if stems[PurePath(name).stem] > 1 else PurePath(name).stem
        try:
            source = spreadsheet.as_text(name, read_bytes(path, spreadsheet.MOST_BYTES))
            sheet = SheetReader(source, analysis).read(student)
        except SpecError as error:
            sheet = Sheet([], {}, [*error.diagnostics])
        whole.submissions.extend(sheet.submissions)
        whole.questions.update(sheet.questions)
        whole.problems.extend(sheet.problems)
    return whole
