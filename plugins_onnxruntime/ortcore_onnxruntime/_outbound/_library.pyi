from collections.abc import Sequence
from typing import final

from ortcore_providers import Tensor

@final
class KernelCall:
    """One run of a fused node. Neither it nor its tensors may be used after the run."""

    def input(self, position: int) -> Tensor:
        """Return a view of an input. Strings are copied."""
    def output(self, position: int, shape: Sequence[int]) -> Tensor:
        """Return a view of an output. The first call allocates it, unless it is bound."""
    def bound_over(self, output: int, input: int) -> Tensor | None:
        """Return an output that is bound over that input. Before 1.30, onnxruntime cannot tell."""
    def write_strings(self, position: int, shape: Sequence[int], strings: Sequence[bytes]) -> None:
        """Allocate and fill an output of strings."""
