"""How a client's script hands back its results, and is timed."""

import os
import time
from multiprocessing.connection import Connection

import onnxruntime

TURN_SECONDS = 0.1


class RunClock:
    """Adds up the time that all sessions spend running, which leaves out the client's own."""

    def __init__(self):
        self.seconds = 0.0
        for name in ("run", "run_with_iobinding"):
            method = getattr(onnxruntime.InferenceSession, name)
            setattr(onnxruntime.InferenceSession, name, self._timed(method))

    def _timed(self, method):
        def timed(*arguments, **keywords):
            start = time.perf_counter()
            outputs = method(*arguments, **keywords)
            self.seconds += time.perf_counter() - start
            return outputs

        return timed

    def best(self, work):
        """Repeat `work()` for a turn, and return its least time in runs and its least in all."""
        in_runs, in_all = [], []
        while sum(in_all) < TURN_SECONDS:
            self.seconds, start = 0.0, time.perf_counter()
            work()
            in_all.append(time.perf_counter() - start)
            in_runs.append(self.seconds)
        return min(in_runs), min(in_all)


def report(**works):
    """Hand back what each function returns, as plain data and arrays, then time them on request."""
    runtime = onnxruntime.InferenceSession.__module__.partition(".")[0]
    with Connection(int(os.environ["CLIENT_PIPE"])) as runner:
        runner.send((runtime, {name: work() for name, work in works.items()}))
        clock = RunClock()
        while name := runner.recv():
            runner.send(clock.best(works[name]))
