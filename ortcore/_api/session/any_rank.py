"""A session's second plan, for runs that feed a tensor to an input declared with no dimensions.

Such an input is nearly always a scalar, so the first plan folds and fuses on that basis. But some
files mean "any rank" by it, and some callers feed a vector of one, and onnxruntime takes both.
"""

from __future__ import annotations

import dataclasses

from ortcore._api.session.building import BuiltSession, build
from ortcore._api.session.recipe import Recipe
from ortcore._discovery.registry import Registry
from ortcore._execution.executor import Executor
from ortcore._lifetimes import on_collection
from ortcore.errors import Fail, NoSuchFile
from ortcore_providers._for_core import Lock


class AnyRankPlan:
    """Loads the model again when it is first needed. The two plans share their weights."""

    def __init__(self, recipe: Recipe, registry: Registry, first: BuiltSession) -> None:
        self._recipe = recipe
        self._registry = registry
        self._first = first
        self._executor: Executor | None = None
        self._lock = Lock()

    def executor(self, reason: str) -> Executor:
        """Return the plan's executor. `reason` names the input that needs it, for errors."""
        with self._lock:
            self._first.executor.check_open()
            if self._executor is None:
                try:
                    self._executor = self._load()
                except (Fail, NoSuchFile) as error:
                    raise type(error)(
                        f"Input {reason!r} is declared with no dimensions but is not fed a "
                        f"scalar, so the model must be loaded again. {error}"
                    ) from error
            return self._executor

    def close(self) -> None:
        with self._lock:
            executor = self._executor
            if self._first.kept_files is not None:
                self._first.kept_files.close()
        if executor is not None:
            executor.close()

    def _load(self) -> Executor:
        options = self._recipe.options._with(enable_profiling=False, optimized_model_filepath="")
        recipe = dataclasses.replace(self._recipe, options=options, any_rank=True)
        built = build(recipe, self._registry, kept_files=self._first.kept_files)
        on_collection(self, built.executor.close)
        if (trace := self._first.executor.trace) is not None:
            trace.learn_providers(built.executor.compiled.plan)
            built.executor.trace = trace
        return built.executor
