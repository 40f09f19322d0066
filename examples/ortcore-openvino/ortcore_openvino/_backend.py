"""Asks OpenVINO which nodes it supports, and has it compile them."""

from __future__ import annotations

import dataclasses
import io
import json
import os
from collections.abc import Hashable, Sequence
from typing import Any

from ortcore_openvino import OpenVINOOptions
from ortcore_openvino._nan import with_nan_kept
from ortcore_openvino._program import Interface, OpenVINOProgram
from ortcore_openvino._runtime import import_openvino, short_message
from ortcore_openvino._safe_nodes import (
    castable_integers,
    check_fault,
    checks,
    refusals,
    untie_transposed_weights,
)
from ortcore_providers import (
    OPSET,
    Backend,
    Claims,
    CompileContext,
    Declined,
    ElementType,
    Graph,
    InvalidArgument,
    Node,
    Program,
    Value,
    to_onnx,
)

# OpenVINO's name for each, and the relative error that it may add.
_PRECISIONS = {"float32": ("f32", 0.0), "float16": ("f16", 1e-2), "bfloat16": ("bf16", 5e-2)}
_PRECISIONS |= {"FP32": _PRECISIONS["float32"], "FP16": _PRECISIONS["float16"]}

# These choose their hardware as they compile, so their programs are not saved.
_VIRTUAL_DEVICES = ("AUTO", "HETERO", "MULTI")
# A saved program is OpenVINO's blob, its `Interface` as JSON, and the JSON's length.
_SAVED_FORMAT = "format 1"
_LENGTH_NBYTES = 8


