"""The bugs that were written without sight of the suite are real."""

import pytest

from tests.testing.blind import BUGS

pytestmark = pytest.mark.mutants


@pytest.mark.parametrize("name", BUGS)
def test_a_user_suffers_from_the_bug_alone(name):
    bug = BUGS[name]
    bug.shows(bug.provider(False))
    with pytest.raises(AssertionError):
        bug.shows(bug.provider(True))
