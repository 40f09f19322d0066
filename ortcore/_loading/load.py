"""Loads a model: opens its source, reads its graph, and settles its interface."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

import onnx
from google.protobuf.message import EncodeError

from ortcore._loading import interface
from ortcore._loading.builder import Builder, Names
from ortcore._loading.external import ExternalData
from ortcore._loading.functions import Functions
from ortcore._loading.inference import Inference
from ortcore._loading.model import LoadOptions, Model, ModelMetadata, ModelSource
from ortcore._loading.parsing import Parser, parse_opsets
from ortcore._loading.protos import text
from ortcore._loading.reader import Reader, Scope, check_opset
from ortcore._loading.scan import scan
from ortcore._loading.sources import File, Memory, Source
from ortcore._loading.tensors import Tensors
from ortcore.errors import InvalidArgument, InvalidGraph, InvalidType, NoSuchFile, OutOfMemory
from ortcore_providers import Graph

_IR_VERSION = 14
_FIRST_IR_WITH_OVERRIDES = 4


def load(given: ModelSource, options: LoadOptions) -> Model:
    path = os.fsdecode(given) if isinstance(given, str | os.PathLike) else None
    try:
        with contextlib.ExitStack() as files:
            source = _in_memory(given) if path is None else _open(path)
            files.callback(source.close)
            external = ExternalData(path, options)
            files.callback(external.close)
            skeleton = scan(source)
            held = contextlib.ExitStack()
            model = _read(skeleton.proto, Tensors(skeleton, external), options, held.close)
            held.push(files.pop_all())
            return model
    except OutOfMemory:
        raise
    except MemoryError:
        raise OutOfMemory("There is not enough memory to load the model.") from None


def _open(path: str) -> Source:
    try:
        real = os.path.realpath(path)
    except ValueError:
        raise NoSuchFile(
            f"{path[:80]!r} is not a valid path. Give a model's data as bytes."
        ) from None
    return File(real, f"Model file {path!r}")


def _in_memory(given: object) -> Source:
    """Take a copy of whatever the caller could change later."""
    if isinstance(given, onnx.ModelProto):
        try:
            return Memory(given.SerializeToString(), "The ModelProto")
        except (EncodeError, ValueError) as error:
            raise InvalidArgument(
                f"The ModelProto cannot be serialised ({error}). If it is past 2 GB, save it with "
                "external data and load it by its path."
            ) from None
    if isinstance(given, bytes):
        return Memory(given, "The model given as bytes")
    try:
        return _in_memory(memoryview(given).tobytes())  # type: ignore[arg-type]
    except TypeError:
        raise InvalidType(
            f"A model must be a path, bytes or an onnx.ModelProto, not {type(given).__name__}."
        ) from None


def _read(
    proto: onnx.ModelProto, tensors: Tensors, options: LoadOptions, close: Callable[[], None]
) -> Model:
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

    overridable = proto.ir_version >= _FIRST_IR_WITH_OVERRIDES
    inputs, defaults = interface.inputs(proto.graph, raw, options, overridable=overridable)
    names = [*raw.inputs, *raw.initializers, *(name for n in raw.nodes for name in n.outputs)]
    scope = Scope(
        opsets, {v.name: v for v in inputs}, reserved=dict(zip(names, names, strict=True))
    )
    builder = Builder(Inference(options.type_rules), strict=True)
    results = Reader(functions, Names(names)).read(raw, scope, builder)

    graph = Graph(tuple(builder.nodes), inputs, tuple(results), raw.name)
    outputs = interface.outputs(proto.graph, results, options)
    return Model(graph, outputs, defaults, _metadata(proto), close)


def _metadata(proto: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=text(proto.producer_name),
        producer_version=text(proto.producer_version),
        graph_name=text(proto.graph.name),
        graph_description=text(proto.graph.doc_string),
        domain=text(proto.domain),
        description=text(proto.doc_string),
        version=proto.model_version,
        custom_metadata_map={text(entry.key): text(entry.value) for entry in proto.metadata_props},
    )
