"""Upgrades nodes of any opset to the canonical one, so that each kernel is written once.

A version that only adds types, or attributes whose defaults keep the old meaning, needs no adapter.
"""

from ortcore._loading.adapters import control, images, legacy, ml, numeric, operands, withdrawn  # noqa: F401 (Importing registers the adapters.)
from ortcore._loading.adapters.upgrader import ADAPTERS, Outputs, Upgrader

__all__ = ["Upgrader", "normalise"]


def normalise(upgrader: Upgrader, version: int) -> Outputs:
    """Add the canonical form of a node of its operator's `version`, and return the outputs."""
    if version < 6:
        upgrader.attributes.pop("consumed_inputs", None)  # A memory hint that many operators had.
    for before, adapt in ADAPTERS.get(upgrader.operator, ()):
        if (before is None or version < before) and (outputs := adapt(upgrader)) is not None:
            return outputs
    return upgrader.finish()
