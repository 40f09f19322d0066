"""The backend for any of PyTorch's devices. It keeps the process's settings out of the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ortcore_providers import (
    MOVEMENT_REWRITES,
    STANDARD_REWRITES,
    ArrayBackend,
    ArrayTable,
    CompileContext,
    Data,
    Declined,
    ElementType,
    Fail,
    Graph,
    KernelProgram,
    Node,
    OutOfMemory,
    Program,
    RunContext,
    apply_rewrites,
    fold_into_convolution,
)
from ortcore_torch._library import TorchLibrary
from ortcore_torch._operators import TABLES, unsigned
from ortcore_torch._operators.matmul import absorb_bias

_TF32_TOLERANCE = 2e-3  # TF32 keeps 10 bits of each factor's fraction.


class TorchBackend(ArrayBackend):
    # These come second, since the standard rewrites look for plain MatMul and Add nodes.
    rewrites = (
        *MOVEMENT_REWRITES,
        fold_into_convolution([ElementType.FLOAT, ElementType.DOUBLE]),
        absorb_bias,
    )

    def __init__(self, library: TorchLibrary, use_tf32: bool, *tables: ArrayTable) -> None:
        super().__init__(library, *tables, *TABLES)
        self.tolerance = _TF32_TOLERANCE if use_tf32 else 0.0
        self.reduced: set[str] = set()
        """Which of "matmul" and "conv" PyTorch is set to compute in less than float32."""
        self._accepted = {"none", "ieee", "tf32"} if use_tf32 else {"none", "ieee"}
        self._kind = library.device.type
        self._settings = self._precision_settings()

    def decline(self, node: Node) -> Declined | None:
        return super().decline(node) or unsigned.refusal(node)

    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        if context.optimize:
            partition = apply_rewrites(partition, STANDARD_REWRITES, lambda n: not self.decline(n))
        return super().compile(partition, context)

    def run(
        self, program: KernelProgram, inputs: Sequence[Data], context: RunContext
    ) -> Sequence[Data]:
        self.reduced = {
            name
            for name, each in self._settings.items()
            if each.fp32_precision not in self._accepted
        }
        try:
            # Both of these modes belong to the thread.
            with torch.inference_mode():
                if not torch.is_autocast_enabled(self._kind):
                    return program.launch(inputs, context)
                with torch.autocast(self._kind, enabled=False):
                    return program.launch(inputs, context)
        except Fail as error:
            if TorchLibrary.is_out_of_memory(error.__cause__):
                raise OutOfMemory(str(error)) from None
            raise

    def _precision_settings(self) -> dict[str, Any]:
        """Return the objects whose `fp32_precision` this device obeys."""
        return {"matmul": torch.backends.mkldnn.matmul, "conv": torch.backends.mkldnn.conv}
