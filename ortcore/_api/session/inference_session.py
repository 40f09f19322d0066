"""`InferenceSession`: a model, placed on devices and ready to run."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from ortcore._api import devices, session, values
from ortcore._api.arguments import flag, instance_of, list_of, optional
from ortcore._api.devices.manager import SessionManager
from ortcore._api.session import pickling, tuning
from ortcore._api.session.building import build
from ortcore._api.session.feeds import read_feed, to_python
from ortcore._api.session.options import RunOptions, SessionOptions
from ortcore._api.session.recipe import Recipe
from ortcore._api.session.selection import read_providers
from ortcore._api.session.signature import NodeArg, node_arg
from ortcore._api.session.state import SessionState
from ortcore._api.unsupported import unsupported_method
from ortcore._api.warning import warn_of_keywords
from ortcore._execution.context import Destination
from ortcore._loading import ModelMetadata
from ortcore._loading.files.fingerprints import Fingerprints, check_unchanged
from ortcore._memory.device import DeviceState
from ortcore._planning.endpoints import input_devices, output_devices
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers import import_atomically

if TYPE_CHECKING:
    import onnx

    from ortcore._api.devices.ep_device import OrtEpDevice
    from ortcore._api.devices.memory_info import OrtMemoryInfo
    from ortcore._api.devices.ort_device import OrtDevice
    from ortcore._api.session.assignment import OrtEpAssignedSubgraph
    from ortcore._api.session.asynchronous import Callback
    from ortcore._api.session.binding import IOBinding
    from ortcore._api.values.value import OrtValue
    from ortcore._explanation.explanation import Explanation

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]


class _Derived:
    """A read-only attribute, except that a subclass may store its own value under the name."""

    def __init__(self, derive: Callable[[Any], object]) -> None:
        self._derive = derive

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else self._derive(instance)


class InferenceSession:
    """A model that has been loaded and compiled for its devices.

    Any number of threads may run one session at once. Use it in a `with` statement, or call
    `close`, to free its memory before it is collected.
    """

    # Attributes that a subclass or a caller adds go in `__dict__`, and are pickled as they are.
    # They may use any private name but `_ortcore`, so our own private methods have mangled names.
    __slots__ = ("__dict__", "__weakref__", "_ortcore")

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
        """Load a model, and give each node to the first of `providers` that takes it.

        The CPU and then the reference provider take what is left.

        Args:
            path_or_bytes: The path of an ONNX file, its content, or an `onnx.ModelProto`.
            sess_options: The session's settings, which are copied.
            providers: Names, or pairs of a name and a dict of options, in order of preference.
            provider_options: A dict for each of `providers`, if those are only names.
            manager: The manager to take providers from, in place of the default one.
            enable_fallback: If false, it is an error if none of `providers` has a device.
        """
        warn_of_keywords(kwargs)
        if not isinstance(sess_options, SessionOptions | None):
            raise InvalidType(
                f"sess_options is {sess_options!r}, but must be a SessionOptions or None. "
                "Providers go in providers=[...]."
            )
        manager = optional(SessionManager, manager, "manager") or SessionManager.default()
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        options = sess_options or SessionOptions()
        requests = read_providers(providers, provider_options)
        may_fall_back = flag(enable_fallback, "enable_fallback")
        recipe = Recipe.of(path_or_bytes, options, requests, may_fall_back, manager._registry)
        export = None
        if any(key.startswith("ep.") for key in options._config):
            import_atomically("ortcore._api.session.exporting")
            from ortcore._api.session.exporting import export_from_config

            export = export_from_config(recipe)
        built = build(recipe, manager._registry, lambda: options._load_cancelled, export=export)
        self._ortcore = SessionState(manager, recipe, built)

    def __restart(
        self, manager: SessionManager, recipe: Recipe, check_files: Callable[[Fingerprints], None]
    ) -> None:
        """Load again what was loaded before, refusing files that now hold something else."""
        built = build(recipe, manager._registry)
        try:
            check_files(built.files)
        except BaseException:
            built.executor.close()
            raise
        self._ortcore = SessionState(manager, recipe, built)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Run the model, and return its outputs as new writable arrays.

        Args:
            output_names: The outputs to return, in order. None returns all of them.
            input_feed: An array, `OrtValue` or DLPack tensor for each input, by name.
            run_options: Settings for this run, which can also stop it.

        Raises:
            InvalidArgument: An input is missing or unknown, or has the wrong type or shape.
        """
        state = self._ortcore
        if run_options is None and (arrays := state.executor.run_plain(input_feed, output_names)):
            return arrays
        names = state.signature.requested(output_names)
        inputs = read_feed(input_feed, state.signature, state.registry)
        outputs = dict.fromkeys(names)
        results, _ = state.execute(inputs, outputs, run_options)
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
        state = self._ortcore
        names = state.signature.requested(output_names)
        state.signature.check_complete(read_feed(input_feed, state.signature, state.registry))
        optional(RunOptions, run_options, "run_options")
        run = functools.partial(InferenceSession.run, self, names, dict(input_feed), run_options)
        session.run_later(run, callback, user_data, state.log)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """Return the named outputs, or all of them, as new values in host memory."""
        names = self._ortcore.signature.requested(output_names)
        return self.__run_values(input_dict_ort_values, names, dict.fromkeys(names), run_options)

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
        state = self._ortcore
        feed_names = list_of(str, feed_names, "feed_names")
        feeds = list_of(values.OrtValue, feeds, "feeds")
        names = state.signature.requested(
            None if fetch_names is None else list_of(str, fetch_names, "fetch_names")
        )
        instance_of(list, fetches, "fetches")
        if fetch_devices is not None:
            fetch_devices = list_of(devices.OrtDevice, fetch_devices, "fetch_devices")
        if len(feed_names) != len(feeds) or (fetch_devices and len(fetch_devices) != len(names)):
            raise InvalidArgument(
                f"There are {len(feed_names)} feed names for {len(feeds)} feeds, and "
                f"{len(fetch_devices or ())} devices for {len(names)} fetches."
            )
        places: dict[str, Destination] = dict.fromkeys(names)
        for name, device in zip(names, fetch_devices or (), strict=False):
            places[name] = devices.described_device(state.registry, device, state.devices()).default
        feed = dict(zip(feed_names, feeds, strict=True))
        fetches[:] = self.__run_values(feed, names, places, run_options)

    def __run_values(
        self,
        feed: Mapping[str, OrtValue],
        names: Sequence[str],
        places: Mapping[str, Destination],
        run_options: RunOptions | None,
    ) -> list[OrtValue]:
        state = self._ortcore
        inputs = read_feed(feed, state.signature, state.registry, "input_dict_ort_values")
        results = dict(zip(places, state.execute(inputs, places, run_options)[0], strict=True))
        host, types = state.registry.host, state.signature.outputs
        return [values.OrtValue._wrap(results[name], host, types[name]) for name in names]

    def io_binding(self) -> IOBinding:
        """Return a new, empty binding for `run_with_iobinding`."""
        return session.IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Run on a binding, and return when its outputs are complete.

        With the run config entry `disable_synchronize_execution_providers` at "1", return once the
        work is queued. `synchronize_outputs` then waits, as does any use of an output's OrtValue.
        """
        if instance_of(session.IOBinding, iobinding, "iobinding")._session is not self:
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
        arenas = {each.device: each.arena for each in self._ortcore.executor.compiled.backends}
        device = devices.named_device(
            self._ortcore.registry, device_type, device_id, vendor_id, arenas
        )
        return values.OrtValue._empty(shape, element_type, device.default, arenas.get(device))

    def get_input_epdevices(self) -> list[OrtEpDevice | None]:
        """Return the device that first reads each of `get_inputs()`, or None if none does."""
        state = self._ortcore
        readers = input_devices(state.executor.compiled.plan)
        found = [readers[name] for name in state.signature.without_default]
        return [None if device is None else devices.OrtEpDevice(device) for device in found]

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return where each of `get_inputs()` should be for its first reader to need no copy."""
        state = self._ortcore
        readers = input_devices(state.executor.compiled.plan)
        return [self.__memory_info(readers[name]) for name in state.signature.without_default]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        """Return the memory that each output is computed in."""
        return [*map(self.__memory_info, output_devices(self._ortcore.executor.compiled.plan))]

    def __memory_info(self, device: DeviceState | None) -> OrtMemoryInfo:
        return devices.OrtMemoryInfo._of((device or self._ortcore.registry.host).default)

    def get_inputs(self) -> list[NodeArg]:
        """Return the inputs that have no default."""
        signature = self._ortcore.signature
        return [node_arg(name, signature.inputs[name]) for name in signature.without_default]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Return the initializers that a feed may replace for one run."""
        inputs, overridable = self._ortcore.signature.inputs, self._ortcore.signature.overridable
        return [node_arg(name, inputs[name]) for name in inputs if name in overridable]

    def get_outputs(self) -> list[NodeArg]:
        """Return the outputs as the model declares them."""
        signature = self._ortcore.signature
        return [node_arg(name, signature.outputs[name]) for name in signature.output_names]

    def get_modelmeta(self) -> ModelMetadata:
        """Return the model's metadata, such as its producer and its custom entries."""
        return self._ortcore.metadata

    def get_session_options(self) -> SessionOptions:
        """Return a copy of the options that the session was created with."""
        return copy.copy(self._ortcore.recipe.options)

    def get_providers(self) -> list[str]:
        """Return the providers in the order that they were asked to take nodes."""
        return list(self._ortcore.options_by_provider)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """Return each provider's options, with defaults filled in, as strings."""
        return copy.deepcopy(self._ortcore.options_by_provider)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again, on other providers. If that fails, nothing changes."""
        state = self._ortcore
        state.executor.check_open()
        requests = read_providers(providers, provider_options)
        recipe = dataclasses.replace(state.recipe, requests=requests)
        self.__restart(state.manager, recipe, functools.partial(check_unchanged, state.files))
        state.executor.successor = self._ortcore.executor
        state.executor.close()

    def explain(self, input_shapes: Mapping[str, Sequence[int]] | None = None) -> Explanation:
        """Say which provider runs each node and why, where each weight is, and what `run` copies.

        Print the result, or read its `nodes`, `partitions`, `weights`, `copies` and `steps`. If the
        model's shapes are dynamic, `input_shapes` lets it give the size of each copy and value.
        After runs with `enable_profiling`, each step has its time.
        """
        import_atomically("ortcore._explanation.survey")
        from ortcore._explanation.survey import explain

        state = self._ortcore
        shapes = state.signature.checked_shapes(input_shapes)
        return explain(state.executor.compiled, shapes, state.executor.trace)

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """Return each partition's provider and nodes. `explain` also gives the reasons."""
        return session.assigned_subgraphs(self._ortcore.executor.compiled.plan)

    def end_profiling(self) -> str:
        """Write the Chrome trace that `enable_profiling` began, and return its path or ""."""
        return self._ortcore.executor.end_trace()

    def get_profiling_start_time_ns(self) -> int:
        """Return the time that the trace counts from, as `time.time_ns` gave it, or 0."""
        state = self._ortcore
        return 0 if state.executor.trace is None else state.executor.trace.started_at_ns

    set_ep_dynamic_options = unsupported_method(
        "set_ep_dynamic_options", "Give the options to set_providers."
    )
    """Not supported. It raises `NotImplemented`; give the options to `set_providers`."""

    def enable_fallback(self) -> None:
        """Let `set_providers` fall back on the CPU if none of its providers has a device."""
        self._ortcore.recipe = dataclasses.replace(self._ortcore.recipe, may_fall_back=True)

    def disable_fallback(self) -> None:
        """Make it an error if none of the providers given to `set_providers` has a device."""
        self._ortcore.recipe = dataclasses.replace(self._ortcore.recipe, may_fall_back=False)

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """Return the kernels that providers chose by timing, in a form that JSON can hold."""
        return tuning.export(self._ortcore.executor.compiled.backends)

    def set_tuning_results(
        self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False
    ) -> None:
        """Use another session's tuning results.

        Results that do not fit give a warning, or with `error_on_invalid` raise `InvalidArgument`.
        """
        strict = flag(error_on_invalid, "error_on_invalid")
        tuning.adopt(self._ortcore.executor.compiled.backends, results, strict)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Free the graphs that were captured under one `gpu_graph_id`."""
        if type(graph_annotation_id) is not int:
            raise InvalidType(f"graph_annotation_id is {graph_annotation_id!r}, not an integer.")
        for each in self._ortcore.executor.compiled.backends:
            with each.device.calling("releasing a graph"):
                each.backend.release_captured_graph(graph_annotation_id)

    def close(self) -> None:
        """Wait for runs in progress, then free weights and workspace. Results stay valid."""
        self._ortcore.close()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle a model from memory whole, and one from a file as its path and digest."""
        state = self._ortcore
        state.executor.check_open()
        return {
            **pickling.to_state(state.recipe, state.files),
            "attributes": vars(self),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__restart(
            SessionManager.default(),
            pickling.to_recipe(state),
            functools.partial(pickling.check_digests, state),
        )
        vars(self).update(state["attributes"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __model_bytes(self) -> bytes | None:
        source = self._ortcore.recipe.source
        return source if isinstance(source, bytes) else None

    # Clients read these private attributes of onnxruntime's session. They bypass a subclass's
    # override of the method, which may itself read the attribute.
    _inputs_meta = _Derived(get_inputs)
    _model_bytes = _Derived(__model_bytes)
    _model_meta = _Derived(get_modelmeta)
    _outputs_meta = _Derived(get_outputs)
    _overridable_initializers = _Derived(get_overridable_initializers)
    _provider_options = _Derived(get_provider_options)
    _providers = _Derived(get_providers)
    _sess_options = _Derived(get_session_options)
