"""Assertions about copies, allocations, leaks and placement, for use in your own tests.

The conformance suite is run by `ortcore check`, or by pytest with `--ortcore-provider`.
"""

from ortcore.testing._assertions import (
    assert_no_allocations,
    assert_no_copies,
    assert_no_leaks,
    assert_runs_on,
)

__all__ = ["assert_no_allocations", "assert_no_copies", "assert_no_leaks", "assert_runs_on"]
