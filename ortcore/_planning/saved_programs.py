"""EPContext nodes, each of which holds one saved program: how they are made, checked and trusted.

A node has onnxruntime's attributes. Its `notes` are JSON, with the format's version, the digest of
the program, and the type and shape of each input that it was compiled for.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from blake3 import blake3

from ortcore._loading.model import EP_CONTEXT, OUR_SOURCE, is_saved_program
from ortcore._memory.device import DeviceState
from ortcore.errors import Fail, InvalidArgument, InvalidGraph, InvalidProtobuf
from ortcore_providers import (
    Backend,
    Claims,
    Constant,
    Data,
    Declined,
    DiskCache,
    ElementType,
    Graph,
    Node,
    Program,
    RunContext,
    StepDescription,
    Tensor,
    Value,
)
from ortcore_providers._for_core import Dimension

FORMAT_VERSION = 1

TRUST = "session.trust_compiled_models"
TRUST_VARIABLE = "ORTCORE_TRUST_COMPILED_MODELS"

_AGAIN = "Compile the original model again."

Sizes = Sequence[Dimension] | None


class Target(Protocol):
    """What is needed here of an `OpenBackend`."""

    name: str
    backend: Backend
    device: DeviceState

    @property
    def architecture(self) -> str: ...


def context_node(
    name: str, backend: Target, partition: Graph, digest: str, content: Mapping[str, Any]
) -> Node:
    """Return the node for a saved program. `content` has the attributes that hold or locate it."""
    notes = {
        "version": FORMAT_VERSION,
        "blake3": digest,
        "inputs": [[str(value.type), _known_sizes(value)] for value in partition.inputs],
        "outputs": [str(value.type) for value in partition.outputs],
    }
    attributes = {
        # Not the bare name, which one of onnxruntime's own providers may have too.
        "source": OUR_SOURCE + backend.name,
        "ep_sdk_version": backend.backend.compiler_version,
        "hardware_architecture": backend.architecture,
        "partition_name": name,
        "notes": json.dumps(notes),
        **content,
    }
    return Node("EPContext", partition.inputs, partition.outputs, attributes, "com.microsoft", name)


def claim(backend: Target, graph: Graph, nodes: Sequence[Node]) -> Claims:
    """Take the programs that the backend saved, and offer it the nodes that are not programs."""
    own, offered, reasons = [], [], {}
    for node in nodes:
        if node.operator != EP_CONTEXT:
            offered.append(node)
        elif reason := _refusal(backend, node):
            reasons[node] = reason
        elif is_saved_program(node):
            own.append([node])
        else:
            offered.append(node)
    claims = backend.backend.claim(graph, offered) if offered else Claims([])
    if not isinstance(claims, Claims):
        return claims  # The caller reports it.
    return replace(claims, groups=[*own, *claims.groups], reasons={**claims.reasons, **reasons})


def _refusal(backend: Target, node: Node) -> Declined | None:
    source = str(node.attributes.get("source"))
    if not is_saved_program(node):
        if node.operator in backend.device.provider.type_rules():
            return None
        return (
            f"it is a program that another runtime compiled for {source!r:.80}. To run it through "
            "onnxruntime, name that provider in providers=[...]"
        )
    if (provider := source.removeprefix(OUR_SOURCE)) != backend.name:
        return f"it is a program compiled for {provider!r:.80}, which must be in providers=[...]"
    for what, attribute, actual in [
        ("compiler version", "ep_sdk_version", backend.backend.compiler_version),
        ("device", "hardware_architecture", backend.architecture),
    ]:
        if (recorded := node.attributes.get(attribute)) != actual:
            return f"it was compiled for the {what} {recorded!r:.200}, not {actual!r}. {_AGAIN}"
    return None


def checked_content(partition: Graph, config: Mapping[str, str]) -> memoryview:
    """Return the program of a partition's one node, if it is whole, fits and may be trusted."""
    (node,) = partition.nodes
    notes = _notes(node)
    if (
        (node.inputs, node.outputs) != (partition.inputs, partition.outputs)
        or [kind for kind, _ in notes["inputs"]] != [str(value.type) for value in partition.inputs]
        or notes["outputs"] != [str(value.type) for value in partition.outputs]
    ):
        raise InvalidGraph(
            f"{node} has other inputs or outputs than it was compiled with. {_AGAIN}"
        )
    for value, (_, sizes) in zip(partition.inputs, notes["inputs"], strict=True):
        _check_shape(str(node), value.name, value.shape, sizes)
    constant = node.attributes.get("ep_cache_context")
    content = memoryview(b"")
    if isinstance(constant, Constant) and constant.element_type is ElementType.UINT8:
        content = constant.numpy().reshape(-1).data
    if blake3(content).hexdigest() != notes["blake3"]:
        raise InvalidProtobuf(
            f"The program of {node} is damaged, or its side file belongs to another model: its "
            "hash is not the recorded one. Copy the files again, or compile the original model."
        )
    if not _is_trusted(node, config):
        raise Fail(
            f"{node} is a compiled program, which can do whatever this process can, and there is "
            f"no record that this user compiled it on this machine. If you trust its source, set "
            f"the config entry {TRUST} or the environment variable {TRUST_VARIABLE} to 1. "
            "Otherwise compile the original model here."
        )
    return content


