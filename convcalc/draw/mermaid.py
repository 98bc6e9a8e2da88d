"""A Mermaid flowchart, with shapes on its edges."""

import json
import re

from convcalc.core.engine.analysis import Analysis
from convcalc.draw.stages import COLOURS, Stage, choose_stages, links_between
from convcalc.wording import counted, format_shape, printable

_MOST_STAGES = 64
# A label is read as Mermaid, then as Markdown, then as HTML, so only what all three leave alone
# stays. Mermaid finds `direction TB` even inside quotes.
_MARKUP = re.compile(r"[^\w .,=×…()+/-]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) |(?<=www)\.")
# Mermaid looks for line breaks, icons and formulas again in the decoded label; a space of no
# width parts them.
_STILL_MARKUP = re.compile(r"#92;(?=n)|#58;(?=fa-)|#36;(?=#36;)")


def _escape(text: str) -> str:
    encoded = _MARKUP.sub(lambda found: f"#{ord(found[0])};", printable(text))
    return _STILL_MARKUP.sub(r"\g<0>#8203;", encoded)


def _label(stage: Stage, *, is_output: bool) -> str:
    details = [
        ", ".join([*stage.operation, *stage.inner_skips]),
        counted(stage.params, "parameter") if stage.params else "",
        f"output {format_shape(stage.output.axes)}" if is_output else "",
    ]
    return "<br>".join([f"<b>{_escape(stage.name)}</b>", *map(_escape, filter(None, details))])


def graph_mermaid(analysis: Analysis, depth: int | None) -> str:
    stages = choose_stages(analysis, depth, _MOST_STAGES)
    links = links_between(stages)
    ends = set(analysis.network.outputs)
    outputs = {at for at, stage in enumerate(stages) if stage.members[-1].position in ends}
    kinds = [stage.kind for stage in stages]
    # Mermaid drops a title's tags and decodes nothing in it, so a look-alike stands in for <.
    title = json.dumps(printable(analysis.network.name.strip()).replace("<", "＜"))
    labels = (_label(stage, is_output=at in outputs) for at, stage in enumerate(stages))
    lines = [f'n{at}("{label}"):::{kinds[at]}' for at, label in enumerate(labels)]
    lines += [f'n{link.source} -->|"{link.shape}"| n{link.target}' for link in links]
    # The fill is translucent and the text is the theme's, for light and dark pages alike.
    for kind in dict.fromkeys(kinds):
        lines.append(f"classDef {kind} fill:{COLOURS[kind]}26,stroke:{COLOURS[kind]}")
    return f"---\ntitle: {title}\n---\nflowchart TD\n" + "".join(f"    {line}\n" for line in lines)
