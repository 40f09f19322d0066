"""A language model with its KV cache, on each runtime. Each is imported only when it is used."""

import importlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.runtimes import Load, Run, open_session

CAPACITY = 4096  # Tokens in the cache.
CHUNK = 512  # The most tokens in one call.

Evaluate = Callable[[NDArray[np.int64], int], NDArray[np.float32]]
"""Given tokens, and how many of them are in the cache, computes the rest. It returns rows of
logits, of which the last is for the next token."""


def with_bound_cache(module: str, path: str, threads: int) -> Evaluate:
    """Bind each past and its present to one buffer, as onnxruntime-genai does."""
    session = open_session(module, path, threads)
    as_value = importlib.import_module(module).OrtValue.ortvalue_from_numpy
    binding = session.io_binding()
    head_size = 64  # The builder leaves it symbolic.
    for past in session.get_inputs():
        if past.name.startswith("past_key_values"):
            cache = as_value(np.zeros((1, past.shape[1], CAPACITY, head_size), np.float32))
            binding.bind_ortvalue_input(past.name, cache)
            binding.bind_ortvalue_output(past.name.replace("past_key_values", "present"), cache)
    mask = np.ones((1, CAPACITY), np.int64)
    buffer = np.empty((1, CHUNK, session.get_outputs()[0].shape[-1]), np.float32)
    logits = buffer[:, :0]

    def evaluate(tokens: NDArray[np.int64], start: int) -> NDArray[np.float32]:
        nonlocal logits
        if logits.shape[1] != len(tokens) - start:
            logits = buffer[:, : len(tokens) - start]
            binding.bind_ortvalue_output("logits", as_value(logits))
        binding.bind_cpu_input("input_ids", tokens[None, start:])
        binding.bind_cpu_input("attention_mask", mask[:, : len(tokens)])
        session.run_with_iobinding(binding)
        return logits[0]  # type: ignore[no-any-return]

    return evaluate


def with_llama_cpp(path: str, threads: int) -> Evaluate:
    """Use its defaults: a float16 cache, and logits for the last token only."""
    llama = importlib.import_module("llama_cpp")
    logging.getLogger("llama-cpp-python").setLevel("ERROR")
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CAPACITY, threads, threads
    context = llama.llama_init_from_model(model, settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def evaluate(tokens: NDArray[np.int64], start: int) -> NDArray[np.float32]:
        llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, start, -1)
        new = (llama.llama_token * (len(tokens) - start))(*tokens[start:].tolist())
        if status := llama.llama_decode(context, llama.llama_batch_get_one(new, len(new))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(context, -1), (1, vocabulary))

    return evaluate


GENERATORS: dict[str, Callable[[str, int], Evaluate]] = {
    "ortcore": partial(with_bound_cache, "ortcore"),
    "onnxruntime": partial(with_bound_cache, "onnxruntime"),
    "llama.cpp": with_llama_cpp,
}


def loader(runtime: str) -> Load:
    """Adapt a generator to the benchmark's workers.

    A feed holds the `tokens` of one text, and the position from which they are new, `start`. The
    first call also fills the cache up to there.
    """

    def load(path: str, threads: int) -> Run:
        evaluate, cached = GENERATORS[runtime](path, threads), 0

        def run(feed: dict[str, Any]) -> list[NDArray[np.float32]]:
            nonlocal cached
            tokens, start = feed["tokens"], int(feed["start"])
            for first in range(cached, start, CHUNK):
                evaluate(tokens[: min(first + CHUNK, start)], first)
            cached = len(tokens)
            return [evaluate(tokens, start)[-1].copy()]

        return run

    return load
