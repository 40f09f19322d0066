"""The builder that makes the nodes and constants that replace a node."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ortcore_providers._graph.constant import Constant
from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._graph.value_types import Dimension, TensorType, ValueType
from ortcore_providers._native import Tensor

Operand: TypeAlias = Value | float | Sequence[int] | None
Outputs: TypeAlias = Sequence[Value | None]

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsInf", "IsNaN")
_FIXED_RESULTS = {
    **dict.fromkeys(_COMPARISONS, ElementType.BOOL),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonZero", "Shape", "Size"), ElementType.INT64),
}


class NodeBuilder:
    """Makes the nodes that replace one node.

    ```py
    build = context.builder(node)  # Or NodeBuilder(node), outside a rewrite.
    x = build.required(0)
    build.become("Mul", x, build.add("Sigmoid", build.add("Mul", x, 1.702)))
    return build.nodes
    ```

    An operand is a `Value`, None if it is omitted, a list of integers (an int64 vector, such as a
    shape or axes), or a number (a scalar with the element type of the first tensor operand, not
    counting the condition of a Where).

    Attributes are stored as given, so pass all those for which ONNX has a default.

    Attributes:
        nodes: The nodes that have been added, in order.
        op_type: The replaced node's operator, without its domain.
        inputs: A copy of the replaced node's inputs.
        outputs: A copy of its outputs.
        attributes: A copy of its attributes. `edited` returns it with any changes to these four.
    """

    def __init__(self, node: Node, unique: Callable[[str], str] = str) -> None:
        """`unique` turns the name that is proposed for a new value into one that is not in use."""
        self.nodes: list[Node] = []
        self.op_type = node.op_type
        self.inputs = list(node.inputs)
        self.outputs = list(node.outputs)
        self.attributes = dict(node.attributes)
        self._node = node
        self._unique = unique

    def input(self, index: int) -> Value | None:
        """Return an input of the replaced node, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else None

    def required(self, index: int) -> Value:
        """Return an input of the replaced node, or raise `invalid` if it is omitted."""
        if (value := self.input(index)) is None:
            raise self.invalid(f"omits input {index}")
        return value

    def element_type(self, index: int = 0) -> ElementType:
        """Return the element type of an input, or raise `invalid` if it is not a tensor."""
        value = self.required(index)
        if value.element_type is None:
            raise self.invalid(f"is given {value.name!r}, a {value.type}, but needs a tensor")
        return value.element_type

    def set_input(self, index: int, value: Value | None) -> None:
        """Change one of `inputs`, adding omitted ones before it if the list is too short."""
        self.inputs += [None] * (index + 1 - len(self.inputs))
        self.inputs[index] = value

    def invalid(self, fault: str) -> Exception:
        """Return the error to raise for a fault such as "omits input 1": a `ValueError`."""
        return ValueError(f"it {fault}")

    def value(
        self, element_type: ElementType | None = None, shape: tuple[Dimension, ...] | None = None
    ) -> Value:
        """Make a tensor for a node to write, by default with the element type of input 0."""
        return Value(self.new_name("value"), TensorType(element_type or self.element_type(), shape))

    def constant(self, data: Any, element_type: ElementType | None = ElementType.INT64) -> Value:
        """Make a numeric constant from anything that `numpy.array` takes."""
        if element_type is None or element_type is ElementType.STRING:
            raise self.invalid("does not take strings" if element_type else "takes only tensors")
        with np.errstate(all="ignore"):  # float32's limits become infinite in float16.
            array = np.array(data).astype(element_type.dtype)
        return Value.from_numpy(self.new_name("constant"), array)

    def new_name(self, role: str) -> str:
        """Return a name for a new value, made from the replaced node's name."""
        return self._unique(f"{self._node.name or self.op_type}/{role}")

    def add(
        self,
        operator: str,
        /,
        *inputs: Operand,
        into: Outputs | Value | ElementType | None = None,
        **attributes: Any,
    ) -> Value:
        """Add a node, and return its first output.

        Args:
            operator: A name as in `Node.operator`.
            inputs: Its operands.
            into: The value or values that it writes, or the element type of a new one. By default
                a new value has the type of the first tensor operand. Cast, Where, Shape, Size,
                ArgMax, ArgMin, NonZero and the comparisons get the type that they really give.
            attributes: Its attributes.
        """
        values = self._values(operator, inputs)
        if isinstance(into, ElementType):
            outputs: Outputs = [Value(self.new_name(operator), TensorType(into))]
        elif isinstance(into, Value):
            outputs = [into]
        elif into and any(into):
            outputs = into
        else:
            outputs = [self._result(operator, values, attributes)]
        return next(filter(None, self._append(_node(operator, values, outputs, attributes))))

    def add_many(
        self, count: int, operator: str, /, *inputs: Operand, **attributes: Any
    ) -> list[Value]:
        """Add a node with `count` new outputs, typed as in `add`, and return them."""
        values = self._values(operator, inputs)
        outputs = [self._result(operator, values, attributes) for _ in range(count)]
        return list(filter(None, self._append(_node(operator, values, outputs, attributes))))

    def become(self, operator: str, /, *inputs: Operand, **attributes: Any) -> Outputs:
        """Add the node that takes the replaced node's name and outputs, and return those."""
        values = self._values(operator, inputs)
        return self._append(_node(operator, values, self.outputs, attributes, self._node.name))

    def cast(self, x: Value, to: ElementType) -> Value:
        """Return `x` in another element type, adding a Cast only if it needs one."""
        if x.element_type is to:
            return x
        result = self.value(to, x.shape)
        return self.add("Cast", x, into=result, to=int(to), saturate=1, round_mode="up")

    def edited(self) -> Node:
        """Return the replaced node, with the present `op_type`, operands and `attributes`."""
        inputs, outputs, node = trimmed(self.inputs), trimmed(self.outputs), self._node
        return Node(self.op_type, inputs, outputs, self.attributes, node.domain, node.name)

    def _append(self, node: Node) -> Outputs:
        """Take each new node, and return its outputs. The loader and `to_onnx` override this."""
        self.nodes.append(node)
        return node.outputs

    def _values(self, operator: str, operands: Sequence[Operand]) -> list[Value | None]:
        values: list[Value | None] = []
        for operand in operands:
            if operand is None or isinstance(operand, Value):
                values.append(operand)
            elif isinstance(operand, Sequence):
                values.append(self.constant(operand))
            else:
                values.append(self.constant(operand, self._typed(operator, operands).element_type))
        return values

    def _typed(self, operator: str, operands: Sequence[Operand]) -> Value:
        """Return the operand whose element type numbers and the result follow."""
        values = (x for x in operands[operator == "Where" :] if isinstance(x, Value))
        return next(values, None) or self.required(0)

    def _result(self, operator: str, inputs: Outputs, attributes: Mapping[str, Any]) -> Value:
        like = self._typed(operator, inputs)
        fixed = (
            ElementType(attributes["to"]) if operator == "Cast" else _FIXED_RESULTS.get(operator)
        )
        element_type = fixed or like.element_type
        value_type: ValueType = like.type if element_type is None else TensorType(element_type)
        return Value(self.new_name(operator), value_type)


