"""The engine, run again with other values: `solve`, and the fixes built on it."""
