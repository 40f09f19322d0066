"""Turns inputs back into attributes, and handles operands that older opsets lack or require."""

from __future__ import annotations

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.export.downgrader import Downgrader, conversion
from ortcore_providers._graph.export.schemas import Inexpressible

_INT64 = ElementType.INT64
_IDEMPOTENT = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd")
_REDUCTIONS = (
    *_IDEMPOTENT,
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"),
)
_WITH_AXIS = (
    *("ArgMax", "ArgMin", "Compress", "Concat", "Flatten", "ScatterElements", "Split"),
    *("Hardmax", "LogSoftmax", "Softmax"),
)


@conversion(*_REDUCTIONS, before=18)
@conversion("ReduceSum", before=13)
def reduced_axes(node: Downgrader) -> None:
    node.move_to_attribute(1, "axes")
    keeps_all = node.attributes.pop("noop_with_empty_axes")
    if not node.attributes.get("axes"):
        node.attributes.pop("axes", None)
        if keeps_all and node.op_type not in (*_IDEMPOTENT, "ReduceSum"):
            raise Inexpressible("a reduction must have at least one axis")
        if keeps_all:
            node.become("Identity", node.inputs[0])


@conversion("Squeeze", "Unsqueeze", before=13)
def squeezed_axes(node: Downgrader) -> None:
    node.move_to_attribute(1, "axes")
    if node.attributes.get("axes") == ():  # As an attribute, that would squeeze every axis.
        node.become("Identity", node.inputs[0])


@conversion(*_REDUCTIONS, *_WITH_AXIS, "ReduceSum", "Squeeze", "Unsqueeze", before=11)
def axes_from_the_front(node: Downgrader) -> None:
    """Axes could not be negative. An old model keeps one only if its rank is unknown."""
    axes = node.attributes.get("axes", (node.attributes.get("axis", 0),))
    if min(axes, default=0) >= 0 or (node.predates(11) and node.required(0).shape is None):
        return
    rank = node.rank() + (len(axes) if node.op_type == "Unsqueeze" else 0)
    axes = tuple(axis + rank if axis < 0 else axis for axis in axes)
    node.attributes.update({"axes": axes} if "axes" in node.attributes else {"axis": axes[0]})


@conversion("Clip", before=11)
def clip(node: Downgrader) -> None:
    """The attributes default to the largest finite floats, where an omitted input is no limit."""
    low, high = _take_float(node, 1, -np.inf), _take_float(node, 2, np.inf)
    node.attributes.update(min=min(low, high), max=high)  # Limits that cross were not allowed.


@conversion("Concat", before=29)
def without_empty_inputs(node: Downgrader) -> None:
    """Drop empty inputs. Their other sizes need not match, but ONNX's inference insists."""
    axis = node.attributes["axis"]
    parts = [x for x in node.inputs if not (x and x.shape and x.shape[axis:][:1] == (0,))]
    node.inputs = parts or node.inputs


@conversion("Pad", before=29)
def padded_axes(node: Downgrader) -> None:
    """ONNX's shape inference, which runtimes call as they load, fails on constant int32 axes."""
    if (axes := node.input(3)) and axes.constant and axes.element_type is not _INT64:
        node.inputs[3] = node.constant(axes.constant.numpy())


@conversion("Pad", before=19)
def pad_modes(node: Downgrader) -> None:
    if node.attributes["mode"] == "wrap" and not node.predates(19):
        raise Inexpressible("Pad has no mode 'wrap'")


@conversion("Pad", before=18)
def pad_every_axis(node: Downgrader) -> None:
    if (axes := node.take_constant(3)) is None:
        return
    # Where each entry of the full pads is in the given ones. The extra last entry is a zero.
    sources = np.full((2, node.rank()), 2 * len(axes))
    sources[:, axes] = np.arange(2 * len(axes)).reshape(2, -1)
    pads = node.required(1)
    if pads.constant is not None:
        node.inputs[1] = node.constant(np.append(pads.constant.numpy(), 0)[sources.ravel()])
    else:
        extended = node.add("Concat", pads, [0], axis=0)
        node.inputs[1] = node.add("Gather", extended, node.constant(sources.ravel()))


@conversion("Pad", before=11)
def pad(node: Downgrader) -> None:
    node.move_to_attribute(1, "pads")
    node.attributes["value"] = _take_float(node, 2, 0.0)


@conversion("Slice", before=11)
def sliced_axes(node: Downgrader) -> None:
    axes = node.input(3)
    if node.predates(11) or axes is None or axes.constant is None:
        return
    if (axes.constant.numpy() < 0).any():
        node.inputs[3] = node.constant(axes.constant.numpy() % node.rank(), node.element_type(3))


@conversion("Slice", before=10)
def slice_bounds(node: Downgrader) -> None:
    if (steps := node.take_constant(4)) is not None and (steps != 1).any():
        raise Inexpressible("Slice has no steps")
    for index, name in enumerate(("starts", "ends", "axes"), 1):
        node.move_to_attribute(index, name)


@conversion("TopK", before=11)
def top_k_sorted(node: Downgrader) -> None:
    del node.attributes["sorted"]  # Without it any order will do, including the sorted one.


@conversion("TopK", before=10)
def top_k(node: Downgrader) -> None:
    if (k := node.take_constant(1)) is not None:
        node.attributes["k"] = int(k[0])


