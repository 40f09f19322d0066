"""Reads and checks the kinds of operand that many shape rules have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ortcore_providers._graph.element_types import Array
from ortcore_providers._operators import symbolic
from ortcore_providers._operators.rule import require, require_at_run
from ortcore_providers._operators.symbolic import UNKNOWN, Shape, Symbol, may_equal, may_reach


def integers(array: Array, name: str, usual_count: int | None = None) -> Any:
    """Read a list of integers. If not even its length is known, assume `usual_count`."""
    if array is UNKNOWN:
        return UNKNOWN if usual_count is None else list(symbolic.symbols(usual_count))
    # Exporters give a scalar or a single row where ONNX wants a list, and runtimes accept it.
    if array.ndim > 1 and sum(size != 1 for size in array.shape) > 1:
        raise ValueError(f"{name} must be a list of integers, not of rank {array.ndim}")
    return [item if isinstance(item, Symbol) else int(item) for item in array.ravel().tolist()]


def sizes(array: Array, name: str, usual_count: int | None = None) -> Shape:
    """Read a list of integers, none of which may be negative."""
    result = integers(array, name, usual_count)
    if not all(may_reach(size, 0) for size in result):
        raise symbolic.ShapeError(f"{name} {result} has a negative size")
    return tuple(result)


def scalar(array: Array, name: str) -> Any:
    """Read a single number."""
    if array is UNKNOWN:
        return Symbol()
    require(array.size == 1, f"{name} must have one element, not {array.size}")
    return array.item()


def axis(given: int, rank: int) -> int:
    """Return an axis counted from the front."""
    if not -rank <= given < rank:
        raise symbolic.ShapeError(f"axis {given} is out of range for rank {rank}")
    return given % rank


def axes(given: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return distinct axes counted from the front."""
    result = tuple([axis(each, rank) for each in given])
    if len(set(result)) < len(result):
        raise symbolic.ShapeError(f"axes {list(given)} name one axis twice")
    return result


def rank(given: Shape, count: int, name: str) -> Shape:
    """Return a shape that must have `count` axes, even if its rank was unknown."""
    if given is UNKNOWN:
        return symbolic.symbols(count)
    require(len(given) == count, f"{name} must have {count} axes, not {len(given)}")
    return given


def shape(given: Shape | None, wanted: Shape, name: str, *, at_run: bool = False) -> None:
    """Check the shape of an operand, which may be omitted. See `require_at_run`."""
    if given is None or given is UNKNOWN:
        return
    if len(given) != len(wanted) or not all(map(may_equal, given, wanted)):
        (require_at_run if at_run else require)(False, f"{name} must have shape {list(wanted)}")


def one_element(given: Shape | None, name: str) -> None:
    """Check that an operand, which may be omitted, has a single element."""
    if given is not None and given is not UNKNOWN:
        require_at_run(may_equal(math.prod(given), 1), f"{name} must have one element")


def broadcasts_to(given: Shape | None, target: Shape, name: str, *, at_run: bool = False) -> None:
    """Check that an operand, which may be omitted, broadcasts to `target` without enlarging it."""
    if given is None or given is UNKNOWN or target is UNKNOWN:
        return
    pairs = zip(reversed(given), reversed(target), strict=False)
    if len(given) > len(target) or not all(a == 1 or may_equal(a, b) for a, b in pairs):
        message = f"{name} {list(given)} does not broadcast to {list(target)}"
        (require_at_run if at_run else require)(False, message)
