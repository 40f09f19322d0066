"""Finds an operator by name, importing only the families that must be searched for it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

from ortcore_providers._errors import InvalidArgument
from ortcore_providers._imports import call_importing, import_atomically
from ortcore_providers._operators.rule import Family, Operator, Rule

# The families of each domain are searched in order, so those that most models use come first.
_FAMILIES = {
    "": """elementwise views movement matmul normalization reductions generators windows
        quantization resize indexing attention recurrent containers images signal training""",
    "ai.onnx.ml": "ml",
    "ai.onnx.preview": "attention",
    "ai.onnx.preview.training": "training",
    "com.microsoft": "microsoft",
    "ortcore": "elementwise attention",
}

_PRIMITIVES = """Abs Atan Cast Cos Erf Exp Floor Log Sin Sqrt Tanh Add Sub Mul Div Pow Mod Max Min
    Equal Less And Or Not Where BitwiseAnd BitwiseXor BitShift ReduceSum ReduceMax ReduceProd ArgMax
    CumSum TopK MatMul Reshape Shape Transpose Slice Concat Expand Gather Range ScatterElements"""
PRIMITIVES = frozenset(_PRIMITIVES.split())
"""The operators that the others are lowered to. A device that has these runs most models whole."""

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)
"""The operators that may draw random numbers, and so have a `seed`."""

_imported: dict[str, Operator] = {}


def _families(domain: str) -> Iterator[Family]:
    for name in _FAMILIES[domain].split():
        yield import_atomically(f"{__package__}.families.{name}").FAMILY


def _search(name: str) -> Operator | None:
    for family in _families(name.rpartition(".")[0]):
        _imported.update(family)
        if name in family:
            return family[name]
    return None


@functools.lru_cache(maxsize=1024)
def find(name: str) -> Operator | None:
    """Return what is known of an operator, given its name as in `Node.operator`."""
    if name.rpartition(".")[0] not in _FAMILIES:
        return None
    # One call for the whole search, since each one starts a thread.
    return _imported.get(name) or call_importing(functools.partial(_search, name))


class _Index(Mapping[str, Operator]):
    def __getitem__(self, name: str) -> Operator:
        if (operator := find(name)) is None:
            raise KeyError(name)
        return operator

    def __iter__(self) -> Iterator[str]:
        return iter(
            {name: 0 for domain in _FAMILIES for each in _families(domain) for name in each}
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)


OPERATORS: Mapping[str, Operator] = _Index()
"""The operators that have a type and shape rule. The keys are as in `Node.operator`.

They are ONNX's, except for control flow; the com.microsoft operators that the CPU runs; and the
`ortcore.*` nodes that shared rewrites make.
"""


def shape_rule(operator: str) -> Rule:
    """Return a standard operator's rule, for a fused operator that has the same shapes.

    Raises:
        InvalidArgument: No rule both checks that operator's inputs and gives its exact shapes.
    """
    found = find(operator)
    if found is None or found.partial:
        raise InvalidArgument(
            f"There is no standard shape rule for {operator!r}. Give its kernel one with rule=."
        )
    return found.kernel_rule or found.rule


def for_kernel(name: str, rule: Rule | None) -> Operator:
    """Return the operator as a kernel sees it, with its own `rule` or else the standard one."""
    if rule is None:
        standard = shape_rule(name)
        return OPERATORS[name]._replace(rule=standard)
    return (find(name) or Operator(rule))._replace(rule=rule, host=())
