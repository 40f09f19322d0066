"""A model's inputs, outputs and initializers, as the file declares them and the caller adjusts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ortcore._loading import hints
from ortcore._loading.model import LoadOptions
from ortcore._loading.parsing.messages import GraphProto, ValueInfoProto
from ortcore._loading.parsing.protos import element_type_from, type_from
from ortcore._loading.parsing.records import RawGraph
from ortcore.errors import InvalidArgument, InvalidGraph
from ortcore_providers import Constant, SparseType, TensorType, Value, ValueType


def check_replacements(graph: GraphProto, replacements: Mapping[str, Constant]) -> None:
    if not replacements:
        return
    stored = {dense.name: (dense.data_type, dense.dims) for dense in graph.initializer}
    stored |= {s.values.name: (s.values.data_type, s.dims) for s in graph.sparse_initializer}
    for name, given in replacements.items():
        if name not in stored:
            raise InvalidArgument(
                f"An initializer {name!r} was added to the session's options, but the model has "
                f"none of that name. Its first are {list(stored)[:5]}."
            )
        number, shape = stored[name]
        element_type = element_type_from(number, f"Initializer {name!r}")
        if (given.element_type, given.shape) != (element_type, tuple(shape.tolist())):
            raise InvalidArgument(
                f"The initializer {name!r} in the session's options is {given.element_type} of "
                f"shape {list(given.shape)}, but the model's is {element_type} of shape "
                f"{shape.tolist()}."
            )


def inputs(
    graph: GraphProto, raw: RawGraph, options: LoadOptions, *, overridable: bool
) -> tuple[tuple[Value, ...], dict[Value, Constant]]:
    """Return the inputs, and the defaults of those that have one."""
    values, defaults = [], {}
    for info, name, declared in zip(graph.input, raw.inputs, raw.input_types, strict=True):
        default = raw.initializers.get(name)
        if default is not None and not overridable:
            continue
        if declared is None and default is not None:
            declared = TensorType(default.element_type, default.shape)
        if declared is None:
            raise InvalidGraph(f"Input {name!r} has no type, or no element type.")
        if isinstance(declared, SparseType) and default is not None:
            declared = TensorType(declared.element_type, declared.shape)
        if options.any_rank and hints.is_scalar(declared):
            declared = hints.without_shape(declared)
        value = Value(name, _with_overrides(info, declared, options))
        values.append(value)
        if default is not None:
            stored = TensorType(default.element_type, default.shape)
            if not hints.same_kind(value.type, stored) or hints.conflict(value.type, stored):
                raise InvalidGraph(
                    f"Input {name!r} is declared as {value.type} of shape {value.shape}, but its "
                    f"initializer is {stored} of shape {stored.shape}."
                )
            defaults[value] = default
    return tuple(values), defaults


def outputs(
    graph: GraphProto, results: Sequence[Value], options: LoadOptions
) -> tuple[tuple[str, ValueType], ...]:
    """Return the outputs as declared, completed and corrected by what has been inferred."""
    described = []
    for info, value in zip(graph.output, results, strict=True):
        name = info.name
        declared = type_from(info.type, f"Output {name!r}")
        if isinstance(declared, SparseType) and value.constant is not None:
            declared = None  # A sparse initializer, which has been made dense.
        if declared is not None and not hints.same_kind(declared, value.type):
            raise InvalidGraph(
                f"Output {name!r} is declared with type {declared}, but is a {value.type}."
            )
        described.append((name, _completed(declared, value, options)))
    return tuple(described)


def _completed(declared: ValueType | None, value: Value, options: LoadOptions) -> ValueType:
    if declared is None or hints.conflict(declared, value.type):
        return value.type
    if not isinstance(declared, TensorType) or value.shape is None:
        return declared
    if declared.shape is None:
        return value.type
    shape = []
    for size, inferred in zip(declared.shape, value.shape, strict=True):
        # An override by denotation does not say which names it has fixed.
        is_fixed = options.dimensions_by_denotation and isinstance(inferred, int)
        is_open = size is None or size in options.dimensions_by_name
        shape.append(inferred if is_fixed or is_open else size)
    return replace(declared, shape=tuple(shape))


def _with_overrides(info: ValueInfoProto, declared: ValueType, options: LoadOptions) -> ValueType:
    if not isinstance(declared, TensorType) or declared.shape is None:
        return declared
    shape = list(declared.shape)
    by_denotation = {key.lower(): size for key, size in options.dimensions_by_denotation.items()}
    for axis, dimension in enumerate(info.type.tensor_type.shape.dim):
        for size in (
            by_denotation.get(dimension.denotation.lower()),
            options.dimensions_by_name.get(dimension.dim_param),
        ):
            if size is None:
                continue
            if not 0 <= size < 2**63 or (isinstance(shape[axis], int) and shape[axis] != size):
                raise InvalidArgument(
                    f"A free dimension override sets axis {axis} of input {info.name!r} to {size}, "
                    f"which is out of range or at odds with its size {shape[axis]!r}."
                )
            shape[axis] = size
    return replace(declared, shape=tuple(shape))
