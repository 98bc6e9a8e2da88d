- id: convcalc
  name: convcalc
  description: Check the shapes, claims and budgets of network specs
  entry: convcalc check
  language: python
  # A named file is always checked, so this must match specs alone. Override it for other places.
  files: '^specs/.*\.ya?ml$|\.convcalc\.(ya?ml|json)$'
