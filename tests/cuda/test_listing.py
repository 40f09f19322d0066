"""Listing GPUs leaves the driver alone, and numbers them as CUDA does."""

import json

import pytest

from tests.cuda import standin
from tests.cuda.test_provider import needs_extras, python

pytestmark = needs_extras

# NVML's order is not the bus's here, and its names differ from the driver's to show who answered.
MIXED = "B,9,2,0;A,8,1,-1;C,9,3,0"
ALIKE = "A,9,1,0;A,9,2,0;A,9,3,0"
BY_BUS = {"STANDIN_NVML": MIXED, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
FROM_THE_DRIVER = ["Stand-in GPU"] * 2
VISIBLE = "CUDA_VISIBLE_DEVICES"

LISTINGS = {
    "all alike": ({"STANDIN_NVML": ALIKE}, ["A"] * 3),
    "some alike": ({"STANDIN_NVML": ALIKE, VISIBLE: "2"}, ["A"]),
    "by bus": (BY_BUS, ["A", "B", "C"]),
    "indices": ({**BY_BUS, VISIBLE: "2,0"}, ["C", "A"]),
    "an invalid index ends the list": ({**BY_BUS, VISIBLE: "1,7,0"}, ["B"]),
    "UUIDs": ({"STANDIN_NVML": MIXED, VISIBLE: "GPU-3,GPU-10000000-aaaa"}, ["C", "A"]),
    "hidden": ({"STANDIN_NVML": MIXED, VISIBLE: ""}, []),
    "hidden by -1": ({"STANDIN_NVML": MIXED, VISIBLE: "-1"}, []),
    "fastest first": ({"STANDIN_NVML": MIXED}, FROM_THE_DRIVER),
    "an index, fastest first": ({"STANDIN_NVML": MIXED, VISIBLE: "0,1"}, FROM_THE_DRIVER),
    "a repeated index": ({**BY_BUS, VISIBLE: "0,0"}, FROM_THE_DRIVER),
    "an ambiguous UUID": ({**BY_BUS, VISIBLE: "GPU-"}, FROM_THE_DRIVER),
    "MIG on": ({"STANDIN_NVML": "A,9,1,1"}, FROM_THE_DRIVER),
    "a MIG instance": ({**BY_BUS, VISIBLE: "MIG-1234"}, FROM_THE_DRIVER),
    "no NVML": ({"STANDIN_NVML": ""}, FROM_THE_DRIVER),
}

LIST = """
import json, os, sys, unittest.mock, ortcore
from tests.cuda import standin
def names(settings):
    with unittest.mock.patch.dict(os.environ, settings):
        devices = ortcore.SessionManager().get_ep_devices()
    return [each.device.metadata["name"] for each in devices if each.ep_name.startswith("CUDA")]
cases = json.loads(sys.argv[1])
found = {case: [names(settings), standin.counter("cuInit")] for case, settings in cases}
standin.driver().cuInit(0)
print(json.dumps({**found, "started": names({"STANDIN_NVML": "A,9,1,0"})}))
"""

FORK = """
import os, numpy, ortcore
from tests.cuda.support import CUDA, compute
def in_a_child():
    if pid := os.fork():
        return os.waitpid(pid, 0)
    try:
        print(compute("Neg", numpy.float32([1])), flush=True)
    except ortcore.OrtError as error:
        print(error, flush=True)
    finally:
        os._exit(0)
assert CUDA in ortcore.get_available_providers() and ortcore.get_device() == "GPU"
in_a_child()
compute("Neg", numpy.float32([1]))
in_a_child()
"""


@pytest.fixture(scope="module")
def listings():
    cases = json.dumps([(case, settings) for case, (settings, _) in LISTINGS.items()])
    return json.loads(python("-c", LIST, cases, env=standin.environment()))


@pytest.mark.parametrize("case", LISTINGS)
def test_gpus_are_listed_without_starting_the_driver(listings, case):
    names, starts = listings[case]
    assert (names, starts) == (LISTINGS[case][1], 0)


def test_a_driver_that_has_been_started_is_believed(listings):
    assert listings["started"] == FROM_THE_DRIVER


def test_a_forked_child_has_a_gpu_unless_its_parent_has_used_one():
    before, after = python("-c", FORK, env=standin.environment()).splitlines()
    assert before == "[-1.]"
    assert "cannot be used after fork" in after


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"STANDIN_INIT_STATUS": "803"}, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ({"STANDIN_NVML": ALIKE}, "no longer has a GPU 2"),
    ],
)
def test_a_listed_gpu_that_the_driver_refuses_is_unavailable(setting, message):
    code = (
        "import ortcore_cuda, ortcore_providers\n"
        "device = ortcore_cuda.CudaProvider().devices()[-1]\n"
        "try: device.open(ortcore_cuda.CudaProvider.options())\n"
        "except ortcore_providers.Unavailable as error: print(error)"
    )
    assert message in python("-c", code, env=standin.environment(**setting))
