"""Graph rewrites: the driver, and the patterns that several providers want."""

from ortcore_providers._passes import activation, attention, layout, normalization
from ortcore_providers._passes.driver import Rewrite, RewriteContext, apply_rewrites, rewrite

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
"""Rules that tidy Transpose and Reshape, and make LayerNormalization, RMSNormalization, Gelu,
Swish and `ortcore.Attention` nodes. Choose among those with `apply_rewrites(accept=...)`."""

__all__ = ["STANDARD_REWRITES", "Rewrite", "RewriteContext", "apply_rewrites", "rewrite"]
