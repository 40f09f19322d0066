"""Greedy generation with a KV cache, with IO binding on and off. Usage: FOLDER."""

import sys

import onnxruntime
import torch
from optimum.onnxruntime import ORTModelForCausalLM
from report import report
from transformers import AutoTokenizer

(folder,) = sys.argv[1:]
torch.set_num_threads(1)  # Between two tokens its idle threads would spin on the runtime's cores.
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
model = ORTModelForCausalLM.from_pretrained(folder, session_options=options)
tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
BATCHES = [
    ["The tallest mountain on Earth is"],
    ["Once upon a time", "To bake a loaf of bread, you first need to"],
]


def generate(bound):
    model.use_io_binding = bound
    return [
        model.generate(
            **tokenizer(prompts, return_tensors="pt", padding=True),
            do_sample=False,
            min_new_tokens=16,
            max_new_tokens=16,
            pad_token_id=tokenizer.pad_token_id,
        ).tolist()
        for prompts in BATCHES
    ]


report(bound=lambda: generate(True), unbound=lambda: generate(False))
