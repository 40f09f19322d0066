from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

from ortcore_providers import Arena, Array, Data, Profiler, RunContext, Tensor

_Kernel: TypeAlias = Callable[[list[Data], Arena], list[Data]]
_Shapes: TypeAlias = list[list[int] | None]  # None for what is omitted or is not a tensor.
_Step: TypeAlias = tuple[
    int,  # What `report` is given for it.
    str,  # What errors call it.
    str | _Kernel,  # A native step's name, or a function that is called with the GIL.
    list[int],  # Input slots; -1 where omitted.
    list[int],  # Output slots.
    dict[str, Any],  # Attributes: numbers, strings, or sequences of either.
    dict[str, int],  # Bodies, as `add_list` numbered them.
]

@final
class Plan:
    """A partition's steps, over one table of slots. Add them, call `finish`, and then run."""

    def __init__(self, threads: int, subnormals_as_zero: bool) -> None: ...
    def add_weight(self, slot: int, tensor: Tensor) -> None: ...
    def add_list(self, steps: list[_Step], inputs: list[int], outputs: list[int]) -> int:
        """Add a body's steps, or last of all the partition's, and return the list's number."""
    def finish(
        self,
        destinations: list[int],
        aliases: dict[int, int],
        report: Callable[[Profiler, int, int, int, _Shapes, _Shapes], None],
    ) -> None:
        """Give, for each slot, the output that its bytes end as, or -1, and `Program.aliases`.

        A profiled run calls `report(profiler, step, start_ns, end_ns, input_shapes, output_shapes)`
        for each step that ran.
        """
    def run(self, inputs: Sequence[Data], context: RunContext, /) -> list[Data]: ...

def instruction_set() -> str:
    """The set that kernels use, as ORTCORE_CPU_ISA spells it."""

def thread_count(threads: int) -> int:
    """How many threads a run that asks for `threads` gets. Zero asks for all."""

def call_helper(name: str, arrays: Sequence[Array], settings: Mapping[str, Any], /) -> int:
    """Call a native `Helper` on the bytes of contiguous arrays, without the GIL."""
