"""GroupQueryAttention, with its caches in place. Other forms are left to its lowering."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ortcore_cuda._kernels.launch import (
    BLOCK,
    C_TYPES,
    FLOATS,
    WARP,
    Launch,
    Step,
    address_of,
    planned,
)
from ortcore_cuda._stream import ErrorSite
from ortcore_providers import Call, ElementType, Node, Tensor

_MAX_HEAD_SIZE = 1024  # A block's partial results then take 32 of its 48 KiB of shared memory.
_INPUTS = 12
_PAST_KEY, _PAST_VALUE, _LASTS, _TOTAL, _POSITIONS, _BIAS = 3, 4, 5, 6, 9, 10
_INTEGERS = {_LASTS: ElementType.INT32, _TOTAL: ElementType.INT32, _POSITIONS: ElementType.INT64}


class _Sequences(NamedTuple):
    """As in grouped_attention.cu."""

    batch: int
    heads: int
    shared: int
    size: int
    tokens: int
    added: int
    capacity: int
    total: int

    @property
    def cache(self) -> tuple[int, ...]:
        return self.batch, self.shared, self.capacity, self.size


def _query_heads(node: Node) -> int:
    """Return the number of heads in the first input, which may hold K and V too."""
    given = node.attributes
    return int(given["num_heads"] + (0 if node.input(1) else 2 * given["kv_num_heads"]))


def _other_form(node: Node) -> str | None:
    given, kind = node.attributes, node.reads[0].element_type
    if (
        any(given.get(name) for name in ("qk_output", "sliding_window_cache"))
        or given.get("k_quant_type", "NONE") != "NONE"
        or any((node.input(_BIAS), *node.inputs[_INPUTS:], *node.outputs[3:]))
    ):
        return "the kernel has no bias, norms, scores, query lengths, or quantised or sliding cache"
    if kind not in FLOATS or any(
        value is not None and value.element_type is not _INTEGERS.get(index, kind)
        for index, value in enumerate(node.inputs)
    ):
        return "the kernel takes one float type, int32 lengths and int64 positions"
    window = given.get("local_window_size", -1)
    if window != -1 and (window <= 0 or not given.get("causal", 1)):
        return f"local_window_size is {window}, but must be -1, or positive and causal"
    if given["num_heads"] % given["kv_num_heads"]:
        return "num_heads is not a multiple of kv_num_heads"
    width = (node.reads[0].shape or (None,))[-1]
    if isinstance(width, int) and width > _MAX_HEAD_SIZE * _query_heads(node):
        return f"the kernel takes heads of at most {_MAX_HEAD_SIZE} elements"
    return None


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _rule(node: Node, *operands: Any) -> Any:
    """Check all that the kernels' addresses depend on, except the data that they check."""
    padded: tuple[Any, ...] = (*operands, *[None] * _INPUTS)[:_INPUTS]
    q, k, v, past, past_value, lasts, total, cosines, sines, positions, _, sinks = padded
    heads, shared = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    parts = _query_heads(node)
    _require(len(q) == 3 and q[2] and not q[2] % parts, f"Q must have 3 axes, and {parts} heads")
    batch, tokens, size = q[0], q[1], q[2] // parts
    _require(size <= _MAX_HEAD_SIZE, f"heads have {size} elements, over {_MAX_HEAD_SIZE}")
    _require(
        k == v and k in (None, (batch, tokens, shared * size), (batch, 0, shared * size)),
        f"K and V must each have {shared} heads of {size}, for Q's tokens or for none",
    )
    held, added = past[2] if past and len(past) == 4 else 0, tokens if k is None else k[1]
    _require(
        past == past_value and past in (None, (batch, shared, held, size)),
        f"each cache must have the shape [{batch}, {shared}, length, {size}]",
    )
    _require(total.size == 1 and math.prod(lasts) == batch, f"it needs 1 total and {batch} lengths")
    total = int(total.item())
    _require(
        tokens <= total <= held + added,
        f"total_sequence_length is {total}, with room for {held} tokens and {added} new ones",
    )
    _require(sinks is None or math.prod(sinks) == heads, f"there must be {heads} sinks")
    if node.attributes.get("do_rotary"):
        _require(
            cosines and cosines == sines and len(cosines) == 2 and 0 < cosines[1] <= size // 2,
            f"the cosines and the sines must have one shape, [positions, at most {size // 2}]",
        )
        _require(cosines[0], "there are no cosines")
        _require(
            positions in (None, (batch, tokens)) or (tokens == total and math.prod(positions)),
            f"position_ids must have the shape [{batch}, {tokens}]",
        )
    s = _Sequences(batch, heads, shared, size, tokens, added, max(held, total), total)
    return [(batch, tokens, heads * size), s.cache, s.cache, ()], s


