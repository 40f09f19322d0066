"""The reference provider, which is the last fallback. It runs nearly every operator in NumPy."""

from ortcore_providers._contract.roles import Provider, hookimpl
from ortcore_providers._reference.provider import ReferenceProvider


@hookimpl
def ortcore_providers() -> list[Provider]:
    return [ReferenceProvider()]
