"""The `convcalc convert` command."""

import os
from pathlib import Path
from typing import Annotated, Literal

from convcalc import output
from convcalc.cli import ending, options
from convcalc.cli.options import option
from convcalc.diagnostics import UsageError


def command(
    source: options.Source,
    to: Annotated[
        Literal["yaml", "pytorch", "keras"],
        option(
            "--to", "A spec, or a module whose build() returns the model.", case_sensitive=False
        ),
    ],
    file: Annotated[
        Path | None, option("--output -o FILE", "Write here, not to standard output.")
    ] = None,
    force: Annotated[bool, option("--force", "Overwrite FILE if it exists.")] = False,
    only_eval: options.Eval = False,
    input: options.Input = None,
    settings: options.Settings = None,
    args: options.Args = None,
) -> None:
    """Write the network as a tidy spec, or as PyTorch or Keras code.

    \b
    Examples:
      convcalc convert lenet.yaml --to pytorch -o model.py
      convcalc convert net.onnx --to yaml
    """
    from convcalc.exporters.modes import analysis_to_write

    analysis = options.working_analysis(options.read_network(source, input, settings, args))
    written = analysis_to_write(analysis, only_eval=only_eval)
    match to:
        case "yaml":
            from convcalc.exporters.yaml import yaml_spec

            text = yaml_spec(written)
        case "pytorch":
            from convcalc.exporters.pytorch import pytorch_module

            text = pytorch_module(written)
        case "keras":
            from convcalc.exporters.keras import keras_module

            text = keras_module(written)
    if file is None:
        output.write(text)
    elif output.is_source(file, *source, analysis.network.document.source.name):
        raise UsageError(
            f"{file} is the source, which convert never writes over; name another file"
        )
    elif os.path.isfile(file) and not force:
        raise UsageError(f"{file} exists; pass --force to overwrite it")
    else:
        output.save(file, text.encode())
    ending.finish(analysis.diagnostics)
