"""Fuzz the CPU's kernels: a bent model must give a result or an OrtError, and never crash or hang.

Each case is decided by the corpus and its number, and runs in a forked child.
"""

import argparse
import faulthandler
import mmap
import os
import pickle
import random
import resource
import signal
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path

import onnx

import ortcore
from tests.fuzz.mutation import mutate
from tests.support.models import unary

BATCH = 200
MEMORY_LIMIT = 256 << 20
PATIENCE_S = 1  # A model may rightly ask for endless work, but must then stop when told to.
HANG_S = 60


def make_case(families, number):
    chance = random.Random(number)
    seed = chance.choice(families[number % len(families)])
    return mutate(*pickle.loads(seed.read_bytes()), chance)


def run_case(proto, feed):
    """Return whether it ran."""
    options, run_options = ortcore.SessionOptions(), ortcore.RunOptions()
    options.add_session_config_entry("session.disable_reference_fallback", "1")
    timer = threading.Timer(PATIENCE_S, setattr, (run_options, "terminate", True))
    try:
        with ortcore.InferenceSession(proto, options) as session:
            timer.start()
            session.run(None, feed, run_options)
    except ortcore.OrtError:
        return False
    finally:
        timer.cancel()
    return True


def run_batch(families, numbers, progress):
    """In the child. `progress` holds the case in hand, and how many have run to the end."""
    if "asan" not in os.environ.get("LD_PRELOAD", ""):
        resource.setrlimit(resource.RLIMIT_DATA, (8 * MEMORY_LIMIT,) * 2)
    try:
        for progress[0] in numbers:
            signal.alarm(HANG_S)
            progress[1] += run_case(*make_case(families, progress[0]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--start", type=int, default=0, help="the number of the first case")
    parser.add_argument("--only", default="*", help="a pattern for the corpus's folders")
    arguments = parser.parse_args()
    families = [
        sorted(folder.iterdir()) for folder in sorted(arguments.corpus.glob(arguments.only))
    ]
    if not families:
        parser.error(f"{arguments.corpus} holds no seeds")
    faulthandler.enable()
    warnings.simplefilter("ignore")
    (cpu,) = (each for each in ortcore.get_ep_devices() if each.ep_name == "CPUExecutionProvider")
    limited = ortcore.OrtArenaCfg({"max_mem": MEMORY_LIMIT})
    ortcore.create_and_register_allocator(
        cpu.memory_info(ortcore.OrtDeviceMemoryType.DEFAULT), limited
    )
    ortcore.InferenceSession(unary("Neg"))  # Imports once what every child needs.

    progress = memoryview(mmap.mmap(-1, 16)).cast("q")
    deadline, number, failures = time.monotonic() + arguments.seconds, arguments.start, 0
    while time.monotonic() < deadline:
        if (child := os.fork()) == 0:
            run_batch(families, range(number, number + BATCH), progress)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            proto, feed = make_case(families, progress[0])
            text = onnx.printer.to_text(proto.graph)[:900]
            how = "hung" if status == -signal.SIGALRM else f"ended with status {status}"
            operands = {
                k: v if v.size < 9 else f"{v.dtype}{list(v.shape)}" for k, v in feed.items()
            }
            print(
                f"Case {progress[0]} {how}:\n{text}\n{operands}\n",
                flush=True,
            )
            failures += 1
        number = progress[0] + 1
    print(
        f"{number - arguments.start} cases of {len(families)} kinds; {progress[1]} ran to the end."
    )
    sys.exit(f"{failures} crashed or hung." if failures else 0)


if __name__ == "__main__":
    main()
