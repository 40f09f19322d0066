"""The limits on the size of a model. Each limit is far above what real models need."""

MAX_NODES = 500_000
"""In the whole model, with every call of a local function replaced by its body."""
ENTRIES_PER_NODE = 64
"""In a function, this many inputs, outputs or entries of an attribute count as one more node."""
MAX_NESTING = 30
"""Of subgraphs and function calls together."""
MAX_FIELDS = 8 * MAX_NODES
"""The nodes, tensors, declarations and so on that the scan steps over, or that are decoded."""
MAX_STRUCTURE_BYTES = 2**31 - 1
"""The size of a model without its raw weights; protobuf's own limit."""
MAX_DENSIFIED_BYTES = 2**30
"""The dense size of all the sparse initializers together."""
MAX_EXTERNAL_USES = 4
"""Tensors may overlap in an external file, but add up to only this many times its size."""
MAX_RANK = 64
"""NumPy's own limit."""
