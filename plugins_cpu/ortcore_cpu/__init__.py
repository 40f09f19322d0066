"""The CPU provider. It is reached through the `ortcore` entry point, like any other."""

from ortcore_cpu._provider import CpuProvider
from ortcore_providers import Provider, hookimpl

__all__ = ["CpuProvider"]


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [CpuProvider()]
