"""Bugs that were written without sight of the conformance suite, to measure what it catches.

`ortcore check tests.testing.blind:NAME` checks the provider with a bug, and `fixed_NAME` the same
provider without it. Each bug has a witness, which shows that a user would suffer from it.
"""

import functools

from tests.testing.blind import fusions, lifetimes, sizes, state, values  # noqa: F401
from tests.testing.blind.parts import BUGS


def __getattr__(name):
    if (bug := BUGS.get(name.removeprefix("fixed_"))) is None:
        raise AttributeError(name)
    return functools.partial(bug.provider, not name.startswith("fixed_"))
