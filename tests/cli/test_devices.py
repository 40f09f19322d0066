import json

import pytest

from tests.support.cli import ortcore, ortcore_json, ortcore_process
from tests.support.providers import SIMULATED

HOSTILE = "[bold]:smile:\x1b[2J"
PLUGIN = """
from ortcore_providers import Provider, Unavailable, hookimpl

print("chatter")

class Plugin(Provider):
    name = "{name}"
    contract_version = 1
    def devices(self):
        print("chatter")
        raise Unavailable("plug the card in")

@hookimpl
def ortcore_providers():
    {hook}
    return [Plugin()]
"""
SET_ASIDE = {
    "imports": ("import no_such_driver", "No module named 'no_such_driver'"),
    "exits": ("raise SystemExit(3)", "SystemExit"),
    "hookless": ("", "has no function ortcore_providers"),
    "raises": (PLUGIN.format(name="A", hook="raise KeyError('oops')"), "hook raised KeyError"),
    "repeats": (PLUGIN.format(name=SIMULATED, hook=""), "already taken by ortcore"),
    "future": (PLUGIN.format(name="B", hook="Plugin.contract_version = 99"), "version 99"),
    "lacks": (PLUGIN.format(name="C", hook="Plugin.devices = None"), "lacks the method devices()"),
    "shouts": (f"raise ImportError({HOSTILE!r})", "[bold]:smile:"),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which each broken plugin is installed as a distribution of its own."""
    site = tmp_path_factory.mktemp("site")
    sources = {name: source for name, (source, _) in SET_ASIDE.items()}
    sources["absent"] = PLUGIN.format(name="AbsentExecutionProvider", hook="")
    for name, source in sources.items():
        (site / f"plugin_{name}.py").write_text(source)
        (info := site / f"plugin_{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin-{name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[ortcore]\n{name} = plugin_{name}\n")
    return site


def test_a_provider_is_shown_with_its_devices_allocators_and_options():
    providers = {each["name"]: each for each in ortcore_json("devices")["providers"]}
    devices = providers[SIMULATED]["devices"]
    assert [(each["type"], each["device_id"]) for each in devices] == [("gpu", 0), ("gpu", 1)]
    assert list(devices[0]["allocators"]) == ["default", "host_accessible", "read_only"]
    assert providers[SIMULATED]["options"]["latency_ms"] == "0.0"
    assert "Simulated accelerator 1" in ortcore("devices").stdout


def test_broken_plugins_are_listed_as_json_and_the_others_still_work(site):
    done = ortcore_process("devices", "--json", PYTHONPATH=site)
    assert done.returncode == 0
    report = json.loads(done.stdout)
    reasons = {each["distribution"]: each["reason"] for each in report["set_aside"]}
    for name, (_, reason) in SET_ASIDE.items():
        assert reason in reasons[f"plugin-{name}"]
    providers = {each["name"]: each for each in report["providers"]}
    assert providers["AbsentExecutionProvider"]["unavailable"] == "plug the card in"
    assert len(providers[SIMULATED]["devices"]) == 2


def test_broken_plugins_are_listed_as_text(site):
    done = ortcore_process("devices", PYTHONPATH=site, PYTHONIOENCODING="ascii")
    assert done.returncode == 0
    for name, (_, reason) in {**SET_ASIDE, "absent": ("", "plug the card in")}.items():
        (line,) = [line for line in done.stdout.splitlines() if f"plugin-{name}" in line]
        assert reason in line
    assert "[bold]:smile:\\x1b[2J" in done.stdout
