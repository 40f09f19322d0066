"""The roles that a provider implements, and the contexts that the core passes to them."""
