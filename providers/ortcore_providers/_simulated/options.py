"""The simulated provider's options."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ortcore_providers import PRIMITIVES, import_atomically


@dataclass(frozen=True)
class SimulatedOptions:
    device_id: int = 0
    memory_limit: int | None = None
    """The most bytes of default memory that the session may hold."""
    latency_ms: float = 0.0
    """How long the stream stalls before each run of a partition."""
    operators: str | None = None
    """The only operators to run kernels for, separated by commas. `primitives` names those."""

    def __post_init__(self) -> None:
        if self.memory_limit is not None and self.memory_limit <= 0:
            raise ValueError(f"memory_limit must be a positive size, not {self.memory_limit}")
        if not 0 <= self.latency_ms < math.inf:
            raise ValueError(f"latency_ms must be finite and not negative, not {self.latency_ms}")
        if self.operator_names:
            import_atomically("ortcore_providers._simulated.kernels")
            from ortcore_providers._simulated.kernels import known_operators

            if unknown := sorted(self.operator_names.difference(known_operators())):
                raise ValueError(
                    f"operators names {', '.join(unknown)}, which the simulated device lacks. "
                    f"It has {', '.join(known_operators())}"
                )

    @property
    def operator_names(self) -> frozenset[str] | None:
        if self.operators is None:
            return None
        names = frozenset(name.strip() for name in self.operators.split(",")) - {""}
        return names - {"primitives"} | PRIMITIVES if "primitives" in names else names
