"""The providers and devices that stand for onnxruntime's."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortcore_onnxruntime._inbound import libraries
from ortcore_onnxruntime._inbound.options import ForwardedOptions, OnnxruntimeOptions
from ortcore_onnxruntime._inbound.runtime import (
    CPU,
    Target,
    call,
    is_loaded,
    native,
    plugin_devices,
)
from ortcore_onnxruntime._inbound.type_rules import InferredRules
from ortcore_providers import (
    Backend,
    Bridge,
    Device,
    DeviceIdentity,
    DeviceType,
    InvalidArgument,
    Provider,
    TypeRule,
    Unavailable,
    import_atomically,
)

if TYPE_CHECKING:
    from collections.abc import Container

# What some build of onnxruntime has. Any other name is a typo, for which we do not load it.
_KNOWN_PROVIDERS = """
    ACL ArmNN Azure CANN CoreML CUDA Dml Dnnl Js MIGraphX Nnapi NvTensorRTRTX OpenVINO QNN Rknpu
    Tensorrt VitisAI VSINPU WebGpu WebNN Xnnpack
"""
_SUFFIX = "ExecutionProvider"


class BridgedDevice(Device):
    """onnxruntime takes and gives host memory whatever it runs on, so there are no allocators."""

    # Not "gpu" or "cuda": a pointer that is bound under such a label is not in host memory.
    label = "onnxruntime"

    def __init__(
        self,
        name: str,
        target_of: Callable[[Any], Target],
        identity: DeviceIdentity = Device.identity,
        operators: Container[str] | None = None,
    ) -> None:
        """`target_of` reads a session's options. With `operators`, it runs only those."""
        self.name = name
        self.identity = identity
        self._target_of = target_of
        self._operators = operators

    def open(self, options: Any) -> Backend:
        import_atomically("ortcore_onnxruntime._inbound.backend")
        from ortcore_onnxruntime._inbound.backend import BridgedBackend

        self.survives_fork = False  # Its threads and drivers start with the first session.
        return BridgedBackend(self._target_of(options), self._operators)


class OnnxruntimeProvider(Bridge):
    """Hands partitions to the installed onnxruntime, on any of its providers."""

    name = "OnnxruntimeExecutionProvider"
    contract_version = 1
    vendor = "Microsoft"
    options = OnnxruntimeOptions

    def devices(self) -> list[Device]:
        return [BridgedDevice(_runtime_name(), _chosen_target)]

    def type_rules(self) -> Mapping[str, TypeRule]:
        return InferredRules(Target())

    def find_provider(self, name: str) -> Provider | None:
        is_known = name.endswith(_SUFFIX) and name[: -len(_SUFFIX)] in _KNOWN_PROVIDERS.split()
        if name == CPU or not (is_known or is_loaded()):
            return None
        if name in _provider_names() and not libraries.offers(name):
            return _NamedProvider(name)
        if is_known:
            raise Unavailable(f"The installed {_runtime_name()} does not offer it either.")
        return None

    def load_provider_library(self, name: str, path: str) -> list[Provider]:
        by_provider: dict[str, list[Any]] = {}
        for ep_device in libraries.load(name, path):
            by_provider.setdefault(ep_device.ep_name, []).append(ep_device)
        return [_LibraryProvider(ep_devices) for ep_devices in by_provider.values()]

    def unload_provider_library(self, name: str) -> None:
        libraries.unload(name)

    def load_operator_libraries(self, paths: Sequence[str]) -> Provider:
        return _OperatorLibraryProvider(Target(operator_libraries=tuple(paths)))

    def open_model(
        self, path: str, options: OnnxruntimeOptions, threads: int
    ) -> Callable[[Mapping[str, Any]], list[Any]]:
        target = _chosen_target(options)
        session = call(f"load {path!r}", lambda: target.start(path, target.settings(threads)))
        names = [output.name for output in session.outputs_meta]
        return lambda feed: call(f"run {path!r}", session.run, names, feed, None)


