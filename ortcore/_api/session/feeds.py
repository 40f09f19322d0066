"""Converts what a caller feeds into a run's data, and its results back into Python objects."""

from __future__ import annotations

import contextvars
from collections.abc import Mapping
from typing import Any

import numpy as np

from ortcore._api import devices, values
from ortcore._api.session.signature import Signature
from ortcore._discovery.registry import Registry
from ortcore._execution.delivery import writable_array
from ortcore._memory.device import owner_of
from ortcore.errors import InvalidArgument, InvalidType, OutOfMemory
from ortcore_providers import (
    Array,
    Data,
    ElementType,
    MapType,
    OptionalType,
    SequenceType,
    Sparse,
    Tensor,
    TensorType,
    ValueType,
)


def read_feed(
    feed: Mapping[str, Any], signature: Signature, registry: Registry, what: str = "input_feed"
) -> dict[str, Data]:
    if not isinstance(feed, Mapping):
        raise InvalidType(
            f"{what} is a {type(feed).__name__}, but must be a dict from input names to arrays."
        )
    inputs = {}
    for name, given in feed.items():
        declared = signature.input_type(name)
        try:
            inputs[name] = _to_data(given, declared, registry)
        except InvalidArgument as error:
            raise type(error)(f"Input {name!r}: {error}") from None
        except MemoryError as error:
            raise OutOfMemory(f"Input {name!r} cannot be made dense: {error}") from None
        signature.check_input(name, inputs[name])
    return inputs


def to_python(data: Data) -> Any:
    """Return a result, which must have been delivered to the host, as `run` gives it."""
    if isinstance(data, Tensor):
        return writable_array(data)
    if isinstance(data, list):
        return [to_python(item) for item in data]
    if isinstance(data, Sparse):
        return values.SparseTensor(
            data, owner_of(data.values.buffer) or devices.default_registry().host
        )
    return dict(data) if isinstance(data, dict) else data


def _to_data(given: Any, declared: ValueType, registry: Registry) -> Data:
    if given is None:
        return None
    if isinstance(given, np.ndarray | np.generic):
        if type(given).__name__ == "MaskedArray" and np.ma.is_masked(given):
            raise InvalidArgument("It has masked elements. Give them a value with .filled().")
        return Tensor.from_numpy(given)
    if isinstance(given, values.OrtValue | values.SparseTensor):
        return given._data if isinstance(given, values.OrtValue) else given._checked()
    if values.is_dlpack_object(given):
        return values.from_dlpack_object(given, registry)
    match declared:
        case OptionalType(element):
            return _to_data(given, element, registry)
        case SequenceType(element) if isinstance(given, list | tuple):
            return [_to_data(item, element, registry) for item in given]
        case MapType(key, TensorType(element_type)) if isinstance(given, Mapping):
            keys = _from_literal(list(given), key).tolist()
            items = _from_literal(list(given.values()), element_type).tolist()
            return dict(zip(keys, items, strict=True))
        case TensorType(element_type):
            if isinstance(given, list | tuple | range | int | float | complex | str | bytes):
                return Tensor.from_numpy(_from_literal(given, element_type))
            if hasattr(given, "__array__"):
                return Tensor.from_numpy(np.asarray(given))
    raise InvalidType(f"It is a {type(given).__name__}, but the model declares {declared}.")


def _from_literal(given: Any, element_type: ElementType) -> Array:
    """Convert Python values to the model's element type, refusing any that it cannot hold."""
    if element_type is ElementType.STRING:
        return Tensor.from_numpy(np.array(given, object)).numpy()
    try:
        literal = np.array(given)
    except ValueError:
        raise InvalidArgument("Its nested lists differ in length, so it has no shape.") from None
    if element_type in (ElementType.INT64, ElementType.UINT64) and literal.dtype.kind == "f":
        literal = np.array(given, object)  # As floats, huge integers in the mix would be rounded.
    elif literal.dtype.kind in "OSUT" or (literal.dtype.kind == "c" != element_type.dtype.kind):
        raise InvalidArgument(f"It holds {given!r:.60}, but the model declares {element_type}.")
    try:
        # In a context of its own, since Ctrl-C could otherwise leave NumPy's errors ignored.
        cast = np.errstate(invalid="ignore", over="ignore")(literal.astype)
        array: Array = contextvars.copy_context().run(cast, element_type.dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgument(f"It holds a value that {element_type} cannot: {error}.") from None
    if "float" in str(element_type) or "complex" in str(element_type):
        changed = np.isfinite(literal) & ~np.isfinite(array)
    else:
        changed = array != literal
    if changed.any():
        raise InvalidArgument(f"It holds {literal[changed][0]}, which {element_type} cannot.")
    return array
