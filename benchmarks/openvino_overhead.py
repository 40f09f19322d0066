"""Time OpenVINO on MiniLM 1x128, alone and through ortcore, alternately."""

from functools import partial
from importlib import import_module

from benchmarks.comparison import Comparison
from benchmarks.runtimes import Load, Run, on_provider
from benchmarks.workloads import WORKLOADS

TARGET = 1.05


def _alone() -> Load:
    openvino = import_module("ortcore_openvino").import_openvino()

    def load(path: str, threads: int) -> Run:
        config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
        # OpenVINO's fastest mode: nothing is copied in or out.
        infer = partial(request.infer, share_inputs=True, share_outputs=True)
        return lambda feed: infer(feed).to_tuple()

    return load


def _through_ortcore() -> Load:
    name = "OpenVINOExecutionProvider"
    return lambda path, threads: on_provider(path, name, num_of_threads=threads)


def main() -> None:
    (workload,) = (each for each in WORKLOADS if each.name == "MiniLM 1x128")
    comparison = Comparison(__doc__, "openvino", "Through ortcore")
    comparison.print_row(workload, "OpenVINO alone", _alone, _through_ortcore, TARGET)


if __name__ == "__main__":
    main()
