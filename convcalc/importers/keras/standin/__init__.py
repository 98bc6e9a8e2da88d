"""A stand-in for `keras` and `tensorflow`, which records the layers that code makes and calls.

`modules` holds the names that code imports, `layers` and `models` the classes behind them,
`symbols` the tensors, and `unknown` whatever has no bearing on a figure or needs Keras itself.
"""
