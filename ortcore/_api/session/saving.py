"""Saves the simplified model, for `SessionOptions.optimized_model_filepath`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import stat
import tempfile
from collections.abc import Iterable, Mapping, Sequence

import onnx

from ortcore._loading import Model
from ortcore.errors import Fail, InvalidArgument, NotImplemented
from ortcore_providers import Graph, Node, TensorType, Value, ValueType, to_onnx

DATA_FILE = "session.optimized_model_external_initializers_file_name"
DATA_THRESHOLD = "session.optimized_model_external_initializers_min_size_in_bytes"

MAX_INLINE_NBYTES = 1800 << 20  # protobuf stops at 2 GiB, and the nodes need some of that.


def save_model(
    model: Model,
    input_types: Mapping[str, ValueType],
    given: str | os.PathLike[str],
    config: Mapping[str, str],
    sources: Sequence[str],
) -> None:
    """Write `model` with the opsets, inputs, outputs and metadata that its own file declares.

    What is written is no more readable than `sources`, the model's files, or than what it replaces.
    """
    path = os.fsdecode(given)
    if path.endswith(".ort") or config.get("session.save_model_format", "ONNX") != "ONNX":
        raise NotImplemented("The ORT format is not supported by ortcore. Save a .onnx file.")
    folder, name = os.path.split(os.path.abspath(path))
    data_file, threshold = config.get(DATA_FILE), config.get(DATA_THRESHOLD, "1024")
    if data_file and (os.path.basename(data_file) != data_file or data_file == name):
        raise InvalidArgument(
            f"{DATA_FILE} is {data_file!r}, but must name a file beside {name!r}."
        )
    if not threshold.isdecimal():
        raise InvalidArgument(f"{DATA_THRESHOLD} is {threshold!r}, but must be a byte count.")
    if not data_file and weight_nbytes(model) > MAX_INLINE_NBYTES:
        data_file = f"{name}.data"
    proto = to_proto(model, input_types)
    try:
        # Other processes may be loading the files, so each appears whole or not at all.
        with tempfile.TemporaryDirectory(dir=folder) as staging:
            if data_file:
                move_weights(proto, staging, data_file, int(threshold))
            onnx.save(proto, os.path.join(staging, name), "protobuf")
            names = [data_file, name] if data_file else [name]
            peers = [*sources, *(os.path.join(folder, each) for each in names)]
            for each in names:
                restrict(os.path.join(staging, each), peers)
                os.replace(os.path.join(staging, each), os.path.join(folder, each))
    except OSError as error:
        raise Fail(f"Cannot write optimized_model_filepath {path!r}: {error.strerror}.") from None


def restrict(path: str, peers: Iterable[str]) -> None:
    """Remove from a file each group and other permission that any of `peers` lacks."""
    own = os.stat(path)
    mode = stat.S_IMODE(own.st_mode)
    for peer in peers:
        with contextlib.suppress(FileNotFoundError):
            other = os.stat(peer)
            everyone = other.st_mode & stat.S_IRWXO
            group = other.st_mode & stat.S_IRWXG if other.st_gid == own.st_gid else everyone << 3
            mode &= stat.S_IRWXU | group | everyone
    if mode != stat.S_IMODE(own.st_mode):
        os.chmod(path, mode)


def weight_nbytes(model: Model) -> int:
    constants = {value.constant for node in model.graph.walk() for value in node.reads}
    return sum(each.nbytes for each in constants.union(model.defaults.values()) if each)


def move_weights(proto: onnx.ModelProto, folder: str, location: str, threshold: int) -> None:
    with open(os.path.join(folder, location), "wb") as file:
        graphs = [proto.graph]
        for graph in graphs:
            graphs += [
                each.g for node in graph.node for each in node.attribute if each.HasField("g")
            ]
            for tensor in graph.initializer:
                if len(content := tensor.raw_data) >= max(threshold, 1):
                    onnx.external_data_helper.set_external_data(
                        tensor, location, file.tell(), len(content)
                    )
                    file.write(content)
                    tensor.ClearField("raw_data")


def to_proto(model: Model, input_types: Mapping[str, ValueType]) -> onnx.ModelProto:
    proto = to_onnx(_with_declared_outputs(model))
    graph, metadata = proto.graph, model.metadata
    for value, constant in model.defaults.items():
        graph.initializer.append(onnx.numpy_helper.from_array(constant.numpy(), value.name))
    for value, info in zip(model.graph.inputs, graph.input, strict=True):
        _declare_shape(info, input_types[value.name])
    for (name, declared), info in zip(model.outputs, graph.output, strict=True):
        info.name = name  # `to_onnx` renames one that repeats, or that no node writes.
        _declare_shape(info, declared)
    proto.domain, proto.doc_string = metadata.domain, metadata.description
    proto.producer_name, proto.producer_version = metadata.producer_name, metadata.producer_version
    proto.model_version, graph.doc_string = metadata.version, metadata.graph_description
    onnx.helper.set_model_props(proto, metadata.custom_metadata_map)
    return proto


def _with_declared_outputs(model: Model) -> Graph:
    """Return the graph, with a copy of each output whose value was merged with another."""
    nodes, named = list(model.graph.nodes), dict[str, Value]()
    for (name, _), value in zip(model.outputs, model.graph.outputs, strict=True):
        if name not in named:
            named[name] = value if value.name == name else Value(name, value.type)
            if named[name] is not value:
                nodes.append(Node("Identity", (value,), (named[name],)))
    outputs = tuple(named[name] for name, _ in model.outputs)
    return dataclasses.replace(model.graph, nodes=tuple(nodes), outputs=outputs)


def _declare_shape(info: onnx.ValueInfoProto, declared: ValueType) -> None:
    """Put back the names of dimensions, which `to_onnx` leaves out."""
    if isinstance(declared, TensorType) and declared.shape is not None:
        info.type.CopyFrom(
            onnx.helper.make_tensor_type_proto(declared.element_type, declared.shape)
        )
