"""The attributes of onnxruntime's session that are private in name, but that clients read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class _Derived:
    """A property, except that a subclass may store something of its own under the name."""

    def __init__(self, derive: Callable[[Any], object]) -> None:
        self._derive = derive

    def __get__(self, session: object, owner: type | None = None) -> Any:
        return self if session is None else self._derive(session)


def _model_bytes(session: Any) -> bytes | None:
    source = session._recipe.source
    return source if isinstance(source, bytes) else None


class Underscored:
    __slots__ = ()

    _inputs_meta = _Derived(lambda session: session.get_inputs())
    _model_bytes = _Derived(_model_bytes)
    _model_meta = _Derived(lambda session: session.get_modelmeta())
    _outputs_meta = _Derived(lambda session: session.get_outputs())
    _overridable_initializers = _Derived(lambda session: session.get_overridable_initializers())
    _provider_options = _Derived(lambda session: session.get_provider_options())
    _providers = _Derived(lambda session: session.get_providers())
    _sess_options = _Derived(lambda session: session.get_session_options())
