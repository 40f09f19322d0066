"""Real models on a device that has only the primitives."""

import pytest

from tests.support.lowerings import primitives_session
from tests.support.models import relative_error


@pytest.mark.parametrize("model", ["minilm", "resnet50"])
def test_a_real_model_runs_as_one_partition(request, model):
    path, feed, want = request.getfixturevalue(model)
    with primitives_session(path) as session:
        assert len(session.explain().partitions) == 1
        assert relative_error(session.run(None, feed)[0], want) < 1e-5
