"""Recurrent layers."""

from __future__ import annotations

from ortcore_providers._graph.graph import Node
from ortcore_providers._operators import check
from ortcore_providers._operators.rule import Family, Resolved
from ortcore_providers._operators.symbolic import Shape, size_at

FAMILY = Family()
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


@FAMILY.rule("GRU LSTM RNN")
def recurrent(node: Node, x: Shape, w: Shape, r: Shape, *others: Shape | None) -> Resolved:
    bias, lengths, h, c, peepholes = (*others, *[None] * 5)[:5]
    batch_first, direction = node.attributes["layout"], node.attributes["direction"]
    steps, batch, width = check.rank(x, 3, "X")
    steps, batch = (batch, steps) if batch_first else (steps, batch)
    directions = 2 if direction == "bidirectional" else 1
    hidden = node.attributes.get("hidden_size") or size_at(r, 2)
    rows = _GATES[node.op_type] * hidden
    state = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    for name, given, wanted in (
        ("W", w, (directions, rows, width)),
        ("R", r, (directions, rows, hidden)),
        ("B", bias, (directions, 2 * rows)),
        ("sequence_lens", lengths, (batch,)),
        ("initial_h", h, state),
        ("initial_c", c, state),
        ("P", peepholes, (directions, 3 * hidden)),
    ):
        check.shape(given, wanted, name, at_run=True)
    y = (batch, steps, directions, hidden) if batch_first else (steps, *state)
    return [y, state, state], None