def _node(
    operator: str, inputs: Outputs, outputs: Outputs, attributes: Mapping[str, Any], name: str = ""
) -> Node:
    domain, _, op_type = operator.rpartition(".")
    return Node(op_type, trimmed(inputs), trimmed(outputs), attributes, domain, name)


def trimmed(values: Sequence[Any]) -> tuple[Any, ...]:
    """Return inputs or outputs, or their names, without the omitted ones at the end."""
    count = len(values)
    while count and not values[count - 1]:
        count -= 1
    return tuple(values[:count])


class DerivedConstant(Constant):
    """A constant that is computed from others at each read, so a load holds one at a time.

    Attributes:
        compute: Takes an array for each source. Its result is converted to `element_type`.
        sources: The constant values that it is computed from.
        recipe: Names all that `compute` does, or is empty. With a recipe, a provider can give
            `CompileContext.packed_weight` the sources, and the recipe as part of the layout. A
            warm cache then has to read and compute nothing.
    """

    __slots__ = ("compute", "recipe", "sources")

    def __init__(
        self,
        element_type: ElementType,
        shape: Sequence[int],
        compute: Callable[..., Array],
        sources: Sequence[Value] = (),
        recipe: str = "",
    ) -> None:
        def converted(*arrays: Array) -> Array:
            with np.errstate(all="ignore"):
                return np.asarray(compute(*arrays), element_type.dtype, "C")

        def read() -> Tensor:
            return Tensor.from_numpy(
                converted(*(v.constant.numpy() for v in sources if v.constant))
            )

        super().__init__(element_type, shape, read)
        self.compute = converted
        self.sources = tuple(sources)
        self.recipe = recipe

    def retain(self) -> None:
        """Compute the value now and keep it. It loses its recipe, whose sources may be closed."""
        super().retain()
        self.recipe = ""

    def named(self, name: str) -> Value:
        """Return a value that holds this constant."""
        return Value(name, TensorType(self.element_type, self.shape), self)
