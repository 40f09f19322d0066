"""Computes nodes whose inputs are all constant, within limits that no model can raise.

Work is counted in bytes read and written and in multiplications, not in seconds, so that the same
model always gives the same graph. A node that is over a limit, or that fails, is left to be run.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from ortcore._simplify.half_precision import UnroundedConstants, fits_float16
from ortcore_providers import (
    Array,
    Constant,
    ElementType,
    Node,
    OrtError,
    Tensor,
    TensorType,
    Value,
)
from ortcore_providers._for_core import can_evaluate, constant_shapes, evaluate, run_reference

MAX_RESULT_BYTES = 1 << 20
"""The largest result that is computed at once and kept, if it outgrows each of its inputs."""
MAX_TABLE_BYTES = 4 << 20
"""The same for one that does not, such as a table of positions that goes through a projection."""
WORK_BYTES = 64 << 20
WORK_PER_WEIGHT_BYTE = 32
"""All folding may move `WORK_BYTES`, and this many more for each byte of the model that it uses."""

_WEIGHT_BYTES = 16 << 10  # A result of anything larger is computed only when it is read.
_MAX_GROWTH = 4  # Of such a result over its inputs: a Cast from int8 to float32.
_MULTIPLICATIONS_PER_BYTE = 32  # The multiplications that BLAS does while a byte is moved.
# The work of reading a deferred result, in units of its size. It also bounds the recursion.
_MAX_PASSES = 24

_VIEWS = ("Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_ELEMENTWISE = ("Abs", "Add", "Cast", "Mul", "Neg", "Reciprocal", "Sqrt", "Sub")

# What onnx.reference may fold: deterministic, and quick for the size of its inputs and outputs.
# Quantisation is left out, because providers fuse it with what follows.
_REFERENCE_OPERATORS = """Acos Acosh ArgMax ArgMin Asin Asinh Atan Atanh BitCast BitShift BitwiseAnd
    BitwiseNot BitwiseOr BitwiseXor Cast Cosh CumSum DepthToSpace Elu Erf EyeLike GatherElements
    GatherND Gelu Gemm HardSigmoid HardSwish IsInf LayerNormalization LeakyRelu LogSoftmax
    LpNormalization MatMul Mean OneHot PRelu Pad ReduceL1 ReduceL2 ReduceMean ReduceSumSquare Relu
    ScatterElements ScatterND Sigmoid Sinh Softmax Softplus Softsign SpaceToDepth Tan"""
_BY_REFERENCE = frozenset(_REFERENCE_OPERATORS.split())
# These may read a weight of any size. Weight normalisation is exported as ReduceL2, Div and Mul.
_REDUCTIONS = ("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSumSquare")


class ConstantFolder:
    """Folds the nodes of one model."""

    def __init__(self, densified: Collection[Constant]) -> None:
        self._allowance = WORK_BYTES
        self._unrounded = UnroundedConstants()
        # The work of reading each constant met so far. A sparse one is met now, so that its zeros,
        # which take no room in the model, add nothing to the allowance.
        self._costs = {constant: _footprint(constant) for constant in densified}

    def fold(self, node: Node) -> list[Value | None] | None:
        """Return constants for a node's outputs, or None to keep the node."""
        sources = [value.constant for value in node.reads if value.constant is not None]
        if len(sources) < len(node.reads) or node.operator in ("Shape", "SequenceMap"):
            return None
        if any(value.element_type is ElementType.STRING for value in node.reads + node.writes):
            return None  # The number of strings says nothing of their bytes.
        on_host = can_evaluate(node)
        if not on_host and node.operator not in _BY_REFERENCE:
            return None
        for source in sources:
            if source not in self._costs:
                self._costs[source] = _footprint(source)
                self._allowance += WORK_PER_WEIGHT_BYTE * _footprint(source)
        cost = sum(self._costs[source] for source in sources)
        largest = max(map(_footprint, sources), default=0)
        try:
            results = None
            if on_host and largest > _WEIGHT_BYTES:
                results = self._defer(node, cost, sum(map(_footprint, sources)))
            is_quick = on_host or largest <= MAX_TABLE_BYTES or node.operator in _REDUCTIONS
            if results is None and is_quick and self._spend(cost):
                results = self._compute(node, on_host, largest)
        except OrtError:
            return None
        if results is None:
            return None
        return [
            value and Value(value.name, TensorType(result.element_type, result.shape), result)
            for value, result in zip(node.outputs, results, strict=True)
        ]

    def _spend(self, nbytes: int) -> bool:
        if nbytes > self._allowance:
            return False
        self._allowance -= nbytes
        return True

    def _compute(self, node: Node, on_host: bool, largest: int) -> list[Constant] | None:
        if (shapes := constant_shapes(node)) is None:
            return None
        # Checking the shapes also stops NumPy from broadcasting operands that are malformed.
        # An empty result may still be made from large intermediates.
        size = sum(math.prod(n if on_host else max(n, 1) for n in shape) for shape in shapes)
        width = max(v.element_type.dtype.itemsize for v in node.writes if v.element_type)
        if size * width > max(MAX_RESULT_BYTES, min(largest, MAX_TABLE_BYTES)):
            return None
        if not self._spend(size * (width + _matmul_work(node))):
            return None
        wide = self._unrounded.widen(node)
        arrays = evaluate(wide, _operands(wide)) if on_host else run_reference(wide)
        if arrays is None:
            return None
        pairs = zip(node.outputs, arrays, strict=True)
        results = list(filter(None, (self._unrounded.rounded(node, *pair) for pair in pairs)))
        if len(results) < len(arrays):
            return None  # The provider may keep in float32 what float16 cannot hold.
        self._costs.update({result: _footprint(result) for result in results})
        return results

    def _defer(self, node: Node, cost: int, source_bytes: int) -> list[Constant] | None:
        """Return constants that are computed at each read, so that no weight is held twice."""
        shapes = constant_shapes(node) if _cannot_fail(node) else None
        element_type = node.writes[0].element_type
        if shapes is None or element_type is None:
            return None

        def deferred(index: int) -> Constant:
            def read() -> Tensor:
                return Tensor.from_numpy(evaluate(node, _operands(node))[index])

            return Constant(element_type, shapes[index], read)

        results = [deferred(index) for index in range(len(shapes))]
        total = sum(map(_footprint, results))
        if not _WEIGHT_BYTES < total <= _MAX_GROWTH * source_bytes or cost > _MAX_PASSES * total:
            return None
        if not self._spend(cost * len(results) + total):
            return None
        if element_type is ElementType.FLOAT16 and node.op_type not in (*_VIEWS, "Concat"):
            wide = self._unrounded.widen(node)
            if not fits_float16(evaluate(wide, _operands(wide))[0]):
                return None
        self._costs.update({result: cost + _footprint(result) for result in results})
        return results


def _footprint(constant: Constant) -> int:
    return constant.size * constant.element_type.dtype.itemsize


def _matmul_work(node: Node) -> int:
    """Return the cost, in bytes, of the multiplications behind each element of a matmul."""
    if node.op_type not in ("Gemm", "MatMul") or not (first := node.reads[0].constant):
        return 0
    depth = math.prod(first.shape[:1] if node.attributes.get("transA") else first.shape[-1:])
    return depth // _MULTIPLICATIONS_PER_BYTE if first.element_type is ElementType.FLOAT else depth


def _operands(node: Node) -> list[Array | None]:
    arrays = {value: value.constant.numpy() for value in node.reads if value.constant}
    return [None if value is None else arrays[value] for value in node.inputs]


def _cannot_fail(node: Node) -> bool:
    """Whether a node whose shapes fit is sure to succeed, whatever its inputs hold."""
    if node.op_type == "Div":
        element_type = node.writes[0].element_type
        return element_type is not None and element_type.dtype.kind == "f"
    return node.op_type in (*_VIEWS, *_ELEMENTWISE, "Concat")
