"""Chat with a 4-bit language model, and print each reply as it is generated.

    python examples/chat.py FOLDER

FOLDER comes from onnxruntime-genai's model builder: see docs/language-models.md. The prompts are in
ChatML, the format of SmolLM2, Qwen and LFM2. It needs tokenizers 1.0 or later.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import ortcore

CAPACITY = 4096  # The most tokens in a conversation.
MAX_REPLY = 256


class Conversation:
    """A model whose KV cache holds everything that has been said."""

    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "genai_config.json").read_text("utf-8"))["model"]
        decoder = config["decoder"]
        self.stops = np.ravel(config["eos_token_id"])
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        self.session = ortcore.InferenceSession(folder / decoder["filename"])
        self.mask = np.ones((1, CAPACITY), np.int64)
        self.length = 0

        # One buffer is both a layer's past and its present, so a step writes only the new tokens.
        self.binding = self.session.io_binding()
        self.binding.bind_output("logits")
        shape = [1, decoder["num_key_value_heads"], CAPACITY, decoder["head_size"]]
        self.shapes = {each.name: each.shape for each in self.session.get_inputs()}
        for past in (name for name in self.shapes if name.startswith("past")):
            if past.endswith((".key", ".value")):
                cache = ortcore.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
            else:  # A recurrent state has a fixed size, and starts as zeros.
                zeros = np.zeros([1, *self.shapes[past][1:]], np.float32)
                cache = ortcore.OrtValue.ortvalue_from_numpy(zeros)
            self.binding.bind_ortvalue_input(past, cache)
            self.binding.bind_ortvalue_output("present." + past.partition(".")[2], cache)

    def append(self, tokens: list[int]) -> int:
        """Add tokens to the cache, and return the likeliest one to follow them."""
        length = self.length + len(tokens)
        self.binding.bind_cpu_input("input_ids", np.array([tokens], np.int64))
        self.binding.bind_cpu_input("attention_mask", self.mask[:, :length])
        if shape := self.shapes.get("position_ids"):  # Newer Qwens take three copies, for text.
            positions = np.tile(np.arange(self.length, length), [*shape[:-2], 1, 1])
            self.binding.bind_cpu_input("position_ids", positions)
        self.session.run_with_iobinding(self.binding)
        self.length = length
        return int(self.binding.get_outputs()[0].numpy()[0, -1].argmax())

    def reply(self, message: str) -> Iterator[str]:
        """Yield the reply to a message, piece by piece."""
        opening = "<|im_end|>\n<|im_start|>user\n" if self.length else "<|im_start|>user\n"
        prompt = [
            *self.encode(opening),
            *self.encode(message, is_plain_text=True),
            *self.encode("<|im_end|>\n<|im_start|>assistant\n"),
        ]
        if self.length + len(prompt) + MAX_REPLY > CAPACITY:
            sys.exit(f"The conversation no longer fits in {CAPACITY} tokens.")
        stream, token = self.tokenizer.decode_stream(), self.append(prompt)
        for _ in range(MAX_REPLY):
            if token in self.stops:
                return
            yield stream.step(token) or ""  # One character may take several tokens.
            token = self.append([token])

    def encode(self, text: str, is_plain_text: bool = False) -> list[int]:
        options = {"add_special_tokens": False, "encode_special_tokens": is_plain_text}
        return list(self.tokenizer.encode(text, **options).ids)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    conversation = Conversation(Path(sys.argv[1]))
    print("> ", end="", flush=True)
    for line in sys.stdin:
        for piece in conversation.reply(line.strip()):
            print(piece, end="", flush=True)
        print("\n> ", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
