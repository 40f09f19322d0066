"""Operators that sum or compare along axes. A workgroup takes one row, whatever its strides."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np

from ortcore_providers import Axis, Call, ElementType, ReducedAxes, Tensor, strides_of
from ortcore_webgpu._shaders import LANES, Parameters, Shader, shader
from ortcore_webgpu._types import COMPUTED, NUMBERS, family, scalar


class _Rows:
    """Writes WGSL about `x0` as rows that run along `axes`."""

    def __init__(self, p: Parameters, x: Tensor, axes: Collection[int]) -> None:
        along = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        across = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        self._count, self._length = math.prod(across), math.prod(along)
        self.end, self.length = p(self._length), p(float(self._length))
        self._p, self._type = p, x.element_type
        strides = strides_of(x.shape)
        self.at = f"{p.offset('group', across, strides)} + {p.offset('j', along, strides)}"

    def loop(self, statement: str) -> str:
        """Share the row among the lanes, which each see an element `x` at the offset `i`."""
        return f"""
            for (var j = lane; j < {self.end}; j += {LANES}) {{
                let i = {self.at};
                let x = get_x0(i);
                {statement}
            }}"""

    def fold(
        self, name: str, term: str, operation: str = "add", of: ElementType | None = None
    ) -> str:
        """Combine `term` over the row, and give every lane the result as `name`.

        `of` is the type of `term`, which by default is that of `x`.
        """
        of = of or self._type
        function, parts = f"{family(of)}_{operation}", f"parts_{scalar(of)}"
        return f"""
            var {name} = {self._p.element(_identity(operation, of), of)};
            {self.loop(f"{name} = {function}({name}, {term});")}
            {parts}[lane] = {name};
            workgroupBarrier();
            for (var half = {LANES // 2}; half > 0; half /= 2) {{
                if (lane < half) {{
                    {parts}[lane] = {function}({parts}[lane], {parts}[lane + half]);
                }}
                workgroupBarrier();
            }}
            {name} = {parts}[0];
            workgroupBarrier();"""

    def shader(self, *steps: str) -> Shader:
        parts = "".join(f"var<workgroup> parts_{t}: array<{t}, {LANES}>;" for t in ("f32", "vec2u"))
        iterations = len(steps) * (self._length // LANES + 12) + LANES
        return Shader("\n".join(steps), self._count, declarations=parts, iterations=iterations)


def _identity(operation: str, element_type: ElementType) -> float:
    """Return the number that `operation` leaves any other unchanged with."""
    if operation in ("add", "multiply"):
        return int(operation == "multiply")
    if element_type.dtype.kind in "fb":
        lowest, highest = (-math.inf, math.inf) if element_type is ElementType.FLOAT else (0, 1)
    else:
        lowest, highest = np.iinfo(element_type.dtype).min, np.iinfo(element_type.dtype).max
    return lowest if operation == "larger" else highest


@shader("ReduceMean", "GlobalAveragePool")
def reduce_mean(call: Call[ReducedAxes], p: Parameters, x: Tensor) -> Shader:
    rows = _Rows(p, x, call.geometry)
    store = f"if (lane == 0) {{ y0[group] = sum / {rows.length}; }}"
    return rows.shader(rows.fold("sum", "x") + store)


@shader("ReduceSum", "ReduceProd", "ReduceMax", "GlobalMaxPool", dtypes=COMPUTED)
def reduce(call: Call[ReducedAxes], p: Parameters, x: Tensor) -> Shader:
    rows = _Rows(p, x, call.geometry)
    operation = {"ReduceSum": "add", "ReduceProd": "multiply"}.get(call.node.op_type, "larger")
    return rows.shader(
        rows.fold("total", "x", operation) + "if (lane == 0) { set_y0(group, total); }"
    )


@shader("ArgMax", dtypes=NUMBERS)
def arg_max(call: Call[Axis], p: Parameters, x: Tensor) -> Shader:
    rows, kind = _Rows(p, x, [call.geometry]), family(x.element_type)
    is_best = f"{kind}_equal(x, best)" + (" || is_nan(x)" if kind == "float" else "")
    choice, none = (
        ("larger", "0") if call.attributes["select_last_index"] else ("smaller", rows.end)
    )
    return rows.shader(
        rows.fold("best", "x", "larger"),
        rows.fold("index", f"widen(select({none}, j, {is_best}))", choice, ElementType.INT64)
        + "if (lane == 0) { set_y0(group, index); }",
    )


@shader("CumSum", dtypes=NUMBERS)
def cumulative_sum(call: Call[Axis], p: Parameters, x: Tensor) -> Shader:
    """Each lane sums a stretch of the row, and then goes over it again from the earlier sums."""
    rows, stretch = _Rows(p, x, [call.geometry]), p(-(-x.shape[call.geometry] // LANES))
    add, parts = f"{family(x.element_type)}_add", f"parts_{scalar(x.element_type)}"
    zero = f"{scalar(x.element_type)}()"

    def over_stretch(statement: str) -> str:
        return f"""
            for (var k = lane * {stretch}; k < min((lane + 1) * {stretch}, {rows.end}); k++) {{
                let j = {f"{rows.end} - 1 - k" if call.attributes["reverse"] else "k"};
                let i = {rows.at};
                let before = sum;
                sum = {add}(sum, get_x0(i));
                {statement}
            }}"""

    return rows.shader(
        f"var sum = {zero}; {over_stretch('')} {parts}[lane] = sum; workgroupBarrier();",
        f"sum = {zero}; for (var k = 0; k < lane; k++) {{ sum = {add}(sum, {parts}[k]); }}"
        + over_stretch(f"set_y0(i, {'before' if call.attributes['exclusive'] else 'sum'});"),
    )


@shader("Softmax")
def softmax(call: Call[Axis], p: Parameters, x: Tensor) -> Shader:
    rows = _Rows(p, x, [call.geometry])
    return rows.shader(
        rows.fold("best", "x", "larger"),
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
