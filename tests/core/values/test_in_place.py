"""When the core lets a program update a bound state in place, and when it must not."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import ortcore
from ortcore.errors import EPFail, InvalidArgument
from ortcore.testing import assert_no_copies
from ortcore_cpu import _backend
from tests.support.in_place import bind_in_place, touched_pages, untouched_zeros
from tests.support.models import model, node, ramp, tensor

CPU, SIMULATED = "CPUExecutionProvider", "SimulatedExecutionProvider"
SCATTER = node("TensorScatter", ["past", "new", "at"], ["present"], axis=1)
STATES = {"present": "past"}


def load(nodes, outputs, providers=(CPU,), **weights):
    inputs = [tensor("past", [1, "capacity", 4]), tensor("new", [1, "tokens", 4])]
    inputs.append(tensor("at", [1], TensorProto.INT64))
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    proto = model(nodes, inputs, results, 24, **weights)
    return ortcore.InferenceSession(proto.SerializeToString(), providers=list(providers))


def operands():
    feed = {"past": ramp(1, 5, 4), "new": -ramp(1, 2, 4), "at": np.int64([2])}
    present = feed["past"].copy()
    present[:, 2:4] = feed["new"]
    return feed, present


def device_of(provider):
    return "cpu" if provider == CPU else "simulated"


@pytest.mark.parametrize("options", [None, ortcore.RunOptions()], ids=["plain", "stoppable"])
@pytest.mark.parametrize(
    "providers", [[CPU], [(SIMULATED, {"operators": "Neg"})]], ids=["whole", "split"]
)
def test_a_bound_cache_is_touched_only_where_it_is_written(providers, options):
    nodes = [SCATTER, node("Neg", ["new"], ["other"]), node("Shape", ["past"], ["shape"])]
    session = load(nodes, ["present", "other", "shape"], providers)
    past = untouched_zeros((1, 1 << 16, 4), np.float32)
    binding, _ = bind_in_place(session, operands()[0] | {"past": past}, STATES)
    session.run_with_iobinding(binding, options)
    assert touched_pages(past) == 1
    np.testing.assert_array_equal(past[:, 2:4], -ramp(1, 2, 4))


@pytest.mark.parametrize("provider", [CPU, SIMULATED])
def test_a_cache_is_updated_in_place_through_views(provider):
    nodes = [
        node("Unsqueeze", ["past", "last"], ["a"]),
        node("Unsqueeze", ["new", "last"], ["b"]),
        node("TensorScatter", ["a", "b", "at"], ["c"], axis=1),
        node("Squeeze", ["c", "last"], ["present"]),
    ]
    session = load(nodes, ["present"], [provider], last=np.int64([3]))
    feed, present = operands()
    binding, values = bind_in_place(session, feed, STATES, device=device_of(provider))
    with assert_no_copies():
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(values["past"].numpy(), present)


READERS = {
    "a later node": [node("Sub", ["past", "present"], ["d"]), node("Add", ["d", "present"], ["y"])],
    "a view": [
        node("Flatten", ["past"], ["flat"]),
        node("Shape", ["present"], ["shape"]),
        node("Reshape", ["flat", "shape"], ["y"]),
    ],
    "an output": [node("Identity", ["past"], ["y"])],
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("providers", "device"),
    [
        ([CPU], "cpu"),
        ([SIMULATED], "simulated"),
        ([(SIMULATED, {"operators": "TensorScatter"})], "simulated"),
        ([(SIMULATED, {"operators": "Sub,Reshape"})], "cpu"),
    ],
    ids=["cpu", "simulated", "updated on the device", "read on the device"],
)
def test_whatever_reads_the_old_value_gets_it(providers, device, reader):
    session = load([SCATTER, *READERS[reader]], ["present", "y"], providers)
    feed, present = operands()
    binding, _ = bind_in_place(session, feed, STATES, device=device)
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [present, ramp(1, 5, 4)])


@pytest.mark.parametrize("provider", [CPU, SIMULATED])
def test_an_input_that_is_also_an_output_keeps_its_old_value(provider):
    session = load([SCATTER], ["present", "past"], [provider])
    feed, present = operands()
    binding, _ = bind_in_place(session, feed, STATES, device=device_of(provider))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [present, ramp(1, 5, 4)])


def test_a_cache_in_memory_that_the_device_cannot_use_is_copied_back():
    session = load([SCATTER], ["present"], [SIMULATED])
    feed, present = operands()
    session.run_with_iobinding(bind_in_place(session, feed, STATES)[0])
    np.testing.assert_array_equal(feed["past"], present)


def test_rebinding_an_input_between_runs():
    session = load([SCATTER, node("Neg", ["new"], ["y"])], ["present", "y"])
    feed, present = operands()
    binding, values = bind_in_place(session, feed, STATES)
    session.run_with_iobinding(binding)

    binding.bind_cpu_input("at", np.int64([3]))
    binding.bind_cpu_input("new", feed["past"][:, 2:4])  # It overlaps the cache.
    session.run_with_iobinding(binding)
    present[:, 3:] = -ramp(1, 2, 4)
    np.testing.assert_array_equal(feed["past"], present)
    np.testing.assert_array_equal(binding.get_outputs()[1].numpy(), ramp(1, 2, 4))

    binding.bind_cpu_input("new", ramp(1, 1, 4))
    session.run_with_iobinding(binding)
    binding.bind_cpu_input("past", other := np.zeros_like(present))
    session.run_with_iobinding(binding)
    assert not other.any()
    assert values["past"].numpy().sum() == ramp(4).sum()


def test_rebinding_an_output_between_runs():
    session = load([SCATTER, node("Neg", ["new"], ["y"])], ["present", "y"])
    feed, present = operands()
    binding, values = bind_in_place(session, feed, STATES)
    as_value = ortcore.OrtValue.ortvalue_from_numpy
    for y in np.zeros((2, 1, 2, 4), np.float32):
        binding.bind_ortvalue_output("y", as_value(y))
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(y, ramp(1, 2, 4))

    binding.bind_ortvalue_output("y", as_value(feed["past"][:, :2]))
    with pytest.raises(InvalidArgument, match="memory that overlaps"):
        session.run_with_iobinding(binding)

    binding.bind_ortvalue_output("y", as_value(y))
    session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("present", as_value(other := np.zeros_like(present)))
    binding.bind_cpu_input("at", np.int64([0]))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(values["past"].numpy(), present)
    np.testing.assert_array_equal(other[:, :2], feed["new"])


@pytest.mark.parametrize("provider", [CPU, SIMULATED])
def test_a_refused_update_leaves_the_cache_as_it_was(provider):
    session = load([SCATTER], ["present"], [provider])
    feed = operands()[0] | {"at": np.int64([4])}
    binding, values = bind_in_place(session, feed, STATES, device=device_of(provider))
    with pytest.raises(InvalidArgument, match="2 tokens from position 4 do not fit"):
        session.run_with_iobinding(binding)
    np.testing.assert_array_equal(values["past"].numpy(), ramp(1, 5, 4))


def test_a_terminated_run_leaves_the_binding_usable():
    session, options = load([SCATTER], ["present"]), ortcore.RunOptions()
    feed, present = operands()
    binding, _ = bind_in_place(session, feed, STATES)
    options.terminate = True
    with pytest.raises(ortcore.OrtError, match="terminate"):
        session.run_with_iobinding(binding, options)
    np.testing.assert_array_equal(feed["past"], ramp(1, 5, 4))
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(feed["past"], present)


def test_aliases_that_are_not_positions_are_the_providers_fault(monkeypatch):
    monkeypatch.setattr(_backend.CpuProgram, "aliases", property(lambda _: {0: 7}, slice), False)
    with pytest.raises(EPFail, match=r"aliases are \{0: 7\}.*1 outputs.*3 inputs"):
        load([SCATTER], ["present"])
