"""Matmuls: on cuBLASLt, except for integers and float64."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

from ortcore_cuda._kernels.elementwise import chain, epilogue
from ortcore_cuda._kernels.formulas import Formula
from ortcore_cuda._kernels.launch import (
    C_TYPES,
    INTEGERS,
    Launch,
    Shape,
    Step,
    Walk,
    address_of,
    alignment_of,
    planned,
    workspace,
)
from ortcore_cuda._kernels.movement import copy, fill
from ortcore_cuda._libraries.cublaslt import Algorithm, MatmulPlan, Problem
from ortcore_cuda._stream import Command
from ortcore_providers import (
    Call,
    ElementType,
    Fail,
    MatMulSizes,
    Node,
    Tensor,
    shape_rule,
    strides_of,
)

_WORKSPACE_NBYTES = 32 << 20  # What NVIDIA advises for Hopper.
_TUNING_CANDIDATES = 16


class Matmul:
    """One matmul problem, with cuBLASLt's algorithms for each alignment that its operands have."""

    def __init__(self, call: Call, alpha: float = 1.0, **problem: Any) -> None:
        kind = call.output.element_type
        tf32 = call.backend.options.use_tf32 and kind is ElementType.FLOAT
        self._problem = Problem(kind, tf32=tf32, **problem)
        self._alpha = alpha
        self._found: dict[int, tuple[MatmulPlan, list[Algorithm]]] = {}

    def attempt(self, call: Call, *tensors: Tensor | None) -> bool:
        """Queue the matmul, given A, B, the bias, C and D. Return whether cuBLASLt has a kernel."""
        backend, addresses = call.backend, tuple(map(address_of, tensors))
        alignment = alignment_of(addresses, 256)
        if alignment not in self._found:
            problem = dataclasses.replace(self._problem, alignment=alignment)
            plan = MatmulPlan(backend.toolkit.cublaslt, problem)
            count = _TUNING_CANDIDATES if backend.tuner.enabled else 1
            limit = min(_WORKSPACE_NBYTES, backend.max_workspace_nbytes)
            self._found[alignment] = plan, plan.algorithms(count, limit, addresses[2])
        plan, algorithms = self._found[alignment]
        if not algorithms:
            return False

        def command(algorithm: Algorithm) -> Command:
            scratch = address_of(workspace(call, algorithm.workspaceSize))
            return functools.partial(plan.launch, algorithm, self._alpha, addresses, scratch)

        stream: Any = call.context.stream
        choice = 0
        if backend.tuner.enabled:
            candidates = [functools.partial(command, algorithm) for algorithm in algorithms]
            choice = backend.tuner.choose("Gemm", str(plan.problem), candidates, stream.live)
        stream.submit(command(algorithms[choice]))
        return True

    def __call__(self, call: Call, a: Tensor, b: Tensor, y: Tensor) -> None:
        if not self._problem.k:
            fill(call, y.size)(call, y)
        elif not self.attempt(call, a, b, None, None, y):
            raise Fail(f"cuBLASLt has no kernel for {call.node} ({self._problem}).")


def _sizes(
    call: Call[MatMulSizes], a: Shape, b: Shape, transpose_a: bool = False
) -> dict[str, int]:
    batch, m, k, n = call.geometry
    count = math.prod(batch)
    if math.prod(b[:-2]) == 1 and not transpose_a:
        return {"m": count * m, "k": k, "n": n}
    a_stride, b_stride = m * k * (math.prod(a[:-2]) > 1), k * n * (math.prod(b[:-2]) > 1)
    return {"m": m, "k": k, "n": n, "batch": count, "a_stride": a_stride, "b_stride": b_stride}


