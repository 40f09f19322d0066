"""The operators and fusions of the CPU provider. Each module of `_operators` adds its own."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from ortcore_cpu._types import HALVES, Types
from ortcore_providers import ElementType, Node, Rewrite, TypeRule, import_atomically

if TYPE_CHECKING:
    from ortcore_cpu._lowering import Emitter

Guard: TypeAlias = Callable[[Node], str | None]
"""Says why a node cannot run, as a phrase that can follow "declined: ", or returns None."""
Lowering: TypeAlias = Callable[[Node, "Emitter"], None]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_USUAL_DOMAINS = frozenset({"", "ortcore", "ortcore_cpu"})
_FOR_OTHER_DOMAINS = ("block_", "contrib_", "ml_")  # How the names of such modules start.


class Entry(NamedTuple):
    """One way to run an operator. See `operator` for the fields."""

    lower: Lowering
    types: Types | None
    guard: Guard | None
    widen: bool
    typed_input: int
    numpy: bool

    @property
    def accepted_types(self) -> Types | None:
        if self.types is not None and self.widen and ElementType.FLOAT in self.types:
            return self.types | HALVES
        return self.types

    def decline(self, node: Node) -> str | None:
        types, value = self.types, node.input(self.typed_input)
        if types is not None and value is not None and value.element_type not in types:
            accepted = self.accepted_types or types
            if value.element_type not in accepted:
                names = ", ".join(map(str, sorted(accepted)))
                given = value.element_type or value.type
                return f"input {value.name!r} is {given}, and the CPU kernel takes {names}"
        return self.guard(node) if self.guard else None


@dataclass(eq=False, repr=False, slots=True)
class Table:
    entries: dict[str, list[Entry]] = field(default_factory=dict)
    """By `Node.operator`, native ones first. The first that accepts a node runs it."""
    type_rules: dict[str, TypeRule] = field(default_factory=dict)
    fusions: dict[int, list[Rewrite]] = field(default_factory=dict)
    """By stage."""

    def fusion_passes(self) -> list[list[Rewrite]]:
        return [self.fusions[stage] for stage in sorted(self.fusions)]

    def find(self, node: Node) -> Entry | str:
        """Return the entry that runs `node`, or why none does."""
        if node.domain not in _USUAL_DOMAINS or node.operator not in self.entries:
            load_table()
        reasons = []
        for entry in self.entries.get(node.operator, ()):
            reason = entry.decline(node)
            if reason is None:
                return entry
            reasons.append(reason)
        return "; ".join(dict.fromkeys(reasons)) or f"there is no CPU kernel for {node.operator}"

    def decline(self, node: Node) -> str | None:
        """Say why `node`, or any node of its bodies, cannot run."""
        found = self.find(node)
        if isinstance(found, str):
            return found
        for body in node.subgraphs:
            for inner in body.nodes:
                if (reason := self.decline(inner)) is not None:
                    return f"its body holds {inner}, and {reason}"
        return None


_TABLE = Table()


@functools.cache
def load_table(*, whole: bool = True) -> Table:
    """Unless `whole`, the modules for other domains wait until the table is asked about one."""
    package = import_atomically("ortcore_cpu._operators")
    names = sorted({module.name for module in pkgutil.iter_modules(package.__path__)})
    later = [name for name in names if name.startswith(_FOR_OTHER_DOMAINS)]
    for name in [name for name in names if name not in later] + later * whole:
        import_atomically(f"{package.__name__}.{name}")
    return _TABLE


def operator(
    *names: str,
    types: Types | None = None,
    guard: Guard | None = None,
    widen: bool = False,
    typed_input: int = 0,
    type_rule: TypeRule | None = None,
    numpy: bool = False,
) -> Callable[[Lowering], Lowering]:
    """Register `lower(node, emit)`, which emits the steps for operators with these full names.

    Input number `typed_input` must be a dense tensor of one of `types`, if those are given, and
    `guard` must agree. With `widen`, float16 and bfloat16 are computed in float32, which is all
    that `lower` sees. An operator that ONNX does not define needs a `type_rule`, unless only
    fusions make it. `numpy` says that it lowers to a NumPy kernel, and so comes last.
    """

    def register(lower: Lowering) -> Lowering:
        for name in names:
            entries = _TABLE.entries.setdefault(name, [])
            entries.append(Entry(lower, types, guard, widen, typed_input, numpy))
            entries.sort(key=lambda entry: entry.numpy)
            if type_rule is not None:
                _TABLE.type_rules[name] = type_rule
        return lower

    return register


def native(*names: str, view: bool = False, **acceptance: Any) -> None:
    """Register operators that are each one step, with the node's `op_type` and attributes.

    `view` is as for `Emitter.step`, and the other arguments are as for `operator`.
    """

    @operator(*names, **acceptance)
    def lower(node: Node, emit: Emitter) -> None:
        emit.step(node.op_type, node.inputs, node.outputs, node.attributes, view=view)


def numpy_kernel(*names: str, **acceptance: Any) -> Callable[[_Function], _Function]:
    """Register `kernel(*inputs, **attributes)`. See `Emitter.numpy`, and `operator`."""

    def register(kernel: _Function) -> _Function:
        @operator(*names, numpy=True, **acceptance)
        def lower(node: Node, emit: Emitter) -> None:
            emit.numpy(functools.partial(kernel, **node.attributes), node.inputs, node.outputs)

        return kernel

    return register


def fuse(*rules: Rewrite, stage: int = 0) -> None:
    """Add rewrites, to be applied when the session optimises.

    Each stage is one pass over the graph, lowest first. Within one, a node is offered to the rules
    in the order in which they were added. A replacement that the table declines is not used.
    """
    _TABLE.fusions.setdefault(stage, []).extend(rules)
