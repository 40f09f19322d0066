"""Sessions, their options and their bindings.

A session that is only fed arrays needs none of these names, so they are imported on first use.
"""

from typing import TYPE_CHECKING

from ortcore_providers._for_core import import_on_use

__all__ = ["IOBinding", "assigned_subgraphs", "log_assignment", "run_later"]

if TYPE_CHECKING:
    from ortcore._api.session.assignment import assigned_subgraphs, log_assignment
    from ortcore._api.session.asynchronous import run_later
    from ortcore._api.session.binding import IOBinding
else:
    __getattr__ = import_on_use(__name__, "assignment", "asynchronous", "binding")
