"""Finds the sequences that a Loop only appends to.

The core gives the body an empty sequence for each of these, and collects what comes back. Handing
over the whole sequence would copy and check every earlier item again in each iteration.
"""

from __future__ import annotations

from ortcore_providers import Graph, Node, SequenceType, Value


def appended_state(loop: Node) -> list[int]:
    """Return the positions in the loop's state of the sequences that it only appends to."""
    body: Graph = loop.attributes["body"]
    return [
        index
        for index, (given, result) in enumerate(
            zip(body.inputs[2:], body.outputs[1:], strict=False)
        )
        if isinstance(given.type, SequenceType) and _only_appends(body, given, result)
    ]


def _only_appends(graph: Graph, sequence: Value | None, result: Value) -> bool:
    """Whether `result` is `sequence` with items appended, and nothing else sees either."""
    while sequence is not result:
        if sequence is None or graph.is_output(sequence) or len(graph.consumers(sequence)) != 1:
            return False
        sequence = _extended(graph.consumers(sequence)[0], sequence)
    return not graph.consumers(result) and graph.outputs.count(result) == 1


def _extended(node: Node, sequence: Value) -> Value | None:
    """Return the output that is `sequence` with items appended, if `node` does only that."""
    if node.operator in ("Identity", "SequenceInsert") and node.input(2) is None:
        return node.outputs[0]
    if node.operator == "If":
        for index, output in enumerate(node.outputs):
            if all(_only_appends(body, sequence, body.outputs[index]) for body in node.subgraphs):
                return output
    if node.operator == "Loop" and node.inputs.count(sequence) == 1:
        index = node.inputs.index(sequence) - 2
        if index in appended_state(node) and sequence not in node.attributes["body"].captures:
            return node.outputs[index] if index < len(node.outputs) else None
    return None
