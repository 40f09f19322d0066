"""Rank sentences by how near they are in meaning to a query, with all-MiniLM-L6-v2.

    python examples/rank_sentences.py ["a query" ["a sentence" ...]]

The first run downloads the model (90 MB) from Hugging Face.
"""

import sys
import time
from typing import Any

import huggingface_hub as hub
import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

import ortcore

Array = npt.NDArray[Any]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How can I make my program run faster?"
SENTENCES = [
    "The train to Lisbon leaves at noon.",
    "Profile the code first, then optimise its hottest loop.",
    "She ran her fastest marathon this spring.",
    "Caching results avoids computing them twice.",
    "Knead the dough until it is smooth.",
]


def fetch(filename: str) -> str:
    """Return the path of one of the model's files, downloading it only the first time."""
    if isinstance(cached := hub.try_to_load_from_cache(REPOSITORY, filename), str):
        return cached
    # A download retries for a long time when there is no network, so ask once beforehand.
    hub.get_hf_file_metadata(hub.hf_hub_url(REPOSITORY, filename), timeout=5)
    return hub.hf_hub_download(REPOSITORY, filename)


def tokenize(path: str, texts: list[str]) -> tuple[Array, Array]:
    """Return the token ids and the attention mask, padded to the longest text."""
    tokenizer = Tokenizer.from_file(path)
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # New in 1.0.
    encodings = encoder.encode_batch(texts)  # The file pads or cuts each to 128 tokens.
    ids = np.array([encoding.ids for encoding in encodings])
    mask = np.array([encoding.attention_mask for encoding in encodings])
    longest = mask.sum(axis=1).max()
    return ids[:, :longest], mask[:, :longest]


def embed(session: ortcore.InferenceSession, ids: Array, mask: Array) -> Array:
    """Return a unit vector for each text: the direction of the mean of its tokens' states."""
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    (states,) = session.run(None, feed)
    sums = (states * mask[:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main(query: str = QUERY, *given: str) -> None:
    try:
        model_path, tokenizer_path = fetch("onnx/model.onnx"), fetch("tokenizer.json")
    except Exception as error:  # Which errors depends on the HTTP library that the hub uses.
        print(f"Skipping the sentence ranking: cannot download {REPOSITORY} ({error}).")
        return
    sentences = list(given) or SENTENCES
    ids, mask = tokenize(tokenizer_path, [query, *sentences])
    session = ortcore.InferenceSession(model_path)

    start = time.perf_counter()
    vectors = embed(session, ids, mask)
    elapsed_ms = (time.perf_counter() - start) * 1000

    print(f"Nearest in meaning to {query!r}:")
    for score, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences, strict=True))[::-1]:
        print(f"  {score:5.2f}  {sentence}")
    print(f"{session.get_providers()[0]} embedded {len(vectors)} texts in {elapsed_ms:.0f} ms.")


if __name__ == "__main__":
    main(*sys.argv[1:])
