"""RNN, GRU and LSTM: one matmul over all the inputs, and then an iteration for each step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from ortcore_providers._graph.element_types import ElementType
from ortcore_providers._graph.graph import Node, Value
from ortcore_providers._graph.value_types import TensorType
from ortcore_providers._lowerings.builder import LoweringBuilder
from ortcore_providers._lowerings.families.named_activations import activate, default_parameters
from ortcore_providers._lowerings.families.scatter import checked
from ortcore_providers._lowerings.family import Family

FAMILY = Family()
_MAX_UNROLLED = 16  # Steps. A longer or symbolic sequence becomes a Scan.
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_FUNCTIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}

_Function: TypeAlias = Callable[[Value], Value]


@FAMILY.lowers("GRU LSTM RNN", widen=True)
def recurrent(node: Node, build: LoweringBuilder) -> list[Value]:
    if (directions := _BACKWARDS.get(node.attributes["direction"])) is None:
        raise ValueError(f"the direction {node.attributes['direction']!r} is unknown")
    swap = [1, 0, 2] if node.attributes["layout"] else [0, 1, 2]
    x = build.transpose(build.required(0), swap)
    steps, batch, _ = build.sizes(x)
    hidden = node.attributes.get("hidden_size") or build.size(build.required(2), 2)
    hidden = build.fixed(hidden, "the hidden size")
    lengths = live = None
    if given := build.input(4):
        lengths = checked(build, build.reshape(given, [batch, 1]), steps + 1)
        live = build.add("Less", build.arange(steps, 2), lengths)

    results = []
    for number, functions in enumerate(_activations(node, build, len(directions))):
        cell = _Cell(node, build, number, hidden, functions)
        states = [
            build.reshape(
                build.slice(build.transpose(state, swap), 0, number, number + 1), [batch, hidden]
            )
            if state
            else build.full([batch, hidden], 0, x)
            for state in map(build.input, (5, 6) if node.op_type == "LSTM" else (5,))
        ]
        *states, y = _iterate(build, cell, states, cell.project(x), live, directions[number])
        if lengths is not None:  # An empty sequence has zero states.
            states = [
                build.add("Where", build.add("Equal", lengths, 0), 0, each) for each in states
            ]
        states = [build.reshape(each, [1, batch, hidden]) for each in states]
        results.append([build.reshape(y, [steps, 1, batch, hidden]), *states])
    ys, *finals = zip(*results, strict=True)
    y = build.transpose(build.concat(ys, 1), [2, 0, 1, 3] if swap[0] else [0, 1, 2, 3])
    return [y, *(build.transpose(build.concat(each, 0), swap) for each in finals)]


def _activations(node: Node, build: LoweringBuilder, directions: int) -> list[list[_Function]]:
    """Return each direction's functions. Alphas and betas go, in order, to those that take one."""
    each = len(_FUNCTIONS[node.op_type])
    names = node.attributes.get("activations") or _FUNCTIONS[node.op_type] * directions
    if len(names) < each * directions:
        raise ValueError(f"{each * directions} activations are needed, not {list(names)}")
    given = {key: iter(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}

    def bind(name: str) -> _Function:
        defaults = default_parameters(name).items()
        parameters = {key: next(given.get(key, iter(())), default) for key, default in defaults}
        return functools.partial(activate, build, name, parameters)

    return [list(map(bind, names[n * each : (n + 1) * each])) for n in range(directions)]


class _Cell:
    """The weights of one direction, and what one step does with them."""

    def __init__(
        self,
        node: Node,
        build: LoweringBuilder,
        number: int,
        hidden: int,
        functions: list[_Function],
    ) -> None:
        self._node, self._build, self._hidden, self._functions = node, build, hidden, functions

        def own(x: Value) -> Value:
            return build.reshape(build.slice(x, 0, number, number + 1), build.sizes(x)[1:])

        self._w, self._r = (build.transpose(own(build.required(n)), [1, 0]) for n in (1, 2))
        bias, peepholes = (x and own(x) for x in map(build.input, (3, 7)))
        self._peepholes = [peepholes and self._gates(peepholes, n) for n in range(3)]
        self._bias = self._reset_bias = None
        count = _GATES[node.op_type]
        if bias is not None:
            state_bias = self._gates(bias, count, count)
            if node.attributes.get("linear_before_reset"):  # The reset gate scales this part.
                self._reset_bias = self._gates(state_bias, 2)
                zeros = build.full([hidden], 0, bias)
                state_bias = build.concat([self._gates(state_bias, 0, 2), zeros], 0)
            self._bias = build.add("Add", self._gates(bias, 0, count), state_bias)
        if node.op_type == "GRU":
            self._r, self._reset_r = self._gates(self._r, 0, 2), self._gates(self._r, 2)

    def project(self, x: Value) -> Value:
        """Return what the inputs of every step add to the gates."""
        return self._plus(self._build.add("MatMul", x, self._w), self._bias)

    def step(self, x: Value, h: Value, c: Value | None = None) -> list[Value]:
        """Return the next states, given one step of the projected inputs."""
        add, from_state = self._build.add, self._build.add("MatMul", h, self._r)
        if self._node.op_type == "GRU":
            gates = self._activate(0, add("Add", self._gates(x, 0, 2), from_state))
            update, reset = self._gates(gates, 0), self._gates(gates, 1)
            if self._node.attributes["linear_before_reset"]:
                recurrence = add(
                    "Mul", reset, self._plus(add("MatMul", h, self._reset_r), self._reset_bias)
                )
            else:
                recurrence = add("MatMul", add("Mul", reset, h), self._reset_r)
            candidate = self._activate(1, add("Add", self._gates(x, 2), recurrence))
            return [add("Add", add("Mul", add("Sub", 1, update), candidate), add("Mul", update, h))]
        gates = add("Add", x, from_state)
        if c is None:
            return [self._activate(0, gates)]

        def gate(number: int, state: Value) -> Value:
            peephole = self._peepholes[number]
            seen = peephole and add("Mul", peephole, state)
            return self._activate(0, self._plus(self._gates(gates, number), seen))

        admit = gate(0, c)
        keep = add("Sub", 1, admit) if self._node.attributes["input_forget"] else gate(2, c)
        c = add(
            "Add", add("Mul", keep, c), add("Mul", admit, self._activate(1, self._gates(gates, 3)))
        )
        return [add("Mul", gate(1, c), self._functions[2](c)), c]

    def _gates(self, x: Value, first: int, count: int = 1) -> Value:
        return self._build.slice(x, -1, first * self._hidden, (first + count) * self._hidden)

    def _plus(self, x: Value, term: Value | None) -> Value:
        return x if term is None else self._build.add("Add", x, term)

    def _activate(self, number: int, x: Value) -> Value:
        if (limit := self._node.attributes.get("clip")) is not None:
            x = self._build.add("Clip", x, -limit, limit)
        return self._functions[number](x)


def _iterate(
    build: LoweringBuilder,
    cell: _Cell,
    states: list[Value],
    inputs: Value,
    live: Value | None,
    backwards: bool,
) -> list[Value]:
    """Return the last states, and then every step's output. `live` masks steps past a length."""
    count, sequences = len(states), [inputs, live] if live else [inputs]

    def iteration(*operands: Value) -> Sequence[Value]:
        old, (x, *mask) = operands[:count], operands[count:]
        new = cell.step(x, *old)
        if not mask:
            return [*new, new[0]]
        kept = [build.add("Where", mask[0], *pair) for pair in zip(new, old, strict=True)]
        return [*kept, build.add("Where", mask[0], new[0], 0)]

    steps = build.size(inputs, 0)
    if isinstance(steps, int) and 0 < steps <= _MAX_UNROLLED:
        outputs = {}
        for t in range(steps)[:: -1 if backwards else 1]:
            items = [build.add("Gather", each, build.scalar(t)) for each in sequences]
            *states, outputs[t] = iteration(*states, *items)
        return [*states, build.concat([outputs[t] for t in range(steps)], 0)]

    types = [
        TensorType(each.element_type or ElementType.FLOAT, each.shape and each.shape[-2:])
        for each in (*states, *sequences)
    ]
    state = tuple(size if isinstance(size, int) else None for size in build.sizes(states[0]))
    shapes = [*[state] * count, (steps if isinstance(steps, int) else None, *state)]
    return build.add_many(
        count + 1,
        "Scan",
        *states,
        *sequences,
        into=[build.value(inputs.element_type, shape) for shape in shapes],
        body=build.body(iteration, *types),
        num_scan_inputs=len(sequences),
        scan_input_directions=(int(backwards),) * len(sequences),
        scan_output_directions=(int(backwards),),
    )
