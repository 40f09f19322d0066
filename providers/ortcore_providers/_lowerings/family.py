"""How a family's module records its lowerings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder

Results: TypeAlias = Value | Sequence[Value | None]
Lower: TypeAlias = Callable[[Node, LoweringBuilder], Results]

_Function = TypeVar("_Function", bound=Lower)


class Lowering(NamedTuple):
    function: Lower
    widen: bool
    strings: bool = False


class Family(dict[str, Lowering]):
    """The lowerings of one module, by the operator's full name."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix

    def lowers(
        self, names: str, widen: bool = False, strings: bool = False
    ) -> Callable[[_Function], _Function]:
        """Register `function(node, build)` for operators whose names are separated by spaces.

        It returns a value for each output, which is cast to that output's type, or raises
        ValueError to decline. It may add any operator that is a primitive or has a lowering, and
        nodes that no output needs are dropped. With `widen`, `build.input` and `build.required`
        give 16-bit floats as float32, so that results are rounded once. Text is declined unless
        `strings` is set.
        """

        def register(function: _Function) -> _Function:
            self.update(
                {self._prefix + n: Lowering(function, widen, strings) for n in names.split()}
            )
            return function

        return register
