"""A check's results as files."""
