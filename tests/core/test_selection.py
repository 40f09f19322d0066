import warnings

import numpy as np
import pytest

import ortcore
from ortcore import InferenceSession, SessionOptions
from ortcore import OrtExecutionProviderDevicePolicy as Policy
from ortcore.errors import Fail, FallbackWarning, InvalidArgument, NotImplemented, Unavailable
from ortcore_providers import DeviceIdentity, DeviceType
from tests.support.models import ramp, unary
from tests.support.providers import (
    CPU,
    REFERENCE,
    SIMULATED,
    TOY,
    Toy,
    device_of,
    manager_with,
    simulated,
)


def options_with(**entries):
    options = SessionOptions()
    for key, value in entries.items():
        options.add_session_config_entry(f"session.{key}", value)
    return options


def without_cpu(*providers):
    manager = manager_with(*providers)
    manager.unregister(CPU)
    return manager


def test_the_cpu_runs_when_nothing_is_asked_for():
    assert InferenceSession(unary("Neg")).get_providers() == [CPU]


def test_the_cpu_follows_what_is_asked_for():
    assert InferenceSession(unary("Neg"), providers=[SIMULATED]).get_providers() == [SIMULATED, CPU]


def test_passing_every_available_provider_is_harmless():
    with warnings.catch_warnings(action="error"):
        session = InferenceSession(unary("Neg"), providers=ortcore.get_available_providers())
    with ortcore.count_transfers() as transfers:
        np.testing.assert_array_equal(session.run(None, {"x": ramp(2)})[0], -ramp(2))
    assert transfers.copies == 0 or session.get_providers()[0] != CPU


def test_an_unknown_provider_alone_is_an_error_with_a_suggestion():
    with pytest.raises(Unavailable, match=f"'simulated' is not .* Did you mean '{SIMULATED}'"):
        InferenceSession(unary("Neg"), providers=["simulated"])


def test_missing_providers_in_a_longer_list_are_one_warning():
    manager = manager_with(Toy(devices=list))
    with pytest.warns(FallbackWarning) as caught:
        session = InferenceSession(unary("Neg"), providers=["Nope", TOY, CPU], manager=manager)

    (warning,) = caught
    assert "'Nope' is not an installed provider" in str(warning.message)
    assert f"{TOY} has no device: it found no device" in str(warning.message)
    assert str(warning.message).endswith(f"runs on {CPU} instead.")
    assert warning.filename == __file__
    assert session.get_providers() == [CPU]


def test_without_fallback_a_list_with_nothing_usable_is_an_error():
    with pytest.raises(Unavailable, match=r"'One'.*'Two'"):
        InferenceSession(unary("Neg"), providers=["One", "Two"], enable_fallback=False)


def test_each_session_reports_the_reference_once_with_its_operators():
    manager = without_cpu(Toy())
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(2):
            session = InferenceSession(unary("Exp"), providers=[TOY], manager=manager)
            (y,) = session.run(None, {"x": ramp(2)})

    assert [f"{REFERENCE}, which is slow" in str(each.message) for each in caught] == [True, True]
    assert "Exp (1)" in str(caught[0].message)
    assert session.get_providers() == [TOY, REFERENCE]
    np.testing.assert_allclose(y, np.exp(ramp(2)), rtol=1e-6)


def test_the_reference_as_first_choice_needs_no_warning():
    with warnings.catch_warnings(action="error"):
        assert InferenceSession(unary("Exp"), providers=[REFERENCE]).get_providers()[0] == REFERENCE


@pytest.mark.parametrize("key", ["disable_reference_fallback", "disable_cpu_ep_fallback"])
def test_with_the_fallback_off_a_declined_node_is_an_error_with_the_reasons(key):
    with pytest.raises(NotImplemented, match=f"(?s)Exp node.*no Exp in the toy box.*session.{key}"):
        InferenceSession(
            unary("Exp"), options_with(**{key: "1"}), [TOY], manager=without_cpu(Toy())
        )


def test_a_flag_that_is_neither_0_nor_1_is_refused():
    with pytest.raises(InvalidArgument, match="is 'yes', but must be '0' or '1'"):
        InferenceSession(unary("Neg"), options_with(disable_reference_fallback="yes"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"providers": CPU}, "must be a list"),
        ({"providers": np.array([CPU, CPU])}, "must be a list"),
        ({"providers": [3]}, "a name or a"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, "each of the 1 providers"),
        ({"provider_options": [{}]}, "without providers"),
        ({"sess_options": [CPU]}, "Providers go in providers="),
    ],
)
def test_misshapen_arguments_are_refused(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        InferenceSession(unary("Neg"), **arguments)


def test_a_device_added_to_the_options_is_the_one_used():
    manager, options = manager_with(), SessionOptions()
    second = device_of(manager, SIMULATED, 1)
    options.add_provider_for_devices([second], {"latency_ms": "0"})

    InferenceSession(unary("Neg"), options, manager=manager).run(None, {"x": ramp(2)})

    assert second.allocator_stats()["default"].allocations > 0
    assert device_of(manager, SIMULATED, 0).allocator_stats()["default"].allocations == 0


@pytest.mark.parametrize("names", [[], [CPU, SIMULATED]])
def test_devices_must_be_of_one_provider(names):
    manager = manager_with()
    with pytest.raises(InvalidArgument, match="devices of one provider"):
        SessionOptions().add_provider_for_devices([device_of(manager, n) for n in names], {})


def test_the_argument_overrides_the_options_with_a_warning():
    options = SessionOptions()
    options.add_provider(SIMULATED, {})
    with pytest.warns(UserWarning, match="overrides"):
        assert InferenceSession(unary("Neg"), options, [CPU]).get_providers() == [CPU]


def test_a_policy_picks_a_real_device_or_says_that_there_is_none():
    options = SessionOptions()
    options.set_provider_selection_policy(Policy.PREFER_NPU)
    manager = manager_with(Toy(identity=DeviceIdentity(DeviceType.NPU)))

    assert InferenceSession(unary("Neg"), options, manager=manager).get_providers() == [TOY, CPU]
    with pytest.warns(FallbackWarning, match="no real NPU"):
        assert InferenceSession(unary("Neg"), options).get_providers() == [CPU]


def test_the_delegate_sees_devices_and_metadata_and_chooses():
    def delegate(devices, model_metadata, runtime_metadata, max_selections):
        assert (model_metadata["graph_name"], runtime_metadata, max_selections) == ("graph", {}, 8)
        assert SIMULATED not in [device.ep_name for device in devices]
        return [device for device in devices if device.ep_name == TOY]

    options = SessionOptions()
    options.set_provider_selection_policy_delegate(delegate)
    session = InferenceSession(unary("Neg"), options, manager=manager_with(Toy()))
    assert session.get_providers() == [TOY, CPU]


@pytest.mark.parametrize("delegate", [lambda *_: [], lambda *_: [CPU], lambda *_: 1 / 0])
def test_a_delegate_that_chooses_nothing_valid_fails(delegate):
    options = SessionOptions()
    options.set_provider_selection_policy_delegate(delegate)
    with pytest.raises(Fail, match="selection delegate"):
        InferenceSession(unary("Neg"), options)


def test_set_providers_moves_the_session_or_leaves_it_as_it_was():
    session = InferenceSession(unary("Neg"))
    session.set_providers([simulated()])
    with pytest.raises(Unavailable):
        session.set_providers(["Nope"])

    assert session.get_providers() == [SIMULATED, CPU]
    np.testing.assert_array_equal(session.run(None, {"x": ramp(2)})[0], -ramp(2))
