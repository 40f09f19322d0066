"""A session's internal state. It is one object, so that a subclass may use other private names."""

from __future__ import annotations

from collections.abc import Mapping

from ortcore._api.devices.manager import SessionManager
from ortcore._api.session.any_rank import AnyRankPlan
from ortcore._api.session.building import BuiltSession
from ortcore._api.session.logs import logged_run
from ortcore._api.session.options import RunOptions, read_flag
from ortcore._api.session.recipe import Recipe
from ortcore._execution.context import Destination, RunSettings
from ortcore._execution.executor import Executor
from ortcore._lifetimes import on_collection
from ortcore._memory.device import DeviceState
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidType
from ortcore_providers import Data

NO_WAIT = "disable_synchronize_execution_providers"
SHRINK = "memory.enable_memory_arena_shrinkage"

_NO_SETTINGS = RunSettings()


class SessionState:
    """One load of a model. It is closed when it is dropped."""

    def __init__(self, manager: SessionManager, recipe: Recipe, built: BuiltSession) -> None:
        self.manager = manager
        self.registry = manager._registry
        self.recipe = recipe
        self.executor = built.executor
        self.signature = built.signature
        self.metadata = built.metadata
        self.options_by_provider = built.providers
        self.files = built.files
        self.log = built.log
        self._any_rank = AnyRankPlan(recipe, self.registry, built)
        on_collection(self, built.executor.close)

    def devices(self) -> list[DeviceState]:
        return [backend.device for backend in self.executor.compiled.backends]

    def executor_for(self, inputs: Mapping[str, Data]) -> Executor:
        name = self.signature.first_non_scalar(inputs)
        return self.executor if name is None else self._any_rank.executor(name)

    def close(self) -> None:
        self.executor.close()
        self._any_rank.close()

    def execute(
        self,
        inputs: Mapping[str, Data],
        outputs: Mapping[str, Destination],
        run_options: RunOptions | None,
        *,
        may_defer: bool = False,
        owners: object = None,
    ) -> tuple[list[Data], PendingWork]:
        """Run on inputs whose types have been checked."""
        self.signature.check_complete(inputs)
        executor = self.executor_for(inputs)
        if run_options is None:
            return executor.run(inputs, outputs, _NO_SETTINGS)
        if not isinstance(run_options, RunOptions):
            raise InvalidType(f"run_options is {run_options!r}, but must be a RunOptions or None.")
        config = run_options._config
        to_shrink = executor.compiled.arenas_named(config[SHRINK]) if SHRINK in config else ()
        defer = may_defer and read_flag(config, NO_WAIT)
        try:
            with logged_run(run_options, self.log, inputs):
                return executor.run(inputs, outputs, run_options._settings, defer, owners)
        finally:
            for arena in to_shrink:
                arena.shrink()