class OpenVINOBackend(Backend):
    def __init__(self, core: Any, options: OpenVINOOptions) -> None:
        self._core, self._options = core, options
        precision, self.tolerance = _PRECISIONS[options.precision]
        # By default, OpenVINO computes in 16 bits wherever the hardware can.
        self._config: dict[str, Any] = {"INFERENCE_PRECISION_HINT": precision}
        known = [*core.available_devices, *_VIRTUAL_DEVICES]
        if (device := options.device_type.partition(":")[0].removesuffix(".0")) not in known:
            raise InvalidArgument(
                f"OpenVINO has no device_type {options.device_type!r}. It has: {', '.join(known)}."
            )
        if device not in _VIRTUAL_DEVICES:
            self.compiler_version = f"OpenVINO {import_openvino().get_version()}, {_SAVED_FORMAT}"
            self.architecture = core.get_property(device, "FULL_DEVICE_NAME")

    def claim(self, graph: Graph, nodes: Sequence[Node]) -> Claims:
        reasons = refusals(graph, nodes)
        alike: dict[Hashable, list[Node]] = {}
        for node in nodes:
            if node not in reasons:
                types = tuple(value and value.type for value in node.inputs)
                alike.setdefault((node.operator, repr(node.attributes), types), []).append(node)
        self._query_support(list(alike.values()), reasons)
        return Claims([[node] for node in nodes if node not in reasons], reasons)

    def _query_support(self, kinds: list[list[Node]], reasons: dict[Node, str]) -> None:
        """Query one node of each kind. One bad node fails a whole model, so bisect on failure."""
        if not kinds:
            return
        try:
            model = self._read(_side_by_side([nodes[0] for nodes in kinds]))
            supported = self._core.query_model(model, self._options.device_type, self._config)
            if all(op.get_friendly_name() in supported for op in model.get_ops()):
                return
            reason = f"OpenVINO does not support it on {self._options.device_type}"
        except RuntimeError as error:
            reason = f"OpenVINO cannot read it: {short_message(error)}"
        if len(kinds) == 1:
            reasons.update(dict.fromkeys(kinds[0], reason))
        else:
            self._query_support(kinds[: len(kinds) // 2], reasons)
            self._query_support(kinds[len(kinds) // 2 :], reasons)

    def compile(self, partition: Graph, context: CompileContext) -> Program | Declined:
        pending = []
        for node, values, check in checks(partition):
            arrays = [value.constant.numpy() for value in values if value.constant]
            if len(arrays) < len(values):
                pending.append((node, values, check))
            elif fault := check_fault(check, arrays):
                return f"{node} {fault}"
        # A value that is checked at run time must be an input or an output of the compiled model.
        varying = [value for _, values, _ in pending for value in values if not value.constant]
        shown = [value for value in varying if value not in partition.inputs]
        outputs = tuple(dict.fromkeys([*partition.outputs, *shown]))
        graph = dataclasses.replace(partition, outputs=outputs)
        floats = castable_integers(graph, graph.nodes)
        as_floats = [index for index, value in enumerate(graph.inputs) if value in floats]

        config = self._config_for(context)
        if self._options.cache_dir:
            # OpenVINO's files hold the weights, and anyone may read them.
            private = os.path.join(self._options.cache_dir, "openvino")
            os.makedirs(private, mode=0o700, exist_ok=True)
            config["CACHE_DIR"] = private
        try:
            model = self._read(with_nan_kept(graph) if self._options.keep_nan else graph, as_floats)
            compiled = self._core.compile_model(model, self._options.device_type, config)
        except (RuntimeError, ValueError) as error:  # Protobuf refuses 2 GiB with a ValueError.
            return f"OpenVINO failed to compile it: {short_message(error)}"

        def operand(value: Value) -> object:
            if value.constant:
                return {"constant": value.constant.numpy().tolist()}
            return (graph.inputs + graph.outputs).index(value)

        constants = [op for op in model.get_ops() if op.get_type_name() == "Constant"]
        interface = Interface(
            [value.element_type for value in graph.outputs if value.element_type],
            len(partition.outputs),
            as_floats,
            [(str(node), [*map(operand, values)], check) for node, values, check in pending],
            sum(op.get_byte_size() for op in constants),
        )
        return OpenVINOProgram(compiled, interface)

    def save_program(self, program: Program) -> bytes | Declined:
        assert isinstance(program, OpenVINOProgram)
        try:
            program.compiled.export_model(stream := io.BytesIO())
        except RuntimeError as error:
            return f"OpenVINO cannot export it: {short_message(error)}"
        interface = json.dumps(program.interface).encode()
        stream.seek(0, io.SEEK_END)  # OpenVINO rewinds it.
        stream.write(interface + len(interface).to_bytes(_LENGTH_NBYTES))
        return stream.getvalue()

    def load_program(self, content: memoryview, context: CompileContext) -> Program | Declined:
        end = len(content) - _LENGTH_NBYTES - int.from_bytes(content[-_LENGTH_NBYTES:])
        interface = Interface(*json.loads(bytes(content[end:-_LENGTH_NBYTES])))
        blob, device = io.BytesIO(content[:end]), self._options.device_type
        try:
            compiled = self._core.import_model(blob, device, self._config_for(context))
        except RuntimeError as error:
            return f"OpenVINO cannot import it: {short_message(error)}"
        return OpenVINOProgram(compiled, interface)

    def _config_for(self, context: CompileContext) -> dict[str, Any]:
        config = dict(self._config)
        threads = self._options.num_of_threads or context.threads
        if threads and self._options.device_type == "CPU":
            config["INFERENCE_NUM_THREADS"] = threads
        return config

    def _read(self, graph: Graph, as_floats: Sequence[int] = ()) -> Any:
        proto = to_onnx(untie_transposed_weights(graph), opset=OPSET)
        del proto.graph.value_info[:]
        for index in as_floats:
            proto.graph.input[index].type.tensor_type.elem_type = ElementType.FLOAT
        return self._core.read_model(proto.SerializeToString())


def _side_by_side(nodes: Sequence[Node]) -> Graph:
    """Return a graph of unconnected copies of the nodes, with inputs in place of their weights."""

    def stand_in(value: Value | None) -> Value | None:
        if value is None or (value.constant is not None and value.constant.size <= 64):
            return value
        return Value(value.name, value.type)

    copies = [dataclasses.replace(node, inputs=tuple(map(stand_in, node.inputs))) for node in nodes]
    inputs = tuple(value for node in copies for value in node.reads if value.constant is None)
    return Graph(tuple(copies), inputs, tuple(value for node in copies for value in node.writes))
