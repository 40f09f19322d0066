"""Checks inputs and outputs that a caller binds by raw pointer, which may have no handle."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import numpy as np

from ortcore._api.values.external import borrowed_tensor
from ortcore._memory.device import Memory
from ortcore.errors import InvalidArgument
from ortcore.testing._cases import Batch, single
from ortcore.testing._checks import sample_model
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Skipped, failure_context
from ortcore.testing._verification import verify_outputs
from ortcore_providers import Array, MemoryKind

Placer = Callable[[Harness, Memory, Array], tuple[int, Callable[[], Array]]]
"""Puts bytes in a memory. Returns their address, and a function that reads them back."""


def batches() -> Iterator[Batch]:
    for kind in (MemoryKind.DEFAULT, MemoryKind.HOST_ACCESSIBLE):
        for name, place in (("own", _in_own_block), ("foreign", _in_foreign_block)):
            yield single(f"pointers/{kind.value}/{name}", functools.partial(bound, kind, place))


def bound(kind: MemoryKind, place: Placer, harness: Harness) -> None:
    """Bind a run's input and output by pointer. They must work, or be refused as they are bound."""
    memory = harness.memory(kind)
    if not memory.has_addresses or not harness.block(memory, 1).address:
        raise Skipped(f"there are no pointers into {memory}")
    sample, session = sample_model.load(harness)
    for seed in (0, 1):
        run = sample.run(seed)
        assert run.expected is not None
        arrays = run.feed["x"], np.zeros_like(run.expected[0])
        (x_address, _), (y_address, read) = (
            place(harness, memory, array.ravel().view(np.uint8)) for array in arrays
        )
        try:
            x, y = (
                borrowed_tensor(memory, array.dtype, array.shape, address)
                for array, address in zip(arrays, (x_address, y_address), strict=True)
            )
        except InvalidArgument as refusal:
            raise Skipped(f"the allocator refuses the pointer: {refusal}") from None
        with failure_context(f"With IO bound by pointer to {memory}"):
            harness.run_placed(session, {"x": x}, [y])
            for result in (read().view(y.dtype).reshape(y.shape), harness.read(y)):
                verify_outputs(harness, session, [result], run)


def _in_own_block(
    harness: Harness, memory: Memory, content: Array
) -> tuple[int, Callable[[], Array]]:
    """As with a part of an OrtValue, which has a handle and an offset."""
    lead = memory.allocator.alignment if memory.allocator.splittable else 0
    tensor = harness.place(np.pad(content, (lead, 0)), memory)
    harness.cleanup.callback(lambda: tensor)  # A pointer does not keep its memory alive.
    return tensor.address + lead, lambda: harness.read(tensor)[lead:]


def _in_foreign_block(
    harness: Harness, memory: Memory, content: Array
) -> tuple[int, Callable[[], Array]]:
    """As with another framework's tensor, which the core knows nothing of."""
    block = harness.block(memory, content.size)
    block.write(np.pad(content, (0, block.nbytes - content.size)))
    return block.address, lambda: block.read()[: content.size].copy()
