"""Greedy generation with a KV cache. Usage: MODEL (bound | unbound)."""

import sys

import onnxruntime
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModelForCausalLM
from report import cached, report
from transformers import AutoTokenizer

name, binding = sys.argv[1:]
folder = cached(
    name.rpartition("/")[2],
    lambda into: main_export(name, into, task="text-generation-with-past", do_validation=False),
)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
model = ORTModelForCausalLM.from_pretrained(
    folder, session_options=options, use_io_binding=binding == "bound"
)
assert model.use_io_binding == (binding == "bound")
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token


def generate(*prompts):
    return model.generate(
        **tokenizer(list(prompts), return_tensors="pt", padding=True),
        do_sample=False,
        min_new_tokens=24,
        max_new_tokens=24,
        pad_token_id=tokenizer.pad_token_id,
    ).tolist()


report(
    lambda: [
        generate("The tallest mountain on Earth is"),
        generate("Once upon a time", "To bake a loaf of bread, you first need to"),
    ]
)
