"""The table that says which nodes the CPU runs, and how. The modules of `_operators` fill it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._types import HALVES, Types
from ortcore_providers import ElementType, Fail, Node, Value, call_importing, import_atomically

Guard: TypeAlias = Callable[[Node], str | None]
"""Says why a node cannot run, as a phrase that can follow "declined: ", or returns None."""
Lowering: TypeAlias = Callable[[Node, Emitter], None]
Stored: TypeAlias = Callable[[Node], Collection[Value]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_PACKAGE = "ortcore_cpu._operators"

COMMON = {
    "attention": "Attention ortcore.Attention ortcore.GroupedAttention ortcore.RotateHalves",
    "casts": "Cast CastLike ortcore.ConvertFloats ortcore.RoundToFloat16",
    "channel_normalization": "BatchNormalization GroupNormalization InstanceNormalization",
    "control_flow": "If Loop Scan",
    "convolution": "Conv ConvTranspose ortcore_cpu.Conv",
    "elementwise": """Abs Add And Ceil Clip Cos Div Elu Equal Erf Exp Floor Gelu Greater
        GreaterOrEqual HardSigmoid HardSwish IsNaN LeakyRelu Less LessOrEqual Log Max Min Mod Mul
        Neg Not Or Pow PRelu Reciprocal Relu Round Sigmoid Sin Softplus Sqrt Sub Sum Swish Tanh
        Where""",
    "integer_convolution": "ConvInteger QLinearConv ortcore_cpu.IntegerConv",
    "integer_matmul": "MatMulInteger QLinearMatMul ortcore_cpu.IntegerMatMul",
    "matmul": "Gemm MatMul ortcore_cpu.Linear ortcore_cpu.TransposedMatMul",
    "ml_features": "ai.onnx.ml.Normalizer ai.onnx.ml.Scaler ai.onnx.ml.ZipMap",
    "ml_linear": "ai.onnx.ml.LinearClassifier ai.onnx.ml.LinearRegressor",
    "ml_trees": "ai.onnx.ml.TreeEnsembleClassifier ai.onnx.ml.TreeEnsembleRegressor",
    "movement": """Concat ConstantOfShape Expand Gather GatherElements GatherND Pad Range ScatterND
        Slice Split Tile Transpose Trilu""",
    "normalization": "LayerNormalization LogSoftmax RMSNormalization Softmax",
    "pooling": "AveragePool GlobalAveragePool GlobalMaxPool MaxPool",
    "quantization": "DequantizeLinear DynamicQuantizeLinear QuantizeLinear",
    "recurrent": "GRU LSTM RNN",
    "reductions": "ArgMax CumSum ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum",
    "resizing": "DepthToSpace Resize",
    "views": "Flatten Identity Reshape Shape Size Squeeze Unsqueeze",
}
"""The module of `_operators` that has all the entries of each common operator.

