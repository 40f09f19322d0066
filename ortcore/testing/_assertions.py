"""Claims about what a piece of code does to memory, and about where a model runs."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

from ortcore._api.arguments import flag, instance_of, optional
from ortcore._api.devices.manager import SessionManager
from ortcore._api.session.inference_session import InferenceSession
from ortcore._memory.counting import count_transfers
from ortcore._memory.device import Memory

_MAX_LISTED = 10


@contextlib.contextmanager
def assert_no_copies() -> Iterator[None]:
    """Fail if the core copies tensor data inside the block, on any thread."""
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
    """Fail if memory is taken from any device inside the block.

    Reusing pooled memory is allowed, as a warm run does for its workspace, unless `pooled` is set.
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
    """Fail if more bytes are in use after the block than before, in any memory."""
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
    """Fail unless every node that a provider runs, in bodies too, is on `provider`."""
    __tracebackhide__ = True
    instance_of(str, provider, "provider")
    compiled = instance_of(InferenceSession, session, "session")._ortcore.executor.compiled
    steps = compiled.plan.program_steps()
    strays = [
        (node, step.backend.name)
        for step in steps
        for node in step.partition.nodes
        if step.backend.name != provider
    ]
    if not steps:
        raise AssertionError(f"No node runs on {provider}: the model has none left to run.")
    if not strays:
        return
    lines = [f"Expected every node on {provider}, but {len(strays)} run elsewhere."]
    for node, name in strays[:_MAX_LISTED]:
        reasons = compiled.reasons.get(node, {})
        own = [reason for key, reason in reasons.items() if key.partition(":")[0] == provider]
        lines.append(f"  {node} is on {name}; " + (f"declined: {own[0]}" if own else "not offered"))
    raise AssertionError("\n".join(lines))


def _readings(manager: SessionManager | None, field: str) -> dict[Memory, int]:
    """Look only at devices that are already in use, so that no driver is touched."""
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
