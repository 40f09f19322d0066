"""Converts the settings that users write, often as strings, to a provider's typed options."""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from ortcore.errors import InvalidArgument
from ortcore_providers import Provider

_FLAGS = {"1": True, "true": True, "0": False, "false": False}
_EXPECTED = {bool: "1, 0, true or false", int: "an integer", float: "a number", str: "text"}


def schema_fault(schema: type) -> str | None:
    """Say why `schema` cannot be a provider's `options`, or return None."""
    if not (isinstance(schema, type) and dataclasses.is_dataclass(schema)):
        return f"its options are {schema!r}, where a dataclass is expected"
    try:
        kinds = _kinds(schema)
        schema()
    except Exception as error:
        return f"its options cannot be made from their defaults: {type(error).__name__}: {error}"
    for name, kind in kinds.items():
        if kind not in _EXPECTED and typing.get_origin(kind) is not Literal:
            return f"its option {name} is {kind}, not bool, int, float, str or a Literal"
    return None


def parse_options(provider: Provider, settings: Mapping[str, Any]) -> tuple[Any, int | None]:
    """Return the provider's options, and `device_id`, which every provider accepts."""
    kinds = _kinds(provider.options)
    accepted = {"device_id": int, **kinds}
    values: dict[str, Any] = {}
    if rest := _field_for_the_rest(provider.options):
        others = {name: given for name, given in settings.items() if name not in accepted}
        values[rest] = {str(name): str(each) for name, each in others.items() if each is not None}
        settings = {name: given for name, given in settings.items() if name in accepted}
    for name, given in settings.items():
        if name not in accepted:
            raise InvalidArgument(
                f"{provider.name} has no option {name!r}. It has: {', '.join(sorted(accepted))}."
            )
        if given is not None:
            values[name] = _convert(f"Option {name!r} of {provider.name}", given, accepted[name])
    try:
        given = {name: value for name, value in values.items() if name in kinds or name == rest}
        options = provider.options(**given)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"Bad options for {provider.name}: {error}") from error
    return options, values.get("device_id")


def option_names(provider: Provider) -> list[str]:
    return list(_kinds(provider.options))


def options_as_text(options: Any) -> dict[str, str]:
    """Return typed options as strings, in the form that onnxruntime reports."""
    values = dataclasses.asdict(options)
    schema: type = type(options)
    if rest := _field_for_the_rest(schema):
        values |= values.pop(rest)
    return {
        name: str(int(value) if isinstance(value, bool) else value)
        for name, value in values.items()
        if value is not None
    }


@functools.lru_cache  # Evaluating annotations takes as long as loading a small model.
def _kinds(schema: type) -> Mapping[str, Any]:
    """Return the type of each field that is one option."""
    hints, rest = typing.get_type_hints(schema), _field_for_the_rest(schema)
    names = [field.name for field in dataclasses.fields(schema) if field.name != rest]
    return {name: _without_none(hints[name]) for name in names}


@functools.lru_cache
def _field_for_the_rest(schema: type) -> str | None:
    """Return the name of the field that collects all other settings, if there is one."""
    hints = typing.get_type_hints(schema)
    return next((name for name, kind in hints.items() if kind == dict[str, str]), None)


def _without_none(kind: Any) -> Any:
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        members = [member for member in typing.get_args(kind) if member is not types.NoneType]
        return members[0] if len(members) == 1 else kind
    return kind


def _convert(subject: str, given: object, kind: Any) -> Any:
    text = str(given)
    try:
        if typing.get_origin(kind) is Literal:
            choices = {str(choice): choice for choice in typing.get_args(kind)}
            expected = f"one of {', '.join(choices)}"
            return choices[text]
        expected = _EXPECTED[kind]
        return _FLAGS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        raise InvalidArgument(f"{subject} is {given!r}, but must be {expected}.") from None
