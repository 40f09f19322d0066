"""Proves which sizes are equal, and what the small tensors that carry sizes hold.

A model's dimension names prove nothing, so each unknown size gets a symbol where it first appears
and is followed from there. What is found holds for every run that does not fail.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Sequence
from typing import Any, TypeAlias

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value

Size: TypeAlias = int | frozenset[int]
"""A number, or the broadcast of a set of unknown sizes. Equal ones are equal in every run."""
Sizes: TypeAlias = tuple[Size, ...]
_Partial: TypeAlias = Sequence[Size | None]
_Contents: TypeAlias = tuple[Size | None, ...]

_INTEGERS = (ElementType.INT64, ElementType.INT32)
_MAX_RANK = 64  # NumPy's own limit, and so the length of the longest shape.
_MAX_SYMBOLS = 8  # In one size. It keeps a long chain of broadcasts linear.


class ShapeAnalysis:
    """Give it nodes in an order that can run. It looks at them only when it is asked something.

    It believes the ranks in the values' types. It believes their numbers too, for the values in
    `trusted`, or for all if that is None.
    """

    def __init__(self, trusted: Container[Value] | None = None) -> None:
        self._trusted = trusted
        self._shapes: dict[Value, Sizes | None] = {}
        self._contents: dict[Value | None, _Contents] = {}
        self._symbols = itertools.count()
        self._unvisited: list[Node] = []

    def shape(self, value: Value | None) -> Sizes | None:
        """Return a tensor's sizes, or None if its rank is unknown."""
        if value is None:
            return None
        if value.constant is not None:
            return value.constant.shape
        if self._unvisited:
            self._catch_up()
        if value not in self._shapes:
            self._record(value, None)
        return self._shapes[value]

    def contents(self, value: Value | None) -> _Contents | None:
        """Return the elements of a short list of integers, with None for those unknown."""
        if self._unvisited:
            self._catch_up()
        if value in self._contents:
            return self._contents[value]
        if value is None or value.element_type not in _INTEGERS:
            return None
        shape = self.shape(value)
        length = None if shape is None or len(shape) > 1 else shape[0] if shape else 1
        if not isinstance(length, int) or not 0 <= length <= _MAX_RANK:
            return None
        if value.constant is None:
            return (None,) * length
        self._contents[value] = tuple(value.constant.numpy().ravel().tolist())
        return self._contents[value]

    def integers(self, value: Value | None) -> tuple[int, ...] | None:
        """Return the elements of a short list of integers, if all are known."""
        return static(self.contents(value))

    def visit(self, node: Node) -> None:
        """Learn what can be known of a node's outputs."""
        self._unvisited.append(node)

    def _catch_up(self) -> None:
        nodes, self._unvisited = self._unvisited, []
        for node in nodes:
            self._learn(node)

    def _learn(self, node: Node) -> None:
        if not node.writes or (rule := _RULES.get(node.operator)) is None:
            return
        first = node.writes[0]
        try:
            if node.op_type == "Split":
                for value, shape in zip(node.outputs, rule(self, node), strict=False):
                    if value is not None:
                        self._record(value, shape)
                return
            self._record(first, shape := rule(self, node))
            if shape is not None and len(shape) <= 1 and first.element_type in _INTEGERS:
                contents = self._follow(node)
                if contents is not None and len(contents) <= _MAX_RANK:
                    self._contents[first] = contents
        except (_Unknown, ValueError, LookupError, ZeroDivisionError):
            pass  # A node that makes no sense is reported when it runs.

    def _record(self, value: Value, found: _Partial | None) -> None:
        hint = value.shape
        if found is None and hint is not None:
            found = [None] * len(hint)
        if found is None or len(found) > _MAX_RANK:
            self._shapes[value] = None
            return
        trusted = self._trusted is None or value in self._trusted
        if not trusted or hint is None or len(hint) != len(found):
            hint = (None,) * len(found)
        sizes = []
        for size, hinted in zip(found, hint, strict=True):
            if isinstance(hinted, int) and not isinstance(size, int):
                size = hinted
            sizes.append(frozenset([next(self._symbols)]) if size is None else size)
        self._shapes[value] = tuple(sizes)

    def _follow(self, node: Node) -> _Contents | None:
        """Return the elements of a node's output, which is a scalar or a list of integers."""
        if node.op_type == "Shape":
            return _shape_part(self, node)
        if (x := self.contents(node.input(0))) is None:
            return None
        match node.op_type:
            case "Identity" | "Reshape" | "Squeeze" | "Unsqueeze":
                return x
            case "Concat":
                return tuple(item for value in node.inputs for item in _known(self.contents(value)))
            case "Gather":
                return tuple(x[index] for index in _known(self.integers(node.input(1))))
            case "Slice":
                (start,), (end,) = (_known(self.integers(node.input(i))) for i in (1, 2))
                (step,) = _known(self.integers(node.input(4))) if node.input(4) else (1,)
                return x[max(start, -len(x)) : end : step]
        return None


