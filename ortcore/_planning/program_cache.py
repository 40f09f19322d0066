"""Keeps compiled programs in the disk cache, under a key that names all that they depend on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ortcore._discovery.distributions import OURS, version
from ortcore._memory.weights import WeightSharing, digest_of
from ortcore._planning.backends import OpenBackend
from ortcore_providers import CompileContext, Constant, DerivedConstant, Graph, Value

_REVISION = 1

# A provider may read any config entry. These say only where programs come from and go.
_NOT_IN_KEY = (
    "ep.context_",
    "session.cache_",
    "session.disable_model_compile",
    "session.max_compiled_shapes",
)


def program_key(
    backend: OpenBackend, partition: Graph, context: CompileContext, sharing: WeightSharing
) -> object:
    """Return a partition's key. A weight whose digest the cached graph holds is not read."""
    writes = [value for node in partition.walk() for value in node.writes]
    return [
        "program",
        _REVISION,
        version(OURS),
        backend.name,
        sharing.release(backend.name),
        backend.backend.compiler_version,
        backend.architecture,
        sorted(backend.options.items()),
        context.threads,
        context.optimize,
        sorted(entry for entry in context.config.items() if not entry[0].startswith(_NOT_IN_KEY)),
        [context.on_host.get(value.name) for value in (*partition.inputs, *writes)],
        _Describer(sharing).describe(partition),
    ]


class _Describer:
    """Turns a graph into nested lists, with a digest in place of each constant."""

    def __init__(self, sharing: WeightSharing) -> None:
        self._sharing = sharing
        self._numbers: dict[Value, int] = {}

    def describe(self, item: Any) -> Any:
        match item:
            case None | int() | float() | str():
                return item
            case Value() if item in self._numbers:
                return self._numbers[item]
            case Value():
                self._numbers[item] = len(self._numbers)
                return [item.name, repr(item.type), self.describe(item.constant)]
            case DerivedConstant() if item.recipe:  # Hashing it would read and compute a weight.
                sources = [value.constant for value in item.sources]
                return self.describe([item.recipe, str(item.element_type), item.shape, sources])
            case Constant():
                digests = self._sharing.digests
                if item not in digests:
                    digests[item] = digest_of(self._sharing.read(item))
                return digests[item]
            case Graph():
                nodes = [
                    (n.operator, n.name, n.inputs, n.outputs, sorted(n.attributes.items()))
                    for n in item.nodes
                ]
                return self.describe(
                    [item.name, sorted(item.opsets.items()), item.inputs, nodes, item.outputs]
                )
            case Sequence():
                return [self.describe(each) for each in item]
        return repr(item)  # A type.
