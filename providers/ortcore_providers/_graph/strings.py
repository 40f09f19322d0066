"""Converts string tensors to their one internal form, an object array of `str`."""

from __future__ import annotations

import numpy as np

from ortcore_providers._errors import InvalidArgument
from ortcore_providers._graph.element_types import Array


def as_strings(array: Array) -> Array:
    """Return a flat copy in which every element is a `str`. Bytes are decoded as UTF-8."""
    items = array.ravel().tolist()
    is_text = set(map(type, items)) <= {str}
    return np.fromiter(items if is_text else map(_as_text, items), object, len(items))


def _as_text(item: object) -> str:
    if isinstance(item, str):
        return str(item)
    if not isinstance(item, bytes):
        raise InvalidArgument(
            f"A string tensor holds {item!r:.60}, of type {type(item).__name__}, "
            "where str or bytes is expected."
        )
    try:
        return item.decode()
    except UnicodeDecodeError:
        raise InvalidArgument(f"A string tensor holds {item!r:.60}, which is not UTF-8.") from None
