"""Loading a model through the cache.

An entry holds the simplified graph, and the digests of its weights. With those, providers find
their packed weights, which are entries of their own, and the model's file is hashed but not parsed.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import numpy as np

from ortcore._cache.folder import Folder
from ortcore._cache.graph_format import Decoder, Encoder
from ortcore._loading import Model, ModelFiles
from ortcore._memory.weights import Sharing, digest_of
from ortcore.errors import Fail
from ortcore_providers import Constant, Tensor


class CachedLoad:
    def __init__(
        self,
        folder: Folder,
        files: ModelFiles,
        distributions: Mapping[str, str | None],
        variant: object,
        load: Callable[[], Model],
    ) -> None:
        """`distributions` names each provider's package, if it came from one.

        `variant` names whatever else the result of `load` depends on, beyond `files`.
        """
        versions = {each: _version(each) for each in set(distributions.values())}
        releases = {provider: versions[each] for provider, each in distributions.items()}
        self._folder = folder
        self._files = files
        # Providers bear on the graph through the types that they give their own operators.
        self._key = _key(files, [variant, sorted(releases.items())])
        self.sharing = Sharing(folder, releases=releases)
        entry = self._read_entry()
        self._is_new = entry is None
        if entry is None:
            self.model = load()
            return
        originals = _Originals(load, entry, functools.partial(folder.remove, self._key))
        decoder = Decoder(entry["model"], originals.read)
        self.model = decoder.model(files.close)
        for constant, digest in zip(decoder.constants, entry["digests"], strict=True):
            if digest is not None:
                self.sharing.digests[constant] = bytes.fromhex(digest)

    def save(self) -> None:
        """Call once the weights have been placed, and so hashed."""
        if not self._is_new:
            return
        encoder, digests = Encoder(self.model), self.sharing.digests
        entry = {
            "external": {each: self._files.digest(each) for each in self._files.external.locations},
            "digests": [
                digests[each].hex() if each in digests else None for each in encoder.constants
            ],
            "model": encoder.document(),
        }
        text = json.dumps(entry, separators=(",", ":")).encode()
        self._folder.write(self._key, Tensor.from_numpy(np.frombuffer(text, np.uint8)).buffer)

    def _read_entry(self) -> dict[str, Any] | None:
        if (content := self._folder.read(self._key)) is None:
            return None
        entry: dict[str, Any] = json.loads(content.numpy().tobytes())
        if all(self._files.digest(each) == digest for each, digest in entry["external"].items()):
            return entry
        self._folder.remove(self._key)
        return None


class _Originals:
    """The model's large constants, for a provider that wants one in a form that is not cached."""

    def __init__(
        self, load: Callable[[], Model], entry: dict[str, Any], forget: Callable[[], None]
    ) -> None:
        self._load = load
        self._described = [
            (number, tuple(shape)) for number, shape, _ in entry["model"]["constants"]
        ]
        self._digests = entry["digests"]
        self._forget = forget
        self._constants: list[Constant] | None = None

    def read(self, index: int) -> Tensor:
        if self._constants is None:
            self._constants = list(Encoder(self._load()).constants)
            if [(each.element_type, each.shape) for each in self._constants] != self._described:
                self._constants = []
        if self._constants:
            tensor = self._constants[index].read()
            if self._digests[index] in (None, digest_of(tensor).hex()):
                return tensor
        self._forget()
        raise Fail(
            "The cached graph no longer matches what the model loads as, and has been removed. "
            "Create the session again."
        )


def _version(distribution: str | None) -> str | None:
    try:
        return metadata.version(distribution) if distribution else None
    except metadata.PackageNotFoundError:
        return None


def _key(files: ModelFiles, variant: object) -> object:
    options = files.options
    return [
        [metadata.version(name) for name in ("ortcore", "onnx")],
        files.digest(),
        variant,
        sorted(options.dimensions_by_name.items()),
        sorted(options.dimensions_by_denotation.items()),
        sorted((name, digest_of(each.read())) for name, each in options.initializers.items()),
    ]
