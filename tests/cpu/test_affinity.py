"""The thread pool takes its size and its processors from the process, and not from a caller."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.cpu import cpu_session
from tests.support.models import model, node, tensor

ALLOWED = os.sched_getaffinity(0)
pytestmark = [
    pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two processors"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
]


def matmul():
    proto = model([node("MatMul", ["x", "x"], ["y"])], [tensor("x", None)], [tensor("y", None)])
    session = cpu_session(proto, threads=2)
    return lambda: session.run(None, {"x": np.ones((256, 256), np.float32)})


def pin():
    os.sched_setaffinity(0, {min(ALLOWED)})


def create_and_run_on_a_pinned_thread():
    with ThreadPoolExecutor(1, initializer=pin) as thread:
        thread.submit(lambda: matmul()()).result()


def create_then_pin_the_main_thread():
    run = matmul()
    pin()
    run()


def pin_the_process_then_create():
    pin()
    matmul()()


def workers_after(scenario):
    scenario()
    masks = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # A joined thread may be exiting.
            if (task / "comm").read_text() == "ortcore-cpu\n":
                masks.append(os.sched_getaffinity(int(task.name)))
    return masks


@pytest.mark.parametrize(
    ("scenario", "masks"),
    [
        (create_and_run_on_a_pinned_thread, [ALLOWED]),
        (create_then_pin_the_main_thread, [ALLOWED]),
        (pin_the_process_then_create, []),
    ],
)
def test_a_forked_child_sets_up_a_pool_with_its_own_affinity(scenario, masks):
    matmul()()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(workers_after, [scenario]).get(60) == masks
