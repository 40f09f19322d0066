"""The role of a provider that leads to another runtime's providers and native libraries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ortcore_providers._contract.roles import Provider


class Bridge(Provider):
    """A provider that also offers what another runtime can reach.

    The core asks each bridge in turn, and takes the first answer that is not None. It calls these
    methods only when the user has asked for something that no installed provider offers. Each may
    raise `Unavailable`, with the remedy, if the other runtime is missing.
    """

    listed = False

    def find_provider(self, name: str) -> Provider | None:
        """Return the other runtime's provider called `name`, for a name in `providers=`."""
        return None

    def load_provider_library(self, name: str, path: str) -> Sequence[Provider] | None:
        """Load a native provider library under `name`, and return its providers.

        This serves `register_execution_provider_library`. Raise `Fail` if the library is broken.
        """
        return None

    def unload_provider_library(self, name: str) -> None:
        """Undo one `load_provider_library`, or raise `Fail` if the library is still in use."""

    def load_operator_libraries(self, paths: Sequence[str]) -> Provider | None:
        """Return a provider that describes and runs the operators of these libraries only.

        This serves `SessionOptions.register_custom_ops_library`. The provider comes last in the
        sessions that registered the libraries, and no other session sees it. Raise `Fail` if a
        library is broken.
        """
        return None

    def open_model(
        self, path: str, options: Any, threads: int
    ) -> Callable[[Mapping[str, Any]], list[Any]] | None:
        """Load a model file in the other runtime alone, for `ortcore bench` and `ortcore diff`.

        Args:
            path: The model's file.
            options: An instance of this provider's `options`.
            threads: How many threads one run may use, or 0 for the runtime's default.

        Returns:
            A function from a feed to all the outputs, both as `InferenceSession.run` has them.
        """
        return None
