from importlib import metadata

import pytest

from ortcore._tools.cli import app
from ortcore._tools.cli.options import parse_provider
from ortcore.errors import InvalidArgument, Unavailable
from tests.support.cli import ortcore
from tests.support.providers import SIMULATED


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("simulated", {}),
        ("SIMULATED:", {}),
        (f"{SIMULATED}:device_id=1", {"device_id": "1"}),
        ("simulated:operators=Add,Mul,latency_ms=2", {"operators": "Add,Mul", "latency_ms": "2"}),
        ("simulated:path=c:/a=b", {"path": "c:/a=b"}),
    ],
)
def test_a_provider_is_a_name_with_options(text, options):
    assert parse_provider(text) == (SIMULATED, options)


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("simulatd", Unavailable, f"Did you mean '{SIMULATED}'"),
        ("simulated:1", InvalidArgument, "KEY=VALUE"),
        ("simulated:device_id=0,device_id=1", InvalidArgument, "device_id twice"),
    ],
)
def test_a_bad_provider_is_refused(text, error, message):
    with pytest.raises(error, match=message):
        parse_provider(text)


def test_the_version_is_the_distributions():
    assert ortcore("--version").stdout == f"ortcore {metadata.version('ortcore')}\n"


@pytest.mark.parametrize(
    "name", [each.name or each.callback.__name__ for each in app.registered_commands]
)
def test_help_has_an_example(name):
    assert f"ortcore {name}" in ortcore(name, "--help").stdout.partition("Examples:")[2]
