"""`ortcore demo`: a whole run, checked, with nothing to download."""

from __future__ import annotations

import functools

import numpy as np

from ortcore import count_transfers
from ortcore._reports.text import counted, format_bytes, format_seconds
from ortcore._tools.cli import memory, timing
from ortcore._tools.cli.options import ProvidersOption, open_session
from ortcore._tools.cli.terminal import print_table, say
from ortcore.errors import Fail

_BATCH, _LENGTH = 2, 32
_RUNS = 10
# Rounding in float32 gives less than 1e-6 on this model.
_TOLERANCE = 1e-4


def demo(providers: ProvidersOption = None) -> None:
    """Build a small transformer, run it, and check it against NumPy."""
    from ortcore._tools.cli import tiny_transformer as tiny

    random = np.random.default_rng(0)
    weights = tiny.random_weights(random)
    feed = {"tokens": random.integers(tiny.VOCABULARY, size=(_BATCH, _LENGTH), dtype=np.int64)}
    with open_session(tiny.as_onnx(weights), providers) as session:
        with count_transfers() as transfers:
            (got,) = session.run(None, feed)
        times = timing.time_runs(functools.partial(session.run, None, feed), _RUNS, 0)
        explanation, uses = session.explain(), memory.allocator_use(session)
        backends = session._ortcore.executor.compiled.backends
        tolerance = _TOLERANCE + max(each.backend.tolerance for each in backends)

    parameters = sum(array.size for array in weights.values())
    say(f"A transformer of {tiny.LAYERS} layers and {parameters:,} parameters, built just now.\n")
    shares = [
        [
            provider,
            sum(node.provider == provider for node in explanation.nodes),
            sum(partition.provider == provider for partition in explanation.partitions),
        ]
        for provider in explanation.providers
    ]
    print_table("Providers", ["Provider", "Nodes", "Partitions"], shares, ["Nodes", "Partitions"])
    print_table("Memory", memory.HEADINGS, memory.rows(uses), memory.NUMERIC)
    say(
        f"{_BATCH} x {_LENGTH} tokens take {format_seconds(float(np.median(times)))}, with "
        f"{counted(transfers.copies, 'copy', 'copies')} ({format_bytes(transfers.bytes)})."
    )

    want = tiny.in_numpy(weights, feed["tokens"])
    error = np.linalg.norm(got - want) / np.linalg.norm(want) if got.shape == want.shape else np.inf
    if not error <= tolerance:
        raise Fail(
            f"The result differs from float64 NumPy's by a relative error of {error:.1e}, where "
            f"{tolerance:.0e} is allowed."
        )
    say(f"The result matches float64 NumPy: the relative error is {error:.1e}.", "green")
