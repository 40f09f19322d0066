"""Checking nodes against their opset, and converting them to the newest one."""
