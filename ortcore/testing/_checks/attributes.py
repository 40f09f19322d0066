"""Each option of an operator: alone, in random combinations, and side by side in one model."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from typing import Any

from ortcore.testing._cases import Batch
from ortcore.testing._checks.forms import Form, support, verify_if_claimed
from ortcore.testing._checks.model_builder import ModelBuilder
from ortcore.testing._checks.operators import form_batches
from ortcore.testing._checks.samples import FIXED, WEIGHTS, Sample, Style
from ortcore.testing._harness import Harness
from ortcore.testing._outcomes import Failure, Unclaimed
from ortcore.testing._verification import ModelVariant, Run, verify_variants

_TOGETHER = 8
_IGNORED = (
    "an attribute, a broadcast, an optional input or a number of inputs that is ignored or "
    "misread. Decline what the kernel does not handle"
)
_SHARED = "a plan, a weight or a result that two nodes share, since each was right in its own model"


def batches() -> Iterator[Batch]:
    return form_batches("attributes", _check, every_form=True)


def _check(form: Form, harness: Harness) -> None:
    found = support(harness, form)
    choices = form.single_choices()
    choices = choices[::4] if found.lowered else [*choices, *_combinations(form)]
    first, *samples = form.samples(found.dtype, [{}, *choices])
    verify_variants(harness, [found.style.variant([first], quick=False)])
    claimed = [first]
    for group in found.style.groups(samples):
        if verify_if_claimed(harness, [found.style.variant(group, _IGNORED)]):
            claimed += group
    if found.lowered:
        return
    # Sharing a model makes the cases with weights cheap, and shows what nodes share by mistake.
    claimed.insert(1, form.sample(found.dtype, "other"))
    for start in range(0, len(claimed) if first.data > 1 else 1, _TOGETHER):
        _verify_together(harness, claimed[start : start + _TOGETHER])
    verify_if_claimed(harness, _one_value_twice(first))


def _verify_together(harness: Harness, samples: Sequence[Sample]) -> None:
    apart = WEIGHTS.variants(samples, _IGNORED)
    try:
        verify_variants(harness, [_side_by_side(WEIGHTS, samples)])
    except Unclaimed:
        verify_if_claimed(harness, apart)
    except Failure:
        verify_if_claimed(harness, apart)  # Blame one node, if it fails alone.
        raise


def _combinations(form: Form) -> Iterator[dict[str, Any]]:
    options = {name: values for name, values in form.options.items() if values}
    generator = random.Random(form.operator + form.name)
    seen = [{}, *form.single_choices()]
    for _ in range(3 * (len(options) - 1)):
        names = generator.sample(list(options), generator.randint(2, len(options)))
        if (choice := {name: generator.choice(options[name]) for name in names}) not in seen:
            seen.append(choice)
            yield choice


def _one_value_twice(first: Sample) -> Iterator[ModelVariant]:
    a, b, *_ = *first.operands[: first.data], None, None
    if b is not None and (a.shape, a.dtype) == (b.shape, b.dtype):
        net, twice = ModelBuilder(), first.changed({0: b}, "")
        outputs = FIXED.add(net, twice)
        net.steps[0].inputs[1] = "a"
        yield ModelVariant(
            f"{first} with one value as both operands",
            net.model(outputs, list(first.results)),
            lambda: [FIXED.run(twice)],
            suspect="an assumption that operands are distinct, or one that is freed twice",
        )


def _side_by_side(style: Style, samples: Sequence[Sample]) -> ModelVariant:
    """The nodes have no names, as ONNX allows, and read one input where their values are equal."""
    net, outputs, runs = ModelBuilder(), [], [style.run(sample) for sample in samples]
    feed: dict[str, Any] = {}
    for index, sample in enumerate(samples):
        outputs += style.add(net, sample, prefix := f"n{index}_")
        feed |= style.feed(sample, prefix)
        a, b = samples[0].operands[0], sample.operands[0]
        if (a.shape, a.tobytes()) == (b.shape, b.tobytes()):
            net.steps[-1].inputs[0] = "n0_a"
    count = len(samples[0].results)

    def excuse(index: int, got: Any) -> Any:
        inner = runs[index // count].excuse
        return inner(index % count, got) if inner else False

    expected = [array for sample in samples for array in sample.expected]
    scale = max(run.scale or 0 for run in runs)

    def narrowed() -> list[Any]:
        return [array for sample in samples for array in sample.narrowed()]

    run = Run(feed, expected, scale, runs[0].slack, runs[0].stated, excuse, narrowed=narrowed)
    model = net.model(outputs, [array.dtype for array in expected], named=False)
    text = f"In one model, {' and '.join(map(str, samples))}"
    return ModelVariant(text, model, lambda: [run], suspect=_SHARED, quick=True)
