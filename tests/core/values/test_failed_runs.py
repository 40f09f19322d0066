"""The outputs of a run that failed after its call had returned."""

import gc

import numpy as np
import pytest
from onnx import TensorProto, helper

from ortcore import (
    InferenceSession,
    OrtExternalAllocation,
    OrtValue,
    RunOptions,
    SessionOptions,
    copy_tensors,
)
from ortcore._memory.failed_outputs import failures
from ortcore.errors import InvalidArgument
from ortcore_providers._simulated.stream import SimulatedStream
from tests.support.memories import DEFAULT, HOST_ACCESSIBLE, same, simulated_info, value_in
from tests.support.models import model, node, ramp, tensor, unary, weighted
from tests.support.providers import CPU, SIMULATED, bytes_in_use

SPOILED = "holds no result.*index 9"


class Gathering:
    """y = [1, 2, 3][i] on the simulated device, which finds a bad index only when it gets there."""

    def __init__(self):
        inputs = [tensor("x"), tensor("i", None, TensorProto.INT64)]
        proto = model([node("Gather", ["x", "i"], ["y"])], inputs, [tensor("y")])
        self.session = InferenceSession(proto, providers=[SIMULATED])
        self.binding = self.session.io_binding()
        self.binding.bind_cpu_input("x", ramp(3))

    def run(self, index, wait=False):
        options = RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not wait)))
        self.binding.bind_cpu_input("i", np.array([index]))
        self.session.run_with_iobinding(self.binding, options)
        return self.binding.get_outputs()[0]

    def fail(self):
        """Return the output, fetched before its error was raised to someone else."""
        output = self.run(9)
        with pytest.raises(InvalidArgument, match=r"^An earlier run.*index 9"):
            self.binding.synchronize_outputs()
        return output


def allocated(binding, info):
    binding.bind_output("y", memory_info=info)


def given(binding, info):
    binding.bind_ortvalue_output("y", value_in(info, ramp(1)))


def external(binding, info):
    owner = value_in(info, ramp(1))
    allocation = OrtExternalAllocation(info, [1], np.float32, owner.data_ptr(), 4, owner)
    binding.bind_external_output("y", allocation)


@pytest.fixture(params=[DEFAULT, HOST_ACCESSIBLE], ids=lambda kind: kind.name)
def info(request):
    return simulated_info(request.param)


@pytest.fixture
def gathering(info):
    given((gathering := Gathering()).binding, info)
    return gathering


def negating(x, y=None, provider=CPU):
    session = InferenceSession(unary("Neg"), providers=[provider])
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y or OrtValue.ortvalue_from_numpy(ramp(1)))
    return lambda: session.run_with_iobinding(binding)


def as_initializer(value):
    (options := SessionOptions()).add_initializer("w", value)
    InferenceSession(weighted("Add", ramp(1)), options)


def as_item(value):
    declared = [helper.make_tensor_sequence_value_info("x", TensorProto.FLOAT, None)]
    InferenceSession(model([], declared, declared)).run(None, {"x": [value]})


READS = {
    "numpy": OrtValue.numpy,
    "asarray": np.asarray,
    "dlpack": lambda value: np.from_dlpack(value, device="cpu"),
    "data_ptr": OrtValue.data_ptr,
    "sequence": lambda value: OrtValue.ortvalue_from_sequence([value]).numpy(),
    "update_inplace": lambda value: OrtValue.ortvalue_from_numpy(ramp(1)).update_inplace(value),
    "onto itself": lambda value: value.update_inplace(value),
    "copy_tensors": lambda value: copy_tensors([value], [value_in(simulated_info(), ramp(1))]),
    "feed": lambda value: InferenceSession(unary("Neg")).run(None, {"x": value}),
    "item of a feed": as_item,
    "bound on the host": lambda value: negating(value)(),
    "bound on the device": lambda value: negating(value, provider=SIMULATED)(),
    "initializer": as_initializer,
}


@pytest.mark.parametrize("bind", [allocated, given, external])
def test_every_read_raises_though_another_caller_met_the_error(bind, info):
    bind((gathering := Gathering()).binding, info)
    value = gathering.fail()
    del gathering
    for read in [*READS.values()] * 2:
        with pytest.raises(InvalidArgument, match=SPOILED):
            read(value)
    assert (value.shape(), value.data_type()) == ([1], "tensor(float)")


def test_a_warm_binding_and_an_alias_made_earlier_raise_too():
    given((gathering := Gathering()).binding, simulated_info(HOST_ACCESSIBLE))
    value = gathering.run(0, wait=True)
    warm, alias = negating(value), OrtValue.from_dlpack(value)
    warm()
    gathering.fail()
    with pytest.raises(InvalidArgument, match=f"Input 'x' {SPOILED}"):
        warm()
    with pytest.raises(InvalidArgument, match=SPOILED):
        alias.numpy()
    alias.update_inplace(ramp(1))
    warm()
    same(value.numpy(), ramp(1))


WRITES = {
    "update_inplace": lambda _, value: value.update_inplace(np.float32([2])),
    "copy_tensors": lambda _, value: copy_tensors(
        [value_in(simulated_info(), ramp(2)[1:])], [value]
    ),
    "a run": lambda gathering, _: gathering.run(1, wait=True),
    "a run that does not wait": lambda gathering, _: gathering.run(1),
    "another session": lambda _, value: negating(value_in(simulated_info(), -ramp(2)[1:]), value)(),
    "a short run": lambda _, value: negating(OrtValue.ortvalue_from_numpy(-ramp(2)[1:]), value)(),
}


@pytest.mark.parametrize("bind", [given, external])
@pytest.mark.parametrize("write", WRITES)
def test_a_value_that_is_written_anew_reads_again(write, bind, info):
    bind((gathering := Gathering()).binding, info)
    WRITES[write](gathering, value := gathering.fail())
    same(value.numpy(), np.float32([2]))


@pytest.mark.parametrize("wait", [True, False])
def test_a_second_failure_does_not_count_as_writing(gathering, wait):
    value = gathering.fail()
    with pytest.raises(InvalidArgument, match="index 8"):
        gathering.run(8, wait).numpy()
    with pytest.raises(InvalidArgument, match=SPOILED):
        value.numpy()


def test_the_failure_is_kept_if_ctrl_c_interrupts_the_wait(gathering, monkeypatch):
    def interrupted(stream):
        monkeypatch.setattr(SimulatedStream, "synchronize", synchronize)
        raise KeyboardInterrupt

    value, synchronize = gathering.run(9), SimulatedStream.synchronize
    monkeypatch.setattr(SimulatedStream, "synchronize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        gathering.binding.synchronize_outputs()
    with pytest.raises(InvalidArgument, match=r"^An earlier run.*index 9"):
        value.numpy()
    with pytest.raises(InvalidArgument, match=SPOILED):
        value.numpy()


def test_other_values_are_untouched_and_the_memory_is_reused(manager, info):
    allocated((gathering := Gathering()).binding, info)
    earlier = gathering.run(0)
    gathering.fail()
    same(gathering.run(2).numpy(), np.float32([3]))
    same(earlier.numpy(), np.float32([1]))
    del gathering, earlier
    gc.collect()
    assert not failures
    assert not any(bytes_in_use(manager, SIMULATED).values())
