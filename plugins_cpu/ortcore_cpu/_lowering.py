"""The emitter, through which nodes are lowered to the steps of a native plan."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np

from ortcore_cpu import _native
from ortcore_cpu._numpy_step import NumpyStep
from ortcore_cpu._types import HALVES
from ortcore_providers import (
    Array,
    Buffer,
    CompileContext,
    Constant,
    DerivedConstant,
    ElementType,
    Graph,
    Node,
    Tensor,
    TensorType,
    Value,
    ValueType,
)

if TYPE_CHECKING:
    from ortcore_cpu._native import _Kernel, _Step

Operands: TypeAlias = Sequence[Value | None]
Shapes: TypeAlias = Sequence[Sequence[int] | None]
_Kind: TypeAlias = Literal["kernel", "numpy", "view"]
_Record: TypeAlias = tuple[str, _Kind, Sequence[Node], list[int], list[int], dict[str, int]]

_OMITTED = -1


class Records:
    """What is kept of a plan, to describe it later. It holds no constant that a pass computed."""

    def __init__(self) -> None:
        self.steps: list[_Record] = []
        """Each step's name, kind, nodes, input slots, output slots and bodies."""
        self.lists: list[list[int]] = []
        """The steps of each body, and last of the partition."""
        self.computed: list[tuple[Value, int]] = []
        """Each value that is not a weight, with its slot."""
        self.weights: dict[int, tuple[str, ValueType]] = {}
        """The name and type of each weight that is not packed, by slot."""


@dataclasses.dataclass(eq=False, repr=False)
class Body:
    """A lowered graph, to give to a step as an attribute."""

    number: int
    outputs: tuple[Value, ...]


