"""Converts arithmetic operators whose meaning was different, or narrower, in older opsets."""

from __future__ import annotations

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.export.downgrader import Downgrader, conversion
from ortcore_providers._graph.export.schemas import Inexpressible

_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_HAMMING = {"alpha": np.float32(25 / 46), "beta": np.float32(21 / 46)}


@conversion(*_SOFTMAXES, before=13)
def over_one_axis(node: Downgrader) -> None:
    """These worked on all the axes from `axis` on, so the one axis has to come last."""
    x, axis = node.required(0), node.attributes["axis"]
    if axis == -1 or (x.shape and all(size == 1 for size in x.shape[axis:][1:])):
        return
    perm = list(range(node.rank()))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    moved = node.value(x.element_type, (None,) * len(perm))
    node.add("Transpose", x, perm=tuple(perm), into=moved)
    node.become("Transpose", node.add(node.op_type, moved, axis=-1), perm=tuple(perm))


@conversion("Reshape", before=15)  # It must come before `literal_zeros`.
def over_trailing_axes(node: Downgrader) -> None:
    """Reshape(Softmax(Flatten(x, axis)), Shape(x)), which the loader makes of an old Softmax."""
    softmax = next(filter(None, (node.producer(node.inputs[0], op) for op in _SOFTMAXES)), None)
    flatten = node.producer(softmax.inputs[0], "Flatten") if softmax else None
    if node.opset >= 13 or not softmax or not flatten or not node.attributes["allowzero"]:
        return
    x, shape, axis = flatten.reads[0], node.required(1), flatten.attributes.get("axis", 1)
    if shape.constant is not None:
        restores = tuple(shape.constant.numpy().tolist()) == x.shape
    else:
        query = node.producer(shape, "Shape")
        is_whole = query is not None and query.attributes in ({}, {"start": 0})
        restores = is_whole and query is not None and query.inputs == (x,)
    # Flatten also takes an axis one past the last, which Softmax does not.
    in_range = node.predates(13) if x.shape is None else axis < len(x.shape)
    if restores and in_range and softmax.attributes.get("axis", -1) in (1, -1):
        node.op_type, node.inputs = softmax.op_type, [x]
        node.attributes = {"axis": axis % len(x.shape) if x.shape else axis}
        node.emit()


@conversion("Gemm", before=29)
def gemm_of_matrices(node: Downgrader) -> None:
    if not (node.predates(29) and node.required(0).shape is None) and node.rank() != 2:
        raise Inexpressible("Gemm takes only matrices")


@conversion("Gemm", before=11)
def gemm_with_bias(node: Downgrader) -> None:
    if node.input(2) is None:
        node.set_input(2, node.constant([0], node.element_type()))


@conversion("Max", "Mean", "Min", "Sum", before=8)
def without_broadcasting(node: Downgrader) -> None:
    shapes = {value.shape for value in node.inputs if value}
    shape = shapes.pop()
    is_static = shape is not None and all(isinstance(size, int) for size in shape)
    if len(node.inputs) > 1 and (shapes or not is_static) and not node.predates(8):
        raise Inexpressible(f"{node.op_type} does not broadcast")


@conversion("Mod", before=28)
def floored_remainder(node: Downgrader) -> None:
    if not node.attributes["fmod"] and node.element_type().dtype.kind not in "iu":
        raise Inexpressible("Mod of floats needs fmod=1")


@conversion("HammingWindow", before=29)
def hamming_window(node: Downgrader) -> None:
    for name, fixed in _HAMMING.items():
        if np.float32(node.attributes.pop(name)) != fixed:
            raise Inexpressible("the coefficients of HammingWindow are 25/46 and 21/46")


@conversion("MeanVarianceNormalization", before=29)
def normalized_axes(node: Downgrader) -> None:
    if not node.attributes["axes"] and not node.predates(29):
        node.attributes["axes"] = tuple(range(node.rank()))


@conversion("BatchNormalization", before=14)
def batch_normalization(node: Downgrader) -> None:
    """Training was shown by having five outputs."""
    if node.attributes.pop("training_mode"):
        outputs = [*node.outputs, None, None, None, None][:5]
        node.outputs = [value or node.value(node.element_type()) for value in outputs]


@conversion("Attention", before=24)
def attention_mask(node: Downgrader) -> None:
    """A mask that is shorter than the keys was not padded."""
    if (mask := node.input(3)) is None or node.predates(24):
        return
    keys = [value.shape[-2] if value.shape else None for value in node.inputs[1:5:3] if value]
    known = [size for size in keys if isinstance(size, int)]
    if not mask.shape or known != keys or mask.shape[-1] != sum(known):
        raise Inexpressible("the mask would have to be known to cover every key")


@conversion("Cast", before=24)
def cast(node: Downgrader) -> None:
    """Each of these attributes was added together with the only types that it affects."""
    del node.attributes["round_mode"]
    if node.opset < 19:
        del node.attributes["saturate"]


@conversion("Range", before=27)
def range_of_wide_types(node: Downgrader) -> None:
    del node.attributes["stash_type"]  # It is only for the 16-bit floats, which came with it.


@conversion("DequantizeLinear", before=23)
def dequantized_type(node: Downgrader) -> None:
    if node.attributes["output_dtype"] == node.element_type(1):
        del node.attributes["output_dtype"]


@conversion("QuantizeLinear", before=23)
def quantizing_precision(node: Downgrader) -> None:
    if node.attributes["precision"] == node.element_type(1):
        del node.attributes["precision"]


@conversion("QuantizeLinear", before=21)
def quantized_type(node: Downgrader) -> None:
    """Only the zero point gave the type, and without one it was uint8."""
    wanted = ElementType(node.attributes.pop("output_dtype") or ElementType.UINT8)
    if node.input(2) is None and wanted is not ElementType.UINT8:
        shape = node.required(1).shape
        sizes = [size for size in shape or () if isinstance(size, int)]
        if tuple(sizes) != shape:
            raise Inexpressible("the shape of the scale would have to be known")
        node.set_input(2, node.constant(np.zeros(sizes), wanted))
    if node.opset < 19:
        del node.attributes["saturate"]  # It is only for 8-bit floats, which came with it.


@conversion("DequantizeLinear", "QuantizeLinear", before=13)
def per_tensor(node: Downgrader) -> None:
    if node.required(1).shape not in ((), (1,)) and not node.predates(13):
        raise Inexpressible(f"{node.op_type} has one scale for the whole tensor")
    del node.attributes["axis"]
