"""A model's inputs and outputs, and the checks of what callers give for them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from ortcore._api.arguments import as_count, is_iterable
from ortcore._execution.results import conforms, describe_data, describe_shape, describe_type, fits
from ortcore._loading import Model
from ortcore._loading.hints import is_scalar, without_shape
from ortcore._spelling import closest
from ortcore.errors import InvalidArgument, InvalidType
from ortcore_providers import Data, OptionalType, SparseType, Tensor, TensorType, ValueType
from ortcore_providers._for_core import Dimension


@dataclass(frozen=True, slots=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    """Its name."""
    type: str
    """Its type in ONNX's notation, such as `tensor(float)`."""
    shape: list[Dimension]
    """A size, a name or None for each dimension. It is empty if the rank is unknown."""


class Signature:
    """The names and types of a model's inputs and outputs."""

    def __init__(self, model: Model) -> None:
        self.inputs = {value.name: value.type for value in model.graph.inputs}
        self.overridable = frozenset(value.name for value in model.defaults)
        self.without_default = [name for name in self.inputs if name not in self.overridable]
        """The inputs that have no default."""
        self.outputs = dict(model.outputs)
        self.output_names = [name for name, _ in model.outputs]
        self._required = [
            name for name in self.without_default if not isinstance(self.inputs[name], OptionalType)
        ]
        # These take a tensor of any rank, as in onnxruntime.
        self.scalars = [name for name, declared in self.inputs.items() if is_scalar(declared)]
        # A file's own output shapes are often stale, so only inferred ones may refuse a binding,
        # and only if they hold for every feed.
        self._inferred = {
            name: without_shape(value.type) if self.scalars else value.type
            for name, value in zip(self.output_names, model.graph.outputs, strict=True)
        }

    def input_type(self, name: str) -> ValueType:
        if name not in self.inputs:
            raise _unknown("input", name, self.without_default)
        return self.inputs[name]

    def output_type(self, name: str) -> ValueType:
        if not isinstance(name, str) or name not in self.outputs:
            raise _unknown("output", name, list(self.outputs))
        return self.outputs[name]

    def check_input(self, name: str, data: Data) -> None:
        declared = self.input_type(name)
        _check(
            f"Input {name!r}", data, without_shape(declared) if name in self.scalars else declared
        )

    def checked_shapes(
        self, shapes: Mapping[str, Sequence[int]] | None
    ) -> dict[str, tuple[int, ...]]:
        """Check the `input_shapes` of `explain`, and return them as tuples."""
        if not isinstance(shapes, Mapping | None):
            raise InvalidType(
                f"input_shapes is {shapes!r}, but must be a dict from names to shapes."
            )
        checked = {}
        for name, given in (shapes or {}).items():
            declared = self.input_type(name)
            if not isinstance(given, list | tuple):
                raise InvalidType(f"The shape of {name!r} is {given!r:.80}, not a list of sizes.")
            checked[name] = tuple(as_count(size, f"A size of {name!r}") for size in given)
            if not isinstance(declared, TensorType) or not fits(checked[name], declared.shape):
                raise InvalidArgument(
                    f"Input {name!r} is given the shape {list(checked[name])}, but the model "
                    f"declares {describe_type(declared)}."
                )
        return checked

    def first_non_scalar(self, inputs: Mapping[str, Data]) -> str | None:
        """Name an input that is declared with no dimensions, but has some in `inputs`."""
        for name in self.scalars:
            if isinstance(data := inputs.get(name), Tensor) and data.shape:
                return name
        return None

    def check_output(self, name: str, data: Data) -> None:
        """With None for `data`, check the name alone."""
        self.output_type(name)
        if data is not None:
            _check(f"The buffer for output {name!r}", data, self._inferred[name])

    def check_complete(self, names: Collection[str]) -> None:
        if missing := [name for name in self._required if name not in names]:
            wanted = ", ".join(f"{name!r} ({describe_type(self.inputs[name])})" for name in missing)
            raise InvalidArgument(f"Missing input: {wanted}. Given: {_listed(names)}.")

    def requested(self, names: Sequence[str] | None) -> Sequence[str]:
        """Check the `output_names` of a run. None or an empty list means all."""
        if isinstance(names, str) or not (names is None or is_iterable(names)):
            raise InvalidType(f"output_names is {names!r}, but must be a list of names or None.")
        names = [] if names is None else list(names)
        for name in names:
            self.output_type(name)
        return names or self.output_names


def node_arg(name: str, declared: ValueType) -> NodeArg:
    inner = declared.element if isinstance(declared, OptionalType) else declared
    shape = inner.shape if isinstance(inner, TensorType | SparseType) else None
    return NodeArg(name, str(declared), list(shape or ()))


def _check(subject: str, data: Data, declared: ValueType) -> None:
    if conforms(data, declared):
        return
    if isinstance(declared, OptionalType):
        declared = declared.element
    if not isinstance(data, Tensor) or not isinstance(declared, TensorType):
        raise InvalidArgument(
            f"{subject} is {describe_data(data)}, but the model declares {describe_type(declared)}."
        )
    if data.element_type is not declared.element_type:
        wanted = declared.element_type
        remedy = "str" if not wanted.bits else repr(str(wanted))
        raise InvalidArgument(
            f"{subject} is {data.element_type}, but the model declares {wanted}. "
            f"Convert it with .astype({remedy})."
        )
    shape = declared.shape or ()
    shapes = (
        f"{subject} has the shape {list(data.shape)}, "
        f"but the model declares {describe_shape(shape)}"
    )
    if len(data.shape) != len(shape):
        raise InvalidArgument(f"{shapes}: its rank is {len(data.shape)}, not {len(shape)}.")
    axis = next(axis for axis, size in enumerate(shape) if not fits([data.shape[axis]], [size]))
    raise InvalidArgument(f"{shapes}: axis {axis} has size {data.shape[axis]}, not {shape[axis]}.")


def _unknown(role: str, name: object, known: Sequence[str]) -> InvalidArgument:
    message = f"The model has no {role} {name!r}."
    if near := closest(str(name), known, 1):
        message += f" Did you mean {near[0]!r}?"
    return InvalidArgument(f"{message} Its {role}s are: {_listed(known)}.")


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
