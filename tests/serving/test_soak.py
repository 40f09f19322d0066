import pytest

from tests.serving import soak
from tests.support.processes import printed, python

pytestmark = pytest.mark.slow


def test_a_short_soak_passes(tmp_path):
    # Resident memory is measured for a whole process, so other tests must not share it.
    code = "from tests.serving.soak import soak; soak(runs=4000, loads=50)"
    assert "4,000 runs" in printed(python(code, folder=tmp_path))


def test_a_leak_fails_the_soak():
    leaked = []
    with pytest.raises(SystemExit, match="Memory grew"):
        soak.hold_flat("leaks", 10, lambda count: leaked.append(b"x" * (40 << 20)))
