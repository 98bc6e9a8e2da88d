"""`convcalc schema`"""

import json

from convcalc.cli import output


def command() -> None:
    """Print a JSON Schema of the spec, for editors.

    \b
    Example:
      convcalc schema > convcalc.schema.json
    """
    from convcalc.spec.schema import spec_schema

    output.write(json.dumps(spec_schema(), indent=1) + "\n")
