"""TopK, as a sort of each row."""

from __future__ import annotations

import functools
import math

from ortcore_providers import Axis, Call, ElementType, Tensor
from ortcore_webgpu._shaders import KERNELS, Parameters, Shader, each, launch
from ortcore_webgpu._types import NUMBERS, family, scalar


@KERNELS.kernel("TopK", dtypes=NUMBERS)
def top_k(call: Call[Axis], x: Tensor) -> None:
    """Merge sort each row's positions. In a pass, each one finds its place by a binary search."""
    length, stride = x.shape[call.geometry], math.prod(x.shape[call.geometry + 1 :])
    kind, value = family(x.element_type), scalar(x.element_type)
    below = f"{kind}_less(a, b)" + (" || (is_nan(b) && !is_nan(a))" if kind == "float" else "")
    wins, loses = ("b, a", "a, b") if call.attributes["largest"] else ("a, b", "b, a")

    def merge(width: int, p: Parameters) -> Shader:
        n, step, w = p(length), p(stride), p(width)
        declarations = f"""
            fn below(a: {value}, b: {value}) -> bool {{ return {below}; }}
            fn order(row: i32, j: i32) -> i32 {{
                return {"j" if width == 1 else f"i32(x1[row + j * {step}])"};
            }}"""
        body = f"""
            let j = i / {step} % {n};
            let row = i - j * {step};
            let mine = order(row, j);
            let b = get_x0(row + mine * {step});
            let start = min(((j / {w}) ^ 1) * {w}, {n});
            var low = start;
            var high = min(start + {w}, {n});
            while (low < high) {{
                let middle = (low + high) / 2;
                let other = order(row, middle);
                let a = get_x0(row + other * {step});
                if (below({wins}) || (!below({loses}) && other < mine)) {{ low = middle + 1; }}
                else {{ high = middle; }}
            }}
            y0[row + (j / {w} / 2 * 2 * {w} + j % {w} + low - start) * {step}] = u32(mine);"""
        return each(p, x.size, body, declarations=declarations)

    def take(p: Parameters) -> Shader:
        step, kept = p(stride), p(call.output.shape[call.geometry] * stride)
        body = f"""
            let start = i / {kept} * {p(length * stride)};
            let position = i32(x1[start + i % {kept}]);
            set_y0(i, get_x0(start + position * {step} + i % {step}));
            set_y1(i, widen(position));"""
        return each(p, call.output.size, body)

    old, new = (call.context.empty(ElementType.UINT32, x.shape) for _ in range(2))
    for power in range(max(length - 1, 1).bit_length()):
        launch(call, power, functools.partial(merge, 2**power), [x, old], [new])
        old, new = new, old
    launch(call, None, take, [x, old], call.outputs)
