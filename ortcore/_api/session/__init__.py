"""Sessions, their options and their bindings."""
