"""The CUDA provider's passes, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from ortcore_cuda._fusion import chains, channels_last, epilogues
from ortcore_cuda._kernels.launch import FLOATS
from ortcore_providers import STANDARD_REWRITES, Graph, Node, apply_rewrites, fold_into_convolution


def fuse(graph: Graph, use_tf32: bool, accept: Callable[[Node], bool]) -> Graph:
    """Apply three passes. They are separate because each would break the patterns of the last."""
    graph = apply_rewrites(graph, [*STANDARD_REWRITES, fold_into_convolution(FLOATS)], accept)
    library_calls = [
        *STANDARD_REWRITES,  # Again, to cancel the Transposes that the next rules add.
        channels_last.convolution_rule(use_tf32),
        channels_last.sink_through_elementwise,
        channels_last.sink_through_pool,
        channels_last.sink_through_concat,
        channels_last.average_channels_last,
        epilogues.make_linear,
        *epilogues.LINEAR.rewrites(),
        *epilogues.CONVOLUTION.rewrites(),
    ]
    graph = apply_rewrites(graph, library_calls, accept)
    return apply_rewrites(graph, [chains.chain_rule(graph)], accept)
