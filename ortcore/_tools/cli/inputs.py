"""The feed for `run`, `bench` and `diff`: from files, or else random."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import typer

from ortcore import InferenceSession
from ortcore._api.session.feeds import read_feed, to_python
from ortcore._execution.results import describe_data
from ortcore._tools.cli.input_files import read_files
from ortcore._tools.cli.shapes import InputSizes
from ortcore.errors import InvalidArgument
from ortcore_providers import Array, ElementType, OptionalType, Tensor, TensorType, ValueType
from ortcore_providers._for_core import byte_count

InputOption = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A .npy, .npz, .pb or .json file. Repeatable. With none, inputs are random.",
    ),
]
RandomOption = Annotated[
    bool, typer.Option("--random", help="Make up the inputs that the files leave out.")
]
SeedOption = Annotated[int, typer.Option(min=0, metavar="N", help="The seed of random inputs.")]

_WORDS = ("red", "green", "blue", "cat", "dog", "runs", "sleeps", "the")


@dataclass(frozen=True, slots=True)
class Inputs:
    feed: dict[str, Any]
    described: list[dict[str, Any]]
    """The name and type of each, and whether it is random."""


def gather_inputs(
    session: InferenceSession,
    files: Sequence[str] | None,
    sizes: InputSizes,
    fill: bool,
    seed: int,
    lowest: int = 0,
    dynamic_size: int = 1,
) -> Inputs:
    """Read the inputs from files. With no files, or with `fill`, the missing ones are random.

    Dynamic sizes are then `dynamic_size`, and random floats are between `lowest` and 1.
    """
    signature = session._ortcore.signature
    data = read_feed(read_files(files or (), signature), signature, session._ortcore.registry)
    shapes = {name: each.shape for name, each in data.items() if isinstance(each, Tensor)}
    sizes.check(shapes)
    sizes.learn(shapes)
    given = set(data)
    random = np.random.default_rng(seed)
    for name, declared in signature.inputs.items():
        if name in given or name in signature.overridable or isinstance(declared, OptionalType):
            continue
        if files and not fill:
            raise InvalidArgument(
                f"No file gives the input {name!r}. Add --input {name}=FILE, or --random."
            )
        shape = sizes.of(name, dynamic_size)
        data[name] = Tensor.from_numpy(_random(name, declared, shape, random, lowest))
    described = [
        {"name": name, "type": describe_data(each), "random": name not in given}
        for name, each in data.items()
    ]
    return Inputs({name: to_python(each) for name, each in data.items()}, described)


def _random(
    name: str,
    declared: ValueType,
    shape: tuple[int, ...] | None,
    random: np.random.Generator,
    lowest: int,
) -> Array:
    if not isinstance(declared, TensorType):
        raise InvalidArgument(
            f"Input {name!r} is {declared}, which cannot be made up. Add --input {name}=FILE."
        )
    if shape is None:
        raise InvalidArgument(f"Input {name!r} has no declared rank. Add --shape {name}=2x3, say.")
    byte_count(ElementType.COMPLEX128, shape)  # Refuses a shape that would overflow.
    element_type = declared.element_type
    if element_type is ElementType.STRING:
        return np.array(random.choice(_WORDS, shape), object)
    if "float" in str(element_type) or "complex" in str(element_type):
        floats = lowest + (1 - lowest) * random.random(shape, np.float32)
        return np.asarray(floats).astype(element_type.dtype)
    # Integers are mostly indices or masks, for which 0 and 1 are nearly always in range.
    return random.integers(2, size=shape, dtype=np.int8).astype(element_type.dtype)
