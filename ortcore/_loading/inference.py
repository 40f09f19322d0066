"""Works out the types of one normalised node's outputs.

Only the model's inputs and constants are believed: the shapes that a file declares for anything
else are often stale. ONNX is asked a node at a time, so that its answers can be mixed with ours
and with providers' rules, and remembered, since a model repeats a few layers many times.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import onnx

from ortcore._loading import hints, limits
from ortcore._loading.corrections import CORRECTIONS, OVERRULED, TOLERATED
from ortcore._loading.facts import Facts, Sizes, Symbol
from ortcore._loading.opsets.schemas import NEWEST, Operator
from ortcore._loading.parsing.protos import add_attributes, type_from, type_to_proto
from ortcore._loading.shape_rules import SHAPE_RULES
from ortcore.errors import InvalidGraph
from ortcore_providers import ElementType, Node, TensorType, TypeRule, Value, ValueType

Inferred: TypeAlias = tuple[ValueType | None, Sizes | None]
"""An output's type, and for a tensor of known rank the sizes that replace the type's shape."""


class _Tensor(NamedTuple):
    element_type: ElementType
    shape: tuple[int | str, ...] | None = None
    data: tuple[int, ...] | None = None


_Operand: TypeAlias = _Tensor | ValueType | None

# For some operators ONNX reads an unknown size as 0, and so refuses a node that is right. Where a
# size is unknown, its refusal is believed only of these.
_REFUSED_RIGHTLY = frozenset(
    {"Add", "Concat", "Conv", "Div", "Flatten", "Gather", "Gemm", "MatMul", "Mul", "Softmax"}
    | {"Split", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where"}
)
# And for these, it gives shapes that are wrong in other ways too.
_NEED_EVERY_SIZE = frozenset({"Attention"})


class _Refused(Exception):
    """ONNX's inference finds a node invalid."""


class Inference:
    def __init__(self, type_rules: Callable[[], Mapping[str, TypeRule]]) -> None:
        self.facts = Facts()
        self.type_rules = functools.cache(type_rules)
        self._answers: dict[object, list[ValueType | None]] = {}

    def standard(
        self, node: Node, operator: Operator, output_count: int, *, strict: bool
    ) -> list[Inferred]:
        """Infer for an operator of ONNX's. Unless `strict`, faults of shape are left to the run."""
        symbols: dict[Symbol, str] = {}
        operands = tuple([self._operand(value, symbols) for value in node.inputs])
        key = (operator, operands, output_count, *node.attributes.items())
        types = self._answers.get(key)
        if types is None:
            exact = not symbols and all(o.shape is not None for o in operands if type(o) is _Tensor)
            try:
                types = _ask(node, operator, operands, output_count)
            except _Refused as refusal:
                believed = strict and (exact or node.op_type in _REFUSED_RIGHTLY)
                if tolerated := TOLERATED.get(node.operator):
                    believed = believed and not tolerated(node, self.facts)
                types = _without_shapes(node, operator, output_count, refusal if believed else None)
            else:
                types = self._answers[key] = types if exact else [_doubt(node, t) for t in types]
        if node.operator in OVERRULED:
            types = [entry and hints.without_shape(entry) for entry in types]
        by_name = {name: symbol for symbol, name in symbols.items()}
        inferred = [(entry, _sizes(entry, by_name)) for entry in types]
        if correct := CORRECTIONS.get(node.operator):
            inferred = [(t, sizes and correct(node, self.facts, sizes)) for t, sizes in inferred]
        if rule := SHAPE_RULES.get(node.operator):
            inferred[0] = types[0], merge(inferred[0][1], rule(node, self.facts))
        return inferred

    def custom(self, node: Node, rule: TypeRule, output_count: int) -> list[Inferred]:
        """Infer by a provider's rule."""
        given = [None if value is None else value.type for value in node.inputs]
        try:
            types = list(rule(given, node.attributes))
        except Exception as error:
            raise InvalidGraph(
                f"{node} is refused by its provider's type rule, given {_describe(node)}: "
                f"{type(error).__name__}: {error}"
            ) from error
        if len(types) < output_count or not all(isinstance(t, ValueType) for t in types):
            raise InvalidGraph(
                f"{node} has {output_count} outputs, but its provider's type rule gives {types!r}."
            )
        return [(entry, None) for entry in types[:output_count]]

    def _operand(self, value: Value | None, symbols: dict[Symbol, str]) -> _Operand:
        """Describe an input, with its symbols numbered so that like nodes ask the same question."""
        if value is None:
            return None
        if not isinstance(value.type, TensorType):
            return hints.without_shape(value.type)
        element_type, sizes = value.type.element_type, self.facts.sizes(value)
        if sizes is None:
            return _Tensor(element_type)
        shape = [
            s if isinstance(s, int) else symbols.setdefault(s, str(len(symbols))) for s in sizes
        ]
        data = self.facts.integers(value) if element_type is ElementType.INT64 else None
        return _Tensor(element_type, tuple(shape), data)


