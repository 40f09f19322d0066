"""Every planted bug is caught, by a message that points at it."""

import re

import pytest

from ortcore.testing._results import Job, Status
from ortcore.testing._runner import EXIT_CASE, check
from tests.testing.mutants import MUTANTS


def failures(report):
    return {result.name: result.message for result in report.having(Status.FAILED)}


@pytest.mark.parametrize("name", MUTANTS)
def test_its_case_catches(name):
    case, message = MUTANTS[name]
    patterns = ["contract/options" if case == EXIT_CASE else case]
    report = check(Job(f"tests.testing.mutants:{name}", {}, patterns, 2 if name == "hang" else 60))

    assert not report.passed
    assert case in failures(report), failures(report)
    assert re.search(message, failures(report)[case]), failures(report)[case]


@pytest.mark.mutants
@pytest.mark.parametrize("name", MUTANTS)
def test_the_whole_suite_catches(name):
    def points_at_it(failure):
        return bool(re.search(MUTANTS[name][1], failure.message))

    job = Job(f"tests.testing.mutants:{name}", timeout_s=15 if name == "hang" else 60)
    report = check(job, stops=points_at_it)
    assert any(map(points_at_it, report.having(Status.FAILED))), failures(report)


@pytest.mark.mutants
def test_the_whole_suite_passes_the_provider_with_no_bug_planted():
    report = check(Job("tests.testing.sample_providers:Toy"), 2)
    assert failures(report) == {}
    assert report.passed
