"""`InferenceSession`: a model, placed on devices and ready to run."""

from __future__ import annotations

import copy
import dataclasses
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from ortcore._api.building import build
from ortcore._api.feeds import read_feed, to_python
from ortcore._api.manager import SessionManager
from ortcore._api.options import RunOptions, SessionOptions, read_flag
from ortcore._api.recipe import Recipe
from ortcore._api.selection import read_providers
from ortcore._api.signature import NodeArg, node_arg
from ortcore._execution.context import Destination, RunSettings
from ortcore._loading import ModelMetadata
from ortcore._memory.work import Work
from ortcore.errors import InvalidType
from ortcore_providers import Data

if TYPE_CHECKING:
    import onnx

NO_WAIT = "disable_synchronize_execution_providers"
SHRINK = "memory.enable_memory_arena_shrinkage"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_NO_SETTINGS = RunSettings()


class InferenceSession:
    """Any number of threads may run one session at once."""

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
        is an error if none of `providers` has a device. Other keywords are accepted and ignored.
        """
        if not isinstance(sess_options, SessionOptions | None):
            raise InvalidType(
                f"sess_options is {sess_options!r}, but must be a SessionOptions or None. "
                "Providers go in providers=[...]."
            )
        self._manager = manager or SessionManager.default()
        self._registry = self._manager._registry
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None  # type: ignore[arg-type]
        self._start(
            Recipe.of(
                path_or_bytes,
                sess_options or SessionOptions(),
                read_providers(providers, provider_options),
                bool(enable_fallback),
                self._registry,
            )
        )

    def _start(self, recipe: Recipe) -> None:
        built = build(recipe, self._registry)
        self._recipe = recipe
        self._executor = built.executor
        self._signature = built.signature
        self._metadata = built.metadata
        self._providers = built.providers
        # A daemon thread may be in a run when the interpreter exits, so this never waits.
        self._finalizer = weakref.finalize(self, built.executor.close, wait=False)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """Return the named outputs, or all of them, as new writable arrays."""
        is_plain = run_options is None and (
            output_names is None
            or (type(output_names) is list and output_names == self._signature.output_names)
        )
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
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._providers)

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again, on other providers. If that fails, nothing changes."""
        executor, finalizer = self._executor, self._finalizer
        requests = read_providers(providers, provider_options)
        self._start(dataclasses.replace(self._recipe, requests=requests))
        executor.close()
        finalizer.detach()

    def enable_fallback(self) -> None:
        self._recipe = dataclasses.replace(self._recipe, may_fall_back=True)

    def disable_fallback(self) -> None:
        """Make it an error if none of the providers given to `set_providers` has a device."""
        self._recipe = dataclasses.replace(self._recipe, may_fall_back=False)

    def close(self) -> None:
        """Wait for runs in progress, then free weights and workspace. Results stay valid."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
