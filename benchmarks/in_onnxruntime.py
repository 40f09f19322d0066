"""Time ortcore's CPU provider inside stock onnxruntime, against each runtime by itself."""

import os
from functools import partial

from benchmarks.comparison import Comparison
from benchmarks.runtimes import RUNTIMES, Load, Run
from benchmarks.workloads import WORKLOADS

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


def main() -> None:
    comparison = Comparison(__doc__, "onnxruntime", "Inside onnxruntime")
    for workload in (each for each in WORKLOADS if each.name in TARGETS):
        baseline, target = TARGETS[workload.name]
        comparison.print_row(workload, baseline, RUNTIMES[baseline], _inside, target)


if __name__ == "__main__":
    main()
