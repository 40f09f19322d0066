"""Text and HTML for people to read. Names from a model or a plugin are always escaped."""
