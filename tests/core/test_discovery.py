import functools
import gc
import shutil
import sys
import textwrap
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pytest

import ortcore
from ortcore import InferenceSession, SessionManager
from ortcore.errors import Fail, InvalidArgument, Unavailable
from ortcore_providers import DeviceIdentity, DeviceType, HostAllocator, MemoryKind
from tests.support.models import ramp, save, unary
from tests.support.providers import CPU, REFERENCE, SIMULATED, TOY, Toy, manager_with

PRELUDE = """
from ortcore_providers import *
from tests.support.providers import Toy
"""
HOOK = "@hookimpl\ndef ortcore_providers(): "


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution as pip would, with one entry point."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def install(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(PRELUDE + textwrap.dedent(source))
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[ortcore]\nplugin = {name}\n")

    yield install
    for name in names:
        sys.modules.pop(name, None)


def test_a_distribution_that_is_twice_on_the_path_loads_once(install, tmp_path, monkeypatch):
    install("twice", HOOK + "return [Toy()]")
    shutil.copytree(tmp_path / "twice-1.0.dist-info", tmp_path / "old" / "twice-0.9.dist-info")
    monkeypatch.syspath_prepend(tmp_path / "old")
    manager = SessionManager()
    assert (TOY in manager.get_available_providers(), manager.set_aside) == (True, ())


@pytest.mark.parametrize("is_hook_first", [False, True])
def test_a_plugin_may_list_the_providers_while_it_is_imported(install, monkeypatch, is_hook_first):
    parts = ["import ortcore; ortcore.get_available_providers()", HOOK + "return [Toy()]"]
    install("curious", "\n".join(parts[::-1] if is_hook_first else parts))
    monkeypatch.setattr(SessionManager, "_default", None)
    assert TOY in ortcore.get_available_providers()
    assert SessionManager.default().set_aside == ()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_driver", "ModuleNotFoundError: No module named 'no_such_driver'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit"),
        (HOOK + "raise OSError('no licence')", "hook raised OSError: no licence"),
        (HOOK + "return Toy()", "not a list"),
        (HOOK + "pass", "returned None"),
        (HOOK + "return [Toy]", "an instance"),
        ("def ortcore_providers(): return [Toy()]", "marked with @hookimpl"),
        ("@hookimpl\ndef ortcore_providers(extra): return []", "extra"),
        (HOOK + f"return [Toy(name={CPU!r})]", "already taken by ortcore"),
        (HOOK + "return [Toy(contract_version=7)]", "contract version 7.*has version 1"),
        (HOOK + "return [Toy(contract_version=None)]", "does not state its contract version"),
        (HOOK + "return [Toy(devices=None)]", r"lacks the method devices\(\)"),
        (HOOK + "return [type('Half', (Provider,), {})()]", "abstract method.*devices"),
        (HOOK + "return [Toy(name=None)]", "its name is None"),
        (HOOK + "return [Toy(options=dict)]", "a dataclass is expected"),
    ],
)
def test_a_broken_plugin_is_set_aside_and_the_others_work(install, source, reason):
    install("broken", source)
    install("sound", HOOK + "return [Toy(name='SoundExecutionProvider')]")

    manager = SessionManager()

    (aside,) = manager.set_aside
    assert aside.distribution == "broken"
    with pytest.raises(Unavailable, match=reason):
        InferenceSession(unary("Neg"), providers=["Absent"], manager=manager)
    for name in (CPU, "SoundExecutionProvider"):
        session = InferenceSession(unary("Neg"), providers=[name], manager=manager)
        np.testing.assert_array_equal(session.run(None, {"x": ramp(2)})[0], -ramp(2))


def test_built_in_providers_come_through_entry_points_only():
    assert SessionManager(discover=False).get_available_providers() == []
    assert {CPU, REFERENCE, SIMULATED} <= set(
        SessionManager().get_available_providers(include_emulated=True)
    )


def test_providers_are_listed_best_first():
    gpu = Toy(
        name="Gpu",
        identity=DeviceIdentity(DeviceType.GPU),
        allocators={MemoryKind.DEFAULT: HostAllocator()},
    )
    manager = manager_with(Toy(name="Software", emulated=True), Toy(name="Vendor"), gpu)
    expected = ["Gpu", "Vendor", CPU, SIMULATED, "Software", REFERENCE]
    listed = manager.get_available_providers(include_emulated=True)
    assert [name for name in listed if name in expected] == expected


def test_emulated_devices_are_listed_only_on_request():
    manager = manager_with(Toy(emulated=True))
    emulated = {TOY, SIMULATED, REFERENCE}
    assert not emulated & set(manager.get_available_providers())
    assert not emulated & {device.ep_name for device in manager.get_ep_devices()}
    assert emulated < {device.ep_name for device in manager.get_ep_devices(include_emulated=True)}
    assert not emulated & set(ortcore.get_available_providers())


def test_a_bare_device_type_never_finds_an_emulated_device():
    npu = Toy(
        emulated=True,
        label="soft",
        identity=DeviceIdentity(DeviceType.NPU, 7),
        allocators={MemoryKind.DEFAULT: HostAllocator()},
    )
    ortcore.SessionManager.default().register(npu)
    empty = functools.partial(ortcore.OrtValue.ortvalue_from_shape_and_type, [1], 1)
    try:
        with pytest.raises(ortcore.errors.Unavailable, match="no device 'npu'"):
            empty("npu")
        assert empty("soft").device_name() == empty("npu", 0, 7).device_name() == "soft"
    finally:
        ortcore.SessionManager.default().unregister(TOY)


