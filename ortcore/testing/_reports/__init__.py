"""Writes a check's results as JSON, JUnit XML or HTML."""
