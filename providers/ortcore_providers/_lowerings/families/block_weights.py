"""onnxruntime's operators on weights that are quantised in blocks. The weights stay packed."""

from __future__ import annotations

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.families.packing import as_bytes, unpacked
from ortcore_providers._lowerings.family import Family
from ortcore_providers._lowerings.sizes import Size

FAMILY = Family("com.microsoft.")
_UINT8 = ElementType.UINT8
# A large matrix is unpacked in slices, so that its floats take about the room of its packed form.
_SLICE_ELEMENTS = 1 << 22
_MAX_SLICES = 16


def _bits(node: Node) -> int:
    if (bits := node.attributes.get("bits", 4)) not in (2, 4, 8):
        raise ValueError(f"bits is {bits} where 2, 4 or 8 was expected")
    return int(bits)


@FAMILY.lowers("MatMulNBits", widen=True)
def block_matmul(node: Node, build: LoweringBuilder) -> Value:
    a, packed, scales = map(build.required, range(3))
    zeros, order, bias = map(build.input, range(3, 6))
    depth, columns, size = (node.attributes.get(name, 0) for name in ("K", "N", "block_size"))
    if min(depth, columns) < 1 or size < 16 or size & (size - 1):
        raise ValueError(f"K is {depth}, N is {columns} and block_size is {size}")
    if node.attributes.get("weight_prepacked") or packed.element_type is not _UINT8:
        raise ValueError("its weights are not uint8, or were packed for another device")
    bits, blocks = _bits(node), -(-depth // size)
    levels = np.arange(2**bits) - (0 if zeros else 2 ** (bits - 1))
    order = order and build.slice(build.add("Reshape", order, [-1]), 0, 0, depth)

    def weights(start: int, end: int) -> Value:
        def rows(x: Value, width: int) -> Value:
            x = build.reshape(x, [columns, width])
            return x if end - start == columns else build.slice(x, 0, start, end)

        def by_block(x: Value) -> Value:
            if x.element_type is _UINT8:
                x = unpacked(build, rows(x, -(-blocks * bits // 8)), levels, blocks)
            else:
                x = rows(x, blocks)
            return (
                build.add("Gather", x, order, axis=1)
                if order
                else build.reshape(x, [end - start, blocks, 1])
            )

        w = unpacked(
            build,
            rows(packed, blocks * size * bits // 8),
            levels,
            depth if order else blocks * size,
        )
        w = w if order else build.reshape(w, [end - start, blocks, size])
        w = build.add("Mul", build.add("Sub", w, by_block(zeros)) if zeros else w, by_block(scales))
        if order:
            return w
        w = build.reshape(w, [end - start, blocks * size])
        return w if blocks * size == depth else build.slice(w, 1, 0, depth)

    # The weights are the left operand, since transposing the activations is far cheaper.
    leading = build.add("Shape", a, end=-1)
    count = build.elements(build.add("ReduceProd", leading))[0]
    x = build.transpose(build.reshape(a, [count, depth]), [1, 0])
    step = max(_SLICE_ELEMENTS // depth, -(-columns // _MAX_SLICES))
    parts = [
        build.add("MatMul", weights(n, min(n + step, columns)), x) for n in range(0, columns, step)
    ]
    y = build.transpose(build.concat(parts, 0), [1, 0])
    y = build.add("Add", y, bias) if bias else y
    return build.add("Reshape", y, build.concat([leading, build.vector([columns])], 0))


@FAMILY.lowers("GatherBlockQuantized")
def gather_blocks(node: Node, build: LoweringBuilder) -> Value:
    data, indices, scales = map(build.required, range(3))
    axis = build.axis(data, node.attributes.get("gather_axis", 0))
    blocked = build.axis(data, node.attributes.get("quantize_axis", 1))
    last, size = build.rank(data) - 1, node.attributes.get("block_size", 128)
    if axis in (blocked, last) or size < 1:
        raise ValueError("it gathers from within blocks or bytes, or has no block_size")
    is_packed, zeros, sizes = data.element_type is _UINT8, build.input(3), build.sizes(data)
    sizes[last] = sizes[last] * (8 // _bits(node) if is_packed else 1)
    blocks = [(n + (size - 1)) // size if at == blocked else n for at, n in enumerate(sizes)]

    # Unlike Gather, it gives zeros for an index that is out of range.
    indices = build.cast(indices, ElementType.INT64)
    inside = build.add(
        "Equal", indices, build.add("Max", build.add("Min", indices, sizes[axis] - 1), -sizes[axis])
    )
    indices = build.add("Where", inside, indices, 0)

    def gathered(x: Value) -> Value:
        return build.add("Gather", x, indices, axis=axis)

    def floats(x: Value, shape: list[Size]) -> Value:
        if is_packed:
            levels = np.arange(2 ** _bits(node))
            return unpacked(
                build, gathered(x), levels - (0 if zeros else len(levels) // 2), shape[-1]
            )
        if found := as_bytes(build, x):
            return unpacked(build, gathered(found[0]), found[1], shape[-1])
        return build.cast(gathered(x), ElementType.FLOAT)

    def spread(x: Value) -> Value:
        numbers = build.add("Div", build.arange(sizes[blocked]), size)
        return build.add(
            "Gather", x, numbers, axis=blocked + (build.rank(indices) - 1) * (blocked > axis)
        )

    y = floats(data, sizes)
    y = build.add("Sub", y, spread(floats(zeros, blocks))) if zeros else y
    y = build.add("Mul", y, spread(build.widened(gathered(build.reshape(scales, blocks)))))
    return build.add(
        "Where", build.reshape(inside, [*build.sizes(indices), *[1] * (last - axis)]), y, 0
    )
