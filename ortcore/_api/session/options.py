"""The settings of a session and of a run."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ortcore._api import devices as api_devices
from ortcore._api import values as api_values
from ortcore._api.arguments import (
    any_integer,
    as_count,
    dict_of,
    flag,
    instance_of,
    library_path,
    list_of,
    path_text,
)
from ortcore._api.devices.manager import SessionManager
from ortcore._api.enumeration import Enumeration
from ortcore._api.unsupported import ADAPTERS, COMPILED, unsupported_method
from ortcore._execution.context import RunSettings
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers import Cancellation

if TYPE_CHECKING:
    from ortcore._api.devices.ep_device import OrtEpDevice

PICKLE_VERSION = 2
"""Version 1 named private modules, and held `Request` objects where version 2 has pairs."""

SelectionDelegate: TypeAlias = Callable[
    [list["OrtEpDevice"], dict[str, str], dict[str, str], int], Sequence["OrtEpDevice"]
]


class GraphOptimizationLevel(Enumeration):
    """How much a session optimises its graph."""

    ORT_DISABLE_ALL = 0
    """Run the nodes as the model has them."""
    ORT_ENABLE_BASIC = 1
    """Fold constants, and drop dead and duplicate nodes."""
    ORT_ENABLE_EXTENDED = 2
    """The same as `ORT_ENABLE_ALL`."""
    ORT_ENABLE_LAYOUT = 3
    """The same as `ORT_ENABLE_ALL`."""
    ORT_ENABLE_ALL = 99
    """Also let providers fuse nodes and change layouts."""


class ExecutionMode(Enumeration):
    """Accepted for compatibility with onnxruntime. It has no effect."""

    ORT_SEQUENTIAL = 0
    """The default."""
    ORT_PARALLEL = 1
    """The same as `ORT_SEQUENTIAL`."""


class ExecutionOrder(Enumeration):
    """Accepted for compatibility with onnxruntime. It has no effect."""

    DEFAULT = 0
    """The default."""
    PRIORITY_BASED = 1
    """The same as `DEFAULT`."""
    MEMORY_EFFICIENT = 2
    """The same as `DEFAULT`."""


class OrtExecutionProviderDevicePolicy(Enumeration):
    """Chooses a device by its type. The CPU is used if there is none."""

    DEFAULT = 0
    """The CPU."""
    PREFER_CPU = 1
    """The CPU."""
    PREFER_NPU = 2
    """The first NPU."""
    PREFER_GPU = 3
    """The first GPU."""
    MAX_PERFORMANCE = 4
    """The same as `PREFER_GPU`."""
    MAX_EFFICIENCY = 5
    """The same as `PREFER_NPU`."""
    MIN_OVERALL_POWER = 6
    """The same as `PREFER_NPU`."""


class Request(NamedTuple):
    """A provider that the caller asked for, with the settings as they were written."""

    name: str
    settings: Mapping[str, Any] = {}
    device: OrtEpDevice | None = None

    def pickled(self) -> tuple[str, dict[str, Any]]:
        """Return plain arguments to make it again. A device is stored as its `device_id`."""
        selecting = {} if self.device is None else {"device_id": self.device.device.device_id}
        return self.name, {**selecting, **self.settings}


@dataclass(slots=True, eq=False, kw_only=True)
class SessionOptions:
    """The settings of a session. It copies them, so later changes do not affect it."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    """How much the graph is simplified and fused."""
    intra_op_num_threads: int = 0
    """How many threads one run may use. 0 or -1 is all that the process is allowed."""
    enable_cpu_mem_arena: bool = True
    """Whether host memory is pooled between runs."""
    enable_profiling: bool = False
    """Whether to record a profile, which `InferenceSession.end_profiling` writes."""
    profile_file_prefix: str = "onnxruntime_profile_"
    """The start of the profile's path."""
    optimized_model_filepath: str = ""
    """If set, the simplified model is saved there as ONNX."""
    log_severity_level: int = -1
    """The least severity to log, from 0 (verbose) to 4 (fatal). -1 uses the logger's."""
    log_verbosity_level: int = 0
    """From 1, a session at severity 0 also logs each node's provider."""
    logid: str = ""
    """A tag for the session's log messages."""
    inter_op_num_threads: int = 0
    """Accepted for compatibility. It has no effect."""
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    """Accepted for compatibility. It has no effect."""
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    """Accepted for compatibility. It has no effect."""
    enable_mem_pattern: bool = True
    """Accepted for compatibility. It has no effect."""
    enable_mem_reuse: bool = True
    """Accepted for compatibility. It has no effect."""
    use_per_session_threads: bool = True
    """If false, a count given to `set_global_thread_pool_sizes` takes precedence."""
    use_deterministic_compute: bool = False
    """Accepted for compatibility. It has no effect."""

    _config: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _requests: list[Request] = field(default_factory=list, init=False, repr=False)
    _policy: OrtExecutionProviderDevicePolicy | SelectionDelegate | None = field(
        default=None, init=False, repr=False
    )
    _initializers: dict[str, Any] = field(default_factory=dict, init=False, repr=False)
    _files: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)
    _dimensions_by_name: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _dimensions_by_denotation: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _operator_libraries: tuple[str, ...] = field(default=(), init=False, repr=False)
    _load_cancelled: bool = field(default=False, init=False, repr=False)

    def __setattr__(self, name: str, given: object) -> None:
        _set_checked(self, name, given)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Set a config entry, such as `session.cache_dir`."""
        _set_entry(self._config, key, value)

    def get_session_config_entry(self, key: str) -> str:
        """Return a config entry, or raise `InvalidArgument` if it is not set."""
        return _get_entry(self._config, key, "SessionOptions")

    def add_provider(self, name: str, options: Mapping[str, Any] | None = None) -> None:
        """Ask for a provider, after those already asked for."""
        self._requests.append(Request(instance_of(str, name, "name"), dict_of(options, "options")))

    def add_provider_for_devices(
        self, devices: Sequence[OrtEpDevice], options: Mapping[str, Any] | None = None
    ) -> None:
        """Ask for devices of one provider, in order."""
        if not isinstance(devices, Sequence) or not all(
            isinstance(device, api_devices.OrtEpDevice) for device in devices
        ):
            raise InvalidType(f"devices is {devices!r}, but must be a list from get_ep_devices().")
        if len(names := {device.ep_name for device in devices}) != 1:
            raise InvalidArgument(
                f"add_provider_for_devices takes devices of one provider, but got those of "
                f"{' and '.join(sorted(names)) or 'none'}."
            )
        settings = dict_of(options, "options")
        self._requests += [Request(each.ep_name, settings, each) for each in devices]

    def has_providers(self) -> bool:
        """Whether a provider or a selection policy has been set."""
        return bool(self._requests) or self._policy is not None

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Choose devices by their type, where no provider is asked for by name."""
        self._policy = as_member(OrtExecutionProviderDevicePolicy, policy, "policy")

    def set_provider_selection_policy_delegate(self, delegate: SelectionDelegate) -> None:
        """Choose with `delegate(ep_devices, model_metadata, runtime_metadata, max_selections)`."""
        if not callable(delegate):
            raise InvalidType(f"The delegate is {delegate!r}, but must be a function.")
        self._policy = delegate

    def add_initializer(self, name: str, ortvalue: Any) -> None:
        """Replace one of the model's initializers. The value is copied when a session loads."""
        if instance_of(str, name, "name") in self._initializers:
            raise InvalidArgument(f"An initializer {name!r} has already been added.")
        self._initializers[name] = instance_of(api_values.OrtValue, ortvalue, "ortvalue")

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Replace initializers, whose external files are then not needed."""
        names, values = list_of(str, names, "names"), list_of(api_values.OrtValue, values, "values")
        _check_lengths(names=names, values=values)
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Any], lengths: Sequence[int]
    ) -> None:
        """Supply the content of external data files, by the names that the model gives them."""
        names, buffers = list_of(str, names, "names"), list_of(object, buffers, "buffers")
        lengths = [any_integer(n, "One of lengths") for n in list_of(object, lengths, "lengths")]
        _check_lengths(names=names, buffers=buffers, lengths=lengths)
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            try:
                content = memoryview(buffer).tobytes()
            except (TypeError, ValueError):
                raise InvalidType(f"One of buffers is {buffer!r:.60}, not bytes.") from None
            if not 0 <= length <= len(content):
                raise InvalidArgument(
                    f"The length of {name!r} is given as {length}, but it has {len(content)} bytes."
                )
            self._files[name] = content[:length]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix the size of the inputs' dimensions that have this name."""
        instance_of(str, name, "name")
        self._dimensions_by_name[name] = as_count(size, f"The size of dimension {name!r}")

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix the size of the dimensions that have this denotation, such as "DATA_BATCH"."""
        subject = f"The size of dimension {instance_of(str, denotation, 'denotation')!r}"
        self._dimensions_by_denotation[denotation] = as_count(size, subject)

    def register_custom_ops_library(self, path: str | os.PathLike[str]) -> None:
        """Let sessions with these options use the operators of a native library.

        onnxruntime hosts the library and runs its operators. The rest of the model stays on the
        session's providers.

        Raises:
            Fail: The library is missing or broken, or onnxruntime is missing.
        """
        paths = tuple(dict.fromkeys([*self._operator_libraries, library_path(path, "path")]))
        SessionManager.default()._registry.bridges.operator_libraries(paths)
        self._operator_libraries = paths

    def set_load_cancellation_flag(self, value: bool) -> None:
        """From any thread, stop the sessions that are being created with these options."""
        self._load_cancelled = flag(value, "value")

    def clear_ep_context_data_read_func(self) -> None:
        """Do nothing, since such a function can never be set."""

    set_ep_context_data_read_func = unsupported_method("set_ep_context_data_read_func", COMPILED)
    """Not supported. It raises `NotImplemented`, with what to use instead."""

    def __getstate__(self) -> dict[str, Any]:
        arrays = {
            name: value.numpy() if isinstance(value, api_values.OrtValue) else value
            for name, value in self._initializers.items()
        }
        fields = {name: getattr(self, name) for name in SessionOptions.__slots__}
        fields.update(_initializers=arrays, _requests=[each.pickled() for each in self._requests])
        return {"version": PICKLE_VERSION, "fields": fields}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state, "SessionOptions")
        SessionOptions.__init__(self)
        for name, value in state["fields"].items():
            setattr(self, name, value)
        self._requests = [Request(*each) for each in self._requests]
        self._initializers = {
            name: api_values.OrtValue.ortvalue_from_numpy(array)
            for name, array in self._initializers.items()
        }

    def _with(self, **changes: Any) -> SessionOptions:
        other = copy.copy(self)
        for name, value in changes.items():
            setattr(other, name, value)
        return other

    def __copy__(self) -> SessionOptions:
        other = SessionOptions()
        for name in SessionOptions.__slots__:
            value = getattr(self, name)
            setattr(other, name, value.copy() if isinstance(value, dict | list) else value)
        return other

    def _flag(self, key: str) -> bool:
        return read_flag(self._config, key)


class RunOptions:
    """Settings for one or more runs. Any thread may set `terminate` to stop them."""

    __slots__ = (
        "_cancellation",
        "_config",
        "_settings",
        "log_severity_level",
        "log_verbosity_level",
        "logid",
        "only_execute_path_to_fetches",
    )

    def __init__(self) -> None:
        self.log_severity_level = -1
        """From 0 (verbose) to 4 (fatal), the run is logged. With -1 it is not."""
        self.log_verbosity_level = 0
        """The verbosity of the run's log. 0 uses the session's."""
        self.logid = ""
        """A tag for the run's log messages, in place of the session's."""
        self.only_execute_path_to_fetches = False
        """Accepted for compatibility. It has no effect."""
        self._cancellation = Cancellation()
        self._config: dict[str, str] = {}
        self._settings = RunSettings(self._cancellation, self._config)

    def __setattr__(self, name: str, given: object) -> None:
        _set_checked(self, name, given)

    @property
    def terminate(self) -> bool:
        """Set this to stop every run that uses these options. They raise `Cancelled`."""
        return self._cancellation.requested

    @terminate.setter
    def terminate(self, requested: bool) -> None:
        self._cancellation.requested = flag(requested, "terminate")

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Set a config entry, such as `memory.enable_memory_arena_shrinkage`."""
        _set_entry(self._config, key, value)

    def get_run_config_entry(self, key: str) -> str:
        """Return a config entry, or raise `InvalidArgument` if it is not set."""
        return _get_entry(self._config, key, "RunOptions")

    add_active_adapter = unsupported_method("add_active_adapter", ADAPTERS)
    """Not supported. It raises `NotImplemented`, with what to use instead."""

    def __getstate__(self) -> dict[str, Any]:
        public = [name for name in (*RunOptions.__slots__, "terminate") if name[0] != "_"]
        fields = {name: getattr(self, name) for name in public}
        return {"version": PICKLE_VERSION, "fields": fields, "config": dict(self._config)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_pickle_version(state, "RunOptions")
        RunOptions.__init__(self)
        self._config.update(state["config"])
        for name, value in state["fields"].items():
            setattr(self, name, value)


def check_pickle_version(state: Mapping[str, Any], subject: str) -> None:
    if (version := state.get("version")) not in range(1, PICKLE_VERSION + 1):
        raise InvalidArgument(
            f"The pickled {subject} has the format version {version!r}, but this ortcore reads "
            f"1 to {PICKLE_VERSION}. Open it with the release that wrote it, or a later one."
        )


def read_flag(config: Mapping[str, str], key: str) -> bool:
    if (text := config.get(key, "0")) not in ("0", "1"):
        raise InvalidArgument(f"The config entry {key} is {text!r}, but must be '0' or '1'.")
    return text == "1"


def as_thread_count(given: Any) -> int:
    """Return a thread count, in which 0 means all. Scripts also write -1 for that."""
    subject = "intra_op_num_threads"
    return 0 if any_integer(given, subject) == -1 else as_count(given, subject)


def as_member(kind: type[Any], given: object, subject: str) -> Any:
    try:
        return kind(given)
    except ValueError:
        members = ", ".join(f"{kind.__name__}.{name}" for name in kind.__members__)
        raise InvalidArgument(f"{subject} is {given!r}, but must be one of {members}.") from None


_CHECKS: dict[str, Callable[[Any, str], object]] = {
    "enable_cpu_mem_arena": flag,
    "enable_mem_pattern": flag,
    "enable_mem_reuse": flag,
    "enable_profiling": flag,
    "execution_mode": functools.partial(as_member, ExecutionMode),
    "execution_order": functools.partial(as_member, ExecutionOrder),
    "graph_optimization_level": functools.partial(as_member, GraphOptimizationLevel),
    "inter_op_num_threads": any_integer,
    "intra_op_num_threads": any_integer,
    "log_severity_level": any_integer,
    "log_verbosity_level": any_integer,
    "logid": functools.partial(instance_of, str),
    "only_execute_path_to_fetches": flag,
    "optimized_model_filepath": path_text,
    "profile_file_prefix": path_text,
    "use_deterministic_compute": flag,
    "use_per_session_threads": flag,
}


def _set_checked(options: SessionOptions | RunOptions, name: str, given: object) -> None:
    check = _CHECKS.get(name)
    object.__setattr__(options, name, given if check is None else check(given, name))


def _set_entry(config: dict[str, str], key: str, value: str) -> None:
    instance_of(str, key, "The key of a config entry")
    config[key] = instance_of(str, value, f"The value of the config entry {key!r}")


def _get_entry(config: Mapping[str, str], key: str, holder: str) -> str:
    if instance_of(str, key, "key") not in config:
        raise InvalidArgument(f"The {holder} has no config entry {key!r}.")
    return config[key]


def _check_lengths(**lists: Sequence[object]) -> None:
    if len({len(items) for items in lists.values()}) > 1:
        counts = " and ".join(f"{len(items)} {name}" for name, items in lists.items())
        raise InvalidArgument(f"Got {counts}, but there must be as many of each.")
