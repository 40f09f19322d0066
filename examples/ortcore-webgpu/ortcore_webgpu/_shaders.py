"""Turns WGSL into dispatches.

Sizes reach a shader as uniforms, so a new shape seldom compiles anything. Each node keeps its
uniforms and bind groups in `call.cache`, and from the second run on only encodes a dispatch.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
import wgpu

from ortcore_providers import (
    Array,
    Call,
    ElementType,
    InvalidArgument,
    KernelTable,
    Tensor,
    merge_axes,
    strides_of,
)
from ortcore_webgpu._memory import Block, Gpu, block_of
from ortcore_webgpu._stream import WebGpuStream
from ortcore_webgpu._types import declare

KERNELS = KernelTable(["float32"])

LANES = 256
"""The invocations in a workgroup: the most that every adapter allows."""
_MAX_GRID = 65535
_MAX_BIND_GROUPS = 8  # For one node. The pool of buffers seldom offers it more than two.
_LAVAPIPE_ITERATIONS = 65535  # After these, it silently exits every loop.
_LIBRARY = "".join((files(__package__) / f"{n}.wgsl").read_text() for n in ("floats", "integers"))


class Parameters:
    """Gathers a shader's uniforms: `p(3)` returns a WGSL expression whose value will be 3."""

    def __init__(self) -> None:
        self.fields: list[str] = []
        self.data = b""

    def __call__(self, value: float) -> str:
        real = isinstance(value, float)
        if not real and abs(value) >= 2**30:
            raise InvalidArgument(f"A size of {value} is past WebGPU kernels' limit of 2**30.")
        return self._add("f32", "f", value) if real else self._add("i32", "i", value)

    def element(self, value: float, element_type: ElementType) -> str:
        """Return an expression for a number as a loaded element of that type."""
        if element_type is ElementType.FLOAT:
            return self(float(value))
        high, low = divmod(int(value) % 2**64, 2**32)
        return f"vec2u({self._add('u32', 'I', low)}, {self._add('u32', 'I', high)})"

    def _add(self, wgsl_type: str, layout: str, value: float) -> str:
        self.data += struct.pack(layout, value)
        self.fields.append(f"v{len(self.fields)}: {wgsl_type}")
        return f"p.v{len(self.fields) - 1}"

    def offset(self, index: str, shape: Sequence[int], strides: Sequence[int]) -> str:
        """Return where element number `index` of `shape` lies, given a stride for each axis."""
        runs = merge_axes(shape, strides)[::-1]  # Innermost first.
        terms, inner = [], 1
        for number, (size, (stride,)) in enumerate(runs, 1):
            if stride:
                term = f"({index})" if number == 1 else f"({index}) / {self(inner)}"
                term += "" if number == len(runs) else f" % {self(size)}"
                terms.append(f"{term} * {self(stride)}")
            inner *= size
        return f"({' + '.join(terms) or 0})"

    def broadcast(self, index: str, shape: Sequence[int], target: Sequence[int]) -> str:
        """Return where element `index` of `target` lies in a tensor that is broadcast to it."""
        return self.offset(index, target, strides_of(shape, target))


@dataclass(frozen=True)
class Shader:
    body: str
    """Sees `group` and `lane`, the inputs `x0`, `x1`, ..., and the outputs `y0`, `y1`, ...

    One of float32 is a plain array. `get_x0(i)` and `set_y0(i, value)` serve every type.
    """
    groups: int
    declarations: str = ""
    iterations: int = 0
    """An upper bound on the iterations of all the loops in one invocation."""


