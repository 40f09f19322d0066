"""Finds providers, checks them against the contract, and reads their options."""
