"""The CUDA backend, which holds one session's state on a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ortcore_cuda._compiler import Functions, kernel_cache
from ortcore_cuda._driver import Gpu
from ortcore_cuda._fusion import fuse
from ortcore_cuda._kernels import KERNELS
from ortcore_cuda._libraries.cublaslt import CublasLt
from ortcore_cuda._libraries.cudnn import Cudnn
from ortcore_cuda._memory import CallersAllocator
from ortcore_cuda._options import CudaOptions
from ortcore_cuda._replay import Replayer
from ortcore_cuda._stream import CudaStream
from ortcore_cuda._tuning import Tuner
from ortcore_providers import (
    ArenaConfig,
    CompileContext,
    Data,
    Declined,
    DiskCache,
    ElementType,
    Graph,
    KernelBackend,
    KernelProgram,
    Node,
    Program,
    RunContext,
)

_TF32_TOLERANCE = 2e-3  # TF32 keeps 10 bits of each factor's fraction.
_MAX_WORKSPACE_NBYTES = 256 << 20
_SMALL_WORKSPACE_NBYTES = 32 << 20  # As in onnxruntime, for cudnn_conv_use_max_workspace=0.
_LIBRARY_OPERATORS = ("Conv", "Gemm", "MatMul")


class Toolkit:
    """What all the sessions on one GPU share."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.functions = Functions(gpu)
        self.cublaslt = CublasLt(gpu.lock)
        self.cudnn = Cudnn(gpu.lock, gpu.release)


class CudaBackend(KernelBackend):
    stream: CudaStream | None

    def __init__(self, toolkit: Toolkit, options: CudaOptions) -> None:
        super().__init__(KERNELS)
        self.toolkit = toolkit
        self.options = options
        self.tolerance = _TF32_TOLERANCE if options.use_tf32 else 0.0
        self.kernel_cache: DiskCache | None = None
        use_max = options.cudnn_conv_use_max_workspace
        self.max_workspace_nbytes = min(
            _MAX_WORKSPACE_NBYTES if use_max else _SMALL_WORKSPACE_NBYTES,
            (options.gpu_mem_limit or 1 << 62) // 8,
        )
        """The most workspace that one call of a library may use."""
        self.engines: dict[Any, Any] = {}
        """The engine chosen for each problem, since a network repeats its layers."""
        gpu = self._gpu = toolkit.gpu
        self.tuner = Tuner(
            options,
            {
                "DEVICE_MODEL": gpu.name,
                "CUBLASLT_VERSION": str(toolkit.cublaslt.version),
            },
        )
        self.arena = _arena(gpu, options)
        self._replayer: Replayer | None = None
        separate_copy_stream = not options.do_copy_in_default_stream
        if (
            options.enable_cuda_graph
            or options.use_ep_level_unified_stream
            or options.callers_stream is not None
            or separate_copy_stream
        ):
            self.stream = CudaStream(gpu, options.callers_stream, separate_copy_stream)
            self._replayer = Replayer(self.stream) if options.enable_cuda_graph else None

    def decline(self, node: Node) -> str | None:
        if (
            node.op_type in _LIBRARY_OPERATORS
            and node.reads[0].element_type is ElementType.BFLOAT16
            and self._gpu.architecture < 80
        ):
            return "bfloat16 matmuls and convolutions need compute capability 8.0"
        return super().decline(node)

    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        self.kernel_cache = self.kernel_cache or kernel_cache(context.config)
        if context.optimize:
            partition = fuse(partition, self.options.use_tf32, lambda node: not self.decline(node))
        return super().compile(partition, context)

    def run(
        self, program: KernelProgram, inputs: Sequence[Data], context: RunContext
    ) -> Sequence[Data]:
        with self._gpu:
            if self._replayer is None:
                return program.launch(inputs, context)
            return self._replayer.run(program, inputs, context)

    def tuning_results(self) -> Mapping[str, Any]:
        return self.tuner.export()

    def adopt_tuning_results(self, results: Mapping[str, Any]) -> None:
        self.tuner.adopt(results)
        self._release(None)  # Captured graphs hold the kernels that were chosen before.

    def release_captured_graph(self, graph_id: int) -> None:
        self._release(graph_id)

    def close(self) -> None:
        try:
            self._release(None)
            self.engines.clear()  # After the graphs, which hold these engines' kernels.
        finally:
            if self.stream is not None:
                self.stream.close()

    def _release(self, graph_id: int | None) -> None:
        if self._replayer is not None:
            with self._gpu:
                self._replayer.release(graph_id)


def _arena(gpu: Gpu, options: CudaOptions) -> ArenaConfig | None:
    """Return None, for the arena that sessions share, if no option asks for another."""
    external = CallersAllocator(gpu, options) if options.gpu_external_alloc else None
    # The caller's allocator has a pool of its own, so ours takes no more from it than it needs.
    exact = options.arena_extend_strategy == "kSameAsRequested" or external is not None
    config = ArenaConfig(limit=options.gpu_mem_limit, exact=exact, allocator=external)
    return None if config == ArenaConfig() else config
