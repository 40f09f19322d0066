"""Writes a graph back as an ONNX model, for providers that hand it to another compiler."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ortcore_providers._graph.constant import Constant
from ortcore_providers._graph.graph import Graph
from ortcore_providers._imports import import_atomically

if TYPE_CHECKING:
    import onnx


def to_onnx(
    graph: Graph, opset: int | None = None, *, external: dict[str, Constant] | None = None
) -> onnx.ModelProto:
    """Return a self-contained model, with the graph's inputs and outputs in order.

    The nodes are converted to `opset`, from 7 to `OPSET`. If it cannot express one, that is an
    `InvalidArgument`. The default is the opset of the graph's own model, or else the lowest later
    one that can express every node. Other domains always get that default. A graph that has no
    `opsets` is written at `OPSET`.

    Constants are read now and become initializers. A body's captures follow its own inputs. An
    output that no node writes, or that repeats, is written by an `Identity` under a new name.
    Dimensions lose their names, to which other runtimes give a meaning that they lack here.

    A model cannot exceed 2 GB. To avoid that limit, pass a dict as `external`. Each numeric
    constant of 4 KiB or more is then not read, but written in the main graph as a reference to an
    external file of its own. The dict receives the constants by the names of those files.
    """
    # Most sessions never need these, and the writer imports onnx, which is slow to load.
    import_atomically("ortcore_providers._graph.export.lowering")
    from ortcore_providers._graph.export.lowering import lower

    import_atomically("ortcore_providers._graph.export.writer")
    from ortcore_providers._graph.export.writer import write_model

    return write_model(lower(graph, opset), external)
