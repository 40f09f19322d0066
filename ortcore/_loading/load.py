"""Loads a model: reads its graph, and works out its inputs and outputs."""

from __future__ import annotations

from ortcore._loading import hints, interface
from ortcore._loading.builder import Builder, Names
from ortcore._loading.files.model_files import ModelFiles
from ortcore._loading.functions import Functions
from ortcore._loading.inference import Inference
from ortcore._loading.model import LoadOptions, Model, ModelMetadata
from ortcore._loading.parsing.graphs import Parser, parse_opsets
from ortcore._loading.parsing.messages import ModelProto
from ortcore._loading.parsing.records import RawGraph
from ortcore._loading.parsing.scan import Skeleton
from ortcore._loading.parsing.tensors import Tensors
from ortcore._loading.reader import Reader, Scope, check_opset
from ortcore.errors import InvalidGraph
from ortcore_providers import Constant, Graph, Value

_IR_VERSION = 14
_FIRST_IR_WITH_OVERRIDES = 4


def load(files: ModelFiles) -> Model:
    skeleton = Skeleton(files.source)
    if files.options.read_ahead:
        files.source.read_ahead((start, end - start) for start, end in skeleton.cuts)
    proto, tensors, options = skeleton.parse(), Tensors(skeleton, files.external), files.options
    if not 1 <= proto.ir_version <= _IR_VERSION:
        raise InvalidGraph(
            f"The model has IR version {proto.ir_version}, but this ortcore knows 1 to "
            f"{_IR_VERSION}. Upgrade ortcore, or export the model for one of those."
        )
    opsets = parse_opsets(proto.opset_import) or {"": 1}
    check_opset("", opsets.get(""))
    interface.check_replacements(proto.graph, options.initializers)
    parser = Parser(tensors)
    raw = parser.graph(proto.graph, options.initializers)
    functions = Functions(proto.functions, parser)
    functions.check_expansion(raw)

    try:
        graph, defaults = _typed_graph(proto, raw, functions, opsets, options)
    except InvalidGraph as error:
        # If the graph makes no sense for scalars, inputs with no dimensions stand for any rank.
        if options.any_rank or not any(map(hints.is_scalar, filter(None, raw.input_types))):
            raise
        try:
            any_rank = options._replace(any_rank=True)
            graph, defaults = _typed_graph(proto, raw, functions, opsets, any_rank)
        except InvalidGraph:
            raise error from None
    outputs = interface.outputs(proto.graph, graph.outputs, options)
    return Model(graph, outputs, defaults, _metadata(proto), files.close, tensors.densified)


def _typed_graph(
    proto: ModelProto,
    raw: RawGraph,
    functions: Functions,
    opsets: dict[str, int],
    options: LoadOptions,
) -> tuple[Graph, dict[Value, Constant]]:
    """Return the graph, and the defaults of the inputs that have one."""
    overridable = proto.ir_version >= _FIRST_IR_WITH_OVERRIDES
    inputs, defaults = interface.inputs(proto.graph, raw, options, overridable=overridable)
    names = [*raw.inputs, *raw.initializers, *(name for n in raw.nodes for name in n.outputs)]
    scope = Scope(
        opsets, {v.name: v for v in inputs}, reserved=dict(zip(names, names, strict=True))
    )
    builder = Builder(Inference(options.type_rules), strict=True, opsets=opsets)
    results = Reader(functions, Names(names)).read(raw, scope, builder)
    return Graph(tuple(builder.nodes), inputs, tuple(results), raw.name, opsets), defaults


def _metadata(proto: ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=proto.producer_name,
        producer_version=proto.producer_version,
        graph_name=proto.graph.name,
        graph_description=proto.graph.doc_string,
        domain=proto.domain,
        description=proto.doc_string,
        version=proto.model_version,
        custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
    )
