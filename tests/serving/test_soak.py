import pytest

from tests.serving import soak


def test_a_short_soak_passes(capsys):
    soak.soak(runs=4000, loads=50)
    assert "4,000 runs" in capsys.readouterr().out


def test_a_leak_fails_the_soak():
    leaked = []
    with pytest.raises(SystemExit, match="Memory grew"):
        soak.hold_flat("leaks", 10, lambda count: leaked.append(b"x" * (40 << 20)))
