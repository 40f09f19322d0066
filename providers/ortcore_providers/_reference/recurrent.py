"""RNN, GRU and LSTM. onnx.reference ignores their lengths, activations, clip and input_forget."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ortcore_providers._graph.element_types import Array
from ortcore_providers._graph.graph import Node

_Activation = Callable[[Array], Array]

# Each function of (x, alpha, beta), and the defaults of those of alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "affine": (lambda x, a, b: a * x + b, (1, 0)),
    "elu": (lambda x, a: np.where(x < 0, a * np.expm1(x), x), (1,)),
    "hardsigmoid": (lambda x, a, b: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda x, a: np.where(x < 0, a * x, x), (0.01,)),
    "relu": (lambda x: np.maximum(x, 0), ()),
    "scaledtanh": (lambda x, a, b: a * np.tanh(b * x), (1, 1)),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), ()),
    "softplus": (lambda x: np.logaddexp(0, x), ()),
    "softsign": (lambda x: x / (1 + np.abs(x)), ()),
    "tanh": (np.tanh, ()),
    "thresholdedrelu": (lambda x, a: np.where(x > a, x, 0), (1,)),
}
_DEFAULTS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def run(node: Node, *operands: Array | None) -> tuple[Array, Array, Array]:
    """Return Y, Y_h and Y_c, computed in float64."""
    wide: list[Any] = [None if x is None else x.astype(np.float64) for x in operands]
    x, w, r, bias, lengths, h, c, peepholes = wide + [None] * (8 - len(wide))
    if node.attributes["layout"]:
        x, h, c = (None if a is None else a.swapaxes(0, 1) for a in (x, h, c))
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        node.attributes["direction"]
    ]
    (steps, batch, width), count = x.shape, len(backwards)
    hidden = node.attributes.get("hidden_size", r.shape[-1])
    rows = _GATES[node.op_type] * hidden
    w, r = _checked("W", w, count, rows, width), _checked("R", r, count, rows, hidden)
    bias = _checked("B", bias, count, 2 * rows)
    peepholes = _checked("P", peepholes, count, 3 * hidden)
    h = _checked("initial_h", h, count, batch, hidden)
    c = _checked("initial_c", c, count, batch, hidden)
    lengths = (
        np.full(batch, steps) if lengths is None else _checked("sequence_lens", lengths, batch)
    )
    if ((lengths < 0) | (lengths > steps)).any():
        raise ValueError(f"sequence_lens must be between 0 and {steps}")

    y = np.zeros((steps, count, batch, hidden))
    for d, functions in enumerate(_activations(node, count)):
        input_bias, state_bias = np.split(bias[d], 2)
        cell = functools.partial(_step, node, functions, r[d], state_bias, peepholes[d])
        for t in reversed(range(steps)) if backwards[d] else range(steps):
            new_h, new_c = cell(x[t] @ w[d].T + input_bias, h[d], c[d])
            live = t < lengths
            h[d, live], c[d, live], y[t, d, live] = new_h[live], new_c[live], new_h[live]
    h[:, lengths == 0] = c[:, lengths == 0] = 0
    if node.attributes["layout"]:
        return y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)
    return y, h, c


def _checked(name: str, operand: Array | None, *shape: int) -> Array:
    if operand is not None and operand.shape != shape:
        raise ValueError(f"{name} has shape {list(operand.shape)}, not {list(shape)}")
    return np.zeros(shape) if operand is None else operand


def _activations(node: Node, directions: int) -> list[list[_Activation]]:
    """Return each direction's functions. Alphas and betas go, in order, to those that take one."""
    each = len(_DEFAULTS[node.op_type])
    names = node.attributes.get("activations") or _DEFAULTS[node.op_type] * directions
    given = [iter(node.attributes.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    if len(names) < each * directions or not _ACTIVATIONS.keys() >= set(map(str.lower, names)):
        raise ValueError(f"{each * directions} known activations are needed, not {list(names)}")

    def bind(name: str) -> _Activation:
        function, defaults = _ACTIVATIONS[name.lower()]
        arguments = [next(given[index], default) for index, default in enumerate(defaults)]
        return lambda x: function(x, *arguments)

    return [[bind(name) for name in names[d * each : (d + 1) * each]] for d in range(directions)]


def _step(
    node: Node,
    functions: list[_Activation],
    r: Array,
    bias: Array,
    peepholes: Array,
    from_input: Array,
    h: Array,
    c: Array,
) -> tuple[Array, Array]:
    limit = node.attributes.get("clip", np.inf)

    def gate(index: int, x: Array) -> Array:
        return functions[index](np.clip(x, -limit, limit))

    from_state = h @ r.T + bias
    if node.op_type == "RNN":
        return gate(0, from_input + from_state), c
    if node.op_type == "GRU":
        last = slice(2 * h.shape[1], None)
        update, reset, _ = np.split(gate(0, from_input + from_state), 3, 1)
        if node.attributes["linear_before_reset"]:
            recurrence = reset * from_state[:, last]
        else:
            recurrence = (reset * h) @ r[last].T + bias[last]
        return (1 - update) * gate(1, from_input[:, last] + recurrence) + update * h, c
    i, o, f, candidate = np.split(from_input + from_state, 4, 1)
    peep_i, peep_o, peep_f = np.split(peepholes, 3)
    i = gate(0, i + peep_i * c)
    f = 1 - i if node.attributes["input_forget"] else gate(0, f + peep_f * c)
    c = f * c + i * gate(1, candidate)
    return gate(0, o + peep_o * c) * functions[2](c), c
