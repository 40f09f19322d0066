"""The public assertions: what a block of code does to memory, and where a model runs."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from ortcore._api.arguments import flag, instance_of, optional
from ortcore._api.devices.manager import SessionManager
from ortcore._api.session.inference_session import InferenceSession
from ortcore._memory.counting import count_transfers
from ortcore._memory.device import Memory
from ortcore._planning.per_shape import PerShapeProgram

_MAX_LISTED = 10


@contextlib.contextmanager
def assert_no_copies() -> Iterator[None]:
    """Assert that ortcore copies no tensor data inside a `with` block, on any thread.

    Raises:
        AssertionError: With the number of copies and their total size.
    """
    __tracebackhide__ = True
    with count_transfers() as count:
        yield
    if count.copies:
        raise AssertionError(
            f"Expected no copies, but there were {count.copies}, of {count.bytes} bytes in all. "
            "session.explain() lists those that a run needs."
        )


@contextlib.contextmanager
def assert_no_allocations(
    manager: SessionManager | None = None, *, pooled: bool = False
) -> Iterator[None]:
    """Assert that no memory is allocated on any device inside a `with` block.

    Args:
        manager: The manager whose devices are watched. By default, the default manager.
        pooled: Whether reusing pooled memory, as a warm run does for its workspace, also fails.

    Raises:
        AssertionError: With the number of allocations in each memory.
    """
    __tracebackhide__ = True
    field, noun = (
        ("allocations", "buffers") if flag(pooled, "pooled") else ("raw_allocations", "blocks")
    )
    before = _readings(manager, field)
    yield
    if growth := _growth(before, _readings(manager, field), noun):
        raise AssertionError(f"Expected no allocations, but there were: {growth}.")


@contextlib.contextmanager
def assert_no_leaks(manager: SessionManager | None = None) -> Iterator[None]:
    """Assert that no memory has more bytes in use after a `with` block than before it.

    Garbage is collected before each measurement.

    Args:
        manager: The manager whose devices are watched. By default, the default manager.

    Raises:
        AssertionError: With the growth of each memory, in bytes.
    """
    __tracebackhide__ = True
    gc.collect()
    before = _readings(manager, "bytes_in_use")
    yield
    gc.collect()
    if growth := _growth(before, _readings(manager, "bytes_in_use"), "bytes"):
        raise AssertionError(
            f"Expected no leaks, but these are still in use: {growth}. Open sessions, values, "
            "bindings and result arrays all hold memory."
        )


def assert_runs_on(session: InferenceSession, provider: str) -> None:
    """Assert that one provider runs all of a session's nodes, including those in subgraphs.

    A provider that compiles for each set of shapes can decline one only when it is run, so call
    this after the runs.

    Args:
        session: The session to examine.
        provider: The provider's full name, such as `"CPUExecutionProvider"`.

    Raises:
        AssertionError: With the nodes that run elsewhere, and why the provider declined them.
    """
    __tracebackhide__ = True
    instance_of(str, provider, "provider")
    compiled = instance_of(InferenceSession, session, "session")._ortcore.executor.compiled
    steps = compiled.plan.program_steps()
    misplaced = [
        (node, step.backend.name)
        for step in steps
        for node in step.partition.nodes
        if step.backend.name != provider
    ]
    if not steps:
        raise AssertionError(f"No node runs on {provider}: the model has none left to run.")
    if not misplaced:
        for step in steps:
            if isinstance(step.program, PerShapeProgram) and (refusals := step.program.refusals()):
                raise AssertionError(
                    f"Expected every node on {provider}, but it declined {step} {refusals[-1]}."
                )
        return
    lines = [f"Expected every node on {provider}, but {len(misplaced)} run elsewhere."]
    for node, name in misplaced[:_MAX_LISTED]:
        reasons = compiled.reasons.get(node, {})
        own = [reason for key, reason in reasons.items() if key.partition(":")[0] == provider]
        lines.append(f"  {node} is on {name}; " + (f"declined: {own[0]}" if own else "not offered"))
    raise AssertionError("\n".join(lines))


def _readings(manager: SessionManager | None, field: str) -> dict[Memory, int]:
    """Read one statistic of each memory. Unused devices are skipped, so no driver is loaded."""
    registry = (optional(SessionManager, manager, "manager") or SessionManager.default())._registry
    return {
        memory: getattr(memory.stats(), field)
        for entry in [*registry.registrations.values(), registry._plain_host]
        for device in entry.known_devices
        for memory in device.memories.values()
    }


def _growth(before: dict[Memory, int], after: dict[Memory, int], noun: str) -> str:
    changes = {memory: count - before.get(memory, 0) for memory, count in after.items()}
    return "; ".join(
        f"{count} {noun} of {memory}" for memory, count in changes.items() if count > 0
    )
