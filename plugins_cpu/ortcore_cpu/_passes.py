"""The CPU provider's passes, in the order in which they run."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ortcore_cpu import _composites, _table
from ortcore_cpu._operators import (
    block_linear,
    block_weights,
    channel_normalization,
    convolution,
    integer_convolution,
    integer_matmul,
    linear_attention,
    lookup_tables,
    matmul,
    ngrams,
    qdq,
    quantization,
)
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    DECODER_REWRITES,
    MOVEMENT_REWRITES,
    QDQ_REWRITES,
    STANDARD_REWRITES,
    Graph,
    Node,
    Rewrite,
    apply_rewrites,
    fold_into_convolution,
    fuse_block_weights,
)


def _passes() -> list[Sequence[Rewrite]]:
    """Each pass walks the graph once, and offers each node to its rules in order."""
    return [
        # First, so that the parts of a composite operator can fuse with their neighbours.
        _composites.rewrites(),
        STANDARD_REWRITES,
        # These need attention to be fused, and need MatMul nodes to infer shapes through.
        DECODER_REWRITES,
        # These fuse QDQ groups, and settle the weights that the next pass packs. Nothing folds into
        # float16 weights, since rounding them again would lose accuracy that float32 kernels keep.
        [
            *MOVEMENT_REWRITES,
            quantization.quantize_weights_once,
            *QDQ_REWRITES,
            qdq.make_integer_convolution,
            qdq.make_integer_matmul,
            qdq.absorb_quantize,
            integer_convolution.absorb_addend,
            lookup_tables.tabulate_group,
            fuse_block_weights(),
            quantization.dequantize_weights_once,
            fold_into_convolution(FLOAT32),
        ],
        # Last, since the shared rules do not recognise the CPU's own nodes.
        [
            *channel_normalization.EPILOGUE.rewrites(),
            lookup_tables.absorb_into_table,
            convolution.pack_convolution,
            *convolution.EPILOGUE.rewrites(),
            integer_matmul.make_integer_matmul,
            integer_matmul.absorb_scales,
            *integer_matmul.EPILOGUE.rewrites(),
            integer_matmul.MERGE_PROJECTIONS,
            block_weights.make_block_linear,
            *block_linear.EPILOGUE.rewrites(),
            block_linear.MERGE_PROJECTIONS,
            block_linear.merge_gate,
            qdq.absorb_quantize,  # Again, now that a bias may have been absorbed.
            ngrams.number_tokens,
            linear_attention.absorb_transpose,
            matmul.make_linear,
            *matmul.EPILOGUE.rewrites(),
            matmul.MERGE_PROJECTIONS,
            matmul.absorb_transposes,
        ],
    ]


def fuse(graph: Graph) -> Graph:
    """Apply the passes to a graph and its bodies. A replacement that cannot run is not used."""
    for rules in filter(None, _passes()):
        graph = apply_rewrites(graph, rules, lambda node: not _table.decline(node))
    if not any(node.subgraphs for node in graph.nodes):
        return graph
    return dataclasses.replace(graph, nodes=tuple(map(_fuse_bodies, graph.nodes)))


def _fuse_bodies(node: Node) -> Node:
    if not node.subgraphs:
        return node
    attributes = {
        name: fuse(value) if isinstance(value, Graph) else value
        for name, value in node.attributes.items()
    }
    return dataclasses.replace(node, attributes=attributes, origins=node.origins or (node,))
