"""The interpreter exits quietly, whatever is alive or still running."""

import pytest

from tests.support.processes import printed, python

PRELUDE = """
import sys, threading, time
import numpy as np
import ortcore
from tests.support.workloads import ENDLESS, counter, dense, dense_case
feed, want = dense_case(512)
def load(proto, provider="CPU", options=None):
    return ortcore.InferenceSession(proto, options, [f"{provider}ExecutionProvider"])
"""

LEFT_ALIVE = """
kept = []
for provider, device in [("CPU", "cpu"), ("Simulated", "simulated")]:
    session = load(dense(), provider, ortcore.SessionOptions(enable_profiling=True))
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output("y", device)
    options = ortcore.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    (value,) = session.run_with_ort_values(None, {"x": ortcore.OrtValue.from_dlpack(feed["x"])})
    kept += [session.run(None, feed), value.numpy(), value.__dlpack__(), np.from_dlpack(value)]
    session.run_with_iobinding(binding, options)
    kept += [session, binding, kept]
session.run_async(None, feed, lambda *_: (time.sleep(0.1), print("called back")), None)
"""

DAEMONS = """
def forever(work):
    def repeat():
        while True:
            work()
            started.set()
    started = threading.Event()
    threading.Thread(target=repeat, daemon=True).start()
    started.wait(0.2)

class SlowToDie:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)  # Gives every daemon thread the time to want the GIL back.
sys.slow = SlowToDie()
"""

WORK = {
    "runs": """
for provider in ("CPU", "Simulated"):
    forever(lambda session=load(dense(), provider): session.run(None, feed))
    forever(lambda session=load(counter(), provider): session.run(None, ENDLESS))
""",
    "copies": """
big = np.zeros(1 << 22, np.float32)
forever(lambda value=ortcore.OrtValue.ortvalue_from_numpy(big.copy()): value.update_inplace(big))
""",
    "loads": """
for _ in range(2):
    forever(lambda proto=dense(): load(proto).run(None, feed))
""",
    "allocators": """
blocks = {}
def allocate(nbytes):
    time.sleep(0.01)
    block = np.empty(nbytes + 64, np.uint8)
    blocks[address := block.ctypes.data + -block.ctypes.data % 64] = block
    return address
def free(address):
    time.sleep(0.01)
    del blocks[address]
info = ortcore.OrtMemoryInfo("Cpu", ortcore.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, 0)
ortcore.create_and_register_allocator(info, alloc=allocate, free=free)
for _ in range(6):
    forever(lambda: ortcore.OrtValue.ortvalue_from_shape_and_type([9], np.float32))
""",
}


def test_with_sessions_views_capsules_and_queued_work_alive(tmp_path):
    assert printed(python(PRELUDE + LEFT_ALIVE, folder=tmp_path)) == "called back"
    assert len(list(tmp_path.glob("onnxruntime_profile_*.json"))) == 2


@pytest.mark.parametrize("work", WORK)
def test_with_daemon_threads_at_work(work, tmp_path):
    assert printed(python(PRELUDE + DAEMONS + WORK[work], folder=tmp_path)) == ""
