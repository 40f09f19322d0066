"""Exports tiny random language models with onnxruntime-genai's builder. It downloads nothing.

    .venv-builder/bin/python tests/families/tiny_models.py FOLDER NAME...

A name is a family and a precision, such as `lfm2-int4`, and then any variants: `int8_cache`, or
`borrowed` for Gemma. Each model goes in a subfolder of its name.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

import numpy as np
import onnx
import safetensors.torch
import tokenizers
import torch
import transformers
from onnxruntime_genai.models import builder

TEXT = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWED = {
    **TEXT,
    "head_dim": 16,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
}
THREE_LAYERS = {"num_hidden_layers": 3, "layer_types": [*WINDOWED["layer_types"], "full_attention"]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LFM2 = {**TEXT, "layer_types": ["conv", "full_attention"]}
GEMMA4 = {
    **WINDOWED,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
}
MULTIMODAL_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
QWEN3_VL = {
    **TEXT,
    "head_dim": 16,
    "rope_parameters": {**MULTIMODAL_ROTARY, "mrope_section": [4, 2, 2]},
}
QWEN3_5 = {
    **TEXT,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        **MULTIMODAL_ROTARY,
        "mrope_section": [4, 2, 2],
        "partial_rotary_factor": 0.5,
    },
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def with_vision(text, **vision):
    return {"text_config": text, "vision_config": {**VISION, "out_hidden_size": 64, **vision}}


# Each family's class in transformers, and its configuration.
FAMILIES = {
    "gemma2": ("Gemma2ForCausalLM", WINDOWED),
    "gemma3": ("Gemma3ForCausalLM", WINDOWED),
    "gemma4": ("Gemma4UnifiedForConditionalGeneration", {"text_config": GEMMA4}),
    "gpt_oss": ("GptOssForCausalLM", {**WINDOWED, "num_local_experts": 6}),
    "lfm2": ("Lfm2ForCausalLM", LFM2),
    "lfm2_moe": ("Lfm2MoeForCausalLM", {**LFM2, **EXPERTS, "num_dense_layers": 1}),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", with_vision(QWEN3_5)),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        with_vision({**QWEN3_5, **EXPERTS, "shared_expert_intermediate_size": 32}),
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        with_vision(QWEN3_VL, deepstack_visual_indexes=[]),
    ),
}


def add_four_bit_experts(path):
    """The builder quantises gpt-oss's experts from the MXFP4 tensors that real checkpoints have."""
    tensors = safetensors.torch.load_file(path)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        experts, inputs, outputs = tensors[name].shape
        shape = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, shape, dtype=torch.uint8)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def adapt_config(family, config):
    """The builder reads Gemma's settings from where older releases of transformers kept them."""
    if family == "gemma3":
        config.rope_local_base_freq = config.rope_parameters["sliding_attention"]["rope_theta"]
        config.rope_parameters = config.rope_parameters["full_attention"]
    if family == "gemma4":
        # It copies the text settings to the outer config, along with the guard on per-layer ones.
        for each in (config, config.text_config):
            each.allow_global_per_layer_attribute_access = True
        for name in ("global_head_dim", "num_global_key_value_heads"):
            setattr(config, name, GEMMA4[name])


def save_checkpoint(family, folder, changes):
    class_name, settings = FAMILIES[family]
    kind = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings | changes))
    # The usual initial weights are so small, or so uniform, that a wrong layer would hardly show.
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if family == "gpt_oss":
        add_four_bit_experts(Path(folder, "model.safetensors"))
    words = tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)


def int8_cache_options(folder):
    """Write scales of the kind that calibration gives, and return the options that name them."""
    layers, channels = 2, WINDOWED["num_key_value_heads"] * WINDOWED["head_dim"]
    keys, values = np.random.default_rng(0).uniform(0.03, 0.06, (2, layers, channels)).tolist()
    path = Path(folder, "scales.json")
    path.write_text(json.dumps({"scales": {"k_scales": keys, "v_scales": values}}))
    return ["kv_cache_quant_scheme=int8_per_channel", f"kv_cache_scale_file={path}"]


def borrow_last_cache(path):
    """Make the last layer attend to the cache of the one before it, as Gemma 3n's layers do.

    The builder exports no such model. A borrowing layer has empty keys and values.
    """
    model = onnx.load(path)
    graph = model.graph
    *_, lender, borrower = (node for node in graph.node if node.op_type == "GroupQueryAttention")
    unused = {*borrower.input[3:5], *borrower.output[1:3]}
    for infos in (graph.input, graph.output):
        for info in [info for info in infos if info.name in unused]:
            infos.remove(info)
    graph.initializer.extend(onnx.numpy_helper.from_array(np.int64([n]), f"n{n}") for n in (0, 1))
    empty = onnx.helper.make_node("Slice", [lender.input[2], "n0", "n0", "n1"], ["no_tokens"])
    graph.node.insert(list(graph.node).index(borrower), empty)
    borrower.input[1:5] = ["no_tokens", "no_tokens", *lender.output[1:3]]
    onnx.save(model, path)


def export(name, target):
    family, precision, *variants = name.split("-")
    with tempfile.TemporaryDirectory() as checkpoint, tempfile.TemporaryDirectory() as scratch:
        save_checkpoint(family, checkpoint, THREE_LAYERS if "borrowed" in variants else {})
        extra = int8_cache_options(scratch) if "int8_cache" in variants else []
        arguments = None, checkpoint, str(target), precision, "cpu", f"{scratch}/cache"
        options = builder.parse_extra_options(*arguments, ["hf_token=false", *extra])
        adapt_config(family, options["hf_details"]["hf_config"])
        builder.create_model(*arguments, **options)
    if "borrowed" in variants:
        borrow_last_cache(target / "model.onnx")


if __name__ == "__main__":
    for each in sys.argv[2:]:
        export(each, Path(sys.argv[1], each))
