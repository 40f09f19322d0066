"""Loads a model through the disk cache.

A graph entry holds the simplified graph and the digests of its weights. With those, providers find
their packed weights, which are separate entries, so the model's file is hashed but not parsed. A
weight that a provider reads itself, to inspect it or derive another, is also cached unpacked.
"""

from __future__ import annotations

import functools
import io
import json
from collections.abc import Callable, Mapping
from typing import Any

from ortcore._cache.graph_format import REVISION, Decoder, Encoder, encode_list, is_large
from ortcore._discovery.distributions import OURS, version
from ortcore._discovery.registry import Registry
from ortcore._loading import Model, ModelFiles
from ortcore._memory.device import WeightKey
from ortcore._memory.weights import WeightSharing, digest_of, weight_key
from ortcore.errors import Fail
from ortcore_providers import Constant, DiskCache, Tensor
from ortcore_providers._for_core import byte_count


class CachedLoad:
    """One load of a model. `model` comes from the cache if it can, and `save` fills the cache."""

    def __init__(
        self,
        cache: DiskCache,
        files: ModelFiles,
        registry: Registry,
        variant: object,
        load: Callable[[], Model],
        *,
        rebuild: bool = False,
    ) -> None:
        """`variant` is whatever else the result of `load` depends on, beyond `files`.

        With `rebuild`, an existing entry is ignored.
        """
        self._cache = cache
        self._files = files
        self._registry = registry
        self._key = _key(files, [REVISION, variant])
        # Plugins affect the graph only through the types that they give their own operators.
        self._type_rules = functools.cache(files.options.type_rules)
        files.options = files.options._replace(type_rules=self._type_rules)
        self._originals: _Originals | None = None
        self._document: dict[str, Any] | None = None
        if (entry := None if rebuild else self._read_entry()) is None:
            encoder = Encoder(load())
            self._document = encoder.document()
            self._reads = _Reads(_reader(encoder.constants))
            decoder, digests = Decoder(self._document, self._reads.recorded), {}
        else:
            self._originals = _Originals(cache, self._key, load, entry)
            self._reads = _Reads(self._originals.read)
            decoder = Decoder(entry["model"], self._reads.recorded)
            pairs = zip(decoder.constants, entry["digests"], strict=True)
            digests = {constant: bytes.fromhex(digest) for constant, digest in pairs if digest}
        self.model = decoder.model(files.close)
        self._constants = decoder.constants
        large = {each: index for index, each in enumerate(self._constants) if is_large(each)}
        # A later load finds a constant by its digest, and an existing entry is never updated.
        self._cacheable = {c: index for c, index in large.items() if not entry or c in digests}
        unrecorded = self._reads.unrecorded
        self.sharing = WeightSharing(
            cache,
            digests,
            registry.release,
            lambda constant: unrecorded(large[constant]) if constant in large else constant.read(),
        )

    @property
    def is_stale(self) -> bool:
        """Whether parsing the model has given something other than what its entry holds."""
        return self._originals is not None and self._originals.differ

    def save(self) -> None:
        """Write the entries. Call this once the weights have been placed, and so hashed."""
        digests = self.sharing.digests
        for constant, index in self._cacheable.items():
            if index in self._reads.indices or constant not in digests:
                self._save_unpacked(constant)
        if self._document is None:
            return
        entry = {
            "external": {each: self._files.digest(each) for each in self._files.external.locations},
            "plugins": self._plugins() if self._type_rules.cache_info().currsize else None,
            "digests": [
                digests[each].hex() if each in digests else None for each in self._constants
            ],
            "model": self._document,
        }
        # Piece by piece, since `json.dumps` would hold a forest's lists twice over.
        text = io.BytesIO()
        for piece in json.JSONEncoder(separators=(",", ":"), default=encode_list).iterencode(entry):
            text.write(piece.encode())
        self._cache.write(self._key, text.getvalue())

    def _plugins(self) -> dict[str, str | None]:
        return {name: self._registry.release(name) for name in list(self._registry.registrations)}

    def _save_unpacked(self, constant: Constant) -> None:
        digests, tensor = self.sharing.digests, None
        if constant not in digests:
            digests[constant] = digest_of(tensor := constant.read())
        if not self._cache.holds(key := _plain_key(constant.nbytes, digests[constant])):
            self._cache.write(key, (tensor or constant.read()).buffer)

    def _read_entry(self) -> dict[str, Any] | None:
        if (content := self._cache.read(self._key)) is None:
            return None
        entry: dict[str, Any] = json.loads(content.numpy().tobytes())
        if (entry["plugins"] is None or entry["plugins"] == self._plugins()) and all(
            self._files.digest(each) == digest for each, digest in entry["external"].items()
        ):
            return entry
        self._cache.remove(self._key)
        return None


class _Reads:
    """Records the large constants that providers read themselves, as they will at each start."""

    def __init__(self, read: Callable[[int], Tensor]) -> None:
        self.indices: set[int] = set()
        self.unrecorded = read

    def recorded(self, index: int) -> Tensor:
        self.indices.add(index)
        return self.unrecorded(index)


class _Originals:
    """The model's large constants, from the cache if they are there, and else by parsing it."""

    def __init__(
        self, cache: DiskCache, key: object, load: Callable[[], Model], entry: dict[str, Any]
    ) -> None:
        self.differ = False
        self._cache = cache
        self._key = key
        self._load = load
        self._described = [
            (number, tuple(shape)) for number, shape, _ in entry["model"]["constants"]
        ]
        self._digests = entry["digests"]
        self._constants: list[Constant] | None = None

    def read(self, index: int) -> Tensor:
        number, shape = self._described[index]
        if (digest := self._digests[index]) is not None:
            nbytes = byte_count(number, shape)
            content = self._cache.read(_plain_key(nbytes, bytes.fromhex(digest)), nbytes)
            if content is not None:
                return Tensor(content, number, shape)
        return self._parsed(index)

    def _parsed(self, index: int) -> Tensor:
        if self._constants is None:
            self._constants = list(Encoder(self._load()).constants)
            if [(each.element_type, each.shape) for each in self._constants] != self._described:
                self._constants = []
        if self._constants:
            tensor = self._constants[index].read()
            if self._digests[index] in (None, digest_of(tensor).hex()):
                return tensor
        self.differ = True
        self._cache.remove(self._key)
        raise Fail("The cached graph no longer matches what the model loads as.")


def _reader(constants: Mapping[Constant, int]) -> Callable[[int], Tensor]:
    large = {index: constant for constant, index in constants.items() if is_large(constant)}
    return lambda index: large[index].read()


def _plain_key(nbytes: int, digest: bytes) -> WeightKey:
    return weight_key(None, nbytes, [digest])


def _key(files: ModelFiles, variant: object) -> object:
    options = files.options
    return [
        version(OURS),
        files.digest(),
        variant,
        options.any_rank,
        sorted(options.dimensions_by_name.items()),
        sorted(options.dimensions_by_denotation.items()),
        sorted((name, digest_of(each.read())) for name, each in options.initializers.items()),
    ]
