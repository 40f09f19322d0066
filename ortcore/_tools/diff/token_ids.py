"""Made-up token ids that reach the whole of the table that they index."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ortcore_providers import Array, Graph, Value

# These hand the values of their first input on.
_PASSING = frozenset(
    {
        "Cast",
        "Expand",
        "Flatten",
        "Identity",
        "Reshape",
        "Slice",
        "Squeeze",
        "Transpose",
        "Unsqueeze",
    }
)
# For an operator and the position of its indices: the table's position and axis attribute.
_LOOKUPS = {
    ("Gather", 1): (0, "axis"),
    ("com.microsoft.GatherBlockQuantized", 1): (0, "gather_axis"),
    ("com.microsoft.EmbedLayerNormalization", 0): (2, ""),
    ("com.microsoft.EmbedLayerNormalization", 1): (4, ""),
}


def token_ids(graph: Graph, value: Value, ids: Array, generator: np.random.Generator) -> Array:
    """Replace `ids` by any rows of the smallest table that they index, if they index one."""
    rows = min(_table_sizes(graph, value), default=0)
    if not rows or ids.dtype.kind not in "iu" or not ids.size:
        return ids
    last = min(rows - 1, np.iinfo(ids.dtype).max)
    drawn = np.asarray(generator.integers(0, last, ids.shape, ids.dtype, endpoint=True))
    if drawn.size > 1:
        drawn.flat[-1] = last
    return drawn


def _table_sizes(graph: Graph, value: Value) -> Iterator[int]:
    carriers = {value}
    for node in graph.walk():
        for position in [index for index, each in enumerate(node.inputs) if each in carriers]:
            if node.operator in _PASSING and not position:
                carriers.update(node.writes)
            elif lookup := _LOOKUPS.get((node.operator, position)):
                table = node.inputs[lookup[0]]
                if table is not None and table.shape:
                    size = table.shape[node.attributes.get(lookup[1], 0)]
                    yield size if isinstance(size, int) else 0
