"""ortcore behind ONNX's own backend interface, as `onnx.backend.test` expects it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from ortcore._api.arguments import instance_of, list_of, optional
from ortcore._api.devices.manager import get_available_providers
from ortcore._api.session.inference_session import InferenceSession
from ortcore._api.session.options import RunOptions, SessionOptions
from ortcore.errors import InvalidArgument, InvalidGraph, NotImplemented
from ortcore_providers import Array, ElementType

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run",
    "run_model",
    "run_node",
    "supports_device",
]

_SESSION_FIELDS = {field.name for field in dataclasses.fields(SessionOptions) if field.init}
_TEST_RUNNER_KEYWORDS = ("atol", "rtol")  # onnx.backend.test hands its tolerances to `prepare`.


class BackendRep(base.BackendRep):
    """A prepared model, which wraps an `InferenceSession`."""

    def __init__(self, session: InferenceSession) -> None:
        self.session = instance_of(InferenceSession, session, "session")
        """The session that runs the model."""

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run the model on a list in the order of its inputs, a dict by name, or its only input.

        Keywords set attributes of the `RunOptions`. The results can also be indexed by name.
        """
        options = RunOptions() if kwargs else None
        for name, setting in kwargs.items():
            if name.startswith("_") or not hasattr(options, name):
                raise InvalidArgument(f"RunOptions has no attribute {name!r}.")
            setattr(options, name, setting)
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [each.name for each in self.session.get_inputs()]
            if len(given) > len(names):
                raise InvalidArgument(f"Got {len(given)} inputs, but the model takes {names}.")
            inputs = dict(zip(names, given, strict=False))
        outputs = base.namedtupledict("Outputs", [each.name for each in self.session.get_outputs()])
        return outputs(*self.session.run(None, inputs, options))


class Backend(base.Backend):
    """ONNX's backend interface. The module's functions are this class's methods.

    A device is "CPU", "CUDA", "CUDA:1", or any provider's name without "ExecutionProvider".
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether the provider that `device` names is installed and has a device."""
        return _provider(device)[0] in get_available_providers(include_emulated=True)

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the device exists, and every node finds a provider. This loads the model."""
        if not cls.supports_device(device):
            return False
        try:
            cls.prepare(model, device, **kwargs)
        except (InvalidGraph, NotImplemented):
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load a model. Keywords are attributes of `SessionOptions`, or `InferenceSession`'s."""
        if isinstance(model, BackendRep):
            return model
        if isinstance(model, InferenceSession):
            return BackendRep(model)
        for name in _TEST_RUNNER_KEYWORDS:
            kwargs.pop(name, None)
        if settings := {name: kwargs.pop(name) for name in _SESSION_FIELDS & set(kwargs)}:
            if "sess_options" in kwargs:
                raise InvalidArgument(f"Set {', '.join(settings)} on the sess_options given.")
            kwargs["sess_options"] = SessionOptions(**settings)
        kwargs.setdefault("providers", [_provider(device)])
        return BackendRep(InferenceSession(model, **kwargs))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """Prepare a model and run it once, as `prepare` and `BackendRep.run` do."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on an array for each input that it names, at `opset_version` if given."""
        names = [name for name in instance_of(onnx.NodeProto, node, "node").input if name]
        inputs = list_of(object, inputs, "inputs")
        if len(inputs) != len(names):
            raise InvalidArgument(f"Got {len(inputs)} inputs, but the node takes {names}.")
        feed = {name: _as_array(array, name) for name, array in zip(names, inputs, strict=True)}
        graph = onnx.helper.make_graph(
            [node],
            node.op_type,
            [_declared(name, array) for name, array in feed.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        version = kwargs.pop("opset_version", None) or _newest_version(node)
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        return cls.run_model(
            onnx.helper.make_model(graph, opset_imports=opsets), feed, device, **kwargs
        )


def _provider(device: str | None) -> tuple[str, dict[str, str]]:
    kind, _, number = (optional(str, device, "device") or "CPU").partition(":")
    name = f"{kind}ExecutionProvider"
    return name, {"device_id": number} if number else {}


def _as_array(given: object, name: str) -> Array:
    try:
        return np.asarray(given)
    except ValueError as error:
        raise InvalidArgument(f"Input {name!r} is not an array: {error}") from None


def _declared(name: str, array: Array) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, ElementType.of(array.dtype), array.shape)


def _newest_version(node: onnx.NodeProto) -> int:
    if not onnx.defs.has(node.op_type, node.domain):
        return 1
    return int(onnx.defs.get_schema(node.op_type, node.domain).since_version)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run = run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
