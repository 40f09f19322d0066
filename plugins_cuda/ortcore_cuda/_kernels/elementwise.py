"""Chains of elementwise operations, each generated as one kernel."""

from __future__ import annotations

from collections.abc import Sequence

from ortcore_cuda._kernels.formulas import OPERATORS, Formula, float_formula, formula_of
from ortcore_cuda._kernels.launch import C_TYPES, Launch, Shape, Step, Walk, planned
from ortcore_cuda._stream import ErrorSite
from ortcore_providers import (
    Call,
    Declined,
    ElementType,
    Node,
    Tensor,
    shape_rule,
    strides_of,
)

Operand = tuple[ElementType, Shape]


def chain(call: Call, formulas: Sequence[Formula], inputs: Sequence[Operand], y: Shape) -> Launch:
    """Return the kernel that broadcasts its inputs to `y`, and stores the last formula's result."""
    walk = Walk.over(y, *[strides_of(shape, y) for _, shape in inputs])
    fields = [f"const {C_TYPES[kind]}* x{i};" for i, (kind, _) in enumerate(inputs)]
    fields.append(f"{C_TYPES[formulas[-1].element_type]}* y;")
    site = None
    if any("reporter" in formula.text for formula in formulas):
        subject = str(call.node)
        site = ErrorSite(lambda *_: f"{subject} divides an integer by zero.")
        fields.append("Reporter reporter;")
    lines = [f"const auto v{i} = widen(x{i}[at[{i}]]);" for i in range(len(inputs))]
    numbers: list[float] = []
    for index, formula in enumerate(formulas, len(inputs)):
        names = {}
        for key, number in formula.numbers:
            names[key] = f"float(number{len(numbers)})"
            fields.append(f"double number{len(numbers)};")
            numbers.append(number)
        expression = formula.text.format(*[f"v{i}" for i in formula.operands], **names)
        # Each result is rounded to its own type, so that fusing changes no value.
        stored = f"static_cast<{C_TYPES[formula.element_type]}>({expression})"
        is_last = index == len(inputs) + len(formulas) - 1
        lines.append(f"y[i] = {stored};" if is_last else f"const auto v{index} = widen({stored});")
    definitions = "\n".join(
        [
            "struct Chain {",
            *fields,
            f"{walk.type} walk;",
            "__device__ void run() const {",
            "for (i64 i = Thread::first(); i < walk.count; i += Thread::step()) {",
            f"i64 at[{len(inputs)}];",
            "walk.locate(i, at);",
            *lines,
            "}}};",
        ]
    )
    words, pointers = [*numbers, *walk.words], len(inputs) + 1
    return Launch(
        call, "elementwise", "Chain", pointers, words, walk.size, definitions=definitions, site=site
    )


def epilogue(call: Call, x: Shape, addends: Sequence[Shape], relu: bool = False) -> Launch:
    """Return the kernel for x + each addend, and then a Relu, where a library cannot fuse that."""
    kind, count = call.output.element_type, 1 + len(addends)
    formulas, last = [], 0
    for addend in range(1, count):
        formulas.append(float_formula("Add", (last, addend), ElementType.FLOAT))
        last = count + addend - 1
    formulas.append(float_formula("Relu" if relu else "Cast", (last,), kind))
    return chain(call, formulas, [(kind, shape) for shape in (x, *addends)], call.output.shape)


def _refusal(node: Node) -> str | None:
    formula = formula_of(node)
    return formula if isinstance(formula, Declined) else None


@planned(*OPERATORS, dtypes=C_TYPES, decline=_refusal)
@planned("PRelu", dtypes=C_TYPES, decline=_refusal, rule=shape_rule("Mul"))  # Broadcasts both.
def single(call: Call, *inputs: Tensor | None) -> Step:
    formula = formula_of(call.node)
    assert isinstance(formula, Formula)
    y = call.output.shape
    operands = [(x.element_type, x.shape) for x in inputs if x is not None]
    if call.node.op_type == "Clip":
        operands[1:] = [(kind, ()) for kind, _ in operands[1:]]
    launch = chain(call, [formula], operands, y)
    return lambda call, *tensors: launch(call, *[each for each in tensors if each is not None])


@planned("ortcore_cuda.Chain", dtypes=C_TYPES, rule=shape_rule("Sum"))
def fused(call: Call, *inputs: Tensor) -> Step:
    operands = [(x.element_type, x.shape) for x in inputs]
    return chain(call, call.attributes["formulas"], operands, call.output.shape)


def _training(node: Node) -> str | None:
    return "the kernel has no training mode" if node.attributes["training_mode"] else None


@planned("BatchNormalization", decline=_training)
def batch_norm(call: Call, x: Tensor, *parameters: Tensor) -> Step:
    channels = x.shape[1:2] + (1,) * (len(x.shape) - 2)
    operands = [(x.element_type, x.shape), *[(p.element_type, channels) for p in parameters]]
    text = "({0} - {3}) / sqrtf({4} + {epsilon}) * {1} + {2}"
    epsilon = "epsilon", float(call.attributes["epsilon"])
    formula = Formula(text, (0, 1, 2, 3, 4), x.element_type, (epsilon,))
    return chain(call, [formula], operands, x.shape)
