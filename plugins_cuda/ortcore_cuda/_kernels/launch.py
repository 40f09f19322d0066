"""Planning a node once for its shapes, and launching our own kernels."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ortcore_cuda._driver import cu, invoke
from ortcore_cuda._stream import ErrorSite
from ortcore_providers import Call, ElementType, KernelTable, Tensor, merge_axes

Shape: TypeAlias = tuple[int, ...]
Step: TypeAlias = Callable[..., None]
"""`step(call, *inputs, *outputs)` queues a node's work. It outlives the run: it keeps no tensor."""
_Planner = TypeVar("_Planner", bound=Callable[..., Step])

C_TYPES = {
    ElementType.FLOAT: "float",
    ElementType.FLOAT16: "Half",
    ElementType.BFLOAT16: "Bfloat",
    ElementType.DOUBLE: "double",
    ElementType.BOOL: "bool",
    ElementType.INT8: "signed char",
    ElementType.INT16: "short",
    ElementType.INT32: "int",
    ElementType.INT64: "i64",
    ElementType.UINT8: "unsigned char",
    ElementType.UINT16: "unsigned short",
    ElementType.UINT32: "unsigned",
    ElementType.UINT64: "u64",
}
BY_WIDTH = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "u64"}
FLOATS = (ElementType.FLOAT, ElementType.FLOAT16, ElementType.BFLOAT16)
INTEGERS = tuple(each for each in C_TYPES if each.dtype.kind in "iu")

BLOCK, WARP = 256, 32  # As in common.cu.
# Enough to fill any GPU many times over. Kernels loop over what is left.
_MAX_BLOCKS = 1 << 14

KERNELS = KernelTable(FLOATS)


def planned(*operators: str, **options: Any) -> Callable[[_Planner], _Planner]:
    """Register `plan(call, *inputs)`, which returns the step for those inputs' shapes."""

    def register(plan: _Planner) -> _Planner:
        @functools.wraps(plan)
        def kernel(call: Call, *inputs: Tensor | None) -> None:
            if (step := call.cache.get(plan)) is None:
                step = call.cache[plan] = plan(call, *inputs)
            step(call, *inputs, *call.outputs)

        KERNELS.kernel(*operators, **options)(kernel)
        return plan

    return register


@functools.cache
def _text(module: str) -> str:
    return resources.files(__package__).joinpath(f"{module}.cu").read_text()


def kernel_source(module: str, kernel: str, nbytes: int, definitions: str = "") -> str:
    """`kernel` is a struct in the module or in `definitions`, with `nbytes` of arguments."""
    return (
        f"{_text('common')}\n{_text(module)}\n{definitions}\n"
        f"using Kernel = {kernel};\n"
        f'static_assert(sizeof(Kernel) == {nbytes}, "the arguments do not match the fields");\n'
        'extern "C" __global__ void __launch_bounds__(kBlock)\n'
        f"ortcore_{kernel.partition('<')[0]}(const __grid_constant__ Kernel kernel) "
        "{ kernel.run(); }\n"
    )


class Launch:
    """Launches one kernel. Its arguments are pointers, a `Reporter` if it has a site, and words."""

    def __init__(
        self,
        call: Call,
        module: str,
        kernel: str,
        pointers: int,
        words: Sequence[int | float],
        threads: int,
        *,
        definitions: str = "",
        site: ErrorSite | None = None,
    ) -> None:
        """An int word is an i64, and a float a double. `threads` is how many could be kept busy."""
        self._site = site
        self._head = struct.Struct(f"{pointers + (2 if site else 0)}Q")
        self._tail = b"".join(struct.pack("d" if isinstance(w, float) else "q", w) for w in words)
        self._blocks = min(max(-(-threads // BLOCK), 1), _MAX_BLOCKS)
        source = kernel_source(module, kernel, self._head.size + len(self._tail), definitions)
        name, backend = f"ortcore_{kernel.partition('<')[0]}", call.backend
        self._function = backend.toolkit.functions.load(source, name, backend.kernel_cache)

    def __call__(self, call: Call, *tensors: Tensor | None) -> None:
        stream: Any = call.context.stream
        head = [address_of(tensor) for tensor in tensors]
        if self._site is not None:
            head += stream.status_address, self._site.number
        stream.submit(functools.partial(self._launch, self._head.pack(*head) + self._tail))

    def _launch(self, arguments: bytes, stream: int) -> None:
        pointer = ctypes.c_char_p(arguments)  # The array of one parameter that the driver reads.
        grid, block = (self._blocks, 1, 1), (BLOCK, 1, 1)
        parameters = ctypes.addressof(pointer)
        invoke(cu.cuLaunchKernel, self._function, *grid, *block, 0, stream, parameters, 0)


def address_of(tensor: Tensor | None) -> int:
    """An empty tensor is never copied to the device, so its address may be the host's."""
    return tensor.address if tensor is not None and tensor.nbytes else 0


def alignment_of(addresses: Sequence[int], most: int) -> int:
    """Return the largest power of two, up to `most`, that divides them all."""
    return math.gcd(most, *addresses)


def workspace(call: Call, nbytes: int) -> Tensor | None:
    return call.context.empty(ElementType.UINT8, [nbytes]) if nbytes else None


def index_type(count: int) -> str:
    return "unsigned" if count < 1 << 32 else "u64"


class Walk(NamedTuple):
    """The type and arguments of common.cu's `Walk`, an iterator over strided operands."""

    type: str
    words: list[int]
    size: int

    @classmethod
    def over(cls, shape: Sequence[int], *operands: Sequence[int]) -> Walk:
        """`operands` has each operand's strides. Axes that are contiguous in all are merged."""
        axes = merge_axes(shape, *operands) or [(1, [0] * len(operands))]
        count = math.prod(shape)
        words = [count, *(size for size, _ in axes)]
        words += [strides[operand] for operand in range(len(operands)) for _, strides in axes]
        return cls(f"Walk<{index_type(count)}, {len(axes)}, {len(operands)}>", words, count)
