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

import wgpu

from ortcore_providers import Call, InvalidArgument, KernelTable, Tensor, merge_axes, strides_of
from ortcore_webgpu._memory import Block, Gpu, block_of
from ortcore_webgpu._stream import WebGpuStream

KERNELS = KernelTable(["float32"])

LANES = 256
"""The invocations in a workgroup: the most that every adapter allows."""
_MAX_GRID = 65535
_MAX_BIND_GROUPS = 8  # For one node. The pool of buffers seldom offers it more than two.
_LAVAPIPE_ITERATIONS = 65535  # After these, it silently exits every loop.
_LIBRARY = files(__package__).joinpath("library.wgsl").read_text()


class Parameters:
    """Gathers a shader's uniforms: `p(3)` returns a WGSL expression whose value will be 3."""

    def __init__(self) -> None:
        self.fields: list[str] = []
        self.data = b""

    def __call__(self, value: float) -> str:
        real = isinstance(value, float)
        if not real and abs(value) >= 2**30:
            raise InvalidArgument(f"A size of {value} is past WebGPU kernels' limit of 2**30.")
        self.data += struct.pack("f" if real else "i", value)
        self.fields.append(f"v{len(self.fields)}: {'f32' if real else 'i32'}")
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
    """Sees `group` and `lane`, the inputs `x0`, `x1`, ..., and the outputs `y0`, `y1`, ..."""
    groups: int
    element: str = "f32"
    """What every binding is an array of."""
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
            call.cache[key] = _Dispatch(call, build, len(inputs), len(outputs))
        call.cache[key].queue(stream_of(call), [*inputs, *outputs])


def stream_of(call: Call) -> WebGpuStream:
    assert isinstance(call.context.stream, WebGpuStream)
    return call.context.stream


class _Dispatch:
    """One shader with its uniforms."""

    def __init__(
        self, call: Call, build: Callable[[Parameters], Shader], inputs: int, outputs: int
    ) -> None:
        self._gpu: Gpu = call.backend.gpu
        self._inputs = inputs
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
            resources.append({"buffer": block.buffer, "offset": offset, "size": tensor.nbytes})
            blocks.append(block)
        entries = [{"binding": index, "resource": item} for index, item in enumerate(resources)]
        layout = self._pipeline.get_bind_group_layout(0)
        return self._gpu.device.create_bind_group(layout=layout, entries=entries), blocks


def _pipeline(gpu: Gpu, made: Shader, p: Parameters, inputs: int, outputs: int) -> Any:
    arrays = {f"x{index}": "read" for index in range(inputs)}
    arrays |= {f"y{index}": "read_write" for index in range(outputs)}
    bindings = "\n".join(
        f"@group(0) @binding({index}) var<storage, {access}> {name}: array<{made.element}>;"
        for index, (name, access) in enumerate(arrays.items(), 1)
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
