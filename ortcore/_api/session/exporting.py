"""Writes a compiled model: the session's graph, with an EPContext node for each saved program."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx
from blake3 import blake3
from google.protobuf.message import DecodeError

from ortcore._api.session import saving
from ortcore._api.session.building import CONTEXT_ENABLE, CONTEXT_PATH
from ortcore._api.session.options import SessionOptions, read_flag
from ortcore._api.session.recipe import Recipe
from ortcore._api.session.signature import Signature
from ortcore._api.warning import warn
from ortcore._loading import Model, ModelFiles, specialise
from ortcore._loading.model import COMPILED_MARK, EP_CONTEXT
from ortcore._planning.per_shape import PerShapeProgram
from ortcore._planning.plan import ControlStep, Plan, ProgramStep
from ortcore._planning.saved_programs import FORMAT_VERSION, context_node, record_as_trusted
from ortcore._simplify import simplify
from ortcore.errors import Fail, InvalidArgument, NotImplemented
from ortcore_providers import Declined, Graph, Node
from ortcore_providers._for_core import Dimension

_EMBED = "ep.context_embed_mode"
_PREFIX = "ep.context_node_name_prefix"
_DATA_FILE = "ep.context_model_external_initializers_file_name"
_UNSUPPORTED = (
    "ep.share_ep_contexts",
    "ep.stop_share_ep_contexts",
    "ep.enable_weightless_ep_context_nodes",
)

InputShapes = Callable[[Signature], Mapping[str, tuple[Dimension, ...]]]


def export_from_config(recipe: Recipe) -> CompiledModelWriter | None:
    """Return the writer that a session's config entries ask for, if any."""
    config = recipe.options._config
    check_entries(config)
    if not read_flag(config, CONTEXT_ENABLE):
        return None
    return CompiledModelWriter(
        recipe.options,
        config.get(CONTEXT_PATH) or default_path(recipe.source, f"set {CONTEXT_PATH}"),
        embed=read_flag(config, _EMBED),
        data_file=config.get(_DATA_FILE, ""),
        threshold=0,
        if_nothing_compiled="warn",
    )


def check_entries(config: Mapping[str, str]) -> None:
    known = (CONTEXT_ENABLE, CONTEXT_PATH, _EMBED, _PREFIX, _DATA_FILE)
    for key in config:
        if key in _UNSUPPORTED and read_flag(config, key):
            raise NotImplemented(
                f"The config entry {key} is not supported by ortcore: each compiled program "
                "holds its own weights."
            )
        if key.startswith("ep.context_") and key not in known:
            raise InvalidArgument(f"There is no config entry {key}. There are: {', '.join(known)}.")


def default_path(source: object, remedy: str) -> str:
    if not isinstance(source, str):
        raise InvalidArgument(
            f"The model was given in memory, so the compiled one has no default path: {remedy}."
        )
    return f"{os.path.splitext(source)[0]}_ctx.onnx"


