"""Reading a model's inputs from files. Nothing in a file is ever unpickled or followed."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortcore._api.session.signature import Signature
from ortcore.errors import InvalidArgument, OrtError
from ortcore_providers import ElementType, MapType, OptionalType, SequenceType, ValueType

Entries = list[tuple[str | None, Any]]
"""What a file holds: values, each with its input's name if the file gives one."""

_NON_FINITE = {"NaN": np.nan, "Infinity": np.inf, "-Infinity": -np.inf}


def read_files(arguments: Sequence[str], signature: Signature) -> dict[str, Any]:
    """Read each `[NAME=]FILE`. Return what to feed, not yet checked against the model."""
    feed: dict[str, Any] = {}
    for argument in arguments:
        for name, value in _read(*_split(argument, signature), signature):
            if name in feed:
                raise InvalidArgument(f"Input {name!r} is given twice; again in {argument!r}.")
            feed[name] = value
    return feed


def _split(argument: str, signature: Signature) -> tuple[str | None, Path]:
    """Both a name and a path may hold "=", so the model's own names decide where to split."""
    for name in sorted(signature.inputs, key=len, reverse=True):
        if argument.startswith(f"{name}="):
            return name, Path(argument.removeprefix(f"{name}=")).expanduser()
    if "=" in argument and not Path(argument).exists():
        signature.input_type(argument.partition("=")[0])
    return None, Path(argument)


def _read(name: str | None, path: Path, signature: Signature) -> Iterator[tuple[str, Any]]:
    readers = {".json": _json, ".npy": _numpy, ".npz": _numpy, ".pb": _protobuf}
    if (suffix := path.suffix.lower()) not in readers:
        raise InvalidArgument(f"The input {str(path)!r} is not a .npy, .npz, .pb or .json file.")
    guess = name or _guess_name(path, signature)
    try:
        entries = readers[suffix](path, signature.inputs.get(guess or ""))
    except (OrtError, OSError):
        raise
    except Exception as error:  # NumPy, zipfile, protobuf and json each have many of their own.
        raise InvalidArgument(f"Cannot read {str(path)!r} as a {suffix} file: {error}") from error
    if name is not None and len(entries) == 1:
        entries = [(name, entries[0][1])]
    elif name is not None:
        entries = [entry for entry in entries if entry[0] == name]
    if not entries:
        raise InvalidArgument(f"{str(path)!r} holds no input{f' {name!r}' if name else ''}.")
    for own_name, value in entries:
        if (chosen := own_name or guess) is None:
            raise InvalidArgument(
                f"{str(path)!r} does not say which input it is. Give it as NAME={path}, where "
                f"NAME is one of {', '.join(map(repr, signature.inputs)) or 'the inputs'}."
            )
        declared = signature.input_type(chosen)
        try:
            value = _from_json(value, declared) if suffix == ".json" else value
        except InvalidArgument as error:
            raise InvalidArgument(f"Input {chosen!r} of {str(path)!r}: {error}") from None
        yield chosen, value


def _guess_name(path: Path, signature: Signature) -> str | None:
    """The input that the file is named after, or else the only one."""
    required = signature.without_default
    if path.stem in signature.inputs:
        return path.stem
    numbered = re.fullmatch(r"input_([0-9]+)\.pb", path.name)  # As in ONNX's test data sets.
    if numbered and int(numbered[1]) < len(required):
        return required[int(numbered[1])]
    return required[0] if len(required) == 1 else None


def _numpy(path: Path, declared: ValueType | None) -> Entries:
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("it does not start as one. Write it with np.save or np.savez.")
        file.seek(0)
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return [(None, loaded)]
        if loaded.files == ["arr_0"]:  # What np.savez calls an array that was given no name.
            return [(None, loaded["arr_0"])]
        return list(loaded.items())


def _protobuf(path: Path, declared: ValueType | None) -> Entries:
    import onnx

    def to_array(tensor: onnx.TensorProto) -> Any:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("it refers to data in another file, which is not followed.")
        return onnx.numpy_helper.to_array(tensor)

    def to_list(sequence: onnx.SequenceProto) -> list[Any]:
        if sequence.sequence_values or sequence.map_values or sequence.optional_values:
            raise ValueError("it is a sequence of other things than tensors. Use JSON for that.")
        return [to_array(tensor) for tensor in sequence.tensor_values]

    content = path.read_bytes()
    if isinstance(declared, SequenceType):
        return [(None, to_list(onnx.SequenceProto.FromString(content)))]
    if isinstance(declared, OptionalType):
        optional = onnx.OptionalProto.FromString(content)
        if optional.HasField("tensor_value"):
            return [(None, to_array(optional.tensor_value))]
        is_list = optional.HasField("sequence_value")
        return [(None, to_list(optional.sequence_value) if is_list else None)]
    tensor = onnx.TensorProto.FromString(content)
    return [(tensor.name or None, to_array(tensor))]


def _json(path: Path, declared: ValueType | None) -> Entries:
    # Given bytes, json tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark.
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_unique, parse_float=_finite)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty.") from None
        found = error.doc[error.pos : error.pos + 20]
        raise ValueError(
            f"{error.msg} at line {error.lineno}, column {error.colno}, where it "
            f"{f'has {found!r}' if found else 'ends'}. JSON has no comments or trailing commas."
        ) from None
    if not isinstance(document, dict):
        return [(None, document)]
    is_map = isinstance(declared, MapType)
    if is_map and not any(isinstance(value, dict | list) for value in document.values()):
        return [(None, document)]
    return list(document.items())


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} comes twice.")
        found[key] = value
    return found


def _finite(text: str) -> float:
    if np.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is too large for any float.")
    return number


def _from_json(value: Any, declared: ValueType) -> Any:
    """Restore what JSON can only write as text: integer keys, NaN and the infinities."""
    if isinstance(declared, OptionalType):
        return _from_json(value, declared.element)
    if isinstance(declared, SequenceType):
        is_list = isinstance(value, list)
        return [_from_json(item, declared.element) for item in value] if is_list else value
    if isinstance(declared, MapType):
        if not isinstance(value, Mapping):
            return value
        return {
            _key(key, declared.key): _from_json(item, declared.value) for key, item in value.items()
        }
    if declared.element_type is ElementType.STRING:
        return value
    cells = np.array(value, object)
    flat = cells.reshape(-1)
    for index, cell in enumerate(flat):
        if isinstance(cell, str) and cell in _NON_FINITE:
            flat[index] = _NON_FINITE[cell]
        elif isinstance(cell, str | dict) or (cell is None and cells.ndim):
            position = [int(each) for each in np.unravel_index(index, cells.shape)]
            raise InvalidArgument(
                f"it has {json.dumps(cell):.40} at {position}, but the model declares "
                f"{declared.element_type}. Write a number, without quotes."
            )
    return cells.tolist()


def _key(text: str, element_type: ElementType) -> str | int:
    is_number = element_type is not ElementType.STRING and re.fullmatch(r"0|-?[1-9]\d{0,19}", text)
    return int(text) if is_number else text