def static(sizes: _Partial | None) -> tuple[int, ...] | None:
    """Return sizes if all are numbers."""
    numbers = [size for size in sizes or () if isinstance(size, int)]
    return tuple(numbers) if sizes is not None and len(numbers) == len(sizes) else None


def broadcast(*shapes: _Partial) -> list[Size | None]:
    """Return the shape that these broadcast to."""
    result: list[Size | None] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            known = result[axis]
            if size == 1 or size == known or (isinstance(known, int) and known != 1):
                continue
            if known == 1 or isinstance(size, int):
                result[axis] = size
            elif isinstance(known, frozenset) and size and len(known | size) <= _MAX_SYMBOLS:
                result[axis] = known | size
            else:
                result[axis] = None
    return result


def concatenated(shapes: Sequence[Sequence[Any]], axis: int) -> list[Any]:
    """Return the shape of a Concat, with None for what is unknown. Sizes are numbers or symbols.

    An input with no length along `axis` is a placeholder, whose other sizes do not count. So a size
    is known if an input that surely has a length gives it, or if all that may count agree on it.
    """
    columns = list(zip(*shapes, strict=True))
    lengths = columns[axis]
    sure = [index for index, length in enumerate(lengths) if isinstance(length, int) and length]
    possible = [index for index, length in enumerate(lengths) if length != 0 or index == 0]
    sizes = []
    for column in columns:
        found = [column[index] for index in sure]
        if len({column[index] for index in possible}) == 1:
            found.append(column[0])
        sizes.append(next((s for s in found if isinstance(s, int)), found[0] if found else None))
    sizes[axis] = None if static(lengths) is None else sum(lengths)
    return sizes


class _Unknown(Exception):
    """A rule needs something that is not known."""


def _known(fact: Any) -> Any:
    if fact is None:
        raise _Unknown
    return fact


def _operand(facts: ShapeAnalysis, node: Node, index: int = 0) -> list[Any]:
    return list(_known(facts.shape(node.input(index))))


def _shape_part(facts: ShapeAnalysis, node: Node) -> Sizes:
    return tuple(_operand(facts, node)[node.attributes.get("start") : node.attributes.get("end")])


def _broadcast(facts: ShapeAnalysis, node: Node) -> _Partial:
    return broadcast(*(_known(facts.shape(value)) for value in node.inputs))


def _matmul(facts: ShapeAnalysis, node: Node) -> _Partial:
    a, b = _operand(facts, node), _operand(facts, node, 1)
    return [*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())]


def _gemm(facts: ShapeAnalysis, node: Node) -> _Partial:
    a, b = _operand(facts, node), _operand(facts, node, 1)
    return [a[bool(node.attributes["transA"])], b[not node.attributes["transB"]]]


def _transpose(facts: ShapeAnalysis, node: Node) -> _Partial:
    x = _operand(facts, node)
    return [x[axis] for axis in node.attributes.get("perm", reversed(range(len(x))))]


def _reshape(facts: ShapeAnalysis, node: Node) -> _Partial:
    x, target = facts.shape(node.input(0)), list(_known(facts.contents(node.input(1))))
    if not node.attributes["allowzero"]:
        for axis, size in enumerate(target):
            copied = x[axis] if x is not None and axis < len(x) else None
            if size == 0:
                target[axis] = copied
            elif isinstance(size, frozenset) and size != copied and (x is None or axis < len(x)):
                target[axis] = None  # If it turns out to be 0, the input's size is taken instead.
    if x is not None and -1 in target:
        target[target.index(-1)] = _quotient(x, [size for size in target if size != -1])
    return [None if isinstance(size, int) and size < 0 else size for size in target]


def _quotient(dividend: Sizes, divisor: _Partial) -> Size | None:
    symbols = [size for size in dividend if not isinstance(size, int)]
    for size in divisor:
        if isinstance(size, frozenset) and size in symbols:
            symbols.remove(size)
        elif not isinstance(size, int):
            return None
    top, bottom = (math.prod(s for s in part if isinstance(s, int)) for part in (dividend, divisor))
    if not symbols and bottom > 0 and top % bottom == 0:
        return top // bottom
    return symbols[0] if len(symbols) == 1 and top == bottom else None


def _expand(facts: ShapeAnalysis, node: Node) -> _Partial:
    return broadcast(_operand(facts, node), _known(facts.contents(node.input(1))))


