"""The simulated device's kernel table, with every kernel registered."""

from ortcore_providers._simulated import elementwise, movement, networks  # noqa: F401
from ortcore_providers._simulated.launch import KERNELS

__all__ = ["KERNELS", "known_operators"]

_WITHOUT_KERNELS = ("Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze")


def known_operators() -> list[str]:
    return sorted({*KERNELS.operators, *_WITHOUT_KERNELS})
