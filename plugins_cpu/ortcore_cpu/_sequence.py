"""A sequence that a loop can grow or shrink without copying it in each iteration."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ortcore_providers import Array, Tensor

_MAX_FOLLOWED = 8  # A version that is more edits behind than this gets a list of its own.


class Edit(NamedTuple):
    """What a NumPy kernel returns to insert `item` at `position`, or with None to erase there."""

    sequence: list[Tensor] | SequenceVersion
    position: int
    item: Array | None = None


class SequenceVersion:
    """An immutable sequence, which only one run ever sees.

    An edit hands the list on to the new version and changes it in place. The old version keeps
    only how it differs from the new one, so it can still be read.
    """

    __slots__ = ("_edits", "_items", "_length", "_undo")

    def __init__(self, items: list[Tensor], edits: int = 0) -> None:
        """Take ownership of `items`, which have had `edits` since they were last copied."""
        self._items = items
        self._length = len(items)
        self._edits = edits
        # The next version, where it was edited, and what was erased there (None: an insertion).
        self._undo: tuple[SequenceVersion, int, Tensor | None] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._own_items())

    def __getitem__(self, position: int) -> Tensor:
        """`position` must be in range, and not negative."""
        version, moved = self, position
        for _ in range(_MAX_FOLLOWED):
            if version._undo is None:
                return version._items[moved]
            version, edited, erased = version._undo
            if erased is not None and moved == edited:
                return erased
            if moved >= edited:
                moved += 1 if erased is None else -1
        return self._own_items()[position]

    def edited(self, position: int, item: Tensor | None) -> SequenceVersion:
        """Return a version with `item` inserted at `position`, or with None, that one erased."""
        items = self._own_items()
        if self._edits > len(items) // 2 + _MAX_FOLLOWED:
            # An old version that is still held keeps all later ones alive, with what they erased.
            # A copy ends that chain, and comes seldom enough to cost a constant for each edit.
            return SequenceVersion(items.copy()).edited(position, item)
        erased = None
        if item is None:
            erased = items.pop(position)
        else:
            items.insert(position, item)
        newer = SequenceVersion(items, self._edits + 1)
        self._items, self._undo = [], (newer, position, erased)
        return newer

    def _own_items(self) -> list[Tensor]:
        if self._undo is None:
            return self._items
        version, changes = self, []
        while version._undo is not None:
            version, position, erased = version._undo
            changes.append((position, erased))
        items = version._items.copy()
        for position, erased in reversed(changes):
            if erased is None:
                del items[position]
            else:
                items.insert(position, erased)
        self._items, self._undo, self._edits = items, None, 0
        return items
