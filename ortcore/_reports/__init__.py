"""Showing things to people. Whatever a model or a plugin named stays text."""
