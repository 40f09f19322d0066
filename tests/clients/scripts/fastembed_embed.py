"""Embeds sentences with fastembed and MiniLM. Usage: MODEL_FILE."""

import sys
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import hf_hub_download
from report import report

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps on the warm windowsill.",
    "The kitten is napping in the sun by the window.",
    "Interest rates rose by a quarter of a point in March, which few economists had expected.",
    "Zürich",
]

(model_file,) = sys.argv[1:]
for file in (model_file, "tokenizer_config.json", "special_tokens_map.json", "config.json"):
    hf_hub_download(NAME, file)
folder = Path(hf_hub_download(NAME, "tokenizer.json")).parent
TextEmbedding.add_custom_model(
    NAME, PoolingType.MEAN, True, ModelSource(hf=NAME), dim=384, model_file=model_file
)
model = TextEmbedding(NAME, cache_dir=".", threads=2, specific_model_path=str(folder))
report(embed=lambda: np.stack(list(model.embed(SENTENCES * 4, batch_size=6))))
