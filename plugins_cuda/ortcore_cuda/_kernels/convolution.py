"""Convolutions on cuDNN."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_cuda._kernels.elementwise import epilogue
from ortcore_cuda._kernels.launch import (
    Shape,
    Step,
    address_of,
    alignment_of,
    planned,
    workspace,
)
from ortcore_cuda._kernels.movement import copy, fill
from ortcore_cuda._kernels.pooling import channels_first, channels_last
from ortcore_cuda._libraries import cudnn
from ortcore_cuda._libraries.cudnn_graphs import ALIGNMENT, Convolution
from ortcore_cuda._stream import Command
from ortcore_cuda._tuning import fastest
from ortcore_providers import (
    Array,
    Call,
    CompileContext,
    ElementType,
    Fail,
    Node,
    Tensor,
    Window,
    shape_rule,
    strides_of,
)

_TIMED_ENGINES = 12
_MODES = {"EXHAUSTIVE": ("A", "FALLBACK"), "HEURISTIC": ("A", "FALLBACK"), "DEFAULT": ("FALLBACK",)}
_INEXACT = ("DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "FFT", "NONDETERMINISTIC")
# Winograd's method lets a large input leak past a masked tap, or out of its window.
_WINOGRAD = ("WINOGRAD", "WINOGRAD_TILE_4x4", "WINOGRAD_TILE_6x6", "WINOGRAD_TILE_13x13")
_BELOW_FLOAT32 = ("TENSOR_CORE",)  # On float32, a tensor core means TF32.
_COMPILED = "BEHAVIOR_NOTE_RUNTIME_COMPILATION"
_KEEPS_NAN = "NUMERICAL_NOTE_STRICT_NAN_PROP"


def unwanted_notes(problem: Convolution, use_tf32: bool) -> list[str]:
    exact = problem.element_type is ElementType.FLOAT and not use_tf32
    return [f"NUMERICAL_NOTE_{note}" for note in _INEXACT + _WINOGRAD + _BELOW_FLOAT32 * exact]


def _command(call: Call, plan: cudnn.Plan, addresses: Sequence[int]) -> Command:
    scratch = address_of(workspace(call, plan.workspace_nbytes))
    return functools.partial(plan.launch, addresses, scratch)


def _choose(call: Call, problem: Convolution, addresses: Sequence[int]) -> cudnn.Plan | None:
    backend = call.backend
    library, search = backend.toolkit.cudnn, backend.options.cudnn_conv_algo_search
    notes = unwanted_notes(problem, backend.options.use_tf32)
    try:
        operations = problem.describe(library)
    except cudnn.Unsupported:
        return None
    modes, required = _MODES[search], []
    if problem.relu:
        # Only an engine with this note promises that its Relu keeps a NaN. Often just a fallback
        # engine has it, and one kernel saved is no reason to give up the suggested engines.
        modes, required = tuple(mode for mode in modes if mode != "FALLBACK"), [_KEEPS_NAN]
    # An engine that compiles takes about a second. A separate epilogue kernel costs less.
    is_fused = len(operations) > 1
    for unwanted in ([*notes, _COMPILED], notes)[: 1 if is_fused else 2]:
        found = cudnn.plans(
            library, operations, modes, unwanted, backend.max_workspace_nbytes, required
        )
        plans = list(itertools.islice(found, _TIMED_ENGINES if search == "EXHAUSTIVE" else 1))
        if len(plans) == 1:
            return plans[0]
        if plans:
            stream: Any = call.context.stream
            candidates = [functools.partial(_command, call, plan, addresses) for plan in plans]
            return plans[fastest(candidates, stream.live)]
    return None


def _attempt(call: Call, problem: Convolution, *tensors: Tensor | None) -> bool:
    """Queue the convolution of X, W, the bias, the residual and Y, if cuDNN has an engine."""
    addresses, engines = list(map(address_of, tensors)), call.backend.engines
    if (alignment := alignment_of(addresses, ALIGNMENT)) != problem.alignment:
        problem = dataclasses.replace(problem, alignment=alignment)
    if problem not in engines:
        engines[problem] = _choose(call, problem, addresses)
    if (plan := engines[problem]) is not None:
        stream: Any = call.context.stream
        stream.submit(_command(call, plan, addresses))
    return plan is not None


def _convolve(call: Call, problem: Convolution, x: Tensor, w: Tensor, y: Tensor) -> None:
    if not x.size or not w.size:
        fill(call, y.size)(call, y)
    elif not _attempt(call, problem, x, w, None, None, y):
        raise Fail(
            f"cuDNN has no engine for {call.node} ({problem}) within "
            f"{call.backend.max_workspace_nbytes} bytes of workspace."
        )


def _unusual(node: Node) -> str | None:
    shape = node.reads[-1 if len(node.reads) == 1 else 1].shape
    if shape is None or not 3 <= len(shape) <= 5:
        return "the weight is not known to have 1, 2 or 3 spatial axes"
    return None


@planned("Conv", decline=_unusual)
def conv(call: Call[Window], x: Tensor, w: Tensor, bias: Tensor | None = None) -> Step:
    """Any convolution, with the channels second."""
    window = call.geometry
    y, shapes = call.output.shape, [x.shape, w.shape, call.output.shape]
    padding = None
    if window.before != window.after:
        # Few engines pad unevenly, so the input is padded with zeros first.
        sizes = zip(x.shape[2:], window.before, window.after, strict=True)
        shapes[0] = padded = (*x.shape[:2], *map(sum, sizes))
        strides = strides_of(padded)
        start = sum(n * stride for n, stride in zip(window.before, strides[2:], strict=True))
        frame = fill(call, math.prod(padded))
        padding = padded, frame, copy(call, x.shape, strides_of(x.shape), strides, (0, start))
        none = (0,) * len(window.kernel)
        window = dataclasses.replace(window, before=none, after=none)
    if len(window.kernel) == 1:  # cuDNN has two or three spatial axes.
        shapes = [(*shape[:2], 1, shape[2]) for shape in shapes]
        parts = zip((1, 1, 1, 0, 0), dataclasses.astuple(window), strict=True)
        window = Window(*[(first, *part) for first, part in parts])
    problem = Convolution(x.element_type, shapes[0], shapes[1], shapes[2], window)
    add = None if bias is None else epilogue(call, y, [y[1:2] + (1,) * (len(y) - 2)])

    def step(call: Call, x: Tensor, w: Tensor, *others: Tensor) -> None:
        if padding is not None:
            shape, frame, inset = padding
            x, unpadded = call.context.empty(x.element_type, shape), x
            frame(call, x)
            inset(call, unpadded, x)
        _convolve(call, problem, x, w, others[-1])
        if add is not None:
            add(call, others[-1], *others)

    return step


def _fused_rule(
    node: Node, x: Shape, w: Shape, bias: Shape | None = None, residual: Shape | None = None
) -> Any:
    is_last = node.attributes["channels_last"]
    x = channels_first(x) if is_last else x
    (y,), window = shape_rule("Conv")(node, x, w, bias)
    stored = channels_last(y) if is_last else y
    return shape_rule("Sum")(node, stored, residual or ())[0], ((x, w, y), window, stored)


def _pack(backend: Any, node: Node, context: CompileContext) -> Tensor:
    w = node.inputs[1]
    assert w is not None
    assert w.constant is not None

    if not node.attributes["channels_last"]:
        return context.weight(w)

    def pack(arrays: Sequence[Array], target: Array) -> None:
        target[:] = np.ascontiguousarray(arrays[0].transpose(0, 2, 3, 1)).reshape(-1).view(np.uint8)

    buffer = context.packed_weight([w], "channels last", w.constant.nbytes, pack)
    return Tensor(buffer, w.constant.element_type, channels_last(w.constant.shape))


@planned("ortcore_cuda.Conv", rule=_fused_rule, prepare=_pack, packs=[1])
def fused_conv(
    call: Call, x: Tensor, w: None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Step:
    """activation(Conv(x, w) + bias + residual), for images and a constant weight."""
    (source, weight, result), window, raw_shape = call.geometry
    relu, is_last = bool(call.attributes["activation"]), call.attributes["channels_last"]
    plain = Convolution(x.element_type, source, weight, result, window, is_last)
    fused = None
    if x.size and (residual is None or residual.shape == raw_shape):
        extras = {"has_bias": bias is not None, "has_residual": residual is not None}
        fused = dataclasses.replace(plain, **extras, relu=relu)  # type: ignore[arg-type]

    def step(call: Call, x: Tensor, _: None, *others: Any) -> None:
        (*addends, y), w = others, call.prepared
        if fused is not None and _attempt(call, fused, x, w, *[*addends, None, None][:2], y):
            return
        addends = [addend for addend in addends if addend is not None]
        if epilogue not in call.cache:
            shapes = [addend.shape for addend in addends]
            if others[0] is not None and len(others) > 1 and not is_last:
                shapes[0] += (1, 1)  # The bias.
            call.cache[epilogue] = epilogue(call, raw_shape, shapes, relu)
        raw = y if y.shape == raw_shape else call.context.empty(y.element_type, raw_shape)
        _convolve(call, plain, x, w, raw)
        call.cache[epilogue](call, raw, *addends, y)

    return step