@planned("MatMul")
def matmul(call: Call[MatMulSizes], a: Tensor, b: Tensor) -> Step:
    batch = call.geometry.batch
    multiply = Matmul(call, **_sizes(call, a.shape, b.shape))
    # cuBLASLt has one batch stride, so an operand that is only partly broadcast is expanded first.
    spreads: dict[int, tuple[Launch, Shape]] = {}
    for index, x in enumerate((a, b)):
        if x.size and math.prod(x.shape[:-2]) not in (1, math.prod(batch)):
            shape = batch + x.shape[-2:]
            spreads[index] = copy(call, shape, strides_of(x.shape, shape)), shape

    def step(call: Call, *tensors: Tensor) -> None:
        operands = list(tensors)
        for index, (launch, shape) in spreads.items():
            operands[index] = call.context.empty(tensors[index].element_type, shape)
            launch(call, tensors[index], operands[index])
        multiply(call, *operands)

    return step


@planned("MatMul", dtypes=(*INTEGERS, ElementType.DOUBLE))
def plain_matmul(call: Call[MatMulSizes], a: Tensor, b: Tensor) -> Step:
    batch, m, k, n = call.geometry
    rows = [*[m * k * step for step in strides_of(a.shape[:-2], batch)], k, 0]
    columns = [*[k * n * step for step in strides_of(b.shape[:-2], batch)], 0, 1]
    walk, kind = Walk.over((*batch, m, n), rows, columns), a.element_type
    # Signed overflow is undefined in C++, so integers wrap as unsigned ones.
    total = "double" if kind is ElementType.DOUBLE else "u64" if kind.bits == 64 else "unsigned"
    kernel = f"PlainMatmul<{C_TYPES[kind]}, {total}, {walk.type}>"
    return Launch(call, "matmul", kernel, 3, [k, n, *walk.words], walk.size)


@planned("Gemm")
def gemm(call: Call[MatMulSizes], a: Tensor, b: Tensor, c: Tensor | None = None) -> Step:
    given, y = call.attributes, call.output
    transpose_a = bool(given["transA"]) and len(a.shape) > 1
    problem: dict[str, Any] = _sizes(call, a.shape, b.shape, transpose_a)
    problem.update(transpose_a=transpose_a, transpose_b=bool(given["transB"]))
    multiply = Matmul(call, given["alpha"], **problem)
    if c is None or not given["beta"]:
        return lambda call, a, b, *others: multiply(call, a, b, others[-1])
    formula = Formula("{0} + {beta} * {1}", (0, 1), y.element_type, (("beta", given["beta"]),))
    add = chain(call, [formula], [(y.element_type, y.shape), (c.element_type, c.shape)], y.shape)

    def step(call: Call, a: Tensor, b: Tensor, c: Tensor, y: Tensor) -> None:
        multiply(call, a, b, y)
        add(call, y, c, y)

    return step


def _linear_rule(
    node: Node, x: Shape, w: Shape, bias: Shape | None = None, residual: Shape | None = None
) -> Any:
    (product,), geometry = shape_rule("Gemm")(node, x, w)
    return shape_rule("Sum")(node, product, residual or ())[0], (product, geometry)


@planned("ortcore_cuda.Linear", rule=_linear_rule)
def linear(
    call: Call, x: Tensor, w: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Step:
    """x @ w + bias + residual, where the bias is a vector and w a matrix."""
    product, (batch, m, k, n) = call.geometry
    problem = {"m": math.prod(batch) * m, "k": k, "n": n, "transpose_b": call.attributes["transB"]}
    plain, fused = Matmul(call, **problem), None
    if k and (residual is None or residual.shape == product):
        extras = {"has_bias": bias is not None, "has_c": residual is not None}
        fused = Matmul(call, **problem, **extras)

    def step(call: Call, x: Tensor, w: Tensor, *others: Any) -> None:
        *addends, y = others
        if fused is not None and fused.attempt(call, x, w, *[*addends, None, None][:2], y):
            return
        addends = [addend for addend in addends if addend is not None]
        if epilogue not in call.cache:
            shapes = [addend.shape for addend in addends]
            call.cache[epilogue] = epilogue(call, product, shapes)
        raw = y if y.shape == product else call.context.empty(y.element_type, product)
        plain(call, x, w, raw)
        call.cache[epilogue](call, raw, *addends, y)

    return step
