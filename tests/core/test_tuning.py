import pytest

import ortcore
from ortcore.errors import InvalidArgument, InvalidType
from tests.support.models import unary


@pytest.fixture
def session():
    return ortcore.InferenceSession(unary("Relu"))


def test_a_provider_without_tunable_operators_has_no_results(session):
    assert session.get_tuning_results() == []


@pytest.mark.parametrize(
    ("name", "reason"), [("CPUExecutionProvider", "no tunable"), ("Other", "does not use")]
)
def test_results_that_do_not_fit_give_a_warning_or_an_error(session, name, reason):
    with pytest.warns(UserWarning, match=reason):
        session.set_tuning_results([{"ep": name}])
    with pytest.raises(InvalidArgument, match=reason):
        session.set_tuning_results([{"ep": name}], error_on_invalid=True)


def test_arguments_of_the_wrong_type_are_refused(session):
    with pytest.raises(InvalidType, match="list of dicts"):
        session.set_tuning_results({"ep": "CPUExecutionProvider"})
    with pytest.raises(InvalidType, match="not an integer"):
        session.release_captured_graph("0")
