"""The checks of saved programs, on sound providers and on faulty ones."""

import pytest

from ortcore.testing._results import Job, Status
from ortcore.testing._runner import check

CASES = {"cached", "compiled_model", "other_weights", "other_shapes"}


@pytest.mark.parametrize(
    ("name", "failing"),
    [
        ("fixed", set()),
        ("mixes_up_shapes", {"cached", "other_weights", "other_shapes"}),
        ("NeverLoads", CASES),
    ],
)
def test_only_a_faulty_round_trip_fails(name, failing):
    report = check(Job(f"tests.support.saving:{name}", patterns=["saving"]))
    for status, wanted in [(Status.FAILED, failing), (Status.PASSED, CASES - failing)]:
        names = {each.name for each in report.having(status) if each.name.count("/") == 1}
        assert names == {f"saving/{n}" for n in wanted}
    statuses = {each.name: each.status for each in report.results}
    for case in ("saving/Add/plain", "saving/patterns/equal_weights"):
        assert statuses[case] is (Status.FAILED if name == "NeverLoads" else Status.PASSED)
