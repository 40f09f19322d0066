"""Row-major matmuls on cuBLASLt. It is column-major, so it is asked for Bt @ At."""

from __future__ import annotations

import ctypes
import enum
from contextlib import AbstractContextManager
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ortcore_cuda._libraries.loading import declare
from ortcore_providers import ElementType, Fail, OutOfMemory, finalizer


class Constants(enum.IntEnum):
    """As in cublasLt.h."""

    CUBLAS_STATUS_ALLOC_FAILED = 3
    CUBLAS_STATUS_INVALID_VALUE = 7
    CUBLAS_STATUS_NOT_SUPPORTED = 15
    CUBLAS_COMPUTE_32F = 68
    CUBLAS_COMPUTE_32F_FAST_TF32 = 77
    CUDA_R_32F = 0
    CUDA_R_16F = 2
    CUDA_R_16BF = 14
    CUBLAS_OP_N = 0
    CUBLAS_OP_T = 1
    CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT = 5
    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET = 6
    CUBLASLT_MATMUL_DESC_TRANSA = 3
    CUBLASLT_MATMUL_DESC_TRANSB = 4
    CUBLASLT_MATMUL_DESC_EPILOGUE = 7
    CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8
    CUBLASLT_EPILOGUE_DEFAULT = 1
    CUBLASLT_EPILOGUE_BIAS = 4
    CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1
    CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK = 3
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES = 6
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES = 7
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES = 8
    CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE = 2


class Algorithm(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_C = Constants
_P = c_void_p
_NULL = c_void_p()
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cublasLtCreate": (c_int, _P),
    "cublasLtGetVersion": (c_size_t,),
    "cublasLtGetStatusName": (c_char_p, c_int),
    "cublasLtMatrixLayoutCreate": (c_int, _P, c_int, c_uint64, c_uint64, c_int64),
    "cublasLtMatrixLayoutSetAttribute": (c_int, _P, c_int, _P, c_size_t),
    "cublasLtMatrixLayoutDestroy": (c_int, _P),
    "cublasLtMatmulDescCreate": (c_int, _P, c_int, c_int),
    "cublasLtMatmulDescSetAttribute": (c_int, _P, c_int, _P, c_size_t),
    "cublasLtMatmulDescDestroy": (c_int, _P),
    "cublasLtMatmulPreferenceCreate": (c_int, _P),
    "cublasLtMatmulPreferenceSetAttribute": (c_int, _P, c_int, _P, c_size_t),
    "cublasLtMatmulPreferenceDestroy": (c_int, _P),
    "cublasLtMatmulAlgoGetHeuristic": (c_int, *[_P] * 7, c_int, _P, _P),
    "cublasLtMatmul": (c_int, *[_P] * 14, c_size_t, _P),
}
_TYPES = {
    ElementType.FLOAT: _C.CUDA_R_32F,
    ElementType.FLOAT16: _C.CUDA_R_16F,
    ElementType.BFLOAT16: _C.CUDA_R_16BF,
}


@dataclass(frozen=True)
class Problem:
    """D[m, n] = alpha * A[m, k] @ B[k, n] + C + bias, for each of a batch."""

    element_type: ElementType
    m: int
    k: int
    n: int
    batch: int = 1
    a_stride: int = 0
    b_stride: int = 0
    transpose_a: bool = False
    transpose_b: bool = False
    has_bias: bool = False
    has_c: bool = False
    tf32: bool = False
    alignment: int = 256
    """The alignment of every operand's address."""

    def __str__(self) -> str:
        """Return the problem's key in tuning results, whose version 1 has an activation field."""
        fields = ",".join(f"{name}={value}" for name, value in vars(self).items())
        return fields.replace(",tf32=", ",activation=,tf32=")


class CublasLt:
    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self.lock = lock
        self.library = declare("cublasLt", SIGNATURES)
        self.version: int = self.library.cublasLtGetVersion()

    @cached_property
    def handle(self) -> c_void_p:
        """The handle, tied to the context current at its first use. Threads may share it."""
        handle = c_void_p()
        self.call("cublasLtCreate", byref(handle))
        return handle

    def call(self, name: str, *arguments: Any) -> None:
        self.check(name, getattr(self.library, name)(*arguments))

    def check(self, name: str, status: int) -> None:
        if status:
            kind = OutOfMemory if status == _C.CUBLAS_STATUS_ALLOC_FAILED else Fail
            raise kind(f"{name} returned {self.library.cublasLtGetStatusName(status).decode()}.")