def test_a_cpu_session_never_asks_other_providers_for_devices():
    toy = Toy()
    InferenceSession(unary("Neg"), manager=manager_with(toy)).run(None, {"x": ramp(2)})
    assert toy.log == []


def no_driver():
    raise Unavailable("no driver; install toy-driver")


class Crooked(HostAllocator):
    alignment = 48


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"devices": no_driver}, "no driver; install toy-driver"),
        ({"devices": list}, "found no device"),
        ({"devices": lambda: 1 / 0}, "raised ZeroDivisionError"),
        ({"devices": lambda: [object()]}, r"lacks the method open\(\)"),
        ({"devices": lambda: [Toy(), Toy()]}, r"ids \[0, 0\]"),
        ({"allocators": {"default": HostAllocator()}}, "not a MemoryKind"),
        ({"allocators": {MemoryKind.DEFAULT: Crooked()}}, "alignment is 48"),
    ],
)
def test_a_provider_without_a_sound_device_is_absent_and_says_why(attributes, reason):
    manager = manager_with(Toy(**attributes))
    assert TOY not in manager.get_available_providers()
    with pytest.raises(Unavailable, match=f"{TOY} has no device: .*{reason}"):
        InferenceSession(unary("Neg"), providers=[TOY], manager=manager)


def test_registering_a_name_twice_is_refused():
    with pytest.raises(InvalidArgument, match="already taken by a provider registered by hand"):
        manager_with(Toy(), Toy())


def test_unregistering_is_refused_while_a_session_or_a_result_uses_the_provider(tmp_path):
    manager = manager_with(Toy())
    path = save(unary("Neg"), tmp_path / "negate.onnx")
    session = InferenceSession(path, providers=[TOY], manager=manager)
    results = session.run(None, {"x": ramp(2)})

    with pytest.raises(Fail, match=r"used by the session of .*negate\.onnx"):
        manager.unregister(TOY)
    session.close()
    with pytest.raises(Fail, match="hold 8 bytes of default memory"):
        manager.unregister(TOY)
    results.clear()
    manager.unregister(TOY)

    assert TOY not in manager.get_available_providers()
    with pytest.raises(InvalidArgument, match=f"Cannot unregister '{TOY}'"):
        manager.unregister(TOY)


def test_a_manager_without_the_cpu_provider_still_runs():
    manager = SessionManager(discover=False)
    manager.register(Toy())
    session = InferenceSession(unary("Neg"), providers=[TOY], manager=manager)
    assert session.get_providers() == [TOY]
    np.testing.assert_array_equal(session.run(None, {"x": [1, 2]})[0], -ramp(2))


def test_a_dropped_manager_frees_its_providers():
    class Mortal(Toy):
        def __del__(self):
            log.append("freed")

    log = []
    InferenceSession(unary("Neg"), providers=[TOY], manager=manager_with(Mortal())).run(
        None, {"x": ramp(2)}
    )
    for _ in range(3):
        gc.collect()
    assert log == ["freed"]


@dataclass(frozen=True)
class Options:
    fast: bool = False
    limit: int | None = None
    scale: float = 1.0
    mode: Literal["exact", "rough"] = "exact"

    def __post_init__(self):
        if self.scale < 0:
            raise ValueError("scale is negative")


def open_with(**settings):
    toy = Toy(options=Options)
    session = InferenceSession(unary("Neg"), providers=[(TOY, settings)], manager=manager_with(toy))
    return toy.opened_with, session.get_provider_options()[TOY]


@pytest.mark.parametrize(
    "settings",
    [
        {"fast": "1", "limit": "5", "scale": "0.5", "mode": "rough"},
        {"fast": True, "limit": np.int64(5), "scale": 0.5, "mode": "rough", "device_id": 0},
    ],
)
def test_options_arrive_typed(settings):
    options, reported = open_with(**settings)
    assert options == Options(True, 5, 0.5, "rough")
    assert reported == {"fast": "1", "limit": "5", "scale": "0.5", "mode": "rough"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fats": 1}, "no option 'fats'. It has: device_id, fast, limit, mode, scale"),
        ({"fast": "maybe"}, "'fast'.* is 'maybe', but must be 1, 0, true or false"),
        ({"limit": 1.5}, "'limit'.* is 1.5, but must be an integer"),
        ({"mode": "quick"}, "one of exact, rough"),
        ({"scale": -1}, "scale is negative"),
        ({"device_id": 3}, "no device 3. It has: 0"),
    ],
)
def test_a_bad_option_is_named_with_the_valid_ones(settings, message):
    with pytest.raises(InvalidArgument, match=message):
        open_with(**settings)


@pytest.mark.parametrize(
    ("members", "reason"),
    [
        ({"label": 5}, "label is 5, where str"),
        ({"emulated": None}, "emulated is None, where bool"),
        ({"identity": DeviceIdentity(DeviceType.GPU, 1, "0")}, "device_id is '0', where int"),
        ({"label": property(lambda self: 1 / 0)}, "ZeroDivisionError"),
        ({"devices": lambda self: sys.exit("no driver")}, "SystemExit: no driver"),
    ],
)
def test_a_broken_device_costs_only_its_own_provider(members, reason):
    manager = SessionManager()
    manager.register(type("Broken", (Toy,), members)())
    assert TOY not in manager.get_available_providers()
    assert CPU in manager.get_available_providers()
    with pytest.raises(Unavailable, match=reason):
        InferenceSession(unary("Neg"), providers=[TOY], manager=manager)
