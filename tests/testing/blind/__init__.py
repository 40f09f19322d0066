"""Bugs that were written without sight of the conformance suite, to measure what it catches.

`ortcore check tests.testing.blind:NAME` checks the provider with a bug, and `fixed_NAME` the same
provider without it. Each bug has a witness, which shows that a user would suffer from it.
"""

import functools

from tests.testing.blind import fusions, lifetimes, sizes, state, values  # noqa: F401
from tests.testing.blind.parts import BUGS

for _name, _bug in BUGS.items():
    globals()[_name] = functools.partial(_bug.provider, True)
    globals()[f"fixed_{_name}"] = functools.partial(_bug.provider, False)
