"""Mixtures of experts: MoE, QMoE, whose weights stay compressed, and GatedAdd."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._bfloat16 import fit_bfloat16
from ortcore_cpu._lowering import Emitter
from ortcore_cpu._operators.block_linear import Blocks
from ortcore_cpu._quantized import unpack_values
from ortcore_cpu._table import operator
from ortcore_cpu._types import FLOAT32
from ortcore_providers import Array, ElementType, Node, Value

_ACTIVATIONS = "identity", "relu", "relu2", "silu", "gelu", "swiglu", "geglu"
_ROUTER_WEIGHTS = 14  # Its position among QMoE's inputs.
_INT8_ACCURACY_LEVEL = 4


def _guard(node: Node) -> str | None:
    if node.attributes.get("use_sparse_mixer"):
        return "the CPU kernel does not take use_sparse_mixer"
    if (activation := node.attributes.get("activation_type", "relu")) not in _ACTIVATIONS:
        return f"the CPU kernel does not take the activation {activation!r}"
    return None


@operator("com.microsoft.MoE", types=FLOAT32, widen=True, guard=_guard)
def lower_experts(node: Node, emit: Emitter) -> None:
    attributes = {"activation_type": "relu", **node.attributes}
    emit.step("MoE", [*node.inputs[:2], None, *node.inputs[2:]], node.outputs, attributes)


@dataclasses.dataclass(frozen=True)
class _QuantizedLayer:
    """FC1, FC2 or FC3 of a QMoE node."""

    number: int
    sources: tuple[Value, ...]  # The weights, the scales, and the zero points if there are any.
    bias: Value | None
    experts: int
    blocks: Blocks  # Of one expert.

    @classmethod
    def all_of(cls, node: Node) -> list[_QuantizedLayer]:
        """Read a node's layers, or raise ValueError with the reason why they cannot run."""
        return [cls._read(node, n) for n in (1, 2, 3) if n < 3 or node.input(3 * n - 1)]

    @classmethod
    def _read(cls, node: Node, number: int) -> _QuantizedLayer:
        weights, scales, bias = (node.input(3 * number + offset) for offset in (-1, 0, 1))
        zeros, given = node.input(10 + number), node.attributes
        bits = given.get(f"fc{number}_expert_weight_bits", given.get("expert_weight_bits", 4))
        if bits not in (2, 4, 8):
            raise ValueError(f"FC{number} has {bits} bits where 2, 4 or 8 was expected")
        if weights is None or weights.element_type is not ElementType.UINT8 or scales is None:
            raise ValueError(f"FC{number} needs uint8 weights and their scales")
        if zeros and zeros.element_type is not ElementType.UINT8:
            raise ValueError(f"FC{number}'s zero points are {zeros.element_type}, not uint8")
        sizes = [size for size in weights.shape or () if isinstance(size, int) and size > 0]
        if len(sizes) != 3 or len(weights.shape or ()) != 3:
            raise ValueError(f"FC{number}'s weights need three fixed sizes, not {weights.shape}")
        experts, columns, depth = sizes[0], sizes[1], sizes[2] * 8 // bits
        # Without blocks, a column is one block, padded to a size that every kernel takes.
        size, shape = -(-depth // 32) * 32, [experts, columns]
        if len(scales.shape or ()) == 3:
            size = given.get("block_size") or size
            shape.append(-(-depth // max(size, 1)))
        if size < 16 or size % 16 or size > 2 * max(depth, 256):
            raise ValueError(f"FC{number}'s {depth} inputs cannot form blocks of {size}")
        packed_shape = [*shape[:-1], -(-shape[-1] * bits // 8)]
        for name, value, wanted in ("scales", scales, shape), ("zero points", zeros, packed_shape):
            if value and value.shape != tuple(wanted):
                raise ValueError(f"FC{number}'s {name} must be {wanted}, not {value.shape}")
        sources = (weights, scales, zeros) if zeros else (weights, scales)
        return cls(number, sources, bias, experts, Blocks(depth, columns, bits, size))

    def pack(self, emit: Emitter) -> tuple[Value, dict[str, Any]]:
        """Return each expert's matrix, packed as MatMulNBits's is, and the step's attributes."""
        blocks, scales, threads = self.blocks, self.sources[1], emit.context.threads
        is_constant = all(value.constant is not None for value in self.sources)
        narrow = is_constant and fit_bfloat16([scales], emit, smallest_size=1)
        layout = {
            "format": f"int{blocks.bits}",
            "block_size": blocks.size,
            "scale_bits": 16 if narrow else 32,
            "zero_bits": 16 if self.sources[2:] else 0,
        }
        settings = {**layout, "depth": blocks.depth, "columns": blocks.columns}
        nbytes = self.experts * _native.call_helper("pack_blocks", [], settings)

        def pack(arrays: Sequence[Array], target: Array) -> None:
            parts = target.reshape(self.experts, -1)
            for part, *operands in zip(parts, *arrays, strict=True):
                operands = [part, *self._as_blocks(*operands)]
                _native.call_helper("pack_blocks", operands, {**settings, "threads": threads})

        def pack_inputs(*arrays: Array) -> Array:
            target = np.empty(nbytes // 4, np.uint32)
            pack(arrays, target)
            return target

        if is_constant:
            width = _native.call_helper("block_panel_width", [], {})
            name = f"{self.experts} experts of {settings} in panels of {width}"
            packed = emit.packed(self.sources, name, nbytes, pack, ElementType.UINT32)
        else:
            packed = emit.temporary(ElementType.UINT32)
            emit.numpy(pack_inputs, self.sources, [packed])
        attributes = {**layout, "shape": (self.experts, blocks.columns, blocks.depth)}
        return packed, {f"fc{self.number}_{key}": value for key, value in attributes.items()}

    def _as_blocks(self, weights: Array, scales: Array, zeros: Array | None = None) -> list[Array]:
        """Convert one expert's operands to what the helper `pack_blocks` takes."""
        blocks = self.blocks
        if padding := blocks.row_nbytes - weights.shape[1]:
            weights = np.pad(weights, [(0, 0), (0, padding)])
        if zeros is not None and zeros.ndim == 1:  # Without blocks, they are packed across columns.
            zeros = unpack_values(zeros, blocks.bits)[: blocks.columns].astype(np.float32)
        zero_points = np.empty(0) if zeros is None else blocks.floats(zeros)
        return [np.ascontiguousarray(weights), blocks.floats(scales), zero_points]


def _quantized_guard(node: Node) -> str | None:
    if (kind := node.attributes.get("quant_type", "int")) != "int":
        return f"quant_type is {kind!r}, and the CPU kernel takes only 'int'"
    if node.attributes.get("weights_prepacked") == 1:
        return "its weights were packed for another device"
    try:
        _QuantizedLayer.all_of(node)
    except ValueError as reason:
        return str(reason)
    return _guard(node)


@operator("com.microsoft.QMoE", types=FLOAT32, widen=True, guard=_quantized_guard)
def lower_quantized_experts(node: Node, emit: Emitter) -> None:
    router_weights = node.input(_ROUTER_WEIGHTS)
    inputs = [*node.inputs[:2], router_weights]
    attributes = {"activation_type": "relu", **node.attributes}
    attributes["allows_int8"] = int(attributes.get("accuracy_level") == _INT8_ACCURACY_LEVEL)
    if router_weights is None:
        # onnxruntime's CPU kernel takes the softmax of the chosen logits alone, whatever this says.
        attributes["normalize_routing_weights"] = 1
    for layer in _QuantizedLayer.all_of(node):
        weights, settings = layer.pack(emit)
        inputs += [weights, layer.bias]
        attributes |= settings
    emit.step("MoE", inputs, node.outputs, attributes)
