"""A snapshot of a session's arguments, from which the session can be built again."""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass
from typing import Any

from ortcore._api.session.options import Request, SessionOptions
from ortcore._discovery.registry import Registry
from ortcore._memory.copies import to_host
from ortcore._memory.failed_outputs import check_readable
from ortcore._memory.pending_work import PendingWork
from ortcore.errors import InvalidType
from ortcore_providers import Constant, Tensor


@dataclass(eq=False, repr=False)
class Recipe:
    """A session's arguments, copied so that the caller's later changes do not affect them."""

    source: Any
    """An absolute path, or the model's content."""
    options: SessionOptions
    initializers: dict[str, Constant]
    requests: list[Request]
    may_fall_back: bool
    any_rank: bool = False
    """As in `LoadOptions`."""

    @staticmethod
    def of(
        source: Any,
        options: SessionOptions,
        requests: list[Request],
        may_fall_back: bool,
        registry: Registry,
    ) -> Recipe:
        options = copy.copy(options)
        initializers = {
            name: _snapshot(name, value, registry) for name, value in options._initializers.items()
        }
        return Recipe(_snapshot_source(source), options, initializers, requests, may_fall_back)


def _snapshot_source(source: Any) -> Any:
    if isinstance(source, str | os.PathLike):
        # Not abspath: it would fold "link/.." without following the link.
        return os.path.join(os.getcwd(), os.fsdecode(source))
    if isinstance(source, bytes) or hasattr(source, "SerializeToString"):
        return copy.deepcopy(source)
    try:
        return memoryview(source).tobytes()
    except (TypeError, ValueError):
        raise InvalidType(
            f"path_or_bytes is of type {type(source).__name__}, but a model must be a path, bytes "
            "or an onnx.ModelProto."
        ) from None


def _snapshot(name: str, value: Any, registry: Registry) -> Constant:
    tensor = getattr(value, "_data", None)
    if not isinstance(tensor, Tensor):
        raise InvalidType(f"Initializer {name!r} is {value!r:.80}, not an OrtValue of a tensor.")
    check_readable(tensor)
    with PendingWork(registry.host) as work:
        return Constant.from_numpy(to_host(tensor, work).numpy().copy())
