"""`ortcore.Attention`: cuDNN's flash attention where it applies, and otherwise our own kernel."""

from __future__ import annotations

import ctypes
from typing import Any

from ortcore_cuda._kernels.launch import (
    BLOCK,
    C_TYPES,
    WARP,
    Launch,
    Shape,
    Step,
    address_of,
    alignment_of,
    planned,
    workspace,
)
from ortcore_cuda._libraries import cudnn, cudnn_graphs
from ortcore_providers import AttentionSizes, Call, ElementType, Node, Tensor, strides_of

MAX_HEAD_SIZE = 256  # Our kernel's tiles must fit in 48 KiB of shared memory.
_MAX_CUDNN_HEAD_SIZE = 128
# cuDNN compiles for each shape, which takes longer than our kernel would on fewer scores.
_MIN_CUDNN_SCORES = 128 * 128
# The cuda extra's lowest version. The process may have loaded an older cuDNN, as PyTorch's, and
# those before 9.13 have no attention operation. All of cuDNN 9 has the convolutions that we use.
_MIN_CUDNN_VERSION = 9_15_00


def _too_wide(node: Node) -> str | None:
    sizes: list[Any] = [node.attributes["head_size"], node.attributes["value_head_size"]]
    if not sizes[0]:
        sizes = [(value.shape or (None,))[-1] for value in node.inputs[:3] if value is not None]
    if any(isinstance(size, int) and size > MAX_HEAD_SIZE for size in sizes):
        return f"the attention kernel takes heads of at most {MAX_HEAD_SIZE} elements"
    return None


def _by_heads(shape: Shape, head_size: int) -> tuple[Shape, Shape]:
    """Return a tensor's shape and strides as [batch, heads, length, head size]."""
    if len(shape) == 4:
        return shape, tuple(strides_of(shape))
    batch, length, width = shape
    return (batch, width // head_size, length, head_size), (length * width, head_size, width, 1)


@planned("ortcore.Attention", decline=_too_wide)
def attention(
    call: Call[AttentionSizes], q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> Step:
    batch, heads, queries, keys, head_size, value_size = call.geometry
    if (widest := max(head_size, value_size)) > MAX_HEAD_SIZE:
        raise ValueError(
            f"heads have {widest} elements, but the fused kernel takes {MAX_HEAD_SIZE}. "
            "Declare the size in the model, or set graph_optimization_level to ORT_ENABLE_BASIC"
        )
    sizes = head_size, head_size, value_size, value_size
    views = [_by_heads(x.shape, n) for x, n in zip((q, k, v, call.output), sizes, strict=True)]
    words = [*call.geometry, call.attributes["zero_nan"], float(call.attributes["scale"])]
    for shape, strides in views:
        words += [0 if shape[axis] == 1 else strides[axis] for axis in range(3)]
    words += strides_of(() if mask is None else mask.shape, (batch, heads, queries, keys))
    kernel = f"Attention<{C_TYPES[q.element_type]}, {-(-widest // WARP)}>"
    threads = batch * heads * -(-queries * WARP // BLOCK) * BLOCK
    launch = Launch(call, "attention", kernel, 5, words, threads)
    if mask is not None:
        return launch

    plan, scale = _flash(call, views), ctypes.c_float(call.attributes["scale"])

    def step(call: Call, q: Tensor, k: Tensor, v: Tensor, y: Tensor) -> None:
        *sources, target = addresses = [x.address for x in (q, k, v, y)]
        if plan is None or alignment_of(addresses, 16) < cudnn_graphs.ALIGNMENT:
            launch(call, q, k, v, None, y)
            return
        scratch = address_of(workspace(call, plan.workspace_nbytes))
        stream: Any = call.context.stream
        stream.submit(
            lambda handle: plan.launch([*sources, ctypes.addressof(scale), target], scratch, handle)
        )

    return step


def _flash(call: Call[AttentionSizes], views: list[tuple[Shape, Shape]]) -> cudnn.Plan | None:
    batch, heads, queries, keys, *sizes = call.geometry
    backend, element_type = call.backend, call.output.element_type
    library = backend.toolkit.cudnn
    if (
        element_type is ElementType.FLOAT
        or library.version < _MIN_CUDNN_VERSION
        or call.attributes["zero_nan"]
        or queries * keys < _MIN_CUDNN_SCORES
        or any(size % 8 or size > _MAX_CUDNN_HEAD_SIZE for size in sizes)
        or any(shape[:2] != (batch, heads) for shape, _ in views)
    ):
        return None
    problem = cudnn_graphs.Attention(element_type, *zip(*views, strict=True))
    if problem not in backend.engines:
        try:
            operations = problem.describe(library)
        except cudnn.Unsupported:
            return None
        found = cudnn.plans(library, operations, ["A"], (), backend.max_workspace_nbytes)
        backend.engines[problem] = next(found, None)
    plan: cudnn.Plan | None = backend.engines[problem]
    return plan
