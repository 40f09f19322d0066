"""Time networks on PyTorch's CPU device, in eager mode and through ortcore, alternately."""

from functools import partial
from typing import Any

from benchmarks.comparison import Comparison
from benchmarks.runtimes import Load, Run, on_provider, open_session
from benchmarks.workloads import WORKLOADS

TARGET = 1.1
# For each workload, its network in benchmarks.gpu.eager, and how many of its inputs that takes.
NETWORKS = {
    "MiniLM 1x16": ("minilm", 2),
    "MiniLM 1x128": ("minilm", 2),
    "ResNet-50 1x224x224": ("resnet50", 1),
}


def _eager(name: str, count: int) -> Load:
    import torch

    from benchmarks.gpu import eager

    def load(path: str, threads: int) -> Run:
        torch.set_num_threads(threads)
        network = getattr(eager, name)("cpu", torch.float32)

        def run(feed: dict[str, Any]) -> list[Any]:
            with torch.inference_mode():
                return [network(*map(torch.from_numpy, [*feed.values()][:count])).numpy()]

        return run

    return load


def _through_ortcore() -> Load:
    import torch

    def load(path: str, threads: int) -> Run:
        torch.set_num_threads(threads)
        return on_provider(path, "TorchExecutionProvider", device="cpu")

    return load


def main() -> None:
    comparison = Comparison(__doc__, "torch", "Through ortcore")
    for workload in (each for each in WORKLOADS if each.name in NETWORKS):
        # The eager networks have random weights, so onnxruntime gives the expected result.
        expected = open_session("onnxruntime", workload.model(), 1).run(None, workload.feeds()[0])
        eager = partial(_eager, *NETWORKS[workload.name])
        comparison.print_row(workload, "Eager PyTorch", eager, _through_ortcore, TARGET, expected)


if __name__ == "__main__":
    main()
