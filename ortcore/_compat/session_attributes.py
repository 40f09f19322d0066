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


def _result_of(method: str) -> _Derived:
    """It skips a subclass's override of the method, which may well read the attribute."""

    def derive(session: object) -> object:
        from ortcore._api.session.inference_session import InferenceSession

        return getattr(InferenceSession, method)(session)

    return _Derived(derive)


def _model_bytes(session: Any) -> bytes | None:
    source = session._ortcore.recipe.source
    return source if isinstance(source, bytes) else None


class Underscored:
    __slots__ = ()

    _inputs_meta = _result_of("get_inputs")
    _model_bytes = _Derived(_model_bytes)
    _model_meta = _result_of("get_modelmeta")
    _outputs_meta = _result_of("get_outputs")
    _overridable_initializers = _result_of("get_overridable_initializers")
    _provider_options = _result_of("get_provider_options")
    _providers = _result_of("get_providers")
    _sess_options = _result_of("get_session_options")
