"""Devices, their memories and their allocators, as scripts see them."""
