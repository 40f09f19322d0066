"""Turns an ONNX file into a typed graph at one opset, without reading its weights.

    files -> parsing -> reader -> adapters -> builder -> inference

The work is imported on first use, since a load from the cache needs none of it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ortcore._loading.files.model_files import ModelFiles
from ortcore._loading.model import LoadOptions, Model, ModelMetadata, ModelSource
from ortcore.errors import OutOfMemory
from ortcore_providers import Constant, Graph, Node, TypeRule, import_atomically
from ortcore_providers._for_core import Dimension

__all__ = [
    "LoadOptions",
    "Model",
    "ModelFiles",
    "ModelMetadata",
    "ModelSource",
    "expand_function",
    "load_files",
    "load_model",
    "specialise",
]


def load_model(source: ModelSource, options: LoadOptions | None = None) -> Model:
    """Load and check a model. Its files stay open until `Model.close` is called."""
    files = ModelFiles(source, options or LoadOptions())
    try:
        return load_files(files)
    except BaseException:
        files.close()
        raise


def load_files(files: ModelFiles) -> Model:
    """Like `load_model`, for files that the caller has opened, and closes on an error."""
    import_atomically("ortcore._loading.load")
    from ortcore._loading.load import load

    try:
        return load(files)
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("There is not enough memory to load the model.") from None


def expand_function(node: Node, opsets: Mapping[str, int] | None = None) -> Sequence[Node] | None:
    """Return the nodes by which ONNX defines `node`, or None if it gives none for these types.

    They read the node's own inputs and write its own outputs, and may be functions themselves.
    Their subgraphs record `opsets`, those of the node's model.
    """
    import_atomically("ortcore._loading.expansion")
    from ortcore._loading.expansion import expand

    return expand(node, opsets or {})


def specialise(
    graph: Graph,
    shapes: Sequence[tuple[Dimension, ...] | Constant | None],
    type_rules: Callable[[], Mapping[str, TypeRule]] = dict,
) -> Graph:
    """Copy a graph for inputs of the given shapes (None: as before), inferring the rest anew.

    An input that is given a constant in place of a shape becomes that constant.
    Names, order and constants stay the same. An operator with no rule keeps the types it had.
    """
    import_atomically("ortcore._loading.specialisation")
    from ortcore._loading.specialisation import with_shapes

    return with_shapes(graph, shapes, type_rules)
