"""onnxruntime's layers that are a few of ONNX's own, and so run as their shared lowerings."""

from __future__ import annotations

from ortcore_cpu._composites import add_lowering, composite, shared
from ortcore_cpu._quantized import BYTES
from ortcore_cpu._types import FLOAT32, FLOATS, MOVABLE, SIGNED
from ortcore_providers import ElementType, Node, NodeBuilder

composite("SimplifiedLayerNormalization")(add_lowering)
shared("BiasGelu FastGelu Gelu QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization")
shared("BiasSoftmax FusedConv FusedGemm GatedAdd LinearAttentionGate")
shared("EmbedLayerNormalization QEmbedLayerNormalization", {ElementType.INT32})

# The steps keep channels last in memory, so the Transposes around an image move nothing.
shared("NhwcMaxPool QLinearAveragePool QLinearConv QLinearGlobalAveragePool", BYTES)
shared("QLinearLeakyRelu QLinearSigmoid QLinearSoftmax", BYTES)
shared("QLinearConcat", FLOAT32)
shared("QLinearWhere", {ElementType.BOOL})

shared("ConvTransposeWithDynamicPads GridSample Pad")
shared("ExpandDims GatherND Trilu Unique", MOVABLE)
shared("MatMulInteger16", {ElementType.INT16, ElementType.UINT16})
shared("Range", FLOATS | SIGNED)


@composite("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(node: Node, build: NodeBuilder) -> None:
    """A Transpose needs its operand's rank, but the CPU's own matmul does not."""
    given = node.attributes
    swaps = {name: 1 for name in ("transA", "transB") if given.get(name)}
    has_ranks = all(value.shape is not None for value in node.reads)
    if has_ranks or not swaps or given.get("transBatchA") or given.get("transBatchB"):
        add_lowering(node, build)
        return
    y = build.add("ortcore_cpu.TransposedMatMul", *node.inputs, into=None, **swaps)
    build.become("Mul", y, given.get("alpha", 1.0))
