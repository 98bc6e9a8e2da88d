"""Sizes that are letters, for which the layers' own rules give formulas."""
