"""`--shape` and `--dim`, which give sizes to a model's dynamic dimensions."""

from __future__ import annotations

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated

import typer

from ortcore._api.session.signature import Signature
from ortcore._execution.results import describe_shape, describe_type, fits
from ortcore.errors import InvalidArgument
from ortcore_providers import TensorType

ShapeOption = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="INPUT=2x3", help="The shape of one input. Repeatable."),
]
DimOption = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME=SIZE", help="The size of a named dimension. Repeatable."),
]

_SIZE = re.compile(r"[0-9]{1,18}")


class InputSizes:
    """What the user has said about the inputs' shapes, checked against the model."""

    def __init__(
        self, signature: Signature, shapes: Sequence[str] | None, dims: Sequence[str] | None
    ) -> None:
        self._signature = signature
        self._declared = {
            name: each.shape
            for name, each in signature.inputs.items()
            if isinstance(each, TensorType)
        }
        self.dimensions = {name: self._dimension(name, text) for name, text in _pairs("dim", dims)}
        self.shapes = {name: self._shape(name, text) for name, text in _pairs("shape", shapes)}
        self.learn(self.shapes)
        self._made_up: dict[str, str] = {}  # What was made up, by the flag that would set it.

    def learn(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Take the sizes of named dimensions from inputs whose shapes are known."""
        for name, shape in shapes.items():
            for dimension, size in zip(self._declared.get(name) or (), shape, strict=False):
                if isinstance(dimension, str):
                    self.dimensions.setdefault(dimension, size)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse inputs whose real shapes contradict what was asked for."""
        for name, shape in shapes.items():
            asked = self.shapes.get(name) or [
                self.dimensions.get(each) if isinstance(each, str) else each
                for each in self._declared.get(name) or shape
            ]
            if not fits(shape, asked):
                raise InvalidArgument(
                    f"The file gives {name!r} the shape {list(shape)}, but --shape and --dim ask "
                    f"for {describe_shape(asked)}."
                )

    def of(self, name: str, default: int | None = None) -> tuple[int, ...] | None:
        """Return an input's shape with `default` for dynamic sizes, or None if it is unknown."""
        if name in self.shapes:
            return self.shapes[name]
        if (declared := self._declared.get(name)) is None:
            return None
        sizes = [
            each if isinstance(each, int) else self.dimensions.get(each or "", default)
            for each in declared
        ]
        if None in sizes:
            return None
        is_open = [not (isinstance(each, int) or each in self.dimensions) for each in declared]
        made_up = list(itertools.compress(declared, is_open))
        if all(made_up):
            for each in map(str, made_up):
                self._made_up.setdefault(f"--dim {shlex.quote(each)}=SIZE", f"{each} = {default}")
        else:  # Only --shape can set a size that has no name, and it sets the others too.
            parts = ("SIZE" if o else str(size) for o, size in zip(is_open, sizes, strict=True))
            flag = f"--shape {shlex.quote(name)}={'x'.join(parts)}"
            self._made_up.setdefault(flag, f"{name!r} of shape {sizes}")
        return tuple(size or 0 for size in sizes)

    def note(self) -> str:
        """Say which sizes `of` has made up, if any, and how to set them."""
        if not self._made_up:
            return ""
        return (
            f"The model leaves sizes open, so this run made up "
            f"{', '.join(self._made_up.values())}. For others, add {' '.join(self._made_up)}."
        )

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Add `note` to an error."""
        try:
            yield
        except Exception as error:
            if note := self.note():
                error.add_note(note)
            raise

    def _dimension(self, name: str, text: str) -> int:
        shapes = [shape or () for shape in self._declared.values()]
        known = dict.fromkeys(each for shape in shapes for each in shape if isinstance(each, str))
        if name not in known:
            raise InvalidArgument(
                f"The inputs have no dimension named {name!r}. "
                f"They have: {', '.join(map(repr, known)) or 'none'}."
            )
        if not _SIZE.fullmatch(text):
            raise InvalidArgument(f"--dim {name} is {text!r}, but must be a size, such as 16.")
        return int(text)

    def _shape(self, name: str, text: str) -> tuple[int, ...]:
        declared = self._signature.input_type(name)
        inner = text.strip("[]() ")
        parts = [part.strip() for part in re.split("[x,]", inner)] if inner else []
        if not all(map(_SIZE.fullmatch, parts)):
            raise InvalidArgument(f"--shape {name} is {text!r}, but must be sizes, such as 1x16.")
        shape = tuple(map(int, parts))
        if not isinstance(declared, TensorType) or not fits(shape, declared.shape or None):
            raise InvalidArgument(
                f"--shape {name} is {list(shape)}, but the model declares "
                f"{describe_type(declared)}."
            )
        return shape


def _pairs(option: str, texts: Sequence[str] | None) -> Iterable[tuple[str, str]]:
    pairs = {}
    for text in texts or ():
        name, equals, value = text.rpartition("=")
        if not equals:
            raise InvalidArgument(f"--{option} is {text!r}, but must be a name, '=' and a value.")
        if name in pairs:
            raise InvalidArgument(f"--{option} is given twice for {name!r}.")
        pairs[name] = value
    return pairs.items()
