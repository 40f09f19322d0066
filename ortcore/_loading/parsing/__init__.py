"""From a model's bytes to plain records, with the weights left in the file."""