class _NamedProvider(Provider):
    """One of the installed onnxruntime's providers, such as TensorrtExecutionProvider."""

    contract_version = 1
    listed = False
    options = ForwardedOptions

    def __init__(self, name: str) -> None:
        self.name = name

    def devices(self) -> list[Device]:
        return [BridgedDevice(_runtime_name(), lambda options: _target(self.name, options))]

    def type_rules(self) -> Mapping[str, TypeRule]:
        return InferredRules(Target())


class _LibraryProvider(Provider):
    """A provider of a registered plugin library."""

    contract_version = 1
    options = ForwardedOptions

    def __init__(self, ep_devices: Sequence[Any]) -> None:
        self.name, self.vendor = ep_devices[0].ep_name, ep_devices[0].ep_vendor
        self._ep_devices = ep_devices
        self._devices = [self._device(number) for number in range(len(ep_devices))]

    def devices(self) -> list[Device]:
        return self._devices

    def type_rules(self) -> Mapping[str, TypeRule]:
        return InferredRules(Target(self.name, ep_device=self._ep_devices[0]))

    def _device(self, number: int) -> Device:
        name, ep_device = self.name, self._ep_devices[number]
        hardware = ep_device.device
        description = hardware.metadata.get("Description") or hardware.vendor or hardware.type.name
        return BridgedDevice(
            f"{description}, through {_runtime_name()}",
            lambda options: Target(name, options.forwarded, ep_device),
            DeviceIdentity(DeviceType[hardware.type.name], hardware.vendor_id, number),
        )


class _OperatorLibraryProvider(Provider):
    """Runs the operators of some libraries on onnxruntime's CPU provider, and nothing else."""

    name = "CustomOpsExecutionProvider"
    contract_version = 1
    listed = False

    def __init__(self, target: Target) -> None:
        target.settings()  # This loads the libraries, so that a broken one is reported now.
        self._target = target
        self._rules = InferredRules(target, excluding=InferredRules(Target()))

    def devices(self) -> list[Device]:
        return [BridgedDevice(_runtime_name(), lambda _: self._target, operators=self._rules)]

    def type_rules(self) -> Mapping[str, TypeRule]:
        return self._rules


def _runtime_name() -> str:
    return f"onnxruntime {native().get_version_string()}"


def _provider_names() -> list[str]:
    plugins = [ep_device.ep_name for ep_device in plugin_devices()]
    return list(dict.fromkeys([*native().get_available_providers(), *plugins]))


def _chosen_target(options: OnnxruntimeOptions) -> Target:
    ep_devices, names = None, _provider_names()
    if options.library is not None:
        ep_devices = libraries.load_for_good(os.path.abspath(options.library))
        names = list(dict.fromkeys(ep_device.ep_name for ep_device in ep_devices))
        if not names:
            raise Unavailable(f"The library {options.library!r} found no device.")
    wanted = options.provider or (names[0] if ep_devices else CPU)
    for name in names:
        if wanted.lower() in (name.lower(), name.removesuffix(_SUFFIX).lower()):
            return _target(name, options, ep_devices)
    holder = f"The library {options.library!r}" if ep_devices else f"The {_runtime_name()} here"
    raise Unavailable(f"{holder} has no provider {wanted!r}. It has: {', '.join(names)}.")


def _target(name: str, options: ForwardedOptions, among: Sequence[Any] | None = None) -> Target:
    """A plugin's device is chosen by its position, and a built-in provider's by an option."""
    number = options.device_id
    ep_devices = [each for each in among or plugin_devices() if each.ep_name == name]
    if not ep_devices and not (name == CPU and number):
        selecting = {"device_id": str(number)} if number else {}
        return Target(name, {**options.forwarded, **selecting})
    if not 0 <= number < len(ep_devices):
        raise InvalidArgument(
            f"onnxruntime's {name} has no device {number}. It has {len(ep_devices) or 1}, from 0."
        )
    return Target(name, options.forwarded, ep_devices[number])
