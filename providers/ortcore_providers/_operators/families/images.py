"""Operators that sample, crop, assemble or decode images, and that choose among boxes."""

from __future__ import annotations

import math

from ortcore_providers._graph.element_types import Array, ElementType
from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved, require
from ortcore_providers._operators.symbolic import UNKNOWN, Shape, Symbol, symbols

FAMILY = Family()


@FAMILY.rule("GridSample")
def grid_sample(node: Node, x: Shape, grid: Shape, *_: Shape) -> Resolved:
    x = symbols(len(grid)) if x is UNKNOWN else x
    require(len(x) >= 3, "the input must have at least three axes")
    grid = check.rank(grid, len(x), "the grid")
    check.shape(grid, (x[0], *grid[1:-1], len(x) - 2), "the grid", at_run=True)
    return [(*x[:2], *grid[1:-1])], None


@FAMILY.rule("AffineGrid", host=[1])
def affine_grid(node: Node, theta: Shape, size: Array) -> Resolved:
    sizes = check.sizes(size, "size")
    check.rank(size.shape, 1, "size")
    require(len(sizes) in (4, 5), f"size must have four or five numbers, not {len(sizes)}")
    rank = len(sizes) - 2
    check.shape(theta, (sizes[0], rank, rank + 1), "theta", at_run=True)
    return [(sizes[0], *sizes[2:], rank)], None


@FAMILY.rule("MaxRoiPool RoiAlign", partial=True)
def pool_regions(node: Node, x: Shape, boxes: Shape, images: Shape | None = None) -> Resolved:
    given = node.attributes
    sizes = given.get("pooled_shape", (given.get("output_height"), given.get("output_width")))
    require(len(sizes) == 2 and min(sizes) > 0, "the output must have a positive height and width")
    count = check.rank(boxes, 2, "rois")[0]
    check.shape(boxes, (count, 5 if images is None else 4), "rois", at_run=images is None)
    check.shape(images, (count,), "batch_indices")
    return [(count, check.rank(x, 4, "X")[1], *sizes)], None


@FAMILY.rule("NonMaxSuppression", types=[ElementType.INT64], partial=True)
def suppress(node: Node, *_: Shape | None) -> Resolved:
    return [(Symbol(), 3)], None


@FAMILY.rule("CenterCropPad", host=[1])
def center_crop(node: Node, x: Shape, shape: Array) -> Resolved:
    axes = check.axes(node.attributes.get("axes", range(len(x))), len(x))
    sizes = check.sizes(shape, "the shape", len(axes))
    require(len(sizes) == len(axes), f"there are {len(sizes)} sizes for {len(axes)} axes")
    by_axis = dict(zip(axes, sizes, strict=True))
    return [tuple(by_axis.get(axis, size) for axis, size in enumerate(x))], None


@FAMILY.rule("Col2Im", host=[1, 2], partial=True)
def columns_to_image(node: Node, x: Shape, image: Array, block: Array) -> Resolved:
    batch, rows, _ = check.rank(x, 3, "the input")
    sizes = check.sizes(image, "image_shape")
    taps = check.sizes(block, "block_shape", len(sizes))
    require(len(taps) == len(sizes), "image_shape and block_shape must have one length")
    return [(batch, rows // math.prod(taps), *sizes)], None


@FAMILY.rule("ImageDecoder", types=[ElementType.UINT8], partial=True)
def decode(node: Node, x: Shape) -> Resolved:
    check.rank(x, 1, "the input")
    return [symbols(3)], None
