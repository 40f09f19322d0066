"""Many small runs with changing shapes on many threads, then many loads. Memory must stay flat."""

import argparse
import gc
import random
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from ortcore import InferenceSession, RunOptions, SessionManager
from tests.support.models import ramp, save, weighted
from tests.support.providers import CPU, SIMULATED, bytes_in_use
from tests.support.workloads import dense, dense_case

THREADS = 8
ROUNDS = 10
WARM_ROUNDS = 2
# Above the allocator's jitter, and below what 8 bytes leaked by each of a million runs come to.
ALLOWED_GROWTH_NBYTES = 4 << 20


def check(got, want):
    if not np.array_equal(got, want):
        sys.exit(f"A result of the shape {want.shape} is wrong.")


def hold_flat(subject, count, do_round):
    """Call `do_round` until `count` things are done, and exit if resident memory keeps growing."""
    start, resident = time.perf_counter(), []
    for _ in range(ROUNDS):
        do_round(count // ROUNDS)
        gc.collect()
        resident.append(psutil.Process().memory_info().rss)
    growth = resident[-1] - resident[WARM_ROUNDS - 1]
    print(
        f"{count:,} {subject} in {time.perf_counter() - start:.1f} s. Resident MiB after each "
        f"tenth: {' '.join(f'{each / 2**20:.1f}' for each in resident)}"
    )
    if growth > ALLOWED_GROWTH_NBYTES:
        sys.exit(f"Memory grew by {growth:,} bytes over the {subject}.")


def soak_runs(count, manager):
    cases = [dense_case(rows, seed=rows) for rows in range(65)]

    def serve(session, requests, seed):
        choose, options, binding = random.Random(seed).choice, RunOptions(), session.io_binding()
        binding.bind_output("y")
        for request in range(requests):
            feed, want = choose(cases)
            if request % 4:
                check(session.run(None, feed, options if request % 4 == 1 else None)[0], want)
            else:
                binding.bind_cpu_input("x", feed["x"])
                session.run_with_iobinding(binding)
                check(binding.get_outputs()[0].numpy(), want)

    seeds = iter(range(ROUNDS * THREADS))
    with InferenceSession(dense(), manager=manager) as session, ThreadPoolExecutor(THREADS) as pool:

        def do_round(runs):
            shares = [runs // THREADS + (thread < runs % THREADS) for thread in range(THREADS)]
            for server in [pool.submit(serve, session, share, next(seeds)) for share in shares]:
                server.result()

        hold_flat("runs", count, do_round)


def soak_loads(count, manager, folder):
    weights = [ramp(256, 256) + number for number in range(4)]
    paths = [save(weighted("Add", w), Path(folder, f"{n}.onnx")) for n, w in enumerate(weights)]

    def do_round(loads):
        for load in range(loads):
            path, providers = paths[load % 4], [SIMULATED if load % 5 == 0 else CPU]
            with InferenceSession(path, None, providers, manager=manager) as session:
                check(session.run(None, {"x": ramp(1)})[0], weights[load % 4] + 1)

    hold_flat("loads", count, do_round)


def soak(runs, loads):
    manager, process = SessionManager(), psutil.Process()
    descriptors = process.num_fds()
    soak_runs(runs, manager)
    with tempfile.TemporaryDirectory() as folder:
        soak_loads(loads, manager, folder)
    for provider in (CPU, SIMULATED):
        if any((held := bytes_in_use(manager, provider)).values()):
            sys.exit(f"{provider} still holds {held}.")
    if process.num_fds() > descriptors:
        sys.exit(f"{process.num_fds() - descriptors} files are still open.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--loads", type=int, default=1000)
    soak(**vars(parser.parse_args()))
