"""What `session.explain()` reports: who runs each node, where weights are, and what is copied."""
