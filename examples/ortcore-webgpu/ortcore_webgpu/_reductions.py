"""Operators that sum or compare along axes. A workgroup takes one row, whatever its strides."""

from __future__ import annotations

import math
from collections.abc import Collection

from ortcore_providers import Axis, Call, ReducedAxes, Tensor, strides_of
from ortcore_webgpu._shaders import LANES, Parameters, Shader, shader


class _Rows:
    """Writes WGSL about `x0` as rows that run along `axes`."""

    def __init__(self, p: Parameters, x: Tensor, axes: Collection[int]) -> None:
        along = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        across = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        self._count, self._length = math.prod(across), math.prod(along)
        self._end, self.length = p(self._length), p(float(self._length))
        strides = strides_of(x.shape)
        self._at = f"{p.offset('group', across, strides)} + {p.offset('j', along, strides)}"

    def loop(self, statement: str) -> str:
        """Share the row among the lanes, which each see an element `x` at the offset `i`."""
        return f"""
            for (var j = lane; j < {self._end}; j += {LANES}) {{
                let i = {self._at};
                let x = x0[i];
                {statement}
            }}"""

    def fold(self, name: str, term: str, function: str = "add", start: str = "0.0") -> str:
        """Combine `term` over the row, and give every lane the result as `name`."""
        return f"""
            var {name} = {start};
            {self.loop(f"{name} = {function}({name}, {term});")}
            parts[lane] = {name};
            workgroupBarrier();
            for (var half = {LANES // 2}; half > 0; half /= 2) {{
                if (lane < half) {{ parts[lane] = {function}(parts[lane], parts[lane + half]); }}
                workgroupBarrier();
            }}
            {name} = parts[0];
            workgroupBarrier();"""

    def shader(self, *steps: str) -> Shader:
        parts = f"var<workgroup> parts: array<f32, {LANES}>;"
        iterations = len(steps) * (self._length // LANES + 12)
        return Shader("\n".join(steps), self._count, declarations=parts, iterations=iterations)


@shader("ReduceSum", "ReduceMean", "GlobalAveragePool")
def reduce_sum(call: Call[ReducedAxes], p: Parameters, x: Tensor) -> Shader:
    rows = _Rows(p, x, call.geometry)
    result = "sum" if call.node.op_type == "ReduceSum" else f"sum / {rows.length}"
    return rows.shader(rows.fold("sum", "x") + f"if (lane == 0) {{ y0[group] = {result}; }}")


@shader("ReduceMax", "GlobalMaxPool")
def reduce_max(call: Call[ReducedAxes], p: Parameters, x: Tensor) -> Shader:
    rows = _Rows(p, x, call.geometry)
    best = rows.fold("best", "x", "larger", p(-math.inf))
    return rows.shader(best + "if (lane == 0) { y0[group] = best; }")


@shader("Softmax")
def softmax(call: Call[Axis], p: Parameters, x: Tensor) -> Shader:
    rows = _Rows(p, x, [call.geometry])
    return rows.shader(
        rows.fold("best", "x", "larger", p(-math.inf)),
        rows.fold("sum", "exponential(x - best)"),
        rows.loop("y0[i] = exponential(x - best) / sum;"),
    )


@shader("LayerNormalization")
def layer_normalization(
    call: Call[Axis], p: Parameters, x: Tensor, scale: Tensor, bias: Tensor | None = None
) -> Shader:
    rows = _Rows(p, x, range(call.geometry, len(x.shape)))
    deviation = f"sqrt(squares / {rows.length} + {p(call.attributes['epsilon'])})"
    result = f"(x - mean) / {deviation} * x1[{p.broadcast('i', scale.shape, x.shape)}]"
    if bias is not None:
        result += f" + x2[{p.broadcast('i', bias.shape, x.shape)}]"
    return rows.shader(
        rows.fold("sum", "x") + f"let mean = sum / {rows.length};",
        rows.fold("squares", "(x - mean) * (x - mean)"),
        rows.loop(f"y0[i] = {result};"),
    )
