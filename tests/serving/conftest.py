import multiprocessing
import traceback

import pytest


@pytest.fixture
def in_fork():
    """Call a function in a forked child, and fail if that raises, crashes or hangs."""

    def run(work):
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def child():
            try:
                work()
            except BaseException:
                sender.send(traceback.format_exc())

        process = context.Process(target=child)
        process.start()
        process.join(60)
        exit_code = process.exitcode
        process.kill()
        assert not receiver.poll(), receiver.recv()
        assert exit_code == 0

    return run
