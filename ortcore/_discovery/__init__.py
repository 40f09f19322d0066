"""Finding providers, checking them against the contract, and reading their options."""
