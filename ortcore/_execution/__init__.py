"""Runs a plan."""

from typing import TYPE_CHECKING

from ortcore_providers._for_core import import_on_use

__all__ = ["Run"]

if TYPE_CHECKING:
    from ortcore._execution.steps import Run
else:
    # A session that stays on the fast path never interprets its plan.
    __getattr__ = import_on_use(__name__, "steps")
