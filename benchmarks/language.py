"""Times 4-bit language models on ortcore, onnxruntime and llama.cpp, and compares perplexities."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks import four_bit_models
from benchmarks.arithmetic import read_bandwidth
from benchmarks.four_bit_models import BILLION, SMOLLM2_SIZES
from benchmarks.generators import CHUNK, GENERATORS, loader
from benchmarks.llama_files import HEAD_SIZE, Llama
from benchmarks.public_models import Feed
from benchmarks.tables import print_header, print_row, with_spread
from benchmarks.worker import measure_alternately, quiet_rounds, start_worker

OURS, PEER, LLAMA_CPP = GENERATORS
DECODED_TOKENS = 8  # In one timed pass.
# Every runtime rounds its activations to int8, and the differences grow from layer to layer.
LOGITS_TOLERANCE = 0.15
PERPLEXITY_TOLERANCE = 0.01


@dataclass(frozen=True)
class Case:
    name: str
    model: Callable[[], str]
    sizes: Llama
    cached: int = 0  # How many tokens come before those that are decoded.
    prompt: int = 0  # If not zero, a prompt of this length is timed instead.
    target: float | None = None  # The speed over the faster peer that we aim for.

    def feeds(self, text: NDArray[np.int64]) -> list[Feed]:
        if self.prompt:
            return [{"tokens": text[: self.prompt], "start": np.array(0)}]
        positions = range(self.cached, self.cached + DECODED_TOKENS)
        return [{"tokens": text[: start + 1], "start": np.array(start)} for start in positions]

    @property
    def token_nbytes(self) -> float:
        """What decoding reads: 4.5 bits for each weight with its scale, and a float32 cache."""
        cache = 2 * self.sizes.layers * self.sizes.key_heads * self.cached * HEAD_SIZE
        return self.sizes.weights * 4.5 / 8 + 4 * cache


_SMOLLM2 = four_bit_models.smollm2, SMOLLM2_SIZES
_BILLION = four_bit_models.random_billion, BILLION
CASES = [
    Case("SmolLM2-135M, a token after 128", *_SMOLLM2, cached=128, target=1.5),
    Case("SmolLM2-135M, a token after 2,048", *_SMOLLM2, cached=2048, target=1.5),
    Case("SmolLM2-135M, a prompt of 512", *_SMOLLM2, prompt=512, target=1.25),
    Case("Random 1B, a token after 128", *_BILLION, cached=128),
    Case("Random 1B, a prompt of 128", *_BILLION, prompt=128),
]


def english_text() -> NDArray[np.int64]:
    """Return SmolLM2's tokens for some chapters of the language reference that Python ships."""
    tokenizer = Tokenizer.from_file(
        str(Path(four_bit_models.smollm2()).with_name("tokenizer.json"))
    )
    text = "\n".join(topics[name] for name in ("objects", "naming", "exceptions", "assignment"))
    return np.array(tokenizer.encode(text).ids, np.int64)


def perplexity(runtime: str, text: NDArray[np.int64], threads: int) -> float:
    evaluate = GENERATORS[runtime](four_bit_models.smollm2(), threads)
    losses = []
    for start in range(0, 4 * CHUNK, CHUNK):
        logits = evaluate(text[: start + CHUNK], start)
        logits = logits - logits.max(1, keepdims=True)
        chosen = logits[np.arange(CHUNK), text[start + 1 :][:CHUNK]]
        losses.append(np.log(np.exp(logits).sum(1)) - chosen)
    return float(np.exp(np.mean(losses)))


def _bandwidth_share(case: Case, seconds: float, threads: int) -> str:
    """A virtual machine's bandwidth changes as its host moves it, so each case measures anew."""
    bandwidth = read_bandwidth(threads)
    return f"{case.token_nbytes / seconds / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"


def _print_case(case: Case, feeds: list[Feed], threads: int, rounds: int) -> bool:
    """Print one row, and return whether our logits are near onnxruntime's."""
    paths = dict.fromkeys(GENERATORS, case.model())
    paths[LLAMA_CPP] = four_bit_models.as_gguf(case.model(), case.sizes)
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(start_worker(partial(loader, name), path, feeds, threads))
            for name, path in paths.items()
        }
        samples = measure_alternately(workers, rounds)
        peaks = [worker.peak_nbytes() / 2**20 for worker in workers.values()]
    quiet = quiet_rounds(samples)
    seconds = {name: np.array([each[name].seconds for each in quiet or samples]) for name in paths}
    faster_peer = min(PEER, LLAMA_CPP, key=lambda name: float(np.median(seconds[name])))
    ratios = (seconds[faster_peer] / seconds[OURS]).tolist()
    logits = {name: np.array(worker.warm_up.outputs) for name, worker in workers.items()}
    errors = [
        np.linalg.norm(logits[name] - logits[PEER]) / np.linalg.norm(logits[PEER])
        for name in (OURS, LLAMA_CPP)
    ]
    verdict = "met" if np.median(ratios) >= (case.target or 0) else "missed"
    print_row(
        case.name,
        *(f"{(case.prompt or 1) / np.median(seconds[name]):.0f}" for name in paths),
        with_spread(ratios),
        f"{case.target}, {verdict if quiet else 'not judged'}" if case.target else "",
        "" if case.prompt else _bandwidth_share(case, float(np.median(seconds[OURS])), threads),
        ", ".join(f"{peak:.0f}" for peak in peaks),
        f"{len(quiet)} of {rounds}",
        ", ".join(f"{error:.0e}" for error in errors),
    )
    return bool(errors[0] <= LOGITS_TOLERANCE)


def print_language(only: str, threads: int, rounds: int) -> list[str]:
    """Time the cases that have `only` in their names. Return the names of any wrong results."""
    text = english_text()
    print(f"\n4-bit language models. Threads: {threads}.")
    print_header(
        "Work",
        *(f"{name}, tokens/s" for name in GENERATORS),
        "Over the faster peer",
        "Target",
        "Share of bandwidth",
        "Peak MiB of each",
        "Quiet rounds",
        f"Error of {OURS}, {LLAMA_CPP}",
    )
    wrong = [
        case.name
        for case in CASES
        if only in case.name and not _print_case(case, case.feeds(text), threads, rounds)
    ]
    if not only:
        ours, theirs = (perplexity(name, text, threads) for name in (OURS, PEER))
        print(f"\nSmolLM2's perplexity is {ours:.3f} on {OURS}, and {theirs:.3f} on {PEER}.")
        if not abs(ours / theirs - 1) <= PERPLEXITY_TOLERANCE:
            wrong.append("SmolLM2's perplexity")
    return wrong
