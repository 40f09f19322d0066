"""Works out the types of one normalised node's outputs, and refuses a node that is invalid.

Only the model's inputs and constants are believed, because the shapes that a file declares for
anything else are often stale.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from ortcore._loading.opsets.schemas import check_inputs, check_outputs
from ortcore.errors import InvalidGraph
from ortcore_providers import Node, TypeRule, Value, ValueType
from ortcore_providers._for_core import OPERATORS, Schema, ShapeAnalysis, Sizes


class Inference:
    """Holds what has been learnt of one model. The outputs of a node may still be None."""

    def __init__(self, type_rules: Callable[[], Mapping[str, TypeRule]]) -> None:
        self.analysis = ShapeAnalysis()
        self.type_rules = functools.cache(type_rules)
        # A model repeats a few layers many times, and so asks the same questions.
        self._types: dict[object, list[ValueType]] = {}

    def types(self, node: Node, schema: Schema | None) -> list[ValueType]:
        """Return the outputs' types, without shapes, by the operator's own rule."""
        given = [value and (value.element_type or value.type) for value in node.inputs]
        key = (node.operator, len(node.outputs), *given, *node.attributes.items())
        if (types := self._types.get(key)) is None:
            try:
                bound = check_inputs(schema, _input_types(node)) if schema else {}
                types = OPERATORS[node.operator].output_types(node)
                if schema is not None:
                    check_outputs(schema, types, bound)
            except (ValueError, TypeError) as error:
                raise _invalid(node, error) from None
            self._types[key] = types
        return types

    def shapes(self, node: Node, *, strict: bool) -> Sequence[Sizes | None]:
        """Return the outputs' sizes. Unless `strict`, a mismatch is left for the run to report."""
        try:
            return self.analysis.output_shapes(node)
        except ValueError as error:
            if strict:
                raise _invalid(node, error) from None
            return [None] * len(node.outputs)


def types_from_provider(node: Node, rule: TypeRule) -> list[ValueType]:
    """Return the outputs' types by a rule from `Provider.type_rules`."""
    try:
        types = list(rule(_input_types(node), node.attributes))
    except Exception as error:
        raise InvalidGraph(
            f"{node} is refused by its provider's type rule, given {_describe(node)}: "
            f"{type(error).__name__}: {error}"
        ) from error
    if len(types) < len(node.outputs) or not all(isinstance(t, ValueType) for t in types):
        raise InvalidGraph(
            f"{node} has {len(node.outputs)} outputs, but its provider's type rule gives {types!r}."
        )
    return types


def _input_types(node: Node) -> list[ValueType | None]:
    return [None if value is None else value.type for value in node.inputs]


def _invalid(node: Node, error: Exception) -> InvalidGraph:
    return InvalidGraph(f"{node} is invalid, given {_describe(node)}: {error}.")


def _describe(node: Node) -> str:
    def describe(value: Value) -> str:
        return f"{value.name!r} {value.type}{'' if value.shape is None else list(value.shape)}"

    return ", ".join(describe(value) for value in node.inputs if value is not None) or "no inputs"