@conversion("DFT", before=20)
def dft(node: Downgrader) -> None:
    given = node.take_constant(2)
    axis = -2 if given is None else int(given[0])
    shape = node.required(0).shape
    node.attributes["axis"] = axis % len(shape) if shape else axis


@conversion("Split", before=18)
def split_evenly(node: Downgrader) -> None:
    """Without sizes the parts had to be equal. From opset 18 the last one may be smaller."""
    count = node.attributes.pop("num_outputs", None)
    if count is None or node.predates(18):
        return
    x, axis = node.required(0), node.attributes["axis"]
    size = x.shape[axis] if x.shape else None
    if isinstance(size, int):
        if size % count:
            part = size // count + 1
            node.set_input(1, node.constant([part] * (count - 1) + [size - part * (count - 1)]))
        return
    total = node.add("Gather", node.add("Shape", x), [axis])
    rounded_up = node.add("Add", total, [count - 1])
    parts = [node.add("Div", rounded_up, [count])] * (count - 1)
    taken = node.add("Mul", parts[0], [count - 1]) if parts else node.constant([0])
    node.set_input(1, node.add("Concat", *parts, node.add("Sub", total, taken), axis=0))


@conversion("Split", before=13)
def split_sizes(node: Downgrader) -> None:
    node.move_to_attribute(1, "split")


@conversion("Shape", before=15)
def part_of_shape(node: Downgrader) -> None:
    start, end = node.attributes["start"], node.attributes.get("end")
    if start or end is not None:
        bounds = [start], [np.iinfo(np.int64).max if end is None else end]
        node.become("Slice", node.add("Shape", node.required(0)), *bounds)


@conversion("Reshape", before=14)
def literal_zeros(node: Downgrader) -> None:
    """A zero in the shape always copied the input's size, so the input must have a zero there."""
    x, shape = node.required(0), node.required(1)
    if node.attributes.pop("allowzero") and not (shape.constant and shape.constant.numpy().all()):
        if shape.constant is not None:
            ones = node.constant(shape.constant.numpy() != 0)
        else:
            ones = node.cast(node.cast(shape, ElementType.BOOL), _INT64)
        # With no zero in the shape, this only adds leading axes. With one, x is empty anyway.
        node.inputs[0] = node.add("Expand", node.add("Reshape", x, [-1]), ones)


@conversion("Dropout", before=12)
def dropout(node: Downgrader) -> None:
    """It was only for inference, where the ratio and the seed have no effect."""
    if (training := node.take_constant(2)) is not None and training.any():
        raise Inexpressible("Dropout has no training mode")
    node.attributes.pop("seed", None)
    if (ratio := node.input(1)) and ratio.constant:
        node.attributes["ratio"] = float(ratio.constant.numpy().item())
    del node.inputs[1:]
    # onnxruntime leaves the mask of these versions unset, and before 10 it was not a boolean.
    if mask := (node.outputs[1:] or [None])[0]:
        del node.outputs[1:]
        shape = node.add("Shape", node.required(0))
        ones = node.add("Expand", node.constant(1, ElementType.FLOAT), shape)
        node.add("Cast", ones, to=int(ElementType.BOOL), into=mask)


@conversion("ScatterElements", "ScatterND", before=18)
def scatter_reductions(node: Downgrader) -> None:
    if (reduction := node.attributes["reduction"]) in ("max", "min") and not node.predates(18):
        raise Inexpressible(f"{node.op_type} has no reduction {reduction!r}")


@conversion("ScatterElements", before=11)
def scatter(node: Downgrader) -> None:
    node.op_type = "Scatter"


@conversion("Scan", before=9)
def batched_scan(node: Downgrader) -> None:
    """Every operand had a batch axis first, and the scanned axis second."""
    if node.opset < 8:
        raise Inexpressible("it has no operator Scan")
    for name in ("scan_input_axes", "scan_output_axes", "scan_output_directions"):
        if any(node.attributes.pop(name, ())):
            raise Inexpressible(f"Scan has no attribute {name!r}")
    if directions := node.attributes.pop("scan_input_directions", ()):
        node.attributes["directions"] = directions
    first, results = node.constant([0]), node.outputs
    node.inputs = [None, *(node.add("Unsqueeze", x, first) for x in filter(None, node.inputs))]
    node.outputs = [y and node.value(y.element_type) for y in results]
    node.emit()
    for batch, result in zip(node.outputs, results, strict=True):
        if batch is not None:
            node.add("Squeeze", batch, first, into=result)


@conversion("Scan", before=11)
def scanned_axes(node: Downgrader) -> None:
    axes = [node.attributes.get(f"scan_{side}_axes", ()) for side in ("input", "output")]
    if any(axis < 0 for each in axes for axis in each) and not node.predates(11):
        raise Inexpressible("Scan takes no negative axes")


def _take_float(node: Downgrader, index: int, default: float) -> float:
    """Remove a scalar input, and return it for an attribute, which holds a float32."""
    value, array = node.input(index), node.take_constant(index)
    if value is None or array is None or not array.size:
        return default
    if array.dtype.kind in "OSUT":
        raise Inexpressible(f"{node.op_type} takes no strings")
    with np.errstate(over="ignore"):
        single = array.astype(np.float32)
    if not np.array_equal(single, array, equal_nan=True):
        raise Inexpressible(f"{value.name!r} would have to be exact as a float32")
    return float(single[0])
