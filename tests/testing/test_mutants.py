"""Every planted bug is caught, by a message that points at it."""

import re

import pytest

from ortcore.testing._checks import batches
from ortcore.testing._provider_under_test import ProviderUnderTest
from ortcore.testing._results import Job, Status
from ortcore.testing._runner import EXIT_CASE, check
from ortcore.testing._worker import run_case
from tests.testing.mutants import MUTANTS


def failures(report):
    return {result.name: result.message for result in report.having(Status.FAILED)}


# These neither crash nor hang, so they need no worker.
DERIVED = ("attributes", "values", "sizes", "state", "races", "leaks", "fusions")
IN_PROCESS = [name for name, (case, _) in MUTANTS.items() if case.startswith(DERIVED)]


@pytest.mark.parametrize("name", IN_PROCESS)
def test_a_derived_case_catches(name):
    wanted, message = MUTANTS[name]
    (batch,) = [each for each in batches() if wanted.startswith(f"{each.name}/")]
    (case,) = [each for each in batch.cases() if each.name == wanted]

    result, _ = run_case(ProviderUnderTest(f"tests.testing.mutants:{name}", {}), case)

    assert result.status is Status.FAILED, result
    assert re.search(message, result.message), result.message


@pytest.mark.parametrize("name", [name for name in MUTANTS if name not in IN_PROCESS])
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

    # A derived case is not tuned to its mutant, and the groups before it take most of the time.
    patterns = [MUTANTS[name][0].partition("/")[0]] if name in IN_PROCESS else ()
    job = Job(
        f"tests.testing.mutants:{name}", patterns=patterns, timeout_s=15 if name == "hang" else 60
    )
    report = check(job, stops=points_at_it)
    assert any(map(points_at_it, report.having(Status.FAILED))), failures(report)


@pytest.mark.mutants
def test_the_whole_suite_passes_the_provider_with_no_bug_planted():
    report = check(Job("tests.testing.sample_providers:Toy"), 2)
    assert failures(report) == {}
    assert report.passed


def test_a_failure_that_needs_an_earlier_case_says_so():
    target = "tests.testing.blind:pool_divisors_are_shared_between_models"
    report = check(Job(target, patterns=["generated/AveragePool/float32"]), stops=bool)

    ((case, message),) = failures(report).items()
    assert re.search("is wrong in .* passes in a new process.* from an earlier model", message)
    assert check(Job(target, patterns=[case])).passed
