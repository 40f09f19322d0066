"""The operators that can update a KV cache in place."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ortcore_providers import Array, ArrayOperation, ArrayTable, Node
from ortcore_torch._operators.attention import split_heads
from ortcore_torch._operators.common import Function, at_full_precision, require

OPERATORS = ArrayTable()


@OPERATORS.operator("TensorScatter", host=[2], in_place={0: 0})
def scatter_tokens(op: ArrayOperation) -> Function:
    axis, given = op.geometry, op.known(2)
    count, capacity = op.shape_of(1)[axis], op.shape[axis]
    starts = np.zeros(op.shape[0], np.int64) if given is None else given
    if op.attributes["mode"] != "circular":
        for start in starts.tolist():
            fits = 0 <= start <= capacity - count
            require(fits, f"{count} tokens from position {start} do not fit in {capacity}")
    rows = (starts[:, None] % capacity + np.arange(count)) % capacity
    sizes = [len(starts), *[count if each == axis else 1 for each in range(1, len(op.shape))]]
    index = op.constant(rows.reshape(sizes)).expand(op.shape_of(1))

    def compute(in_place: bool, cache: Any, update: Any) -> Any:
        return (cache.scatter_ if in_place else cache.scatter)(axis, index, update)

    return compute


class _Step(NamedTuple):
    """Sequences of a batch that have the same number of tokens."""

    items: slice
    kept: int
    """The tokens that were there before this step."""
    length: int
    """The tokens that are there after it. Only a first prompt can be padded beyond them."""


def _unusual_attention(node: Node) -> str | None:
    given = node.attributes
    for name in ("softcap", "qk_output", "sliding_window_cache", "kv_cache_bit_width"):
        if given.get(name):
            return f"it does not take {name}"
    if given.get("smooth_softmax") == 1 or not given.get("causal", 1):
        return "it has only the plain, causal softmax"
    if any(node.inputs[10:]) or any(node.outputs[3:]):
        return "it takes no bias, sinks, scales, norms or query lengths, and gives no scores"
    if (window := given.get("local_window_size", -1)) != -1 and window <= 0:
        return f"local_window_size is {window}"
    if given["num_heads"] % given["kv_num_heads"]:
        return "num_heads is not a multiple of kv_num_heads"
    return None


def _attention_rule(node: Node, *operands: Any) -> Any:
    """The geometry is the head size, the steps, the tokens' positions, and a cache's new shape."""
    padded: list[Any] = [*operands, None, None, None]
    q, k, v, past, past_value, lasts, total, cos, sin, given = padded[:10]
    heads, shared = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    parts = heads if k is not None else heads + 2 * shared
    require(len(q) == 3 and q[2] and not q[2] % parts, f"Q must have 3 axes, and {parts} heads")
    batch, tokens, size = q[0], q[1], q[2] // parts
    fits = k == v and k in (None, (batch, tokens, shared * size), (batch, 0, shared * size))
    require(fits, f"K and V must each have {shared} heads of {size}, for Q's tokens or for none")
    capacity = past[2] if past and len(past) == 4 else 0
    fits = past == past_value and past in (None, (batch, shared, capacity, size))
    require(fits, f"each cache must have the shape [{batch}, {shared}, length, {size}]")

    require(total.size == 1 and lasts.size == batch, f"it needs one total and {batch} lengths")
    total, lengths = int(total.item()), [last + 1 for last in lasts.ravel().tolist()]
    added = tokens if k is None else k[1]
    fits = tokens <= total <= capacity + added
    require(fits, f"total_sequence_length is {total}, with {capacity} past and {added} new tokens")
    for length in lengths:
        require(0 < length <= total, f"seqlens_k holds {length - 1}, but the total is {total}")
    steps = [_Step(slice(i, i + 1), max(n - tokens, 0), n) for i, n in enumerate(lengths)]
    positions = None
    if node.attributes.get("do_rotary"):
        fits = cos is not None and cos == sin and len(cos) == 2 and 2 * cos[1] <= size
        require(fits, f"the cosines and the sines must have one shape, [positions, {size // 2}]")
        positions = _positions(steps, tokens, total, given)
        outside = positions[(positions < 0) | (positions >= cos[0])]
        require(not outside.size, f"position {outside[:1]} is beyond the {cos[0]} cosines")
    if len(set(lengths)) == 1:
        steps = [steps[0]._replace(items=slice(None))]
    present = batch, shared, max(capacity, total), size
    return [(batch, tokens, heads * size), *[present] * 3], (size, steps, positions, present)


def _positions(steps: list[_Step], tokens: int, total: int, given: Array | None) -> Array:
    if given is None:
        return np.array([step.kept for step in steps], np.int64)[:, None] + np.arange(tokens)
    if tokens == total:  # For a first prompt, only the first of the positions is read.
        require(given.size, "position_ids is empty")
        return np.asarray(given.ravel()[:1, None] + np.arange(tokens))
    require(given.shape == (len(steps), tokens), "position_ids must have one for each token")
    return given


def _rotation(op: ArrayOperation, positions: Array) -> Function:
    """Return `rotate(cosines, sines, x)`."""
    index = op.constant(positions.astype(np.int64)[:, None])
    half, interleaved = op.shape_of(7)[1], op.attributes.get("rotary_interleaved")
    first, second = slice(0, half), slice(half, 2 * half)
    if interleaved:
        first, second = slice(0, 2 * half, 2), slice(1, 2 * half, 2)

    def rotate(cosines: Any, sines: Any, x: Any) -> Any:
        cos, sin, y = cosines[index], sines[index], x.clone()
        y[..., first].mul_(cos).addcmul_(x[..., second], sin, value=-1)
        y[..., second].mul_(cos).addcmul_(x[..., first], sin)
        return y

    return rotate


def _attender(op: ArrayOperation, step: _Step, tokens: int) -> Function:
    """Return `attend(q, keys, values)` for one step. It reads only the keys that a query sees."""
    window, scale = op.attributes.get("local_window_size", -1), op.attributes.get("scale") or None
    start = max(step.kept + 1 - window, 0) if window > 0 else 0
    is_causal, mask = tokens > 1, None
    if is_causal and (step.kept or 0 < window < tokens):  # PyTorch's own mask starts at key 0.
        own = np.minimum(step.kept + np.arange(tokens), step.length - 1)
        behind = own[:, None] - np.arange(start, step.length)
        is_causal, mask = False, op.constant((behind >= 0) & ((behind < window) | (window < 0)))

    def attend(q: Any, k: Any, v: Any) -> Any:
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True
        )

    guarded, seen = (
        at_full_precision(op, attend),
        (step.items, slice(None), slice(start, step.length)),
    )
    return lambda q, keys, values: guarded(q[step.items], keys[seen], values[seen])


@OPERATORS.operator(
    "com.microsoft.GroupQueryAttention",
    decline=_unusual_attention,
    rule=_attention_rule,
    host=[5, 6, 9],
    in_place={1: 3, 2: 4},
)
def grouped_attention(op: ArrayOperation) -> Function:
    (size, steps, positions, present), shape = op.geometry, op.shape
    heads, shared, tokens = op.attributes["num_heads"], op.attributes["kv_num_heads"], shape[1]
    rotate = None if positions is None or not tokens else _rotation(op, positions)
    attenders = [_attender(op, step, tokens) for step in steps]
    has_caches = any(op.node.outputs[1:])

    def extended(in_place: bool, past: Any, new: Any) -> Any:
        fits = past is not None and past.shape == present
        if fits and not new.shape[2]:  # A layer that borrows a cache finds all its keys there.
            return past
        cache = past if fits and in_place else new.new_zeros(present)
        for items, kept, length in steps:
            end = kept if new.shape[2] else length
            if cache is not past and end:
                cache[items, :, :end] = past[items, :, :end]
            cache[items, :, end : end + new.shape[2]] = new[items]
        return cache

    def compute(keys_in_place: bool, values_in_place: bool, *arrays: Any) -> Any:
        q, k, v, past_keys, past_values, cosines, sines = (*arrays, None, None)[:7]
        if k is None:
            q, k, v = split_heads(q, size).split([heads, shared, shared], 1)
        else:
            q, k, v = (split_heads(x, size) for x in (q, k, v))
        if rotate is not None:
            q, k = rotate(cosines, sines, q), rotate(cosines, sines, k) if k.shape[2] else k
        keys = extended(keys_in_place, past_keys, k)
        values = extended(values_in_place, past_values, v)
        parts = [attend(q, keys, values) for attend in attenders]
        y = (torch.cat(parts) if len(parts) > 1 else parts[0]).transpose(1, 2).reshape(shape)
        return (y, keys, values) if has_caches else y

    return compute
