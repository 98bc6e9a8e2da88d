"""Whether two networks are the same, and what changed if they are not."""
