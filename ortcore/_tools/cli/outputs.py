"""A run's outputs as JSON and as files."""

from __future__ import annotations

import json
import math
import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ortcore import SparseTensor
from ortcore._tools.cli.terminal import JSON_VERSION
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, ElementType

_MAX_STEM = 100


def as_json(value: Any) -> Any:
    """Return a result as strict JSON can hold it, with NaN and the infinities as text."""
    if isinstance(value, SparseTensor):
        sparse = value._checked()
        return {
            "format": sparse.format,
            "dense_shape": list(sparse.dense_shape),
            "values": as_json(sparse.values.numpy()),
            "indices": [as_json(indices.numpy()) for indices in sparse.indices],
        }
    if isinstance(value, np.ndarray):
        is_simple = value.dtype.kind in "biuO" or (
            value.dtype.kind == "f" and np.isfinite(value).all()
        )
        return value.tolist() if is_simple else as_json(value.tolist())
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, complex):
        return as_json([value.real, value.imag])
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_outputs(outputs: Mapping[str, Any], target: Path) -> dict[str, Path]:
    """Write to a file of a known suffix, or else into a folder. Return where each output went."""
    suffix = target.suffix.lower()
    if suffix == ".npz":
        _write_archive(outputs, target)
    elif suffix == ".json":
        _write_json(outputs, target)
    elif suffix in (".npy", ".pb"):
        _write_only(outputs, target)
    else:
        target.mkdir(parents=True, exist_ok=True)
        return {
            name: _write_one(name, outputs[name], target / stem)
            for name, stem in file_stems(outputs).items()
        }
    return dict.fromkeys(outputs, target)


def file_stems(names: Iterable[str]) -> dict[str, str]:
    """Return, for each name, one that stays in its folder and differs in more than case."""
    stems: dict[str, str] = {}
    taken = set()
    for name in names:
        stem = wanted = re.sub(r"[^A-Za-z0-9_.-]", "_", name).strip("._-")[:_MAX_STEM] or "output"
        number = 1
        while stem.lower() in taken:
            number += 1
            stem = f"{wanted}_{number}"
        taken.add(stem.lower())
        stems[name] = stem
    return stems


def _for_npy(value: Any) -> Array | None:
    """Return an array that np.load reads back without pickle, if there is one."""
    if not isinstance(value, np.ndarray):
        return None
    if value.dtype == object:
        text = value.astype(str)  # This drops trailing NULs.
        return text if text.tolist() == value.tolist() else None
    return value if ElementType.of(value.dtype) < ElementType.BFLOAT16 else None


def _write_one(name: str, value: Any, stem: Path) -> Path:
    if (array := _for_npy(value)) is not None:
        _write_npy(array, path := Path(f"{stem}.npy"))
    elif isinstance(value, np.ndarray):
        _write_pb(name, value, path := Path(f"{stem}.pb"))
    else:
        _write_json({name: value}, path := Path(f"{stem}.json"))
    return path


def _write_only(outputs: Mapping[str, Any], path: Path) -> None:
    suffix, remedy = path.suffix.lower(), "Write to a folder or a .json file."
    if len(outputs) != 1:
        raise InvalidArgument(
            f"A {suffix} file holds one output, but the model has {len(outputs)}. {remedy}"
        )
    ((name, value),) = outputs.items()
    if suffix == ".pb" and isinstance(value, np.ndarray):
        _write_pb(name, value, path)
    elif (array := _for_npy(value)) is not None:
        _write_npy(array, path)
    else:
        raise InvalidArgument(f"A {suffix} file cannot hold the output {name!r}. {remedy}")


def _write_npy(array: Array, path: Path) -> None:
    with path.open("wb") as file:  # Given a path, np.save would add ".npy" to ".NPY".
        np.save(file, array, allow_pickle=False)


def _write_pb(name: str, array: Array, path: Path) -> None:
    from onnx import numpy_helper

    path.write_bytes(numpy_helper.from_array(array, name).SerializeToString())


def _write_json(outputs: Mapping[str, Any], path: Path) -> None:
    document = {"version": JSON_VERSION, "outputs": as_json(dict(outputs))}
    path.write_text(json.dumps(document, allow_nan=False) + "\n", encoding="ascii")


def _write_archive(outputs: Mapping[str, Any], path: Path) -> None:
    arrays = {}
    for name, stem in file_stems(outputs).items():
        if (array := _for_npy(outputs[name])) is None:
            raise InvalidArgument(
                f"A .npz file cannot hold the output {name!r}. Write to a folder or a .json file."
            )
        arrays[stem] = array
    # Not np.savez, which would take an output named "file" for its own argument.
    with zipfile.ZipFile(path, "w") as archive:
        for stem, array in arrays.items():
            with archive.open(f"{stem}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
