"""The second tier: it needs the `frameworks` extra, and fails without it."""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")
