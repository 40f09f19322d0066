"""The backend for an accelerator: its stream, its arena, graph capture and tunable operators."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ortcore_providers import (
    ArenaConfig,
    ArrayOperation,
    ArrayTable,
    Data,
    Declined,
    ExternalAllocator,
    KernelProgram,
    Node,
    RunContext,
    uninterruptible,
)
from ortcore_torch._backend import TorchBackend
from ortcore_torch._hardware import AMD, CAPTURE_LOCK, NVIDIA, TorchStream, Vendor
from ortcore_torch._library import TorchLibrary
from ortcore_torch._operators.common import FLOATS, Function, at_full_precision
from ortcore_torch._operators.windows import (
    convolution,
    convolve,
    convolve_transposed,
    transposed_convolution,
    unusual_convolution,
)
from ortcore_torch._options import RocmOptions

_OPERATORS = ArrayTable()
# PyTorch has one set of TunableOp settings, so the runs that change them take turns.
_TUNING = threading.Lock()


class GpuBackend(TorchBackend):
    # One stream serves all of a session's runs. PyTorch's allocator can then safely reuse the
    # memory of a plan's constants as soon as the plan is dropped.
    stream: TorchStream

    def __init__(self, library: TorchLibrary, vendor: Vendor, options: RocmOptions) -> None:
        self.vendor, self.options = vendor, options
        super().__init__(library, options.use_tf32, _OPERATORS)
        self.arena = _arena(options)
        place = self.library.device
        if (handle := options.callers_stream) is None:
            self.stream = TorchStream(torch.Stream(place))
        elif handle:
            self.stream = TorchStream(torch.cuda.ExternalStream(handle, place))
        else:
            self.stream = TorchStream(torch.cuda.default_stream(place))

    def decline(self, node: Node) -> Declined | None:
        if node.operator == "MatMul" and node.reads[0].element_type not in FLOATS:
            return "PyTorch multiplies integer matrices only on the CPU"
        return super().decline(node)

    def run(
        self, program: KernelProgram, inputs: Sequence[Data], context: RunContext
    ) -> Sequence[Data]:
        options, tunable = self.options, torch.cuda.tunable
        with self.stream.stream:
            if not options.tunable_op_enable:
                return super().run(program, inputs, context)
            with _TUNING:
                before = tunable.is_enabled(), tunable.tuning_is_enabled()
                duration = tunable.get_max_tuning_duration()
                try:
                    limit = options.tunable_op_max_tuning_duration_ms
                    _set_tunable(True, options.tunable_op_tuning_enable, limit)
                    return super().run(program, inputs, context)
                finally:
                    _set_tunable(*before, duration)

    def captures(self, context: RunContext) -> bool:
        return self.options.enable_hip_graph and context.config.get("gpu_graph_id") != "-1"

    def capture(self, function: Callable[..., Sequence[Any]]) -> Callable[..., Sequence[Any]]:
        """The graph reads copies of the inputs, so they may be anywhere in later runs."""
        place = self.library.device
        recorded: list[tuple[Any, list[Any], Sequence[Any]]] = []

        def replay(*arrays: Any) -> Sequence[Any]:
            if not recorded:
                graph, copies = torch.cuda.CUDAGraph(), [array.clone() for array in arrays]
                # The default stream cannot be captured. PyTorch deals the others from small pools,
                # so one of the usual priority may be another session's, whose work would be lost.
                side = torch.cuda.Stream(place, priority=-1)
                with (
                    CAPTURE_LOCK,
                    torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"),
                ):
                    results = function(*copies)
                recorded.append((graph, copies, results))
            ((graph, copies, results),) = recorded
            for copy, array in zip(copies, arrays, strict=True):
                copy.copy_(array)
            graph.replay()
            return results

        return replay

    def _precision_settings(self) -> dict[str, Any]:
        if self.vendor not in (AMD, NVIDIA):
            return super()._precision_settings()
        settings = {"matmul": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}
        if self.vendor is AMD and torch.__version__ < (2, 14):
            del settings["conv"]  # It says "tf32" by default, but is not passed to MIOpen.
        return settings


@uninterruptible
def _set_tunable(enabled: bool, tuning: bool, duration_ms: int) -> None:
    torch.cuda.tunable.set_max_tuning_duration(duration_ms)
    torch.cuda.tunable.tuning_enable(tuning)
    torch.cuda.tunable.enable(enabled)


def _arena(options: RocmOptions) -> ArenaConfig | None:
    """Return None, for the arena that sessions share, if no option asks for another."""
    functions = options.gpu_external_alloc, options.gpu_external_free
    external = None
    if all(functions):
        external = ExternalAllocator(*functions, options.gpu_external_empty_cache)
    # The caller's allocator has a pool of its own, so ours takes no more from it than it needs.
    exact = options.arena_extend_strategy == "kSameAsRequested" or external is not None
    config = ArenaConfig(limit=options.gpu_mem_limit, exact=exact, allocator=external)
    return None if config == ArenaConfig() else config


@_OPERATORS.operator("Conv", decline=unusual_convolution)
def vendor_convolution(op: ArrayOperation) -> Function:
    """Call the vendor's library directly, where PyTorch would read a setting of the process."""
    backend: GpuBackend = op.backend
    options = backend.options

    def with_cudnn(x: Any, w: Any, bias: Any, *geometry: Any) -> Any:
        y = torch.cudnn_convolution(x, w, *geometry, False, False, options.use_tf32)
        return y if bias is None else y.add_(bias.reshape(-1, *[1] * (y.ndim - 2)))

    def with_miopen(x: Any, w: Any, bias: Any, *geometry: Any) -> Any:
        if x.dtype is torch.float64:  # MIOpen lacks it.
            return convolve(x, w, bias, *geometry)
        return torch.miopen_convolution(x, w, bias, *geometry, True, False)

    if backend.vendor is NVIDIA:
        return convolution(op, with_cudnn)
    searches = options.miopen_conv_exhaustive_search
    return at_full_precision(op, convolution(op, with_miopen if searches else convolve), "conv")


@_OPERATORS.operator("ConvTranspose", decline=unusual_convolution)
def vendor_transposed_convolution(op: ArrayOperation) -> Function:
    """PyTorch lets cuDNN use TF32 by default, which `at_full_precision` would make float64."""
    backend: GpuBackend = op.backend
    use_tf32 = backend.options.use_tf32

    def with_cudnn(x: Any, w: Any, *geometry: Any) -> Any:
        zeros = [0] * (x.ndim - 2)
        settings = False, False, use_tf32
        return torch.cudnn_convolution_transpose(x, w, zeros, zeros, *geometry, *settings)

    if backend.vendor is NVIDIA:
        return transposed_convolution(op, with_cudnn)
    return at_full_precision(op, transposed_convolution(op, convolve_transposed), "conv")
