"""Selects a session's devices from its arguments, its options or a policy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ortcore._api import devices as api_devices
from ortcore._api.session.options import OrtExecutionProviderDevicePolicy as Policy
from ortcore._api.session.options import Request, SelectionDelegate, SessionOptions
from ortcore._api.warning import warn
from ortcore._discovery.options import parse_options
from ortcore._discovery.registry import CPU, Registry
from ortcore._loading import ModelMetadata
from ortcore._planning.compiled_session import DeviceChoice
from ortcore.errors import Fail, InvalidArgument, InvalidType, Unavailable
from ortcore_providers import DeviceType

if TYPE_CHECKING:
    from ortcore._api.devices.ep_device import OrtEpDevice

MAX_SELECTIONS = 8

_PREFERRED = {
    Policy.PREFER_NPU: DeviceType.NPU,
    Policy.PREFER_GPU: DeviceType.GPU,
    Policy.MAX_PERFORMANCE: DeviceType.GPU,
    Policy.MAX_EFFICIENCY: DeviceType.NPU,
    Policy.MIN_OVERALL_POWER: DeviceType.NPU,
}


def read_providers(providers: Any, provider_options: Any) -> list[Request]:
    """Return the requests in `InferenceSession`'s `providers` and `provider_options`."""
    if isinstance(provider_options, Sequence | Mapping) and not provider_options:
        provider_options = None
    if providers is None or (isinstance(providers, Sequence) and not providers):
        if provider_options is not None:
            raise InvalidArgument("provider_options was given without providers.")
        return []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InvalidType(f"providers is {providers!r}, but must be a list, such as [{CPU!r}].")
    if provider_options is not None:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise InvalidArgument(
                f"provider_options is {provider_options!r}, but must be a list with a dict for "
                f"each of the {len(providers)} providers."
            )
        providers = list(zip(providers, provider_options, strict=True))
    return [_read_entry(entry) for entry in providers]


def _read_entry(entry: object) -> Request:
    match entry:
        case str(name) | [str(name), None]:
            return Request(name)
        case [str(name), Mapping() as settings]:
            return Request(name, dict(settings))
    raise InvalidType(f"A provider is a name or a (name, dict of options) pair, not {entry!r}.")


def select(
    registry: Registry, given: list[Request], options: SessionOptions, metadata: ModelMetadata
) -> list[Request]:
    """Return what the caller asked for, by argument, on the options, or by policy."""
    if given and options.has_providers():
        warn("The providers argument overrides those set on the SessionOptions.", UserWarning)
    if given or options._requests or options._policy is None:
        return given or options._requests
    if isinstance(options._policy, Policy):
        chosen = _by_policy(registry, options._policy)
    else:
        chosen = _by_delegate(registry, options._policy, metadata)
    return [Request(device.ep_name, {}, device) for device in chosen]


def resolve(registry: Registry, request: Request) -> DeviceChoice:
    """Return the device and its typed options, or raise `Unavailable`."""
    entry = registry.usable(request.name)
    settings = dict(request.settings)
    if request.device is not None:
        if request.device._state not in entry.devices:
            raise InvalidArgument(f"{request.device!r} belongs to another SessionManager.")
        number = request.device._state.identity.device_id
        if str(settings.setdefault("device_id", number)) != str(number):
            raise InvalidArgument(
                f"The option device_id is {settings['device_id']}, but the device is {number}."
            )
    is_numbered = settings.get("device_id") is not None
    if not is_numbered:
        settings["device_id"] = entry.devices[0].identity.device_id
    options, device_id = parse_options(entry.provider, settings)
    devices = {device.identity.device_id: device for device in reversed(entry.devices)}
    if named := entry.find_device(options):
        if is_numbered and device_id != named.identity.device_id:
            raise InvalidArgument(f"The option device_id is {device_id}, but others name {named}.")
        device_id = named.identity.device_id
        devices[device_id] = named
    if not entry.provider.listed and hasattr(options, "device_id") and device_id is not None:
        devices.setdefault(device_id, entry.devices[0])  # It checks the number when it is opened.
    if device_id not in devices:
        raise InvalidArgument(
            f"{request.name} has no device {device_id}. "
            f"It has: {', '.join(map(str, sorted(devices)))}."
        )
    if fault := devices[device_id].fault:
        raise Unavailable(fault[1])
    return DeviceChoice(devices[device_id], options)


def _by_policy(registry: Registry, policy: Policy) -> list[OrtEpDevice]:
    if (wanted := _PREFERRED.get(policy)) is None:
        return []
    for state in registry.real_devices():
        if state.identity.type is wanted:
            return [api_devices.OrtEpDevice(state)]
    warn(f"The policy {policy.name} found no real {wanted.name}, so {CPU} runs instead.")
    return []


def _by_delegate(
    registry: Registry, delegate: SelectionDelegate, metadata: ModelMetadata
) -> list[OrtEpDevice]:
    devices = [api_devices.OrtEpDevice(state) for state in registry.real_devices()]
    described = {
        **metadata.custom_metadata_map,
        "doc_string": metadata.description,
        "domain": metadata.domain,
        "graph_description": metadata.graph_description,
        "graph_name": metadata.graph_name,
        "model_version": str(metadata.version),
        "producer_name": metadata.producer_name,
        "producer_version": metadata.producer_version,
    }
    try:
        chosen = list(delegate(list(devices), described, {}, MAX_SELECTIONS))
    except Exception as error:
        raise Fail(f"The selection delegate raised {type(error).__name__}: {error}") from error
    if not 1 <= len(chosen) <= MAX_SELECTIONS or not all(each in devices for each in chosen):
        raise Fail(
            f"The selection delegate returned {chosen!r}, but must return 1 to {MAX_SELECTIONS} "
            "of the devices that it was given."
        )
    return chosen