Only that module is imported for such an operator. For any other, all the modules are.
"""
_FAMILY_OF = {name: family for family, names in COMMON.items() for name in names.split()}


class Entry(NamedTuple):
    """One way to run an operator. See `operator` for the fields."""

    lower: Lowering
    types: Types | None
    guard: Guard | None
    widen: bool
    stored: Stored | None
    typed_input: int
    numpy: bool

    @property
    def accepted_types(self) -> Types | None:
        if self.types is not None and self.widen and ElementType.FLOAT in self.types:
            return self.types | HALVES
        return self.types

    def decline(self, node: Node) -> str | None:
        types, value = self.types, node.input(self.typed_input)
        if types is not None and value is not None and value.element_type not in types:
            accepted = self.accepted_types or types
            if value.element_type not in accepted:
                names = ", ".join(map(str, sorted(accepted)))
                given = value.element_type or value.type
                return f"input {value.name!r} is {given}, and the CPU kernel takes {names}"
        return self.guard(node) if self.guard else None


_ENTRIES: dict[str, list[Entry]] = {}  # By `Node.operator`, with the native ones first.


@functools.cache
def all_entries() -> Mapping[str, Sequence[Entry]]:
    """Import every family, and return the entries of each operator."""

    def import_all() -> None:
        import pkgutil

        for family in pkgutil.iter_modules(import_atomically(_PACKAGE).__path__):
            import_atomically(f"{_PACKAGE}.{family.name}")

    call_importing(import_all)
    return _ENTRIES


@functools.lru_cache(maxsize=1024)
def _entries(operator: str) -> Sequence[Entry]:
    if operator not in _FAMILY_OF:
        return all_entries().get(operator, ())
    import_atomically(f"{_PACKAGE}.{_FAMILY_OF[operator]}")
    return _ENTRIES[operator]


def find(node: Node) -> Entry | str:
    """Return the first entry that accepts `node`, or the reason why none does."""
    reasons = []
    for entry in _entries(node.operator):
        if (reason := entry.decline(node)) is None:
            return entry
        reasons.append(reason)
    return "; ".join(dict.fromkeys(reasons)) or f"there is no CPU kernel for {node.operator}"


def decline(node: Node) -> str | None:
    """Say why `node`, or any node of its bodies, cannot run."""
    if isinstance(found := find(node), str):
        return found
    for body in node.subgraphs:
        for inner in body.nodes:
            if (reason := decline(inner)) is not None:
                return f"its body holds {inner}, and {reason}"
    return None


def widens(node: Node) -> bool:
    """Whether `node` computes float16 and bfloat16 in float32."""
    return not isinstance(entry := find(node), str) and entry.widen


def stored_values(node: Node) -> Collection[Value]:
    """Return the inputs and outputs that `node` takes as they are, although it widens."""
    return entry.stored(node) if not isinstance(entry := find(node), str) and entry.stored else ()


def lower_node(node: Node, emit: Emitter) -> None:
    """Emit the steps of `node`."""
    if isinstance(entry := find(node), str):
        raise Fail(f"The CPU provider cannot lower {node}: {entry}.")
    if not entry.widen or not any(v.element_type in HALVES for v in node.reads + node.writes):
        entry.lower(node, emit)
        return
    # `widen_halves` has done this for the graph's own nodes, but not for those a lowering makes.
    stored = stored_values(node)
    inputs = tuple(
        value if value is None or value in stored else emit.widen(value) for value in node.inputs
    )
    outputs = tuple(
        emit.temporary(ElementType.FLOAT)
        if value and value.element_type in HALVES and value not in stored
        else value
        for value in node.outputs
    )
    entry.lower(dataclasses.replace(node, inputs=inputs, outputs=outputs), emit)
    for wide, narrow in zip(outputs, node.outputs, strict=True):
        if narrow is not None and wide is not narrow:
            emit.step("Cast", [wide], [narrow], {"to": narrow.element_type})


def operator(
    *names: str,
    types: Types | None = None,
    guard: Guard | None = None,
    widen: bool = False,
    stored: Stored | None = None,
    typed_input: int = 0,
    numpy: bool = False,
) -> Callable[[Lowering], Lowering]:
    """Register `lower(node, emit)`, which emits the steps for operators with these full names.

    Input number `typed_input` must be a dense tensor of one of `types`, if those are given, and
    `guard` must agree. With `widen`, float16 and bfloat16 are computed in float32, which is all
    that `lower` sees, except for the values that `stored(node)` returns. `numpy` says that it
    lowers to a NumPy kernel, and so comes last.
    """

    def register(lower: Lowering) -> Lowering:
        for name in names:
            entries = _ENTRIES.setdefault(name, [])
            entries.append(Entry(lower, types, guard, widen, stored, typed_input, numpy))
            entries.sort(key=lambda entry: entry.numpy)
        return lower

    return register


def native(
    *names: str, view: bool = False, in_place: Mapping[int, int] | None = None, **acceptance: Any
) -> None:
    """Register operators that are each one step, with the node's `op_type` and attributes.

    `view` and `in_place` are as for `Emitter.step`, and the other arguments are as for `operator`.
    """

    @operator(*names, **acceptance)
    def lower(node: Node, emit: Emitter) -> None:
        emit.step(
            node.op_type, node.inputs, node.outputs, node.attributes, view=view, in_place=in_place
        )


def numpy_kernel(*names: str, **acceptance: Any) -> Callable[[_Function], _Function]:
    """Register `kernel(*inputs, **attributes)`. See `Emitter.numpy`, and `operator`."""

    def register(kernel: _Function) -> _Function:
        @operator(*names, numpy=True, **acceptance)
        def lower(node: Node, emit: Emitter) -> None:
            emit.numpy(functools.partial(kernel, **node.attributes), node.inputs, node.outputs)

        return kernel

    return register