class _Descriptor:
    _as_parameter_ = _NULL

    def __init__(self, lt: CublasLt, kind: str, *arguments: int) -> None:
        self._lt, self._setter = lt, f"cublasLt{kind}SetAttribute"
        self._as_parameter_ = c_void_p()
        self._destroy = getattr(lt.library, f"cublasLt{kind}Destroy")
        lt.call(f"cublasLt{kind}Create", byref(self._as_parameter_), *arguments)

    @finalizer
    def __del__(self) -> None:
        # The handle is dropped first, so that a restart after Ctrl-C cannot destroy it twice.
        handle, self._as_parameter_ = self._as_parameter_, _NULL
        if handle:
            self._destroy(handle)

    def set(self, attribute: int, value: Any) -> None:
        self._lt.call(self._setter, self, attribute, byref(value), ctypes.sizeof(value))


class MatmulPlan:
    """The cuBLASLt descriptors of one `Problem`."""

    def __init__(self, lt: CublasLt, problem: Problem) -> None:
        self.problem = p = problem
        self._lt = lt
        self._lock = lt.lock  # The bias's address is set on the shared descriptor.
        compute = _C.CUBLAS_COMPUTE_32F_FAST_TF32 if p.tf32 else _C.CUBLAS_COMPUTE_32F
        self._operation = operation = _Descriptor(lt, "MatmulDesc", compute, _C.CUDA_R_32F)
        for attribute, transposed in (
            (_C.CUBLASLT_MATMUL_DESC_TRANSA, p.transpose_b),
            (_C.CUBLASLT_MATMUL_DESC_TRANSB, p.transpose_a),
        ):
            operation.set(attribute, c_int(_C.CUBLAS_OP_T if transposed else _C.CUBLAS_OP_N))
        epilogue = _C.CUBLASLT_EPILOGUE_BIAS if p.has_bias else _C.CUBLASLT_EPILOGUE_DEFAULT
        operation.set(_C.CUBLASLT_MATMUL_DESC_EPILOGUE, c_uint32(epilogue))
        self._a = self._layout(*((p.k, p.m) if p.transpose_a else (p.m, p.k)), p.a_stride)
        self._b = self._layout(*((p.n, p.k) if p.transpose_b else (p.k, p.n)), p.b_stride)
        self._d = self._layout(p.m, p.n, p.m * p.n)

    def _layout(self, rows: int, columns: int, stride: int) -> _Descriptor:
        element_type = _TYPES[self.problem.element_type]
        layout = _Descriptor(self._lt, "MatrixLayout", element_type, columns, rows, columns)
        if self.problem.batch > 1:
            layout.set(_C.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, c_int(self.problem.batch))
            layout.set(_C.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, c_int64(stride))
        return layout

    def algorithms(self, count: int, max_workspace_nbytes: int, bias: int) -> list[Algorithm]:
        """Return the library's choices, best first. There may be none."""
        preference = _Descriptor(self._lt, "MatmulPreference")
        preference.set(_C.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, c_uint64(max_workspace_nbytes))
        for operand in "ABCD":
            attribute = Constants[f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{operand}_BYTES"]
            preference.set(attribute, c_uint32(self.problem.alignment))
        if self.problem.element_type is not ElementType.FLOAT:
            # The other schemes round partial sums to 16 bits.
            scheme = c_uint32(_C.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
            preference.set(_C.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)
        found, returned = (Algorithm * count)(), c_int()
        with self._lock:
            self._set_bias(bias)  # The heuristic reads its alignment.
            status = self._lt.library.cublasLtMatmulAlgoGetHeuristic(
                *(self._lt.handle, self._operation, self._b, self._a, self._d, self._d),
                *(preference, count, found, byref(returned)),
            )
        if status in (_C.CUBLAS_STATUS_NOT_SUPPORTED, _C.CUBLAS_STATUS_INVALID_VALUE):
            return []
        self._lt.check("cublasLtMatmulAlgoGetHeuristic", status)
        return [algorithm for algorithm in found[: returned.value] if not algorithm.state]

    def launch(
        self,
        algorithm: Algorithm,
        alpha: float,
        addresses: tuple[int, ...],
        workspace: int,
        stream: int,
    ) -> None:
        """`addresses` are those of A, B, the bias, C and D; 0 for one that is absent."""
        a, b, bias, c, d = addresses
        with self._lock:
            self._set_bias(bias)
            self._lt.call(
                "cublasLtMatmul",
                *(self._lt.handle, self._operation, byref(c_float(alpha)), b, self._b, a, self._a),
                *(byref(c_float(1 if c else 0)), c or d, self._d, d, self._d, byref(algorithm)),
                *(workspace, algorithm.workspaceSize, stream),
            )

    def _set_bias(self, address: int) -> None:
        if address:
            self._operation.set(_C.CUBLASLT_MATMUL_DESC_BIAS_POINTER, c_void_p(address))