def with_shape_checks(program: Program, partition: Graph) -> Program:
    """Return a program that checks at each run whatever sizes the graph leaves open."""
    (node,) = partition.nodes
    unproved = [
        (index, value.name, sizes)
        for index, (value, (_, sizes)) in enumerate(
            zip(partition.inputs, _notes(node)["inputs"], strict=True)
        )
        if sizes is not None and sizes != _known_sizes(value)
    ]
    return _ShapeChecked(program, str(node), unproved) if unproved else program


def record_as_trusted(nodes: Sequence[Node], config: Mapping[str, str]) -> None:
    """Note that these programs were compiled here, unless the config entry trusts them anyway."""
    if nodes and config.get(TRUST) != "1":
        records = _records()
        for node in nodes:
            records.write(_trust_key(node), b"1")


def _is_trusted(node: Node, config: Mapping[str, str]) -> bool:
    if (setting := config.get(TRUST, os.getenv(TRUST_VARIABLE) or "0")) not in ("0", "1"):
        source = TRUST if TRUST in config else TRUST_VARIABLE
        raise InvalidArgument(f"{source} is {setting!r}, but must be '0' or '1'.")
    return setting == "1" or _records().read(_trust_key(node)) is not None


def _records() -> DiskCache:
    """Open the records. They are apart from the cache, which is evicted, moved and cleared."""
    folder = os.path.join(os.getenv("XDG_STATE_HOME") or "~/.local/state", "ortcore", "compiled")
    message = (
        f"The record of what you have compiled cannot be kept in {folder!r}, so compiled models "
        f"load only with {TRUST} or {TRUST_VARIABLE} set to 1."
    )
    return DiskCache(folder, warn=lambda _: warnings.warn(message, stacklevel=2))


def _trust_key(node: Node) -> object:
    names = ("source", "ep_sdk_version", "hardware_architecture", "notes")
    return ["compiled here", *(node.attributes[name] for name in names)]


def _notes(node: Node) -> Any:
    try:
        notes = json.loads(node.attributes["notes"])
        if (version := notes["version"]) != FORMAT_VERSION:
            raise InvalidGraph(
                f"{node} has the format version {version!r:.40}, but this ortcore reads "
                f"{FORMAT_VERSION}. Open it with the release that wrote it, or a later one."
            )
        inputs = [(kind, sizes if sizes is None else [*sizes]) for kind, sizes in notes["inputs"]]
        return {"inputs": inputs, "outputs": notes["outputs"], "blake3": notes["blake3"]}
    except InvalidGraph:
        raise
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InvalidGraph(f"The attribute 'notes' of {node} is damaged. {_AGAIN}") from None


def _known_sizes(value: Value) -> Sizes:
    return None if value.shape is None else [s if isinstance(s, int) else None for s in value.shape]


def _check_shape(node: str, name: str, shape: Sizes, compiled_for: Sizes) -> None:
    if shape is None or compiled_for is None:
        return
    if len(shape) != len(compiled_for) or any(
        isinstance(size, int) and wanted not in (None, size)
        for size, wanted in zip(shape, compiled_for, strict=True)
    ):
        raise InvalidArgument(
            f"{node} was compiled for {name!r} of shape {list(compiled_for)}, but is given "
            f"{list(shape)}. Compile the original model for that shape."
        )


class _ShapeChecked(Program):
    def __init__(
        self, program: Program, node: str, unproved: Sequence[tuple[int, str, Sizes]]
    ) -> None:
        self._program, self._node, self._unproved = program, node, unproved
        self.host_inputs, self.host_outputs = program.host_inputs, program.host_outputs
        self.aliases, self.private_weight_bytes = program.aliases, program.private_weight_bytes

    def run(self, inputs: Sequence[Data], context: RunContext) -> Sequence[Data]:
        for index, name, sizes in self._unproved:
            if isinstance(data := inputs[index], Tensor):
                _check_shape(self._node, name, data.shape, sizes)
        return self._program.run(inputs, context)

    def describe_steps(self) -> Sequence[StepDescription]:
        return self._program.describe_steps()

    def close(self) -> None:
        self._program.close()
