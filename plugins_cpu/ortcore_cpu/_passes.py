"""The CPU provider's passes, in the order in which they run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence, Set
from typing import Any, TypeVar

from ortcore_cpu import _composites, _table
from ortcore_cpu._operators import channel_normalization, convolution, matmul
from ortcore_cpu._types import FLOAT32
from ortcore_providers import (
    DECODER_REWRITES,
    MOVEMENT_REWRITES,
    STANDARD_REWRITES,
    Graph,
    Node,
    Rewrite,
    apply_rewrites,
    call_importing,
    fold_into_convolution,
)

# Parts of the names of the operators that quantised values come from, or that may expand to such.
_QUANTIZED_MARKS = ("uantize", "Integer", "QLinear", "com.microsoft.")
_RARE_OPERATORS = {
    "TfIdfVectorizer",
    "ai.onnx.ml.OneHotEncoder",
    "CausalConvWithState",
    "com.microsoft.CausalConvWithState",
}

_Rules = TypeVar("_Rules")
_IMPORTED: dict[object, Any] = {}


def _passes(operators: Set[str]) -> list[Sequence[Rewrite]]:
    """Each pass walks the graph once, and offers each node to its rules in order.

    The rarer rules are imported only for a graph that has `operators` which they could start from.
    """
    is_quantized = any(mark in name for name in operators for mark in _QUANTIZED_MARKS)
    qdq_rules, integer_rules = _imported(_quantized_rules) if is_quantized else ([], [])
    return [
        # First, so that the parts of a composite operator can fuse with their neighbours.
        _composites.rewrites(),
        STANDARD_REWRITES,
        # These need attention to be fused, and need MatMul nodes to infer shapes through.
        DECODER_REWRITES,
        # These fuse QDQ groups, and settle the weights that the next pass packs. Nothing folds into
        # float16 weights, since rounding them again would lose accuracy that float32 kernels keep.
        [*MOVEMENT_REWRITES, *qdq_rules, fold_into_convolution(FLOAT32)],
        # Last, since the shared rules do not recognise the CPU's own nodes.
        [
            channel_normalization.fuse_group_norm,
            *channel_normalization.EPILOGUE.rewrites(),
            convolution.pack_convolution,
            *convolution.EPILOGUE.rewrites(),
            *integer_rules,
            *(_imported(_rare_rules) if operators & _RARE_OPERATORS else []),
            matmul.make_linear,
            *matmul.EPILOGUE.rewrites(),
            matmul.MERGE_PROJECTIONS,
            matmul.absorb_transposes,
        ],
    ]


def _quantized_rules() -> tuple[list[Rewrite], list[Rewrite]]:
    """Return the rules for quantised models, of the last two passes."""
    from ortcore_cpu._operators import (
        block_linear,
        block_weights,
        integer_convolution,
        integer_matmul,
        lookup_tables,
        qdq,
        quantization,
    )
    from ortcore_providers import QDQ_REWRITES, fuse_block_weights

    qdq_rules = [
        quantization.quantize_weights_once,
        *QDQ_REWRITES,
        qdq.make_integer_convolution,
        qdq.make_integer_matmul,
        qdq.absorb_quantize,
        integer_convolution.absorb_addend,
        lookup_tables.tabulate_group,
        fuse_block_weights(),
        quantization.dequantize_weights_once,
    ]
    integer_rules = [
        lookup_tables.absorb_into_table,
        integer_matmul.make_integer_matmul,
        integer_matmul.absorb_scales,
        *integer_matmul.EPILOGUE.rewrites(),
        integer_matmul.MERGE_PROJECTIONS,
        block_weights.make_block_linear,
        *block_linear.EPILOGUE.rewrites(),
        block_linear.MERGE_PROJECTIONS,
        block_linear.merge_gate,
        qdq.absorb_quantize,  # Again, now that a bias may have been absorbed.
    ]
    return qdq_rules, integer_rules


def _rare_rules() -> list[Rewrite]:
    """Return the rules of `_RARE_OPERATORS`."""
    from ortcore_cpu._operators import linear_attention, ml_features, ngrams

    return [ngrams.number_tokens, ml_features.encode_floats, linear_attention.absorb_transpose]


def _imported(make_rules: Callable[[], _Rules]) -> _Rules:
    if make_rules not in _IMPORTED:
        _IMPORTED[make_rules] = call_importing(make_rules)
    rules: _Rules = _IMPORTED[make_rules]
    return rules


def fuse(graph: Graph) -> Graph:
    """Apply the passes to a graph and its bodies. A replacement that cannot run is not used."""
    for rules in filter(None, _passes({node.operator for node in graph.nodes})):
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
