"""Matmul and convolution, as one tiled kernel with different ways to load and store."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ortcore_providers import Call, MatMulSizes, Tensor, Window
from ortcore_webgpu._shaders import Parameters, Shader, each, shader
from ortcore_webgpu._types import INTEGERS


def _four(load: str) -> str:
    return f"vec4({', '.join(load.replace('_', digit) for digit in '0123')})"


def _tiled(p: Parameters, sizes: Sequence[int], a: str, b: str, store: str) -> Shader:
    """Multiply `batches` matrices of m x k by k x n.

    `a` returns the element at (batch, row, k), and `b` that at (batch, k, column). `store` writes
    `sum` to (batch, row, column). A workgroup makes a 64 x 64 tile, and each lane 4 x 4 of that,
    from slices 16 deep that they load together.
    """
    batches, m, k, n = sizes
    down, across = -(-m // 64), -(-n // 64)
    declarations = f"""
        var<workgroup> tile_a: array<vec4f, 256>;
        var<workgroup> tile_b: array<vec4f, 256>;
        fn outer(u: vec4f, v: vec4f) -> mat4x4f {{
            return mat4x4f(u.x * v, u.y * v, u.z * v, u.w * v);
        }}
        fn a(batch: i32, row: i32, k: i32) -> f32 {{
            if (row >= {p(m)} || k >= {p(k)}) {{ return 0; }}
            {a}
        }}
        fn b(batch: i32, k: i32, column: i32) -> f32 {{
            if (column >= {p(n)} || k >= {p(k)}) {{ return 0; }}
            {b}
        }}
        fn store(batch: i32, row: i32, column: i32, sum: f32) {{
            if (row >= {p(m)} || column >= {p(n)}) {{ return; }}
            {store}
        }}"""
    # Unrolled, since lavapipe limits the iterations of all loops together.
    slice_ = "".join(f"sums += outer(tile_a[{i} + y], tile_b[{i} + x]);" for i in range(0, 256, 16))
    body = f"""
        let batch = group / {p(down * across)};
        let top = group / {p(across)} % {p(down)} * 64;
        let left = group % {p(across)} * 64;
        let y = lane / 16;
        let x = lane % 16;
        var sums = mat4x4f();
        for (var start = 0; start < {p(k)}; start += 16) {{
            tile_a[lane] = {_four("a(batch, top + 4 * x + _, start + y)")};
            tile_b[lane] = {_four("b(batch, start + y, left + 4 * x + _)")};
            workgroupBarrier();
            {slice_}
            workgroupBarrier();
        }}
        for (var j = 0; j < 16; j++) {{
            store(batch, top + 4 * y + j / 4, left + 4 * x + j % 4, sums[j / 4][j % 4]);
        }}"""
    groups, iterations = batches * down * across, k // 16 + 20
    return Shader(body, groups, declarations=declarations, iterations=iterations)


@shader("MatMul", "Gemm")
def matmul(
    call: Call[MatMulSizes], p: Parameters, a: Tensor, b: Tensor, c: Tensor | None = None
) -> Shader:
    (batch, m, k, n), attributes = call.geometry, call.attributes
    if len(b.shape) <= 2 and not attributes.get("transA"):
        batch, m = (), math.prod(batch) * m  # One tall matrix fills its tiles better.
    in_a = f"k * {p(m)} + row" if attributes.get("transA") else f"row * {p(k)} + k"
    in_b = f"column * {p(k)} + k" if attributes.get("transB") else f"k * {p(n)} + column"
    in_a += f" + {p.broadcast('batch', a.shape[:-2][: len(batch)], batch)} * {p(m * k)}"
    in_b += f" + {p.broadcast('batch', b.shape[:-2], batch)} * {p(k * n)}"
    result = f"{p(attributes.get('alpha', 1.0))} * sum"
    if c is not None and attributes["beta"]:
        result += f" + {p(attributes['beta'])} * x2[{p.broadcast('i', c.shape, call.output.shape)}]"
    store = f"let i = (batch * {p(m)} + row) * {p(n)} + column; y0[i] = {result};"
    sizes = math.prod(batch), m, k, n
    return _tiled(p, sizes, f"return x0[{in_a}];", f"return x1[{in_b}];", store)


@shader("MatMul", dtypes=INTEGERS)
def integer_matmul(call: Call[MatMulSizes], p: Parameters, a: Tensor, b: Tensor) -> Shader:
    batch, m, k, n = call.geometry
    body = f"""
        let batch = i / {p(m * n)};
        let matrix = {p.broadcast("batch", a.shape[:-2], batch)};
        let row = (matrix * {p(m)} + i / {p(n)} % {p(m)}) * {p(k)};
        let column = {p.broadcast("batch", b.shape[:-2], batch)} * {p(k * n)} + i % {p(n)};
        var sum = vec2u();
        for (var j = 0; j < {p(k)}; j++) {{
            sum = int_add(sum, int_multiply(get_x0(row + j), get_x1(column + j * {p(n)})));
        }}
        set_y0(i, sum);"""
    return each(p, call.output.size, body, iterations=k + 1)


def _slide(call: Call[Window], p: Parameters, x: Tensor) -> str:
    """From an output `position` and a `tap` of the window, find `spot`, and if it is `inside`."""
    window = call.geometry
    sizes, code = call.output.shape[2:], "var spot = 0; var inside = true;"
    for axis, size in enumerate(x.shape[2:]):
        p(size + window.before[axis] + window.after[axis])  # Refuses what would overflow.
        unit = [int(other == axis) for other in range(len(sizes))]
        code += f"""{{
            let at = {p.offset("position", sizes, unit)} * {p(window.strides[axis])}
                + {p.offset("tap", window.kernel, unit)} * {p(window.dilations[axis])}
                - {p(window.before[axis])};
            inside = inside && at >= 0 && at < {p(size)};
            spot = spot * {p(size)} + at;
        }}"""
    return code


@shader("Conv")
def conv(
    call: Call[Window], p: Parameters, x: Tensor, w: Tensor, bias: Tensor | None = None
) -> Shader:
    """For each image and group: filters x (channels * taps) by (channels * taps) x positions."""
    groups, taps = call.attributes["group"], math.prod(w.shape[2:])
    m, k, n = w.shape[0] // groups, w.shape[1] * taps, math.prod(call.output.shape[2:])
    filter_ = f"(batch % {p(groups)} * {p(m)} + row)"
    patch = f"""
        let position = column;
        let tap = k % {p(taps)};
        {_slide(call, p, x)}
        if (!inside) {{ return 0; }}
        let channel = batch * {p(w.shape[1])} + k / {p(taps)};
        return x0[channel * {p(math.prod(x.shape[2:]))} + spot];"""
    result = "sum" if bias is None else f"sum + x2[{filter_}]"
    store = f"y0[(batch * {p(m)} + row) * {p(n)} + column] = {result};"
    sizes = x.shape[0] * groups, m, k, n
    return _tiled(p, sizes, f"return x1[{filter_} * {p(k)} + k];", patch, store)


@shader("MaxPool")
def max_pool(call: Call[Window], p: Parameters, x: Tensor) -> Shader:
    positions, taps = p(math.prod(call.output.shape[2:])), math.prod(call.geometry.kernel)
    body = f"""
        let position = i % {positions};
        let plane = i / {positions} * {p(math.prod(x.shape[2:]))};
        var best = {p(-math.inf)};
        for (var tap = 0; tap < {p(taps)}; tap++) {{
            {_slide(call, p, x)}
            if (inside) {{ best = float_larger(best, x0[plane + spot]); }}
        }}
        y0[i] = best;"""
    return each(p, call.output.size, body, iterations=taps + 1)