@dataclass(eq=False)
class CompiledModelWriter:
    """One export, which `build` calls."""

    options: SessionOptions
    path: str
    """Where the model goes. With `in_memory`, it only places and names the side files."""
    embed: bool = False
    data_file: str = ""
    """A file beside the model for the weights of the nodes that are not compiled."""
    threshold: int = 1024
    replaces: Literal["nothing", "compiled", "anything"] = "nothing"
    """Which existing files may be replaced. The original model's never are."""
    if_nothing_compiled: Literal["write", "warn", "raise"] = "write"
    in_memory: bool = False
    shapes: InputShapes = lambda signature: {}

    content: bytes = field(default=b"", init=False)
    """The model, if it is kept in memory."""
    programs: list[Node] = field(default_factory=list, init=False)
    other_nodes: int = field(default=0, init=False)
    written: list[str] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._folder, self._name = os.path.split(os.path.join(os.getcwd(), self.path))
        self._side_files: dict[str, bytes] = {}
        if self.path.endswith(".ort"):
            raise NotImplemented("The ORT format is not supported by ortcore. Write a .onnx file.")
        if "\0" in self.path + self.data_file or not os.path.isdir(self._folder):
            raise InvalidArgument(f"Cannot write {self.path!r}: its folder does not exist.")
        if self.data_file:
            folder, name = os.path.split(os.path.join(self._folder, self.data_file))
            is_beside = os.path.realpath(folder) == os.path.realpath(self._folder)
            if not is_beside or name in ("", self._name):
                raise InvalidArgument(
                    f"The file for external initializers is {self.data_file!r}, but must be "
                    f"another file in the compiled model's folder, {self._folder!r}."
                )
            self.data_file = name

    def prepare(self, model: Model, files: ModelFiles) -> Model:
        """Refuse what cannot be written before anything is compiled, and fix the inputs' shapes."""
        if any(node.operator == EP_CONTEXT for node in model.graph.walk()):
            raise InvalidArgument("The model is compiled already. Give the original one.")
        self._check_targets(files)
        if not (shapes := self.shapes(Signature(model))):
            return model
        graph = specialise(model.graph, [shapes.get(value.name) for value in model.graph.inputs])
        renewed = dict(zip(model.graph.inputs, graph.inputs, strict=True))
        model = model._replace(
            graph=graph,
            defaults={renewed[value]: constant for value, constant in model.defaults.items()},
            outputs=tuple(
                (name, declared if value.shape is None else value.type)
                for (name, declared), value in zip(model.outputs, graph.outputs, strict=True)
            ),
        )
        return simplify(model) if self.options.graph_optimization_level else model

    def write(self, model: Model, plan: Plan, files: ModelFiles) -> None:
        self.programs, self.other_nodes = [], 0  # A stale cache makes `build` start again.
        graph = self._graph(plan)
        if not self.programs and self.if_nothing_compiled != "write":
            message = (
                "No node runs on a provider that can save its programs, so nothing is written."
            )
            if self.if_nothing_compiled == "raise":
                raise Fail(message)
            warn(message, UserWarning)
            return
        marked = {**model.metadata.custom_metadata_map, COMPILED_MARK: str(FORMAT_VERSION)}
        metadata = dataclasses.replace(model.metadata, custom_metadata_map=marked)
        model = model._replace(graph=graph, metadata=metadata)
        embedded = sum(len(node.attributes["ep_cache_context"]) for node in self.programs)
        if embedded > saving.MAX_INLINE_NBYTES:
            raise Fail(f"The programs have {embedded} bytes, too many to embed. Use side files.")
        if embedded + saving.weight_nbytes(model) > saving.MAX_INLINE_NBYTES and not self.data_file:
            if not self._name:
                raise Fail("The compiled model is past 2 GB, so it must be written to a file.")
            self.data_file = f"{self._name}.data"
        proto = saving.to_proto(model, Signature(model).inputs)
        try:
            self._publish(proto, files)
        except OSError as error:
            raise Fail(
                f"Cannot write the compiled model {self.path!r}: {error.strerror}."
            ) from None
        record_as_trusted(self.programs, self.options._config)

    def _graph(self, plan: Plan) -> Graph:
        nodes: list[Node] = []
        for step in plan.steps:
            if isinstance(step, ControlStep):
                bodies = {name: self._graph(body) for name, body in step.bodies.items()}
                attributes = {**step.node.attributes, **bodies}
                nodes.append(dataclasses.replace(step.node, attributes=attributes))
                self.other_nodes += 1
            elif isinstance(step, ProgramStep) and step.backend.backend.compiler_version:
                nodes.append(self._saved(step))
            elif isinstance(step, ProgramStep):
                nodes += step.partition.nodes
                self.other_nodes += len(step.partition.nodes)
        # A duplicated node is in several partitions.
        return dataclasses.replace(plan.graph, nodes=tuple(dict.fromkeys(nodes)))

    def _saved(self, step: ProgramStep) -> Node:
        if isinstance(step.program, PerShapeProgram):
            inputs = ", ".join(
                f"{value.name!r} {'of any rank' if value.shape is None else list(value.shape)}"
                for value in step.partition.inputs
            )
            raise InvalidArgument(
                f"{step.backend} compiles only for fixed shapes, but the model leaves open those "
                f"in {step}, with inputs {inputs}. Give sizes with --shape or --dim, or with "
                "SessionOptions.add_free_dimension_override_by_name."
            )
        if isinstance(content := step.backend.save_program(step.program), Declined):
            raise Fail(f"{step.backend} cannot save the program of {step}: {content}")
        digest = blake3(content).hexdigest()
        if self.embed:
            text = content.decode(errors="surrogateescape")
        else:
            # Named for its content, so that it never replaces a file that another model needs.
            text = f"{os.path.splitext(self._name)[0]}_{digest[:16]}.bin"
            self._side_files[text] = content
        name = f"{self.options._config.get(_PREFIX, '')}{step.backend.name}_{len(self.programs)}"
        held = {"embed_mode": int(self.embed), "ep_cache_context": text}
        self.programs.append(context_node(name, step.backend, step.partition, digest, held))
        return self.programs[-1]

    def _publish(self, proto: onnx.ModelProto, files: ModelFiles) -> None:
        """Make each file appear whole, and the model last."""
        names = [*self._side_files, *self._named_files()]
        if names:
            sources = [each.path for each in files.fingerprints().values()]
            with tempfile.TemporaryDirectory(dir=self._folder) as staging:
                for name, content in self._side_files.items():
                    with open(os.path.join(staging, name), "wb") as file:
                        file.write(content)
                if self.data_file:
                    saving.move_weights(proto, staging, self.data_file, self.threshold)
                if not self.in_memory:
                    onnx.save(proto, os.path.join(staging, self._name), "protobuf")
                self._check_targets(files)  # Compiling may have taken long.
                self.written = [os.path.join(self._folder, name) for name in names]
                for name, target in zip(names, self.written, strict=True):
                    saving.restrict(os.path.join(staging, name), [*sources, *self.written])
                    os.replace(os.path.join(staging, name), target)
        if self.in_memory:
            self.content = proto.SerializeToString()

    def _named_files(self) -> list[str]:
        return [name for name in (self.data_file, "" if self.in_memory else self._name) if name]

    def _check_targets(self, files: ModelFiles) -> None:
        originals = {each.path for each in files.fingerprints().values()}
        for name in reversed(self._named_files()):
            if not os.path.lexists(path := os.path.join(self._folder, name)):
                continue
            if os.path.realpath(path) in originals or not os.path.isfile(path):
                raise InvalidArgument(
                    f"Cannot write {path!r}: it is a part of the original model, or is not a "
                    "regular file. Choose another path."
                )
            if self.replaces == "nothing":
                raise Fail(f"{path!r} exists already. Remove it, or choose another path.")
            if (
                self.replaces == "compiled"
                and os.path.getsize(path)
                and not self._is_compiled(name)
            ):
                raise Fail(
                    f"{path!r} exists, and is not part of a model that ortcore compiled, so it is "
                    "not replaced. Remove it, or choose another path."
                )

    def _is_compiled(self, name: str) -> bool:
        """Whether a file is an earlier compiled model at this path, or holds its weights."""
        with contextlib.suppress(OSError, DecodeError):
            path = os.path.join(self._folder, self._name)
            old = onnx.load(path, "protobuf", load_external_data=False)
            entries = [entry for tensor in old.graph.initializer for entry in tensor.external_data]
            parts = [self._name, *(entry.value for entry in entries if entry.key == "location")]
            return name in parts and any(entry.key == COMPILED_MARK for entry in old.metadata_props)
        return False
