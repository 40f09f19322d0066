"""Models with 4-bit weights. Each function returns a path, and makes the file the first time."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.cache import CACHE, staged
from benchmarks.llama_files import Llama, write_gguf, write_random_onnx

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SIZES = Llama(layers=30, heads=9, key_heads=3, intermediate=1536)
BILLION = Llama(layers=16, heads=32, key_heads=8, intermediate=8192)  # Llama 3.2 1B's layers.
# The builder needs a newer transformers than optimum allows, so `make bench` installs it apart.
BUILDER = Path(__file__).parent.parent / ".venv-builder/bin/python"


def smollm2() -> str:
    """SmolLM2 as onnxruntime-genai's builder makes it for the CPU."""
    folder = CACHE / "SmolLM2-135M-Instruct-int4"
    if not folder.exists():
        with staged(folder) as draft:
            command = [str(BUILDER), "-m", "onnxruntime_genai.models.builder", "-m", SMOLLM2]
            command += ["-o", str(draft), "-c", f"{draft}.cache", "-p", "int4", "-e", "cpu"]
            command += ["--extra_options", "hf_token=false"]
            environment = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
            subprocess.check_call(command, stdout=sys.stderr, env=environment)
    return str(folder / "model.onnx")


def random_billion() -> str:
    folder = CACHE / "random-1B-int4"
    if not folder.exists():
        with staged(folder) as draft:
            draft.mkdir()
            write_random_onnx(BILLION, draft / "model.onnx")
    return str(folder / "model.onnx")


def as_gguf(model: str, sizes: Llama) -> str:
    path = Path(model).with_suffix(".gguf")
    if not path.exists():
        with staged(path) as draft:
            write_gguf(sizes, Path(model), draft)
    return str(path)


def minilm() -> str:
    """MiniLM as onnxruntime's quantiser makes it, with the settings that the builder uses."""
    path = CACHE / "all-MiniLM-L6-v2-int4.onnx"
    if not path.exists():
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        quantizer = import_module("onnxruntime.quantization.matmul_nbits_quantizer")
        source = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        job = quantizer.MatMulNBitsQuantizer(
            source, block_size=32, is_symmetric=True, accuracy_level=4
        )
        job.process()
        with staged(path) as draft:
            job.model.save_model_to_file(str(draft))
    return str(path)
