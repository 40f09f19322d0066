"""From a graph to a plan: who runs each node, and which copies that takes."""
