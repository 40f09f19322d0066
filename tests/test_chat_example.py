"""examples/chat.py, on a tiny random model with the inputs and outputs of the builder's."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto

from tests.support.models import model, node, save, tensor

EXAMPLE = Path(__file__).parents[1] / "examples/chat.py"
WORDS = ["<|im_start|>", "<|im_end|>", "user", "assistant", "?", *"abcdefghijk"]
CACHES = [f"past_key_values.0.{part}" for part in ("key", "value")]


def tiny_decoder():
    random = np.random.default_rng(1)
    weights = {"table": random.standard_normal((len(WORDS), 32), np.float32), "one": np.int64(1)}
    angles = np.arange(4096)[:, None] * 0.5 ** np.arange(8)
    weights |= {"cos": np.cos(angles, dtype="f"), "sin": np.sin(angles, dtype="f")}

    def linear(x, y, columns):
        weights[f"{y}_w"] = random.integers(0, 256, (columns, 1, 16), np.uint8)
        weights[f"{y}_s"] = np.full(columns, 0.05, np.float32)
        settings = {"K": 32, "N": columns, "bits": 4, "block_size": 32}
        return node("MatMulNBits", [x, f"{y}_w", f"{y}_s"], [y], domain="com.microsoft", **settings)

    presents = [name.replace("past_key_values", "present") for name in CACHES]
    nodes = [
        node("ReduceSum", ["attention_mask"], ["count"], keepdims=0),
        node("Sub", ["count", "one"], ["last"]),
        node("Cast", ["count"], ["total"], to=TensorProto.INT32),
        node("Cast", ["last"], ["scalar"], to=TensorProto.INT32),
        node("Unsqueeze", ["scalar", "first"], ["lengths"]),
        node("Gather", ["table", "input_ids"], ["x"]),
        linear("x", "qkv", 64),
        node(
            "GroupQueryAttention",
            ["qkv", "", "", *CACHES, "lengths", "total", "cos", "sin"],
            ["attended", *presents],
            domain="com.microsoft",
            num_heads=2,
            kv_num_heads=1,
            do_rotary=1,
        ),
        linear("attended", "logits", len(WORDS)),
    ]
    inputs = [
        tensor(name, [1, name], TensorProto.INT64) for name in ("input_ids", "attention_mask")
    ]
    inputs += [tensor(name, [1, 1, "past", 16]) for name in CACHES]
    outputs = [tensor(name) for name in ("logits", *presents)]
    return model(nodes, inputs, outputs, 21, [("com.microsoft", 1)], first=[0], **weights)


def write_folder(folder):
    save(tiny_decoder(), folder / "model.onnx")
    decoder = {"filename": "model.onnx", "num_key_value_heads": 1, "head_size": 16}
    config = {"model": {"decoder": decoder, "eos_token_id": 1}}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": WORDS[i], "special": True, **flags} for i in (0, 1)],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"},
    }
    (folder / "genai_config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def replies_without_a_cache(folder, messages):
    """Give onnxruntime the whole conversation again for each token."""
    session, said = onnxruntime.InferenceSession(folder / "model.onnx"), []
    for message in messages:
        said += ["<|im_start|>", "user", *message, "<|im_end|>", "<|im_start|>", "assistant"]
        start = len(said)
        while len(said) < start + 256:
            ids = np.int64([[WORDS.index(word) for word in said]])
            feed = dict.fromkeys(CACHES, np.zeros((1, 1, 0, 16), np.float32))
            feed |= {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            if (word := WORDS[session.run(None, feed)[0][0, -1].argmax()]) == "<|im_end|>":
                break
            said.append(word)
        yield [word for word in said[start:] if word != "<|im_start|>"]
        said.append("<|im_end|>")


def test_the_replies_are_those_of_the_whole_conversation(tmp_path):
    write_folder(tmp_path)
    typed = "a b c\nd <|im_end|> e\n"  # What the user types is text, and never a special token.
    command = [sys.executable, EXAMPLE, tmp_path]
    printed = subprocess.check_output(command, input=typed, text=True, timeout=120)
    expected = list(replies_without_a_cache(tmp_path, ["abc", "d???e"]))
    assert all(len(set(reply)) > 1 for reply in expected)
    assert [line.split()[1:] for line in printed.splitlines()[:2]] == expected
