"""Loading a model through the cache.

An entry holds the simplified graph, and the digests of its weights. With those, providers find
their packed weights, which are entries of their own, and the model's file is hashed but not parsed.
A weight that a provider reads for itself, to judge it or derive another, is an entry as it is.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

from ortcore._cache.graph_format import REVISION, Decoder, Encoder, encode_list, is_large
from ortcore._loading import Model, ModelFiles
from ortcore._memory.device import WeightKey
from ortcore._memory.weights import WeightSharing, digest_of, weight_key
from ortcore.errors import Fail
from ortcore_providers import Constant, DiskCache, Tensor
from ortcore_providers._for_core import byte_count


class CachedLoad:
    def __init__(
        self,
        folder: DiskCache,
        files: ModelFiles,
        distributions: Mapping[str, str | None],
        variant: object,
        load: Callable[[], Model],
        *,
        rebuild: bool = False,
    ) -> None:
        """`distributions` names each provider's package, if it came from one.

        `variant` names whatever else the result of `load` depends on, beyond `files`.
        With `rebuild`, the entry that is there is passed over.
        """
        versions = {each: _version(each) for each in set(distributions.values())}
        releases = {provider: versions[each] for provider, each in distributions.items()}
        self._folder = folder
        self._files = files
        # Providers bear on the graph through the types that they give their own operators.
        self._key = _key(files, [REVISION, variant, sorted(releases.items())])
        self._originals: _Originals | None = None
        self._document: dict[str, Any] | None = None
        if (entry := None if rebuild else self._read_entry()) is None:
            encoder = Encoder(load())
            self._document = encoder.document()
            self._reads = _Reads(_reader(encoder.constants))
            decoder, digests = Decoder(self._document, self._reads.noted), {}
        else:
            self._originals = _Originals(folder, self._key, load, entry)
            self._reads = _Reads(self._originals.read)
            decoder = Decoder(entry["model"], self._reads.noted)
            pairs = zip(decoder.constants, entry["digests"], strict=True)
            digests = {constant: bytes.fromhex(digest) for constant, digest in pairs if digest}
        self.model = decoder.model(files.close)
        self._constants = decoder.constants
        large = {each: index for index, each in enumerate(self._constants) if is_large(each)}
        # A later load finds a constant by its digest, and an entry never gains one.
        self._keepable = {c: index for c, index in large.items() if not entry or c in digests}
        unnoted = self._reads.unnoted
        self.sharing = WeightSharing(
            folder,
            digests,
            releases,
            lambda constant: unnoted(large[constant]) if constant in large else constant.read(),
        )

    @property
    def is_stale(self) -> bool:
        """Whether the model has turned out to load as something else than its entry says."""
        return self._originals is not None and self._originals.differ

    def save(self) -> None:
        """Call once the weights have been placed, and so hashed."""
        digests = self.sharing.digests
        for constant, index in self._keepable.items():
            if index in self._reads.indices or constant not in digests:
                self._keep(constant)
        if self._document is None:
            return
        entry = {
            "external": {each: self._files.digest(each) for each in self._files.external.locations},
            "digests": [
                digests[each].hex() if each in digests else None for each in self._constants
            ],
            "model": self._document,
        }
        text = json.dumps(entry, separators=(",", ":"), default=encode_list).encode()
        self._folder.write(self._key, text)

    def _keep(self, constant: Constant) -> None:
        digests, tensor = self.sharing.digests, None
        if constant not in digests:
            digests[constant] = digest_of(tensor := constant.read())
        if not self._folder.holds(key := _plain_key(constant.nbytes, digests[constant])):
            self._folder.write(key, (tensor or constant.read()).buffer)

    def _read_entry(self) -> dict[str, Any] | None:
        if (content := self._folder.read(self._key)) is None:
            return None
        entry: dict[str, Any] = json.loads(content.numpy().tobytes())
        if all(self._files.digest(each) == digest for each, digest in entry["external"].items()):
            return entry
        self._folder.remove(self._key)
        return None


class _Reads:
    """Notes the large constants that providers read for themselves, as they will at each start."""

    def __init__(self, read: Callable[[int], Tensor]) -> None:
        self.indices: set[int] = set()
        self.unnoted = read

    def noted(self, index: int) -> Tensor:
        self.indices.add(index)
        return self.unnoted(index)


class _Originals:
    """The model's large constants, from the cache if they are there, and else by parsing it."""

    def __init__(
        self, folder: DiskCache, key: object, load: Callable[[], Model], entry: dict[str, Any]
    ) -> None:
        self.differ = False
        self._folder = folder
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
            content = self._folder.read(_plain_key(nbytes, bytes.fromhex(digest)), nbytes)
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
        self._folder.remove(self._key)
        raise Fail("The cached graph no longer matches what the model loads as.")


def _reader(constants: Mapping[Constant, int]) -> Callable[[int], Tensor]:
    large = {index: constant for constant, index in constants.items() if is_large(constant)}
    return lambda index: large[index].read()


def _plain_key(nbytes: int, digest: bytes) -> WeightKey:
    return weight_key(None, nbytes, [digest])


def _version(distribution: str | None) -> str | None:
    try:
        return metadata.version(distribution) if distribution else None
    except metadata.PackageNotFoundError:
        return None


def _key(files: ModelFiles, variant: object) -> object:
    options = files.options
    return [
        [_version(name) for name in ("ortcore", "onnx")],
        files.digest(),
        variant,
        options.any_rank,
        sorted(options.dimensions_by_name.items()),
        sorted(options.dimensions_by_denotation.items()),
        sorted((name, digest_of(each.read())) for name, each in options.initializers.items()),
    ]
