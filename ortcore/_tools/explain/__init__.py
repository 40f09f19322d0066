"""Reading a session's plan back: who runs each node, where weights lie, and what is copied."""