def _append(call: Call[_Sequences], q: Tensor, is_packed: bool, cosines: Tensor | None) -> Launch:
    s, subject = call.geometry, str(call.node)
    layout = [q.shape[2], s.shared * s.size, 0, 0]
    if is_packed:
        layout[1:] = q.shape[2], s.heads * s.size, (s.heads + s.shared) * s.size
    rows, angles = (0, 0) if cosines is None else cosines.shape
    words = [*s, *layout, angles, rows, call.attributes.get("rotary_interleaved", 0)]
    site = ErrorSite(
        lambda position, rows: f"{subject} has cosines for {rows} positions, but needs {position}."
    )
    threads = s.batch * s.tokens * (s.heads + 2 * s.shared) * WARP
    kernel = f"AppendTokens<{C_TYPES[q.element_type]}>"
    return Launch(call, "grouped_attention", kernel, 10, words, threads, site=site)


def _attend(call: Call[_Sequences], q: Tensor) -> Launch:
    s, given, subject = call.geometry, call.attributes, str(call.node)
    words = [*s, given.get("causal", 1), given.get("local_window_size", -1)]
    words += [given.get("smooth_softmax") == 1, float(given.get("scale") or s.size**-0.5)]
    words += [float(given.get("softcap", 0))]
    site = ErrorSite(
        lambda last, total: (
            f"{subject} was given {last} in seqlens_k, but total_sequence_length is {total}."
        )
    )
    kernel = f"AttendToCache<{C_TYPES[q.element_type]}, {-(-s.size // WARP)}>"
    threads = s.batch * s.tokens * s.heads * BLOCK
    return Launch(call, "grouped_attention", kernel, 6, words, threads, site=site)


@planned(
    "com.microsoft.GroupQueryAttention",
    dtypes=(*FLOATS, *_INTEGERS.values()),
    decline=_other_form,
    rule=_rule,
    host=[_TOTAL],
    optional_outputs=True,
    in_place={1: _PAST_KEY, 2: _PAST_VALUE},
)
def grouped_attention(call: Call[_Sequences], *inputs: Any) -> Step:
    s, count, rotates = call.geometry, len(inputs), call.attributes.get("do_rotary")
    q, past, kind = inputs[0], inputs[_PAST_KEY], inputs[0].element_type
    words = [*s, 0 if past is None else past.shape[2]]
    kernel = f"CarryCache<{C_TYPES[kind]}>"
    carry = Launch(call, "grouped_attention", kernel, 3, words, math.prod(s.cache))
    append = _append(call, q, inputs[1] is None, inputs[7] if rotates else None)
    attend = _attend(call, q)

    def step(call: Call, *tensors: Any) -> None:
        padded = (*tensors[:count], *[None] * _INPUTS)[:_INPUTS]
        q, k, v, past_key, past_value, lasts, _, cosines, sines, positions, _, sinks = padded
        y, *presents = [*tensors[count:], None, None][:3]
        caches = [call.context.empty(kind, s.cache) if each is None else each for each in presents]
        for past, cache in zip((past_key, past_value), caches, strict=True):
            if address_of(past) != address_of(cache):
                carry(call, past, lasts, cache)
        k, v = (q, q) if k is None else (k, v)
        cosines, sines, positions = (cosines, sines, positions) if rotates else (None, None, None)
        queries = call.context.empty(ElementType.FLOAT, (s.batch, s.tokens, s.heads, s.size))
        append(call, q, k, v, cosines, sines, lasts, positions, queries, *caches)
        # Without the output, this would still be the kernel that reports a bad length.
        y = call.context.empty(kind, queries.shape) if y is None else y
        attend(call, queries, *caches, sinks, lasts, y)

    return step