class Emitter:
    """Collects the steps that lowering functions emit.

    A constant becomes a weight only when a step reads it, so one that is packed is not also kept.
    """

    def __init__(
        self, plan: _native.Plan, context: CompileContext, lower: Callable[[Node, Emitter], None]
    ) -> None:
        self.context = context
        self._plan = plan
        self._lower = lower
        self._slots: dict[Value, int] = {}
        self._sources: dict[int, list[int]] = {}  # The slots whose bytes a slot may share.
        self._updated: dict[int, int] = {}  # The state that a slot may be computed in.
        self._converted: dict[int, int] = {}  # The operand of each Cast.
        self._widened: dict[Value, Value] = {}
        self._steps: list[_Step] = []
        self._packed: set[int] = set()
        self.records = Records()
        self._node = Node("", (), ())

    def step(
        self,
        name: str,
        inputs: Operands,
        outputs: Operands,
        attributes: Mapping[str, Any] | None = None,
        *,
        view: bool = False,
        in_place: Mapping[int, int] | None = None,
    ) -> None:
        """Add the native step registered as `name`.

        An attribute is a number, a string, a sequence of either, a `Body`, or None for none.
        `view` says that the first output is all the bytes of the first input, so that whatever
        writes those can write them straight to where the partition's output goes.
        `in_place` maps the position of each output that the step gets from `output_in_place` to
        that of the input which it updates. Omitted operands are ignored.
        """
        given = attributes or {}
        bodies = {key: value.number for key, value in given.items() if isinstance(value, Body)}
        plain = {
            key: value for key, value in given.items() if value is not None and key not in bodies
        }
        self._add(name, "view" if view else "kernel", name, inputs, outputs, plain, bodies)
        if view and inputs and outputs:
            self.shares(outputs[0], inputs[0])
        sources, results = dict(enumerate(inputs)), dict(enumerate(outputs))
        links = self._converted if name == "Cast" else self._updated
        for output, source in ({0: 0} if name == "Cast" else in_place or {}).items():
            if (result := results.get(output)) and (state := sources.get(source)):
                links[self._slot_of(result)] = self._slot_of(state)

    def announce(self, name: str, weights: Operands) -> None:
        """Append weights to the inputs of the latest step called `name`, for it to prefetch."""
        for _, _, kernel, inputs, *_ in reversed(self._steps):
            if kernel == name:
                inputs.extend(self._slots_of(weights))
                return

    def numpy(self, kernel: Callable[..., Any], inputs: Operands, outputs: Operands) -> None:
        """Add a step that calls `kernel(*inputs)` with the GIL.

        A tensor comes as a read-only array, valid only during the call; a sequence as a list or
        `SequenceVersion` of `Tensor`; an omitted input or empty optional as None. Return a result,
        or a tuple of them. Arrays are converted to the output's type and copied, and a list may mix
        them with tensors.
        """
        types = [None if value is None else value.type for value in outputs]
        step = NumpyStep(kernel, self._label(), types)
        self._add(f"{self._node.op_type} (NumPy)", "numpy", step, inputs, outputs, {}, {})

    def lower(self, node: Node) -> None:
        """Add the steps of another node, as part of the current one."""
        self._lower(node, self)

    def cast(self, value: Value, element_type: ElementType) -> Value:
        """Return a tensor in another element type, converting it if it is not in that one."""
        if value.element_type is element_type:
            return value
        result = Value(value.name, TensorType(element_type, value.shape))
        self.lower(Node("Cast", (value,), (result,), {"to": element_type}))
        return result

    def body(self, graph: Graph) -> Body:
        """Lower a control-flow body."""
        outer = self._steps, self._node
        self._steps = []
        inputs = self._slots_of(graph.inputs)
        for node in graph.nodes:
            self._node = node
            self.lower(node)
        number = self._plan.add_list(self._steps, inputs, self._slots_of(graph.outputs))
        self.records.lists.append([step[0] for step in self._steps])
        self._steps, self._node = outer
        return Body(number, graph.outputs)

    def temporary(self, element_type: ElementType | None) -> Value:
        """Make a value for one step to write and later ones to read."""
        return Value(self._node.name, TensorType(element_type or ElementType.UINT8))

    def constant(self, array: Array | np.generic) -> Value:
        return Value.from_numpy(self._node.name, np.asarray(array))

    def packed(
        self,
        sources: Sequence[Value],
        layout: str,
        nbytes: int,
        pack: Callable[[Sequence[Array], Array], None],
        element_type: ElementType = ElementType.UINT8,
    ) -> Value:
        """As `CompileContext.packed_weight`, but return a flat tensor for steps to read."""
        buffer = self.packed_bytes(sources, layout, nbytes, pack)
        value = self.temporary(element_type)
        tensor = Tensor(buffer, element_type, [nbytes * 8 // element_type.bits])
        self._plan.add_weight(self._slot_of(value), tensor)
        self._packed.add(self._slot_of(value))
        return value

    def packed_bytes(
        self,
        sources: Sequence[Value],
        layout: str,
        nbytes: int,
        pack: Callable[[Sequence[Array], Array], None],
    ) -> Buffer:
        """As `CompileContext.packed_weight`, but key a derived source by its own sources.

        The cache knows the digests of the model's weights, so on a hit nothing is read or computed.
        """
        derived = [_with_recipe(value) for value in sources]
        stored: list[Value] = []
        for index, (value, constant) in enumerate(zip(sources, derived, strict=True)):
            stored += constant.sources if constant else [value]
            layout += f"; source {index}: {constant.recipe}" if constant else ""

        def derive_and_pack(arrays: Sequence[Array], target: Array) -> None:
            rest = iter(arrays)
            pack(
                [c.compute(*islice(rest, len(c.sources))) if c else next(rest) for c in derived],
                target,
            )

        return self.context.packed_weight(stored, layout, nbytes, derive_and_pack)

    def widen(self, value: Value) -> Value:
        """Return a float16 or bfloat16 tensor as float32, and any other as it is."""
        if value.element_type not in HALVES:
            return value
        if value.constant is None:
            return self.cast(value, ElementType.FLOAT)
        if value not in self._widened:
            shape = value.constant.shape
            wide = DerivedConstant(ElementType.FLOAT, shape, np.asarray, [value], "as float32")
            self._widened[value] = wide.named(value.name)
        return self._widened[value]

    def shares(self, result: Value | None, source: Value | None) -> None:
        """Say that `result` may be all the bytes of `source`. This is a hint, to save a copy."""
        if result is not None and source is not None:
            self._sources.setdefault(self._slot_of(result), []).append(self._slot_of(source))

    def _add(
        self,
        name: str,
        kind: _Kind,
        kernel: str | _Kernel,
        inputs: Operands,
        outputs: Operands,
        attributes: dict[str, Any],
        bodies: dict[str, int],
    ) -> None:
        slots = self._slots_of(inputs), self._slots_of(outputs)
        records = self.records.steps
        self._steps.append((len(records), self._label(), kernel, *slots, attributes, bodies))
        records.append((name, kind, self._node.origins or (self._node,), *slots, bodies))

    def _label(self) -> str:
        origins = self._node.origins
        if len(origins) < 2:
            return str(origins[0] if origins else self._node)
        return f"The fused {self._node.op_type} from {origins[0]} to {origins[-1]}"

    def _slots_of(self, values: Operands) -> list[int]:
        return [_OMITTED if value is None else self._slot_of(value) for value in values]

    def _slot_of(self, value: Value) -> int:
        slot = self._slots.get(value)
        if slot is None:
            slot = self._slots[value] = len(self._slots)
            if value.constant is not None:
                self._plan.add_weight(slot, self._weight(value, value.constant))
                self.records.weights[slot] = value.name, value.type
        return slot

    def _weight(self, value: Value, constant: Constant) -> Tensor:
        if constant.element_type is ElementType.STRING:
            return constant.read()
        if _with_recipe(value) is None or not constant.size:
            return self.context.weight(value)

        def copy(sources: Sequence[Array], target: Array) -> None:
            target.view(constant.element_type.dtype)[:] = sources[0].ravel()

        buffer = self.packed_bytes([value], "dense", constant.nbytes, copy)
        return Tensor(buffer, constant.element_type, constant.shape)

    def finish(
        self, inputs: Sequence[Value], outputs: Sequence[Value], report: Callable[..., None]
    ) -> dict[int, int]:
        """Complete the plan, and return its `Program.aliases`.

        The plan is told which slots can be written straight to which output.
        """
        positions = {slot: index for index, slot in enumerate(self._slots_of(inputs))}
        aliases = {
            index: positions[state]
            for index, slot in enumerate(self._slots_of(outputs))
            if (state := self._original_state(slot)) in positions
        }
        pending = list(enumerate(self._slots_of(outputs)))[::-1]
        destinations = [_OMITTED] * len(self._slots)
        while pending:
            index, slot = pending.pop()
            if destinations[slot] == _OMITTED:
                destinations[slot] = index
                pending.extend((index, source) for source in self._sources.get(slot, ()))
        self._plan.finish(destinations, aliases, report)
        self.records.computed = [
            (value, slot)
            for value, slot in self._slots.items()
            if value.constant is None and slot not in self._packed
        ]
        return aliases

    def _original_state(self, slot: int) -> int:
        """Return the slot that `slot` is an update of, through views and casts, or `_OMITTED`.

        This only pairs the two. The engine checks at each run that the old value is not needed.
        """
        is_update = False
        while True:
            if slot in self._updated:
                slot, is_update = self._updated[slot], True
            elif slot in self._converted:
                slot = self._converted[slot]
            elif len(sources := self._sources.get(slot, [])) == 1:
                slot = sources[0]
            else:
                return slot if is_update else _OMITTED


def _with_recipe(value: Value) -> DerivedConstant | None:
    constant = value.constant
    return constant if isinstance(constant, DerivedConstant) and constant.recipe else None
