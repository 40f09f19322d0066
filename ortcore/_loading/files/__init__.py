"""Finding, reading and hashing a model's files."""
