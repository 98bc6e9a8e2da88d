"""The `convcalc specs` command."""

from typing import Annotated

from convcalc import output
from convcalc.cli.options import argument
from convcalc.diagnostics import Source, UsageError
from convcalc.wording import listed


def command(name: Annotated[str | None, argument("NAME", "The spec to print.")] = None) -> None:
    """List the bundled specs, or print one to start from.

    \b
    Examples:
      convcalc specs
      convcalc specs lenet > mine.yaml
    """
    from convcalc.sources import bundled_specs, find_bundled

    if name is None:
        from convcalc.core.spec.yaml_reader import read_yaml
        from convcalc.core.table.styled import labelled

        roots = {
            stem: read_yaml(Source(stem, path.read_bytes())).root
            for stem, path in bundled_specs().items()
        }
        items = [(stem, root["description"], "") for stem, root in roots.items()]
        output.show(lambda width: labelled(items, width, label_style="bold"))
    elif path := find_bundled(name):
        output.write(path.read_text(encoding="utf-8"))
    else:
        names = listed(bundled_specs(), "or", most=40)
        raise UsageError(f"there is no bundled spec `{name}`: choose from {names}")
