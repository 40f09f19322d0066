"""The roles that a provider implements, and what the core gives them."""
