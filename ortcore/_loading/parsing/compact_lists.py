"""The long list attributes of tree ensembles, held in arrays.

A tuple takes up to 40 bytes for an entry that takes two or three in the file.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ortcore_providers import Array

_CHUNK = 4096


class CompactList(Sequence[Any]):
    """Reads like a tuple of ints, floats or strings. `np.asarray` takes numbers with no copy."""

    def __init__(self, entries: Array, words: Sequence[str] = ()) -> None:
        """With `words`, the list is of strings, and each entry is an index into those."""
        self.entries = entries
        self.entries.flags.writeable = False
        self.words = tuple(words)

    @classmethod
    def of_integers(cls, entries: Array) -> CompactList:
        largest = max(int(entries.max(initial=0)), -1 - int(entries.min(initial=0)))
        return cls(entries.astype(np.min_scalar_type(-1 - largest)))

    @classmethod
    def of_strings(cls, encoded: Sequence[bytes]) -> CompactList:
        indices = {word: index for index, word in enumerate(dict.fromkeys(encoded))}
        dtype = np.min_scalar_type(len(indices))
        entries = np.fromiter(map(indices.__getitem__, encoded), dtype, len(encoded))
        return cls(entries, [word.decode(errors="surrogateescape") for word in indices])

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int | slice) -> Any:
        found = self.entries[index].tolist()
        if not isinstance(index, slice):
            return self.words[found] if self.words else found
        return tuple(map(self.words.__getitem__, found) if self.words else found)

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _CHUNK):
            yield from self[start : start + _CHUNK]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = np.array(self.words)[self.entries] if self.words else self.entries
        return np.array(array, dtype) if copy else np.asarray(array, dtype)