def each(p: Parameters, count: int, body: str, **options: Any) -> Shader:
    """Return a shader that runs `body` for each `i` below `count`."""
    start = f"let i = group * {LANES} + lane;\nif (i >= {p(count)}) {{ return; }}\n"
    return Shader(start + body, -(-count // LANES), **options)


def shader(*operators: str, **options: Any) -> Callable[[Callable[..., Shader]], None]:
    """Register `build(call, p, *inputs)` as a kernel of one dispatch. It sees only shapes."""

    def register(build: Callable[..., Shader]) -> None:
        @functools.wraps(functools.partial(build, None))  # The table counts its inputs.
        def kernel(call: Call, *inputs: Tensor | None) -> None:
            launch(call, None, lambda p: build(call, p, *inputs), inputs, [call.output])

        KERNELS.kernel(*operators, **options)(kernel)

    return register


def launch(
    call: Call,
    key: Hashable,
    build: Callable[[Parameters], Shader],
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
) -> None:
    """Queue a dispatch. `key` distinguishes a node's dispatches, whose `build` differs."""
    with call.backend.gpu.lock:
        if key not in call.cache:
            call.cache[key] = _Dispatch(call, build, inputs, outputs)
        call.cache[key].queue(stream_of(call), [*inputs, *outputs])


def new_flag(call: Call) -> Tensor:
    """Return a word of 0. A shader cannot raise, so it sets this one to 1 instead."""
    return call.context.upload(np.zeros(1, np.uint32))


def raise_if_set(call: Call, flag: Tensor, fault: str) -> None:
    """Have the run fail, once it has been submitted, if the dispatches so far set `flag`."""
    node = call.node

    def check(word: Array) -> None:
        if word.any():
            raise InvalidArgument(f"{node} was given {fault}.")

    with call.backend.gpu.lock:
        stream_of(call).read(flag.buffer, check)


def stream_of(call: Call) -> WebGpuStream:
    assert isinstance(call.context.stream, WebGpuStream)
    return call.context.stream


class _Dispatch:
    """One shader with its uniforms."""

    def __init__(
        self,
        call: Call,
        build: Callable[[Parameters], Shader],
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
    ) -> None:
        self._gpu: Gpu = call.backend.gpu
        self._inputs = len(inputs)
        made = build(p := Parameters())
        if self._gpu.is_lavapipe and made.iterations >= _LAVAPIPE_ITERATIONS:
            raise InvalidArgument(
                f"{call.node} may need {made.iterations} iterations of a loop at these shapes, and "
                f"lavapipe's limit is {_LAVAPIPE_ITERATIONS}."
            )
        self._pipeline = _pipeline(self._gpu, made, p, inputs, outputs)
        self._grid = min(made.groups, _MAX_GRID), -(-made.groups // _MAX_GRID)
        self._uniforms = self._gpu.device.create_buffer_with_data(
            data=p.data + bytes(-len(p.data) % 16),
            usage=wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.STORAGE,
        )
        self._bind_groups: dict[Hashable, tuple[Any, list[Block]]] = {}

    def queue(self, stream: WebGpuStream, tensors: Sequence[Tensor | None]) -> None:
        key = tuple([tensor and (tensor.buffer.handle, tensor.buffer.offset) for tensor in tensors])
        if (bound := self._bind_groups.get(key)) is None:
            if len(self._bind_groups) >= _MAX_BIND_GROUPS:
                self._bind_groups.clear()
            bound = self._bind_groups[key] = self._bind(tensors)
        stream.dispatch(self._pipeline, bound[0], self._grid, bound[1])

    def _bind(self, tensors: Sequence[Tensor | None]) -> tuple[Any, list[Block]]:
        resources, blocks = [{"buffer": self._uniforms}], []
        alignment = self._gpu.limits["min-storage-buffer-offset-alignment"]
        for index, tensor in enumerate(tensors):
            if tensor is None or not tensor.nbytes:
                resources.append(resources[0])  # Never read, but binding nothing would abort.
                continue
            write, offset = index >= self._inputs, tensor.buffer.offset
            block = block_of(tensor.buffer, self._gpu, write)
            if write and block in blocks:
                raise InvalidArgument("An input and an output lie in one WebGPU buffer.")
            if offset % alignment:
                raise InvalidArgument(
                    f"A tensor's offset, {offset}, is not a multiple of {alignment}."
                )
            size = -(-tensor.nbytes // 4) * 4  # Bindings, like blocks, are whole words.
            resources.append({"buffer": block.buffer, "offset": offset, "size": size})
            blocks.append(block)
        entries = [{"binding": index, "resource": item} for index, item in enumerate(resources)]
        layout = self._pipeline.get_bind_group_layout(0)
        return self._gpu.device.create_bind_group(layout=layout, entries=entries), blocks


def _pipeline(
    gpu: Gpu,
    made: Shader,
    p: Parameters,
    inputs: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
) -> Any:
    arrays = {f"x{index}": x for index, x in enumerate(inputs)}
    arrays |= {f"y{index}": y for index, y in enumerate(outputs)}
    bindings = "".join(
        declare(number, name, x.element_type if x else ElementType.FLOAT, name.startswith("y"))
        for number, (name, x) in enumerate(arrays.items(), 1)
    )
    main = f"""
        @compute @workgroup_size({LANES})
        fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) local: u32) {{
            let group = i32(id.y * {_MAX_GRID} + id.x);
            let lane = i32(local);
            if (group >= {p(made.groups)}) {{ return; }}
            {" ".join(f"_ = &{name};" for name in arrays)}  // Keeps unread ones in the layout.
            {made.body}
        }}"""
    source = f"""
        struct Parameters {{ {", ".join(p.fields)} }}
        @group(0) @binding(0) var<uniform> p: Parameters;
        {bindings} {made.declarations} {main}"""
    if source not in gpu.pipelines:
        module = gpu.device.create_shader_module(code=_LIBRARY + source)
        gpu.pipelines[source] = gpu.device.create_compute_pipeline(
            layout="auto", compute={"module": module, "entry_point": "main"}
        )
    return gpu.pipelines[source]
