"""Tensors and the other values that scripts hold."""
