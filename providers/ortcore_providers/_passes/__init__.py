"""The graph rewrites that providers share, and the driver that applies them.

Each provider chooses among these, and lists its own passes in order. What only quantised models
need, in `qdq` and `quantization`, is imported on first use.
"""

from ortcore_providers._passes import (
    activation,
    attention,
    convolution,
    decoder,
    layout,
    normalization,
)
from ortcore_providers._passes.convolution import fold_into_convolution
from ortcore_providers._passes.driver import Rewrite, RewriteContext, apply_rewrites, rewrite
from ortcore_providers._passes.epilogue import Epilogue

STANDARD_REWRITES = (
    attention.absorb_head_transposes,
    layout.merge_transposes,
    layout.unfold_batched_transpose,
    layout.simplify_reshape,
    normalization.fuse_normalization,
    normalization.fuse_tensorflow_layer_norm,
    normalization.absorb_scale_or_bias,
    activation.fuse_gated_activation,
    attention.fuse_attention,
)
"""Rules that simplify Transpose and Reshape, and make LayerNormalization, RMSNormalization, Gelu,
Swish and `ortcore.Attention` nodes. Choose among those with `apply_rewrites(accept=...)`."""

DECODER_REWRITES = (
    decoder.fuse_rotary_embedding,
    decoder.absorb_head_split,
    decoder.fuse_grouped_attention,
    decoder.bypass_repeated_heads,
)
"""Rules for exported language models, to apply in a pass after `STANDARD_REWRITES`.

They make two kinds of node:

- `ortcore.RotateHalves(x, cos, sin)` is `x * cos + concat(-x[..., h:], x[..., :h]) * sin`, where
  `h` is half of the last axis. All three have rank 4 and the same last size, and they broadcast.
  If the attribute `swapped` is 1, axes 1 and 2 of x are exchanged first.
- `ortcore.GroupedAttention` is `ortcore.Attention` with a `head_size` of 0, in which each head of
  K and V serves `group` consecutive heads of Q.
"""

MOVEMENT_REWRITES = (convolution.absorb_padding, layout.gather_before_dequantizing)
"""Exact rules that avoid a large temporary tensor, and make only standard nodes. A Pad of zeros
becomes a Conv's `pads`, and a Gather moves ahead of a DequantizeLinear."""

__all__ = [
    "DECODER_REWRITES",
    "MOVEMENT_REWRITES",
    "STANDARD_REWRITES",
    "Epilogue",
    "Rewrite",
    "RewriteContext",
    "apply_rewrites",
    "fold_into_convolution",
    "rewrite",
]
