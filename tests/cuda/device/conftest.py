import pytest

from tests.cuda import standin
from tests.cuda.support import ON_STANDINS


@pytest.fixture(autouse=True)
def _no_rule_is_broken():
    yield
    if ON_STANDINS:
        assert not standin.take_violations()
