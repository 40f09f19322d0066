"""The options for loading a model, and the loaded model."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ortcore_providers import Constant, Graph, Node, TypeRule, Value, ValueType

if TYPE_CHECKING:
    import onnx

ModelSource: TypeAlias = "str | os.PathLike[str] | bytes | bytearray | memoryview | onnx.ModelProto"

EP_CONTEXT = "com.microsoft.EPContext"
"""The operator that stands for a compiled program."""
OUR_SOURCE = "ortcore."
"""The start of its attribute `source`, if ortcore wrote it. The provider's name follows."""
OUTPUT_TYPES = "__output_types"
"""The attribute in which the parser gives it the declared types of its outputs."""
COMPILED_MARK = "ortcore.compiled"
"""The metadata entry that marks a compiled model, and holds its format version."""

_NONE: Mapping[str, Any] = MappingProxyType({})


class LoadOptions(NamedTuple):
    """The session's settings that affect loading."""

    external_data_folder: str | None = None
    external_files: Mapping[str, bytes] = _NONE
    """External data held in memory, by the location that the model gives."""
    initializers: Mapping[str, Constant] = _NONE
    """Replacements for the model's own initializers."""
    dimensions_by_name: Mapping[str, int] = _NONE
    dimensions_by_denotation: Mapping[str, int] = _NONE
    type_rules: Callable[[], Mapping[str, TypeRule]] = dict
    """Called only if the model has an operator that ONNX does not define."""
    read_ahead: bool = False
    """Whether a second thread may read weights, from the start of the load until `Model.close`."""
    any_rank: bool = False
    """Whether an input that is declared with no dimensions has any rank, or is a scalar."""


@dataclass(frozen=True, slots=True)
class ModelMetadata:
    """What the model's file says about itself."""

    producer_name: str
    """The tool that wrote the model."""
    producer_version: str
    """That tool's version."""
    graph_name: str
    """The name of the main graph."""
    graph_description: str
    """The main graph's `doc_string`."""
    domain: str
    """The model's namespace, such as "com.example"."""
    description: str
    """The model's `doc_string`."""
    version: int
    """The model's own version number."""
    custom_metadata_map: dict[str, str]
    """The model's `metadata_props`, by key."""


class Model(NamedTuple):
    """A typed, normalised graph, with the interface that its file declares."""

    graph: Graph
    """Its inputs keep their declared names and types, and include those with a default."""
    outputs: tuple[tuple[str, ValueType], ...]
    """The name and type of each of the graph's outputs, whose values may be renamed or merged.
    These shapes are the declared ones, to show to users. Those of `graph.outputs` are inferred."""
    defaults: Mapping[Value, Constant]
    """The overridable initializers, by the input that each is the default of."""
    metadata: ModelMetadata
    close: Callable[[], None]
    """Closes the model's files. Large constants that were not retained can no longer be read."""
    densified: Collection[Constant] = ()
    """The constants that the file stores as sparse tensors."""


def is_saved_program(node: Node) -> bool:
    """Whether a node is a program that ortcore saved, and so a whole partition."""
    return node.operator == EP_CONTEXT and str(node.attributes.get("source")).startswith(OUR_SOURCE)