def _gather(facts: ShapeAnalysis, node: Node) -> _Partial:
    x = _operand(facts, node)
    axis = range(len(x))[node.attributes["axis"]]
    return [*x[:axis], *_operand(facts, node, 1), *x[axis + 1 :]]


def _concat(facts: ShapeAnalysis, node: Node) -> _Partial:
    shapes = [_known(facts.shape(value)) for value in node.inputs]
    return concatenated(shapes, node.attributes["axis"])


def _slice(facts: ShapeAnalysis, node: Node) -> _Partial:
    x = _operand(facts, node)
    starts, ends = (_known(facts.contents(node.input(index))) for index in (1, 2))
    axes = _known(facts.integers(node.input(3))) if node.input(3) else range(len(starts))
    steps = _known(facts.contents(node.input(4))) if node.input(4) else [1] * len(starts)
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        size, start, end, step = static([x[axis], *bounds]) or (-1, 0, 0, 1)
        x[axis] = None if size < 0 else len(range(size)[max(start, -size) : end : step])
    return x


def _split(facts: ShapeAnalysis, node: Node) -> list[_Partial]:
    x, count = _operand(facts, node), len(node.outputs)
    axis = range(len(x))[node.attributes["axis"]]
    sizes = facts.contents(node.input(1)) or [None] * count
    even = not node.input(1) and node.attributes.get("num_outputs", count) == count
    if even and isinstance(x[axis], int) and x[axis] % count == 0:
        sizes = [x[axis] // count] * count
    return [[*x[:axis], size, *x[axis + 1 :]] for size in sizes]


def _unsqueeze(facts: ShapeAnalysis, node: Node) -> _Partial:
    x, axes = _operand(facts, node), _known(facts.integers(node.input(1)))
    for axis in sorted(range(len(x) + len(axes))[axis] for axis in axes):
        x.insert(axis, 1)
    return x


def _squeeze(facts: ShapeAnalysis, node: Node) -> _Partial:
    x = _operand(facts, node)
    axes = {range(len(x))[axis] for axis in _known(facts.integers(node.input(1)) or None)}
    return [size for axis, size in enumerate(x) if axis not in axes]


def _reduce(facts: ShapeAnalysis, node: Node) -> _Partial:
    x = _operand(facts, node)
    axes = {range(len(x))[axis] for axis in _known(facts.integers(node.input(1)) or None)}
    keep = node.attributes["keepdims"]
    return [1 if axis in axes else size for axis, size in enumerate(x) if keep or axis not in axes]


def _conv(facts: ShapeAnalysis, node: Node) -> _Partial:
    x, w = _operand(facts, node), _operand(facts, node, 1)
    return [x[0], w[0], *[None] * (len(x) - 2)]


def _attention(facts: ShapeAnalysis, node: Node) -> _Partial:
    q, k, v = (_operand(facts, node, index) for index in range(3))
    mask = _operand(facts, node, 3) if node.input(3) else []
    if not node.attributes["head_size"]:
        return [*broadcast(q[:2], k[:2], v[:2], mask[:-2]), *broadcast(q[2:3], mask[-2:-1]), v[3]]
    size = node.attributes["value_head_size"]
    several_heads = isinstance(v[2], int) and v[2] > size  # A single one may be broadcast.
    rows = *broadcast(q[:1], k[:1], v[:1], mask[:-3]), *broadcast(q[1:2], mask[-2:-1])
    return [*rows, v[2] if several_heads else None]


_KEEP_SHAPE = """Abs Cast CastLike Ceil Clip Cos CumSum DequantizeLinear DynamicQuantizeLinear Erf
    Exp Floor Gelu HardSigmoid HardSwish Identity IsNaN LayerNormalization LeakyRelu Log LogSoftmax
    Neg Not QuantizeLinear RMSNormalization Reciprocal Relu Sigmoid Sin Softmax Sqrt Swish Tanh
    Trilu"""
_BROADCAST = """Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow Sub
    Sum Where Xor"""
_RULES: dict[str, Callable[[ShapeAnalysis, Node], Any]] = {
    **dict.fromkeys(_KEEP_SHAPE.split(), _operand),
    **dict.fromkeys(_BROADCAST.split(), _broadcast),
    **dict.fromkeys(["ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum"], _reduce),
    "Concat": _concat,
    "ConstantOfShape": lambda facts, node: facts.contents(node.input(0)),
    "Conv": _conv,
    "Expand": _expand,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MatMulInteger": _matmul,
    "Range": lambda facts, node: [None],
    "Reshape": _reshape,
    "Shape": lambda facts, node: [len(_shape_part(facts, node))],
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "ortcore.Attention": _attention,
}