def merge(first: Sizes | None, second: Sizes | None) -> Sizes | None:
    """Combine two true accounts of one shape. Of two symbols, the second is kept."""
    if first is None or second is None or len(first) != len(second):
        return second if first is None and len(second or ()) <= limits.MAX_RANK else first
    return tuple([a if isinstance(a, int) else b for a, b in zip(first, second, strict=True)])


def _sizes(value_type: ValueType | None, symbols: Mapping[Any, Symbol]) -> Sizes | None:
    if not isinstance(value_type, TensorType) or value_type.shape is None:
        return None
    return tuple(
        [s if isinstance(s, int) else symbols.get(s) or Symbol() for s in value_type.shape]
    )


def _doubt(node: Node, answer: ValueType | None) -> ValueType | None:
    """Drop what ONNX may have concluded from taking an unknown size for 0."""
    if not isinstance(answer, TensorType) or answer.shape is None:
        return answer
    if node.op_type in _NEED_EVERY_SIZE:
        return hints.without_shape(answer)
    return TensorType(answer.element_type, tuple(size or None for size in answer.shape))


def _without_shapes(
    node: Node, operator: Operator, output_count: int, fatal: _Refused | None
) -> list[ValueType | None]:
    operands = [None if value is None else hints.without_shape(value.type) for value in node.inputs]
    try:
        types = _ask(node, operator, operands, output_count)
    except _Refused as refusal:
        fatal = refusal
    if fatal:
        raise InvalidGraph(f"{node} is invalid, given {_describe(node)}: {fatal}")
    return [None if entry is None else hints.without_shape(entry) for entry in types]


def _ask(
    node: Node, operator: Operator, operands: Sequence[_Operand], output_count: int
) -> list[ValueType | None]:
    if fault := operator.type_fault([None if v is None else v.type for v in node.inputs]):
        raise _Refused(f"{fault}.")
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    add_attributes(proto, node.attributes, operator.kinds)
    types, data = {}, {}
    for index, operand in enumerate(operands):
        name = "" if operand is None else f"input{index}"
        proto.input.append(name)
        if isinstance(operand, _Tensor):
            element_type, shape, elements = operand
            types[name] = type_to_proto(TensorType(element_type, shape))
            if elements is not None:
                data[name] = onnx.helper.make_tensor(name, element_type, shape, elements)  # type: ignore[arg-type]
        elif operand is not None:
            types[name] = type_to_proto(operand)
    proto.input.extend([""] * (operator.min_inputs - len(operands)))
    names = [f"output{index}" for index in range(output_count)]
    proto.output.extend(names)
    imports = [onnx.OperatorSetIdProto(domain=node.domain, version=NEWEST[node.domain])]
    try:
        found = onnx.shape_inference.infer_node_outputs(
            operator.schema, proto, types, data, opset_imports=imports
        )
    except Exception as error:  # Its C++ errors arrive as half a dozen unrelated classes.
        raise _Refused(str(error).partition("InferenceError] ")[2] or str(error)) from None
    what = f"An output of {node}"
    return [type_from(found[name], what) if name in found else None for name in names]


def _describe(node: Node) -> str:
    def describe(value: Value) -> str:
        return f"{value.name!r} {value.type}{'' if value.shape is None else list(value.shape)}"

    return ", ".join(describe(value) for value in node.inputs if value is not None) or "no inputs"
