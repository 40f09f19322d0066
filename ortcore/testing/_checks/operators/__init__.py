"""The forms of each operator that the oracle has. Importing a family adds it to `FORMS`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

from ortcore.testing._cases import Batch, Case
from ortcore.testing._checks.forms import Form
from ortcore.testing._checks.operators import (
    elementwise,
    layers,
    movement,
    quantisation,
    reductions,
)
from ortcore.testing._checks.operators.table import FORMS
from ortcore.testing._harness import Harness

__all__ = [
    "FORMS",
    "elementwise",
    "form_batches",
    "layers",
    "movement",
    "quantisation",
    "reductions",
]


def form_batches(
    group: str,
    check: Callable[[Form, Harness], None],
    pooled: bool = False,
    every_form: bool = False,
) -> Iterator[Batch]:
    """Yield a batch for each operator, with a case for each of its main forms."""

    def cases(operator: str) -> Iterator[Case]:
        for form in FORMS[operator]:
            if not (every_form or form.is_main):
                continue
            name = f"{group}/{operator}/{form.name}"
            yield Case(name, functools.partial(check, form), pooled, operator)

    for operator in sorted(FORMS):
        yield Batch(f"{group}/{operator}", functools.partial(cases, operator))
