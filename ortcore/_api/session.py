"""`InferenceSession`: a model, placed on devices and ready to run."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from ortcore._api import pickling, tuning
from ortcore._api.arguments import flag, instance_of, list_of, optional
from ortcore._api.assignment import OrtEpAssignedSubgraph, assigned_subgraphs
from ortcore._api.asynchronous import Callback, run_later
from ortcore._api.binding import IOBinding
from ortcore._api.building import Built, build
from ortcore._api.devices import OrtEpDevice
from ortcore._api.feeds import read_feed, to_python
from ortcore._api.locating import described_device, named_device
from ortcore._api.logs import logged_run
from ortcore._api.manager import SessionManager
from ortcore._api.memory_info import OrtDevice, OrtMemoryInfo
from ortcore._api.options import RunOptions, SessionOptions, read_flag
from ortcore._api.recipe import Recipe
from ortcore._api.selection import read_providers
from ortcore._api.signature import NodeArg, node_arg
from ortcore._api.value import OrtValue
from ortcore._api.warning import warn_of_keywords
from ortcore._compat.underscored import Underscored
from ortcore._compat.unsupported import unsupported_method
from ortcore._execution.context import Destination, RunSettings
from ortcore._loading import ModelMetadata
from ortcore._loading.fingerprints import Fingerprints, check_unchanged
from ortcore._memory.device import DeviceState
from ortcore._memory.work import Work
from ortcore._planning.endpoints import input_devices, output_devices
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers import Data

if TYPE_CHECKING:
    import onnx

    from ortcore._explain.records import Explanation

NO_WAIT = "disable_synchronize_execution_providers"
SHRINK = "memory.enable_memory_arena_shrinkage"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_NO_SETTINGS = RunSettings()


class InferenceSession(Underscored):
    """Any number of threads may run one session at once."""

    # What a subclass or a caller adds lies apart, in `__dict__`, and is pickled as it is.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "_executor",
        "_files",
        "_finalizer",
        "_log",
        "_manager",
        "_metadata",
        "_options_by_provider",
        "_recipe",
        "_registry",
        "_signature",
    )

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        manager: SessionManager | None = None,
        enable_fallback: bool = True,
        **kwargs: Any,
    ) -> None:
        """Load a model and give each node to the first of `providers` that takes it.

        The CPU and then the reference provider take what is left. With `enable_fallback` off, it
        is an error if none of `providers` has a device.
        """
        warn_of_keywords(kwargs)
        if not isinstance(sess_options, SessionOptions | None):
            raise InvalidType(
                f"sess_options is {sess_options!r}, but must be a SessionOptions or None. "
                "Providers go in providers=[...]."
            )
        self._manager = optional(SessionManager, manager, "manager") or SessionManager.default()
        self._registry = self._manager._registry
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        options = sess_options or SessionOptions()
        requests = read_providers(providers, provider_options)
        may_fall_back = flag(enable_fallback, "enable_fallback")
        recipe = Recipe.of(path_or_bytes, options, requests, may_fall_back, self._registry)
        self._adopt(recipe, build(recipe, self._registry, lambda: options._load_cancelled))

    def _restart(self, recipe: Recipe, check_files: Callable[[Fingerprints], None]) -> None:
        """Load again what was loaded before, refusing files that now hold something else."""
        built = build(recipe, self._registry)
        try:
            check_files(built.files)
        except BaseException:
            built.executor.close()
            raise
        self._adopt(recipe, built)

    def _adopt(self, recipe: Recipe, built: Built) -> None:
        self._recipe = recipe
        self._executor = built.executor
        self._signature = built.signature
        self._metadata = built.metadata
        self._options_by_provider = built.providers
        self._files = built.files
        self._log = built.log
        self._finalizer = weakref.finalize(self, built.executor.close)
        self._finalizer.atexit = False

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them, as new writable arrays."""
        try:
            is_plain = run_options is None and (
                output_names is None
                or (type(output_names) is list and output_names == self._signature.output_names)
            )
        except ValueError:  # An array among the names, which `requested` refuses.
            is_plain = False
        if is_plain and (arrays := self._executor.run_plain(input_feed)) is not None:
            return arrays
        names = self._signature.requested(output_names)
        inputs = read_feed(input_feed, self._signature, self._registry)
        outputs = dict.fromkeys(names)
        results, _ = self._execute(inputs, outputs, run_options)
        if len(outputs) == len(names):
            return [to_python(data) for data in results]
        by_name = dict(zip(outputs, results, strict=True))
        return [copy.deepcopy(to_python(by_name[name])) for name in names]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callback,
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Check the feed now, then run on another thread, which reads the arrays in place.

        That thread calls `callback(results, user_data, error)`, where `error` is "" on success.
        """
        names = self._signature.requested(output_names)
        self._signature.check_complete(read_feed(input_feed, self._signature, self._registry))
        optional(RunOptions, run_options, "run_options")
        run = functools.partial(self.run, names, dict(input_feed), run_options)
        run_later(run, callback, user_data, self._log)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Return the named outputs, or all of them, as new values in host memory."""
        names = self._signature.requested(output_names)
        return self._run_values(input_dict_ort_values, names, dict.fromkeys(names), run_options)

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: Sequence[OrtValue],
        fetch_names: Sequence[str],
        fetches: list[OrtValue],
        fetch_devices: Sequence[OrtDevice] | None,
    ) -> None:
        """Replace what `fetches` holds with new values, on `fetch_devices` or else on the host."""
        feed_names = list_of(str, feed_names, "feed_names")
        feeds = list_of(OrtValue, feeds, "feeds")
        names = self._signature.requested(
            None if fetch_names is None else list_of(str, fetch_names, "fetch_names")
        )
        instance_of(list, fetches, "fetches")
        if fetch_devices is not None:
            fetch_devices = list_of(OrtDevice, fetch_devices, "fetch_devices")
        if len(feed_names) != len(feeds) or (fetch_devices and len(fetch_devices) != len(names)):
            raise InvalidArgument(
                f"There are {len(feed_names)} feed names for {len(feeds)} feeds, and "
                f"{len(fetch_devices or ())} devices for {len(names)} fetches."
            )
        places: dict[str, Destination] = dict.fromkeys(names)
        for name, device in zip(names, fetch_devices or (), strict=False):
            places[name] = described_device(self._registry, device, self._devices()).default
        feed = dict(zip(feed_names, feeds, strict=True))
        fetches[:] = self._run_values(feed, names, places, run_options)

    def _run_values(
        self,
        feed: Mapping[str, OrtValue],
        names: Sequence[str],
        places: Mapping[str, Destination],
        run_options: RunOptions | None,
    ) -> list[OrtValue]:
        inputs = read_feed(feed, self._signature, self._registry, "input_dict_ort_values")
        results = dict(zip(places, self._execute(inputs, places, run_options)[0], strict=True))
        host, types = self._registry.host, self._signature.outputs
        return [OrtValue._wrap(results[name], host, types[name]) for name in names]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run on a binding, and return when its outputs are complete.

        With the run config entry `disable_synchronize_execution_providers` at "1", return once the
        work is queued. `synchronize_outputs` then waits, as does any use of an output's OrtValue.
        """
        if instance_of(IOBinding, iobinding, "iobinding")._session is not self:
            raise InvalidArgument("The IOBinding belongs to another session.")
        iobinding._run(run_options)

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Allocate an uninitialised tensor from the session's own arena for a device."""
        arenas = {each.device: each.arena for each in self._executor.preparation.backends}
        device = named_device(self._registry, device_type, device_id, vendor_id, arenas)
        return OrtValue._empty(shape, element_type, device.default, arenas.get(device))

    def get_input_epdevices(self) -> list[OrtEpDevice | None]:
        """Return the device that first reads each of `get_inputs()`, or None if none does."""
        devices = input_devices(self._executor.preparation.plan)
        readers = [devices[argument.name] for argument in self.get_inputs()]
        return [None if device is None else OrtEpDevice(device) for device in readers]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return where each of `get_inputs()` should be for its first reader to need no copy."""
        devices = input_devices(self._executor.preparation.plan)
        return [self._memory_info(devices[argument.name]) for argument in self.get_inputs()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return the memory that each output is computed in."""
        return [*map(self._memory_info, output_devices(self._executor.preparation.plan))]

    def _memory_info(self, device: DeviceState | None) -> OrtMemoryInfo:
        return OrtMemoryInfo._of((device or self._registry.host).default)

    def _devices(self) -> list[DeviceState]:
        return [backend.device for backend in self._executor.preparation.backends]

    def _execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Destination],
        run_options: RunOptions | None,
        *,
        may_defer: bool = False,
    ) -> tuple[list[Data], Work]:
        """Run on inputs whose types have been checked."""
        self._signature.check_complete(inputs)
        if run_options is None:
            return self._executor.run(inputs, outputs, _NO_SETTINGS)
        if not isinstance(run_options, RunOptions):
            raise InvalidType(f"run_options is {run_options!r}, but must be a RunOptions or None.")
        config = run_options._config
        to_shrink = self._executor.preparation.arenas_named(config.get(SHRINK, ""))
        defer = may_defer and read_flag(config, NO_WAIT)
        try:
            with logged_run(run_options, self._log, inputs):
                return self._executor.run(inputs, outputs, run_options._settings, defer)
        finally:
            for arena in to_shrink:
                arena.shrink()

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that have no default."""
        inputs, overridable = self._signature.inputs, self._signature.overridable
        return [node_arg(name, inputs[name]) for name in inputs if name not in overridable]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the initializers that a feed may replace for one run."""
        inputs, overridable = self._signature.inputs, self._signature.overridable
        return [node_arg(name, inputs[name]) for name in inputs if name in overridable]

    def get_outputs(self) -> list[NodeArg]:
        signature = self._signature
        return [node_arg(name, signature.outputs[name]) for name in signature.output_names]

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        """Return a copy of the options that the session was created with."""
        return copy.copy(self._recipe.options)

    def get_providers(self) -> list[str]:
        """Return the providers in the order that they were asked to take nodes."""
        return list(self._options_by_provider)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._options_by_provider)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again, on other providers. If that fails, nothing changes."""
        executor, finalizer = self._executor, self._finalizer
        executor.preparation  # noqa: B018 (A closed session raises.)
        requests = read_providers(providers, provider_options)
        recipe = dataclasses.replace(self._recipe, requests=requests)
        self._restart(recipe, functools.partial(check_unchanged, self._files))
        executor.successor = self._executor
        executor.close()
        finalizer.detach()

    def explain(self, input_shapes: Mapping[str, Sequence[int]] | None = None) -> Explanation:
        """Say who took each node and why, where each weight lies, and what a plain `run` copies.

        Print the result, or read its `nodes`, `partitions`, `weights` and `copies`. Where the
        model's shapes are dynamic, `input_shapes` lets it give the bytes of each copy.
        """
        from ortcore._explain.survey import explain

        return explain(self._executor.preparation, self._signature, input_shapes)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """Return each partition's provider and nodes. `explain` also gives the reasons."""
        return assigned_subgraphs(self._executor.preparation.plan)

    def end_profiling(self) -> str:
        """Write the Chrome trace that `enable_profiling` began, and return its path or ""."""
        return self._executor.end_trace()

    def get_profiling_start_time_ns(self) -> int:
        """Return the time that the trace counts from, as `time.time_ns` gave it, or 0."""
        return 0 if self._executor.trace is None else self._executor.trace.started_at_ns

    set_ep_dynamic_options = unsupported_method(
        "set_ep_dynamic_options", "Give the options to set_providers."
    )

    def enable_fallback(self) -> None:
        self._recipe = dataclasses.replace(self._recipe, may_fall_back=True)

    def disable_fallback(self) -> None:
        """Make it an error if none of the providers given to `set_providers` has a device."""
        self._recipe = dataclasses.replace(self._recipe, may_fall_back=False)

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """Return the kernels that providers chose by timing, in a form that JSON can hold."""
        return tuning.export(self._executor.preparation.backends)

    def set_tuning_results(
        self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False
    ) -> None:
        """Use another session's choices. Those that do not fit give a warning, or an error."""
        strict = flag(error_on_invalid, "error_on_invalid")
        tuning.adopt(self._executor.preparation.backends, results, strict)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Free the graphs that were captured under one `gpu_graph_id`."""
        if type(graph_annotation_id) is not int:
            raise InvalidType(f"graph_annotation_id is {graph_annotation_id!r}, not an integer.")
        for each in self._executor.preparation.backends:
            with each.device.calling("releasing a graph"):
                each.backend.release_captured_graph(graph_annotation_id)

    def close(self) -> None:
        """Wait for runs in progress, then free weights and workspace. Results stay valid."""
        self._executor.close()

    def __getstate__(self) -> dict[str, Any]:
        """A model given in memory travels whole. One from a file is a path and its digest."""
        self._executor.preparation  # noqa: B018 (A closed session raises.)
        return {**pickling.to_state(self._recipe, self._files), "attributes": vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._manager = SessionManager.default()
        self._registry = self._manager._registry
        self._restart(pickling.to_recipe(state), functools.partial(pickling.check_digests, state))
        vars(self).update(state["attributes"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
