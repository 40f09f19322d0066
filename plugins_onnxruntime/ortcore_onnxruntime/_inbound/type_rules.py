"""Type rules for the operators that onnxruntime knows and ONNX does not.

onnxruntime cannot list a library's operators, but it infers the output types of any model that it
loads. So each rule loads a model of one node.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from ortcore_onnxruntime._inbound.runtime import Target, call
from ortcore_providers import (
    ElementType,
    Graph,
    MapType,
    Node,
    OptionalType,
    OrtError,
    SequenceType,
    SparseType,
    TensorType,
    TypeRule,
    Unavailable,
    Value,
    ValueType,
    import_atomically,
    to_onnx,
)

# onnxruntime's own domains have only the first version, and a library's has up to the second.
_DOMAIN_VERSIONS = (1, 1000)
_MAX_OUTPUTS = 64  # For an operator that takes any number.
_UNKNOWN_OPERATOR = "is not a registered function/op"
_WRONG_OUTPUT_COUNT = "has output size"


class InferredRules(Mapping[str, TypeRule]):
    """Answers for any operator that `target` knows, although it lists none."""

    def __init__(self, target: Target, excluding: Container[str] = ()) -> None:
        self._target = target
        self._excluding = excluding
        self._rules: dict[str, TypeRule | None] = {}

    def __getitem__(self, operator: str) -> TypeRule:
        if operator not in self._rules:
            self._rules[operator] = self._find(operator)
        if (rule := self._rules[operator]) is None:
            raise KeyError(operator)
        return rule

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0

    def _find(self, operator: str) -> TypeRule | None:
        # The default domain is left to the loader, which converts its withdrawn operators.
        # ortcore's own rules are left to it too, since they give shapes as well.
        described = import_atomically("ortcore_providers._operators.index").OPERATORS
        if "." not in operator or operator in described or operator in self._excluding:
            return None
        for version in _DOMAIN_VERSIONS:
            try:
                self._infer(operator, version, [], {}, 1)
            except Unavailable:
                raise
            except OrtError as error:  # A known operator is refused too, for lack of inputs.
                if _UNKNOWN_OPERATOR in str(error) or "opset" in str(error).lower():
                    continue
            return functools.partial(self._output_types, operator, version)
        return None

    def _output_types(
        self,
        operator: str,
        version: int,
        inputs: Sequence[ValueType | None],
        attributes: Mapping[str, Any],
    ) -> list[ValueType]:
        """Return the types of as many outputs as the operator accepts."""
        types: list[ValueType] = []
        for count in range(1, _MAX_OUTPUTS + 1):
            try:
                types = self._infer(operator, version, inputs, attributes, count)
            except OrtError as error:
                if types:
                    break
                if _WRONG_OUTPUT_COUNT not in str(error) or count == _MAX_OUTPUTS:
                    raise
        return types

    def _infer(
        self,
        operator: str,
        version: int,
        inputs: Sequence[ValueType | None],
        attributes: Mapping[str, Any],
        count: int,
    ) -> list[ValueType]:
        domain, _, op_type = operator.rpartition(".")
        operands = tuple(
            Value(f"input{index}", each) if each else None for index, each in enumerate(inputs)
        )
        placeholder = TensorType(ElementType.FLOAT)
        results = tuple(Value(f"output{index}", placeholder) for index in range(count))
        node = Node(op_type, operands, results, attributes, domain)
        reads = tuple(value for value in node.reads if value.constant is None)
        model = to_onnx(Graph((node,), reads, results, opsets={"": 21, domain: version}))
        for output in model.graph.output:
            output.ClearField("type")
        target = self._target

        def infer() -> list[str]:
            session = target.load(model.SerializeToString(), target.settings())
            return [output.type for output in session.outputs_meta]

        return [_parse_type(text) for text in call("infer its types", infer)]


def _parse_type(text: str) -> ValueType:
    """Read ONNX's notation, such as `seq(map(int64,tensor(float)))`."""
    kind, _, inner = text[:-1].partition("(")
    match kind:
        case "seq":
            return SequenceType(_parse_type(inner))
        case "optional":
            return OptionalType(_parse_type(inner))
        case "map":
            key, _, value = inner.partition(",")
            return MapType(ElementType[key.upper()], _parse_type(value))
        case "sparse_tensor":
            return SparseType(ElementType[inner.upper()])
    return TensorType(ElementType[inner.upper()])
