"""Assertions for your own tests. `ortcore check` and the pytest plugin run the suite."""

from ortcore.testing._assertions import (
    assert_no_allocations,
    assert_no_copies,
    assert_no_leaks,
    assert_runs_on,
)

__all__ = ["assert_no_allocations", "assert_no_copies", "assert_no_leaks", "assert_runs_on"]
