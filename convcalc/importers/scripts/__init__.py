"""From a script or a notebook to the live model in it, whatever its framework.

`cells` parses a file, `survey` works out what each statement needs, `selection` picks the
statements for one name, and `session` runs those under the `guard`.
"""
