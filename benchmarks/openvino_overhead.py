"""Time OpenVINO on MiniLM 1x128, alone and through ortcore, alternately."""

import argparse
import contextlib
from functools import partial
from importlib import import_module
from importlib.metadata import version

import numpy as np

from benchmarks.__main__ import processor
from benchmarks.runtimes import RUNTIMES, Load, Run
from benchmarks.tables import print_header, print_row, with_spread
from benchmarks.worker import measure_alternately, quiet_rounds, start_worker
from benchmarks.workloads import minilm, tokens

TARGET = 1.05


def _alone(path: str, threads: int) -> Run:
    openvino = import_module("ortcore_openvino").import_openvino()
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(path, "CPU", config).create_infer_request()
    # OpenVINO's fastest mode: nothing is copied in or out.
    return lambda feed: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


def _through_ortcore(path: str, threads: int) -> Run:
    import ortcore

    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    providers = [("OpenVINOExecutionProvider", {"num_of_threads": threads})]
    return partial(ortcore.InferenceSession(path, options, providers).run, None)


# A worker process imports this module too, and looks its runtime up by name.
VARIANTS: dict[str, Load] = {"OpenVINO alone": _alone, "through ortcore": _through_ortcore}
RUNTIMES.update({name: partial(VARIANTS.__getitem__, name) for name in VARIANTS})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(
                start_worker(name, minilm(), tokens(1, [128]), arguments.threads)
            )
            for name in VARIANTS
        }
        rounds = measure_alternately(workers, arguments.rounds)
    quiet = quiet_rounds(rounds)
    seconds = {name: [r[name].seconds for r in quiet or rounds] for name in VARIANTS}
    want, got = (worker.warm_up.outputs[0][0] for worker in workers.values())
    error = np.linalg.norm(got - want) / np.linalg.norm(want)
    alone, ours = seconds.values()
    ratios = np.divide(ours, alone).tolist()
    verdict = "met" if np.median(ratios) <= TARGET else "missed"

    print(f"{processor()}; {arguments.threads} threads; openvino {version('openvino')}")
    columns = [f"{name}, ms" for name in VARIANTS]
    print_header("Workload", *columns, "Ratio", "Target", "Quiet rounds", "Error")
    print_row(
        "MiniLM 1x128",
        *(with_spread([1e3 * time for time in times]) for times in seconds.values()),
        with_spread(ratios),
        f"{TARGET}, {verdict if quiet else 'not judged'}",
        f"{len(quiet)} of {len(rounds)}",
        f"{error:.0e}",
    )
    if not error <= 1e-4:
        raise SystemExit("The results differ.")


if __name__ == "__main__":
    main()
