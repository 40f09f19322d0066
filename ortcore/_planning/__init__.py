"""Turns a graph into a plan: which provider runs each node, and which copies that needs."""
