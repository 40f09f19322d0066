"""Add a column of MiniLM embeddings to a Parquet file, on a Ray cluster.

pip install 'ortcore[examples,ray]'
python examples/embed_parquet.py reviews.parquet embedded.parquet --column text
"""

import argparse
import contextlib
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from local_ray import local_cluster
from rich.progress import Progress
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def fetch(name):
    cached = try_to_load_from_cache(REPOSITORY, name)
    return cached if isinstance(cached, str) else hf_hub_download(REPOSITORY, name)


class Embedder:
    """Ray makes one in each actor, so each machine fetches the model for itself."""

    def __init__(self, column):
        from ortcore.ray import Predictor

        self.column = column
        self.predict = Predictor(fetch("onnx/model.onnx"))
        tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
        self.encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def __call__(self, table):
        texts = [text or "" for text in table[self.column].to_pylist()]
        encodings = self.encoder.encode_batch(texts)
        mask = np.array([each.attention_mask for each in encodings], np.int64)
        ids = np.array([each.ids for each in encodings], np.int64)
        longest = mask.sum(axis=1).max()  # The tokenizer pads or cuts every text to 128 tokens.
        ids, mask = ids[:, :longest], mask[:, :longest]
        batch = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = self.predict(batch)["last_hidden_state"].sum(axis=1, where=mask[..., None] == 1)
        vectors = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
        return table.append_column("embedding", column)


def embed(source, target, column):
    import ray

    settings = ray.data.DataContext.get_current()
    settings.enable_progress_bars = False
    settings.execution_options.preserve_order = True
    rows = pq.read_metadata(source).num_rows
    actors = max(1, int(ray.cluster_resources()["CPU"]) - 1)  # One CPU reads the file.
    embedded = (
        ray.data.read_parquet(source)
        .repartition(target_num_rows_per_block=256)
        .map_batches(
            Embedder,
            fn_constructor_args=[column],
            batch_size=32,
            batch_format="pyarrow",
            num_cpus=1,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=actors),
        )
    )
    with Progress() as progress, contextlib.ExitStack() as files:
        bar, writer = progress.add_task("Embedding", total=rows), None
        for table in embedded.iter_batches(batch_size=None, batch_format="pyarrow"):
            writer = writer or files.enter_context(pq.ParquetWriter(target, table.schema))
            writer.write_table(table)
            progress.advance(bar, len(table))
    print(f"Wrote {rows} rows to {target}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=os.path.abspath, help="a Parquet file")
    parser.add_argument("target", type=Path, help="the Parquet file to write")
    parser.add_argument("--column", default="text", help="the column to embed (default: text)")
    parser.add_argument("--address", help="a Ray cluster to join, in place of a local one")
    arguments = parser.parse_args()
    if not os.path.isfile(arguments.source) or arguments.target.exists():
        parser.error("the source must be a file, and the target must not exist yet")
    metadata = pq.read_metadata(arguments.source)
    names = metadata.schema.to_arrow_schema().names
    if arguments.column not in names or not metadata.num_rows:
        parser.error(
            f"no text in {arguments.column!r}: there are {metadata.num_rows} rows of {names}"
        )
    os.environ.setdefault("RAY_DATA_PARQUET_FOOTER_NUM_ACTORS", "1")  # There is one file to list.
    with contextlib.ExitStack() as cluster:
        if arguments.address:
            import ray

            ray.init(arguments.address)
        else:
            cluster.enter_context(local_cluster(max(2, len(os.sched_getaffinity(0)))))
        embed(arguments.source, arguments.target, arguments.column)


if __name__ == "__main__":
    main()
