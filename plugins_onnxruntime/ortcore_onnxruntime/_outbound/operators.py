"""The operators that only a provider's `type_rules()` define, for onnxruntime's type inference."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ortcore_onnxruntime._outbound import core
from ortcore_providers import ElementType, TensorType, TypeRule

# A declaration in one of these domains would replace onnxruntime's own.
_HOST_DOMAINS = ("ai.onnx", "com.microsoft", "com.ms.")

_ReadAttribute: TypeAlias = Callable[[str], tuple[str, Any] | None]
_HostInput: TypeAlias = tuple[int, tuple[int | str | None, ...] | None]

_unknown_sizes = itertools.count()


class InferredOutput(NamedTuple):
    position: int
    type: int
    sizes: list[int]
    names: list[str]
    """An unknown size needs a name. Each is new, since onnxruntime takes equal names as equal."""


class ExportedOperator(NamedTuple):
    domain: str
    op_type: str
    rule: TypeRule

    def infer(
        self, inputs: Sequence[_HostInput | None], read: _ReadAttribute
    ) -> Iterator[InferredOutput]:
        """Yield the outputs whose rank the rule gives. onnxruntime accepts no type without one."""
        # onnxruntime shows a tensor of unknown rank as a scalar.
        types = [each and TensorType(ElementType(each[0]), each[1] or None) for each in inputs]
        try:
            outputs = self.rule(types, _Attributes(read))
        except Exception as error:  # onnxruntime drops the status that this becomes.
            core.warn(f"The type rule of {self.domain}.{self.op_type} refuses a node: {error!r}")
            raise
        for position, output in enumerate(outputs):
            if not isinstance(output, TensorType) or output.shape is None:
                continue
            if output.element_type > ElementType.FLOAT4E2M1:  # onnxruntime's numbers differ here.
                continue
            sizes = [size if isinstance(size, int) else -1 for size in output.shape]
            names = [f"ortcore_{next(_unknown_sizes)}" if size < 0 else "" for size in sizes]
            yield InferredOutput(position, output.element_type, sizes, names)


def export_operators(rules: Mapping[str, TypeRule]) -> list[ExportedOperator]:
    names = [(*operator.rpartition(".")[::2], rule) for operator, rule in rules.items()]
    return [
        ExportedOperator(domain, op_type, rule)
        for domain, op_type, rule in names
        if domain and not domain.startswith(_HOST_DOMAINS)
    ]


class _Attributes(Mapping[str, Any]):
    """A node's attributes, which onnxruntime gives by name but does not list."""

    def __init__(self, read: _ReadAttribute) -> None:
        self._read = read

    def __getitem__(self, name: str) -> Any:
        if (entry := self._read(name)) is None:
            raise KeyError(name)
        return core.attribute(*entry).value

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0
