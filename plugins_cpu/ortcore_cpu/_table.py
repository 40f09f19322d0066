"""The table that says which nodes the CPU runs, and how. The modules of `_operators` fill it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from ortcore_cpu._lowering import Emitter
from ortcore_cpu._types import HALVES, Types
from ortcore_providers import ElementType, Fail, Node, Value, import_atomically

Guard: TypeAlias = Callable[[Node], str | None]
"""Says why a node cannot run, as a phrase that can follow "declined: ", or returns None."""
Lowering: TypeAlias = Callable[[Node, Emitter], None]
Stored: TypeAlias = Callable[[Node], Collection[Value]]
_Function = TypeVar("_Function", bound=Callable[..., Any])

FAMILIES = {
    "common": (
        *("attention", "block_linear", "block_weights", "casts", "channel_normalization"),
        *("control_flow", "convolution", "elementwise", "integer_convolution", "integer_matmul"),
        *("linear_attention", "lookup_tables", "matmul", "movement", "ngrams", "normalization"),
        *("pooling", "qdq", "quantization", "recurrent", "reductions", "resizing", "views"),
    ),
    "less common": (
        *("algebra", "bit_packing", "randomness", "regions", "sampling", "selection"),
        *("sequences", "signal", "strings"),
    ),
    "com.microsoft": (
        *("block_gather", "bnb_weights", "contrib_attention"),
        *("contrib_layers", "contrib_quantized"),
        *("contrib_rare", "contrib_windows", "experts"),
    ),
    "ai.onnx.ml": ("ml_features", "ml_linear", "ml_trees"),
}
"""The modules of `_operators`, in groups. A group is imported when a model has an operator that
the groups before it lack, so all of an operator's entries must be in one group."""


class Entry(NamedTuple):
    """One way to run an operator. See `operator` for the fields."""

    lower: Lowering
    types: Types | None
    guard: Guard | None
    widen: bool
    stored: Stored | None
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


_ENTRIES: dict[str, list[Entry]] = {}  # By `Node.operator`, with the native ones first.
# The operators that were registered once each group had been imported. Lookups go by these, since
# another thread may be halfway through registering an operator of the next group.
_REGISTERED: dict[str, frozenset[str]] = {}


def _import_group(group: str) -> frozenset[str]:
    if group not in _REGISTERED:
        for family in FAMILIES[group]:
            import_atomically(f"ortcore_cpu._operators.{family}")
        _REGISTERED.setdefault(group, frozenset(_ENTRIES))
    return _REGISTERED[group]


def all_entries() -> Mapping[str, Sequence[Entry]]:
    """Import every family, and return the entries of each operator."""
    for group in FAMILIES:
        _import_group(group)
    return _ENTRIES


def find(node: Node) -> Entry | str:
    """Return the first entry that accepts `node`, or the reason why none does."""
    for group in FAMILIES:
        if node.operator in _import_group(group):
            break
    reasons = []
    for entry in _ENTRIES.get(node.operator, ()):
        if (reason := entry.decline(node)) is None:
            return entry
        reasons.append(reason)
    return "; ".join(dict.fromkeys(reasons)) or f"there is no CPU kernel for {node.operator}"


def decline(node: Node) -> str | None:
    """Say why `node`, or any node of its bodies, cannot run."""
    if isinstance(found := find(node), str):
        return found
    for body in node.subgraphs:
        for inner in body.nodes:
            if (reason := decline(inner)) is not None:
                return f"its body holds {inner}, and {reason}"
    return None


def widens(node: Node) -> bool:
    """Whether `node` computes float16 and bfloat16 in float32."""
    return not isinstance(entry := find(node), str) and entry.widen


def stored_values(node: Node) -> Collection[Value]:
    """Return the inputs and outputs that `node` takes as they are, although it widens."""
    return entry.stored(node) if not isinstance(entry := find(node), str) and entry.stored else ()


def lower_node(node: Node, emit: Emitter) -> None:
    """Emit the steps of `node`."""
    if isinstance(entry := find(node), str):
        raise Fail(f"The CPU provider cannot lower {node}: {entry}.")
    if not entry.widen or not any(v.element_type in HALVES for v in node.reads + node.writes):
        entry.lower(node, emit)
        return
    # `widen_halves` has done this for the graph's own nodes, but not for those a lowering makes.
    stored = stored_values(node)
    inputs = tuple(
        value if value is None or value in stored else emit.widen(value) for value in node.inputs
    )
    outputs = tuple(
        emit.temporary(ElementType.FLOAT)
        if value and value.element_type in HALVES and value not in stored
        else value
        for value in node.outputs
    )
    entry.lower(dataclasses.replace(node, inputs=inputs, outputs=outputs), emit)
    for wide, narrow in zip(outputs, node.outputs, strict=True):
        if narrow is not None and wide is not narrow:
            emit.step("Cast", [wide], [narrow], {"to": narrow.element_type})


def operator(
    *names: str,
    types: Types | None = None,
    guard: Guard | None = None,
    widen: bool = False,
    stored: Stored | None = None,
    typed_input: int = 0,
    numpy: bool = False,
) -> Callable[[Lowering], Lowering]:
    """Register `lower(node, emit)`, which emits the steps for operators with these full names.

    Input number `typed_input` must be a dense tensor of one of `types`, if those are given, and
    `guard` must agree. With `widen`, float16 and bfloat16 are computed in float32, which is all
    that `lower` sees, except for the values that `stored(node)` returns. `numpy` says that it
    lowers to a NumPy kernel, and so comes last.
    """

    def register(lower: Lowering) -> Lowering:
        for name in names:
            entries = _ENTRIES.setdefault(name, [])
            entries.append(Entry(lower, types, guard, widen, stored, typed_input, numpy))
            entries.sort(key=lambda entry: entry.numpy)
        return lower

    return register


def native(
    *names: str, view: bool = False, in_place: Mapping[int, int] | None = None, **acceptance: Any
) -> None:
    """Register operators that are each one step, with the node's `op_type` and attributes.

    `view` and `in_place` are as for `Emitter.step`, and the other arguments are as for `operator`.
    """

    @operator(*names, **acceptance)
    def lower(node: Node, emit: Emitter) -> None:
        emit.step(
            node.op_type, node.inputs, node.outputs, node.attributes, view=view, in_place=in_place
        )


def numpy_kernel(*names: str, **acceptance: Any) -> Callable[[_Function], _Function]:
    """Register `kernel(*inputs, **attributes)`. See `Emitter.numpy`, and `operator`."""

    def register(kernel: _Function) -> _Function:
        @operator(*names, numpy=True, **acceptance)
        def lower(node: Node, emit: Emitter) -> None:
            emit.numpy(functools.partial(kernel, **node.attributes), node.inputs, node.outputs)

        return kernel

    return register
