"""Every planted bug is caught, by a message that points at it."""

import re

import pytest

from ortcore.testing._results import Job, Status
from ortcore.testing._runner import EXIT_CASE, check
from tests.testing.mutants import MUTANTS


def assert_caught(name, patterns, workers):
    case, message = MUTANTS[name]
    timeout_s = 60 if name != "hang" else 2 if patterns else 15
    report = check(Job(f"tests.testing.mutants:{name}", {}, patterns, timeout_s), workers)

    failures = {result.name: result.message for result in report.having(Status.FAILED)}
    assert not report.passed
    assert case in failures, list(failures)
    assert re.search(message, failures[case]), failures[case]


@pytest.mark.parametrize("name", MUTANTS)
def test_its_case_catches(name):
    case, _ = MUTANTS[name]
    assert_caught(name, ["contract/options" if case == EXIT_CASE else case], 1)


@pytest.mark.mutants
@pytest.mark.parametrize("name", MUTANTS)
def test_the_whole_suite_catches(name):
    assert_caught(name, [], 2)
