"""What is recorded about an operator, and how a family's module records it.

A shape rule is `rule(node, *operands)`, and returns the outputs' shapes and a geometry. An operand
is a shape, or an array for the inputs in `Operator.resolved` and `Operator.host`, or None for an
omitted input. Sizes and elements may be symbols, and a whole operand may be `UNKNOWN`. So a rule
compares sizes with `may_equal` and its like, and refuses only what is certainly wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._graph.value_types import TensorType, ValueType
from ortcore_providers._operators.symbolic import Shape, ShapeError

Resolved: TypeAlias = tuple[Sequence[Shape], Any]
Rule: TypeAlias = Callable[..., Resolved]
TypeSource: TypeAlias = ElementType | int | str | tuple[ElementType | int | str, ...]
"""An element type; or the position of an input, or the name of an attribute, that gives one.

Of several in a tuple, the first that the node has is used.
"""

INCONCLUSIVE = (TypeError, AttributeError, ValueError, LookupError, ArithmeticError)
"""What a rule raises if it needs something unknown, or meets a fault left to the provider."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Evaluation(NamedTuple):
    """What the host's form of an operator is given, before the node's input arrays."""

    node: Node
    shapes: Sequence[Shape]
    geometry: Any


class Operator(NamedTuple):
    """All that is known of one operator."""

    rule: Rule
    types: Sequence[TypeSource] | Callable[[Node], Sequence[ElementType | ValueType]] = (0,)
    """The type of each output. The last one stands for any further outputs."""
    validate: Callable[[Node], None] | None = None
    """Raises ValueError for inputs, outputs or attributes that are wrong at any shapes."""
    partial: bool = False
    """Whether the rule leaves sizes open or operands unchecked, so that kernels need their own."""
    kernel_rule: Rule | None = None
    """Extends `rule` for kernel tables, with a narrower check or a geometry that is costly."""
    resolved: Collection[int] = ()
    """Inputs whose values the rule turns into shapes and geometry. Kernels never see them."""
    host: Collection[int] = ()
    """Inputs whose values the rule reads, and which a kernel that uses it gets as arrays."""
    fixed_inputs: Collection[int] = ()
    """Indices and conditions, to which a kernel's `dtypes` does not apply."""
    fixed_outputs: Collection[int] = ()
    required_outputs: int | None = None
    """How many outputs come before the optional ones, if there are any."""
    evaluate: Callable[..., Any] | None = None
    """`evaluate(Evaluation, *arrays)` computes the outputs exactly, with NumPy."""
    only_moves: bool = False
    """Whether `evaluate` only moves elements, and so serves types that NumPy cannot compute in."""

    def output_types(self, node: Node) -> list[ValueType]:
        """Return a type with no shape for each of a node's outputs, or raise ValueError."""
        if self.validate is not None:
            self.validate(node)
        found = self.types(node) if callable(self.types) else [_find(node, s) for s in self.types]
        types = [TensorType(each) if isinstance(each, ElementType) else each for each in found]
        return types[: len(node.outputs)] + types[-1:] * (len(node.outputs) - len(types))


def _find(node: Node, source: TypeSource) -> ElementType:
    for option in source if isinstance(source, tuple) else (source,):
        if isinstance(option, ElementType):
            return option
        if isinstance(option, str):
            if number := node.attributes.get(option):
                return ElementType(number)
        elif (value := node.input(option)) is not None:
            if value.element_type is None:
                raise ValueError(f"input {option} must be a tensor, but is {value.type}")
            return value.element_type
    missing = f"attribute {option!r}" if isinstance(option, str) else f"input {option}"
    raise ValueError(f"the output's type comes from {missing}, which is not set")


class Family(dict[str, Operator]):
    """The operators of one module, by full name. Its decorators take names separated by spaces."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def rule(self, names: str, **fields: Any) -> Callable[[_Function], _Function]:
        """Register a shape rule, with the other fields of `Operator`."""

        def register(function: _Function) -> _Function:
            self.update({self._prefix + n: Operator(function, **fields) for n in names.split()})
            return function

        return register

    def kernel_rule(self, names: str) -> Callable[[_Function], _Function]:
        """Register `Operator.kernel_rule` for operators that have a rule."""
        return self._setter(names, "kernel_rule")

    def evaluates(self, names: str, only_moves: bool = False) -> Callable[[_Function], _Function]:
        """Register `Operator.evaluate` for operators that have a rule."""
        return self._setter(names, "evaluate", only_moves=only_moves)

    def _setter(self, names: str, field: str, **others: Any) -> Callable[[_Function], _Function]:
        def register(function: _Function) -> _Function:
            changes: dict[str, Any] = {**others, field: function}
            for name in names.split():
                self[name] = self[name]._replace(**changes)
            return function

        return register


def require(condition: object, message: str) -> None:
    """Check what every provider needs. The loader refuses a model that is certain to fail this."""
    if not condition:
        raise ShapeError(message)


def require_at_run(condition: object, message: str) -> None:
    """Check what kernel tables need. The loader leaves it to the provider, which may allow more."""
    if not condition:
        raise ValueError(message)
