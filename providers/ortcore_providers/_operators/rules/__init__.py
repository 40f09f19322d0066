"""The shape rules of ONNX's common operators."""

from ortcore_providers._errors import InvalidArgument
from ortcore_providers._operators.rules import arithmetic, movement, resize, views, windows
from ortcore_providers._operators.rules.base import OPERATORS, Operator, Rule, Shape

__all__ = [
    "OPERATORS",
    "Operator",
    "Rule",
    "Shape",
    "arithmetic",
    "movement",
    "resize",
    "shape_rule",
    "views",
    "windows",
]


def shape_rule(operator: str) -> Rule:
    """Return a standard operator's rule, for a fused operator that has the same shapes."""
    if operator not in OPERATORS:
        raise InvalidArgument(
            f"There is no standard shape rule for {operator!r}. Give its kernel one with rule=."
        )
    return OPERATORS[operator].rule
