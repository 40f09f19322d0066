"""Gives the seed of `set_seed` to a model's random nodes, as an attribute for any provider."""

from __future__ import annotations

import dataclasses

from ortcore_providers import Graph, Node, import_atomically
from ortcore_providers._for_core import RANDOM_OPERATORS

_SEED_COUNT = 2**24  # The attribute is a float32, which holds every whole number below this.


def with_seeds(graph: Graph, seed: int | None) -> Graph:
    """Return `graph` with a different seed on each random node that has none, bodies included."""
    if seed is None or not any(map(_needs_seed, graph.walk())):
        return graph
    hashlib = import_atomically("hashlib")  # It loads OpenSSL, which `import ortcore` need not.
    taken = {
        node.attributes.get("seed") for node in graph.walk() if node.operator in RANDOM_OPERATORS
    }

    def seeded(node: Node) -> Node:
        changes: dict[str, object] = {
            name: seeded_graph(body)
            for name, body in node.attributes.items()
            if isinstance(body, Graph)
        }
        if _needs_seed(node):
            # By name, so that a node draws the same whatever the optimiser removes around it.
            digest = hashlib.sha256(ascii((seed, node.name)).encode()).digest()
            own = int.from_bytes(digest) % _SEED_COUNT
            while own in taken:
                own = (own + 1) % _SEED_COUNT
            taken.add(own)
            changes["seed"] = own if node.operator == "Dropout" else float(own)
        if not changes:
            return node
        return dataclasses.replace(node, attributes={**node.attributes, **changes})

    def seeded_graph(graph: Graph) -> Graph:
        return dataclasses.replace(graph, nodes=tuple(map(seeded, graph.nodes)))

    return seeded_graph(graph)


def _needs_seed(node: Node) -> bool:
    return node.operator in RANDOM_OPERATORS and "seed" not in node.attributes
