"""Time ortcore's CPU provider inside stock onnxruntime, against each runtime by itself."""

import argparse
import contextlib
import os
from functools import partial
from importlib.metadata import version

import numpy as np

from benchmarks.__main__ import processor
from benchmarks.runtimes import RUNTIMES, Load, Run
from benchmarks.tables import print_header, print_row, with_spread
from benchmarks.worker import measure_alternately, quiet_rounds, start_worker
from benchmarks.workloads import WORKLOADS

INSIDE = "ortcore in onnxruntime"
PROVIDER = "OrtcoreCPUExecutionProvider"

# For each workload, the runtime to compare with and the largest ratio of times that is allowed.
TARGETS = {
    "MiniLM 1x128": ("ortcore", 1 / 0.95),
    "ResNet-50 1x224x224": ("ortcore", 1 / 0.95),
    "One node": ("onnxruntime", 2.0),
}


def _inside() -> Load:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    import ortcore_onnxruntime

    onnxruntime.register_execution_provider_library(
        PROVIDER, ortcore_onnxruntime.get_library_path()
    )
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]

    def load(path: str, threads: int) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.set_denormal_as_zero", "1")
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_provider_for_devices(devices, {"intra_op_num_threads": str(threads)})
        return partial(onnxruntime.InferenceSession(path, options, enable_fallback=False).run, None)

    return load


# A worker process imports this module too, and looks its runtime up by name.
RUNTIMES[INSIDE] = _inside


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    print(f"{processor()}; {arguments.threads} threads; onnxruntime {version('onnxruntime')}")
    columns = ["Against", "Its time", "Inside onnxruntime", "Ratio", "Target"]
    print_header("Workload", *columns, "Quiet rounds", "Error")
    for workload in (each for each in WORKLOADS if each.name in TARGETS):
        baseline, target = TARGETS[workload.name]
        job = workload.model(), workload.feeds(), arguments.threads
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(start_worker(name, *job)) for name in (baseline, INSIDE)
            }
            rounds = measure_alternately(workers, arguments.rounds)
        quiet = quiet_rounds(rounds)
        alone, inside = ([r[name].seconds for r in quiet or rounds] for name in workers)
        want, got = (worker.warm_up.outputs[0][0] for worker in workers.values())
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        ratios = np.divide(inside, alone).tolist()
        verdict = "met" if np.median(ratios) <= target else "missed"
        scale, unit = (1e3, "ms") if min(alone) > 1e-3 else (1e6, "µs")
        print_row(
            workload.name,
            baseline,
            *(f"{with_spread([scale * t for t in times])} {unit}" for times in (alone, inside)),
            with_spread(ratios),
            f"{target:.2f}, {verdict if quiet else 'not judged'}",
            f"{len(quiet)} of {len(rounds)}",
            f"{error:.0e}",
        )
        if not error <= 1e-4:
            raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
