"""Converts resampling and pooling operators, which had fewer modes in older opsets."""

from __future__ import annotations

import numpy as np

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.export.downgrader import Downgrader, conversion
from ortcore_providers._graph.export.schemas import Inexpressible
from ortcore_providers._graph.graph import Value

_FLOAT = ElementType.FLOAT
_COORDINATES = "coordinate_transformation_mode"
_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}


@conversion("Resize", before=19)
def resize_coordinates(node: Downgrader) -> None:
    if node.attributes[_COORDINATES] == "half_pixel_symmetric" and not node.predates(19):
        raise Inexpressible("Resize has no mode 'half_pixel_symmetric'")


@conversion("Resize", before=18)
def resize_every_axis(node: Downgrader) -> None:
    """Extend the scales to every axis. With `sizes` or `roi`, the schema check refuses `axes`."""
    if "axes" not in node.attributes or node.input(1) or node.input(3):
        return
    scales = np.ones(node.rank(), np.float32)
    scales[list(node.attributes.pop("axes"))] = node.take_constant(2)
    node.inputs[2] = node.constant(scales, _FLOAT)


@conversion("Resize", before=13)
def resize_operands(node: Downgrader) -> None:
    """Empty tensors stood for omitted inputs. Before opset 11 there were only scales."""
    if node.opset < 11:
        _resize_by_scales(node)
        return
    for index in (1, 2):
        node.set_input(index, node.input(index) or node.constant([], _FLOAT))


def _resize_by_scales(node: Downgrader) -> None:
    """Mode nearest rounded down on an axis that grows, and up on one that shrinks."""
    attributes, scales = node.attributes, node.input(2)
    if scales is None or node.input(3) is not None:
        raise Inexpressible("Resize takes scales, and no sizes")
    if attributes[_COORDINATES] != "asymmetric" or attributes["mode"] == "cubic":
        raise Inexpressible("Resize is nearest or linear, with asymmetric coordinates")
    least, most = _range_of(node, scales)
    is_same = {"floor": least >= 1, "ceil": most <= 1}.get(attributes["nearest_mode"], False)
    if attributes["mode"] == "nearest" and not is_same:
        raise Inexpressible("Resize rounds down where it enlarges, and up where it shrinks")
    for name in (_COORDINATES, "nearest_mode", "cubic_coeff_a", "extrapolation_value"):
        del attributes[name]
    node.inputs[1:] = [scales]
    if node.opset < 10:
        if least < 1:
            raise Inexpressible("Upsample cannot shrink")
        node.op_type = "Upsample"
    if node.opset < 9:
        node.move_to_attribute(1, "scales")


def _range_of(node: Downgrader, scales: Value) -> tuple[float, float]:
    """Return bounds for the scales. The loader splits unknown ones with a Min and a Max."""
    if scales.constant is not None:
        return scales.constant.numpy().min(initial=1), scales.constant.numpy().max(initial=1)
    if node.predates(10):  # Then this was an Upsample.
        return 1, np.inf
    clamp = node.producer(scales, "Min") or node.producer(scales, "Max")
    limit = clamp.reads[-1].constant if clamp else None
    if clamp is None or limit is None or (limit.numpy() != 1).any():
        return 0, np.inf
    return (0, 1) if clamp.op_type == "Min" else (1, np.inf)


@conversion("GridSample", before=20)
def grid_sample(node: Downgrader) -> None:
    if not node.predates(20) and node.rank() != 4:
        raise Inexpressible("GridSample takes only images of two dimensions")
    node.attributes["mode"] = _GRID_MODES.get(node.attributes["mode"], node.attributes["mode"])


@conversion("RoiAlign", before=16)
def roi_align(node: Downgrader) -> None:
    if node.attributes.pop(_COORDINATES) != "output_half_pixel":
        raise Inexpressible("RoiAlign has only the mode 'output_half_pixel'")


@conversion("AveragePool", before=19)
@conversion("LpPool", before=18)
@conversion("MaxPool", before=10)
def without_dilations(node: Downgrader) -> None:
    if set(node.attributes.get("dilations", ())) <= {1}:
        node.attributes.pop("dilations", None)
