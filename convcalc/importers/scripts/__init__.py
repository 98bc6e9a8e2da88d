"""From a script or a notebook to the model that it builds, whatever its framework.

`parse/` finds the user's files and their statements, `select/` tells which of them the model needs,
and `run/` runs the script under a guard, without its other slow lines. `session` drives the three,
in a process from `process`.
"""
