"""The table that a provider fills: a function for each operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ortcore_providers._contract.contexts import CompileContext
from ortcore_providers._contract.roles import Declined
from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, cached_property
from ortcore_providers._kernels.standard_forms import nonstandard_form
from ortcore_providers._operators.index import for_kernel
from ortcore_providers._operators.rule import Operator, Rule

_Function = TypeVar("_Function", bound=Callable[..., None])


@dataclass(frozen=True)
class Kernel:
    """One entry of a table. `KernelTable.kernel` describes the fields."""

    function: Callable[..., None]
    operator: Operator
    dtypes: frozenset[ElementType]
    decline: Callable[[Node], str | None] | None
    rule: Rule | None
    host: frozenset[int]
    optional_outputs: bool
    prepare: Callable[[Any, Node, CompileContext], Any] | None
    packs: frozenset[int]
    in_place: Mapping[int, int]

    def arguments(self, node: Node) -> list[int]:
        """Return the positions of the inputs that the function is called with."""
        resolved = set(self.operator.resolved) - self.host
        positions = [index for index in range(len(node.inputs)) if index not in resolved]
        while positions and node.inputs[positions[-1]] is None:
            positions.pop()
        return positions

    def refusal(self, node: Node) -> str | None:
        """Say why this kernel cannot run `node`, or return None if it can."""
        fixed = {*self.operator.fixed_inputs, *self.operator.resolved, *self.host}
        typed = [v for i, v in enumerate(node.inputs) if i not in fixed]
        typed += [v for i, v in enumerate(node.outputs) if i not in self.operator.fixed_outputs]
        for value in (*node.reads, *node.writes):
            if value.element_type in (None, ElementType.STRING):
                return f"{value.name!r} is a {value.type}, and kernels take numeric tensors"
            if value in typed and value.element_type not in self.dtypes:
                taken = ", ".join(map(str, sorted(self.dtypes)))
                return f"the {node.operator} kernel takes {taken}, not {value.element_type}"
        required = self.operator.required_outputs
        if required and not self.optional_outputs and node.writes != node.outputs[:required]:
            return f"the {node.operator} kernel does not compute the optional outputs"
        count = len(self.arguments(node))
        try:
            self._signature.bind(None, *range(count))
        except TypeError:
            return f"the {node.operator} kernel does not take {count} inputs"
        if reason := nonstandard_form(node, has_own_rule=self.rule is not None):
            return reason
        return self.decline(node) if self.decline else None

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


class KernelTable:
    """A provider's kernels, by operator. `KernelBackend` makes a backend of them.

        KERNELS = KernelTable()

        @KERNELS.kernel("Relu")
        def relu(call: Call, x: Tensor) -> None:
            np.maximum(x.numpy(), 0, out=call.output.numpy())

    Reshape, Flatten, Squeeze, Unsqueeze, Identity and shape arithmetic need no kernels.
    """

    def __init__(self, dtypes: Iterable[Any] = (ElementType.FLOAT,)) -> None:
        """`dtypes` is the default for kernels that do not list their own types."""
        self._dtypes = tuple(dtypes)
        self._kernels: dict[str, list[Kernel]] = {}

    def kernel(
        self,
        *operators: str,
        dtypes: Iterable[Any] | None = None,
        decline: Callable[[Node], str | None] | None = None,
        rule: Rule | None = None,
        host: Collection[int] = (),
        optional_outputs: bool = False,
        prepare: Callable[[Any, Node, CompileContext], Any] | None = None,
        packs: Collection[int] = (),
        in_place: Mapping[int, int] | None = None,
    ) -> Callable[[_Function], _Function]:
        """Register `function(call, *inputs)`, which writes every element of `call.outputs`.

        Inputs are tensors on the device, with shapes already checked. An omitted one is None, or
        left off if it comes last. Those that only describe shapes, such as Slice's `starts`, are
        not passed: see `Call.geometry`. The function is not called if all outputs are empty.
        Of several kernels for one operator, the first that accepts a node runs it. A node is
        declined if `inspect.signature(function)`, which sees through `functools.wraps`, does not
        take its number of inputs.

        Args:
            operators: Names as in `Node.operator`.
            dtypes: The types of its inputs and outputs, other than indices and conditions.
            decline: Given a node of those types, returns a reason not to take it, or None.
            rule: `rule(node, *inputs)` returns (the outputs' shapes, a geometry) or raises
                ValueError. It is given arrays for host operands and shapes for the other inputs.
                Most tensor operators have a standard one, and `shape_rule` says which do not.
            host: The positions of inputs to pass as read-only NumPy arrays.
            optional_outputs: Whether it computes those too, such as MaxPool's indices.
            prepare: `prepare(backend, node, compile_context)` makes `call.prepared`, once.
            packs: The positions of inputs that `prepare` takes care of when they are constant.
                They are then not placed on the device as they are, and are passed as None.
            in_place: For each output that may be given an input's own memory, the position of
                that input. The function must be right either way, and can tell by the addresses.
        """
        types = frozenset(map(ElementType.of, self._dtypes if dtypes is None else dtypes))

        def register(function: _Function) -> _Function:
            for name in operators:
                operator = for_kernel(name, rule)
                kernel = Kernel(
                    function,
                    operator,
                    types,
                    decline,
                    rule,
                    frozenset({*host, *operator.host}),
                    optional_outputs,
                    prepare,
                    frozenset(packs),
                    dict(in_place or {}),
                )
                self._kernels.setdefault(name, []).append(kernel)
            return function

        return register

    @property
    def operators(self) -> Sequence[str]:
        """The operators that have a kernel, in alphabetical order."""
        return sorted(self._kernels)

    def _find(self, node: Node) -> Kernel | Declined:
        reasons = []
        for kernel in self._kernels.get(node.operator, ()):
            if (reason := self._refusal(kernel, node)) is None:
                return kernel
            reasons.append(reason)
        return "; ".join(dict.fromkeys(reasons)) or f"no kernel for {node.operator}"

    def _refusal(self, kernel: Kernel, node: Node) -> Declined | None:
        return kernel.refusal(node)
