"""The provider of last resort: slow, in NumPy, and able to run nearly every operator."""

from ortcore_providers._contract.roles import Provider, hookimpl
from ortcore_providers._reference.provider import ReferenceProvider


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [ReferenceProvider()]
