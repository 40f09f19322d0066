"""Marks the outputs of a deferred run that failed after its call had returned.

The run's error is raised to whoever waits first, who may not be the holder of its outputs. So each
output raises it again whenever it is read, until it is overwritten.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TypeAlias

from ortcore._memory.device import owner_of
from ortcore_providers import OrtError, Tensor
from ortcore_providers._for_core import finalizer, overlap

Failure: TypeAlias = tuple[type[OrtError], str]

failures: dict[weakref.ref[Tensor], Failure] = {}
"""The error of each marked tensor. It is nearly always empty, so hot paths test it first."""

_originals: dict[weakref.ref[Tensor], Tensor] = {}


def mark_failed(tensors: Iterable[Tensor], failure: Failure) -> None:
    for tensor in tensors:
        failures[weakref.ref(_originals.get(weakref.ref(tensor), tensor), _forget)] = failure


def register_alias(alias: Tensor, original: Tensor) -> None:
    """Record that two tensors describe the same bytes of external memory."""
    _originals[weakref.ref(alias, _originals.pop)] = original


def has_failed(tensor: Tensor) -> bool:
    return bool(_marks_on(tensor))


def check_readable(tensor: Tensor, input_name: str | None = None) -> None:
    """Wait for any run that may be writing `tensor`, and raise if that run failed."""
    if (device := owner_of(tensor.buffer)) is not None and device.unfinished:
        device.finish_deferred()
    if failures and (marks := _marks_on(tensor)):
        _, (kind, cause) = marks[0]
        subject = "The value" if input_name is None else f"Input {input_name!r}"
        raise kind(
            f"{subject} holds no result, until a run or update_inplace writes it anew. {cause}"
        )


def note_written(tensors: Iterable[Tensor]) -> None:
    """Clear the marks on tensors that have been completely overwritten."""
    for tensor in tensors:
        for marked, _ in _marks_on(tensor):
            if tensor.nbytes >= marked.nbytes:
                _forget(weakref.ref(marked))


def _marks_on(tensor: Tensor) -> list[tuple[Tensor, Failure]]:
    """Return the marks that cover `tensor`.

    Borrowed memory is not matched by address, since its owner may rewrite or reuse it at any time.
    """
    if not failures:
        return []
    tensor = _originals.get(weakref.ref(tensor), tensor)
    return [
        (marked, failure)
        for mark, failure in failures.copy().items()
        if (marked := mark()) is not None
        if marked is tensor
        or (not marked.buffer.borrowed and overlap(marked.buffer, tensor.buffer))
    ]


@finalizer
def _forget(mark: weakref.ref[Tensor]) -> None:
    failures.pop(mark, None)
