"""Analysis -> a YAML spec, or a PyTorch or Keras module."""
