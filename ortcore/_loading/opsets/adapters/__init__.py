"""Rewrites nodes of any opset as nodes of the canonical one, so that a kernel is written once.

A version that only adds types, or attributes whose defaults keep the old meaning, needs no adapter.
"""

from ortcore._loading.opsets.adapters import (
    control,
    images,
    legacy,
    ml,
    numeric,
    operands,
    withdrawn,
)
from ortcore._loading.opsets.adapters.draft import ADAPTERS, Draft, Outputs

__all__ = [
    "Draft",
    "control",
    "images",
    "legacy",
    "ml",
    "normalise",
    "numeric",
    "operands",
    "withdrawn",
]


def normalise(draft: Draft, version: int) -> Outputs:
    """Add the nodes that do what `draft` does at its operator's `version`; return the outputs."""
    if version < 6:
        draft.attributes.pop("consumed_inputs", None)  # A hint about memory, on dozens of them.
    for before, adapt in ADAPTERS.get(draft.operator, ()):
        if (before is None or version < before) and (outputs := adapt(draft)) is not None:
            return outputs
    return draft.finish()
