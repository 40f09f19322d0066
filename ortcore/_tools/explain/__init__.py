"""The HTML page of `ortcore explain`."""
