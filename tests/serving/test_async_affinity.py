"""The threads of `run_async` take the process's affinity, and not that of whoever submits."""

import os

import pytest

from tests.support.processes import printed, python


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two processors")
def test_a_run_submitted_from_a_pinned_thread_may_use_every_processor(tmp_path):
    code = """
        import os, queue, threading, ortcore
        from tests.support.models import ramp, unary
        session, masks = ortcore.InferenceSession(unary("Neg")), queue.Queue()
        def submit():
            os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
            callback = lambda *_: masks.put(os.sched_getaffinity(0))
            session.run_async(None, {"x": ramp(3)}, callback, None)
        threading.Thread(target=submit).start()
        print(sorted(masks.get(timeout=60)))
    """
    assert printed(python(code, folder=tmp_path)) == str(sorted(os.sched_getaffinity(0)))
