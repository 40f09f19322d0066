"""Writes 4-bit Llama models: random ones as ONNX, and any such ONNX file as GGUF for llama.cpp."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

BLOCK_SIZE, HEAD_SIZE, CONTEXT, EPSILON = 32, 64, 4096, 1e-5


@dataclass(frozen=True)
class Llama:
    """The sizes of a model whose embedding is also its output matrix."""

    layers: int
    heads: int
    key_heads: int
    intermediate: int
    vocabulary: int = 49152
    rotary_base: float = 1e5

    @property
    def hidden(self) -> int:
        return self.heads * HEAD_SIZE

    @property
    def qkv(self) -> int:
        return self.hidden + 2 * self.key_heads * HEAD_SIZE

    @property
    def weights(self) -> int:
        per_layer = self.qkv + self.hidden + 3 * self.intermediate
        return self.hidden * (self.layers * per_layer + self.vocabulary)


class _RandomGraph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._random = np.random.default_rng(0)

    def constant(self, name: str, array: NDArray[Any]) -> str:
        self.initializers.append(numpy_helper.from_array(array, name))
        return name

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return its first output. Further outputs can be appended to the node."""
        domain, _, op_type = operator.rpartition(".")
        output = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output], domain=domain, **attributes))
        return output

    def weights(self, name: str, depth: int, columns: int) -> tuple[str, str]:
        """The scales fit bfloat16, as the builder's do for a checkpoint in that type."""
        shape = (columns, depth // BLOCK_SIZE)
        values = np.frombuffer(self._random.bytes(columns * depth // 2), np.uint8)
        scales = self._random.uniform(0.1, 0.2, shape) * self._random.choice([-1, 1], shape)
        scales = (scales / depth**0.5).astype(ml_dtypes.bfloat16).astype(np.float32)
        return (
            self.constant(f"{name}.MatMul.weight_Q4", values.reshape(*shape, -1)),
            self.constant(f"{name}.MatMul.weight_scales", scales),
        )

    def matmul(self, x: str, weights: tuple[str, str], depth: int, columns: int) -> str:
        settings = {"bits": 4, "block_size": BLOCK_SIZE, "accuracy_level": 4}
        return self.add("com.microsoft.MatMulNBits", x, *weights, K=depth, N=columns, **settings)

    def project(self, x: str, name: str, depth: int, columns: int) -> str:
        return self.matmul(x, self.weights(name, depth, columns), depth, columns)

    def add_and_normalize(self, x: str, y: str, scale: str) -> tuple[str, str]:
        """Return the normalised sum, and the sum."""
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        normal = self.add(operator, x, y, scale, epsilon=EPSILON)
        self.nodes[-1].output.extend(["", "", f"{normal}_sum"])
        return normal, f"{normal}_sum"


def _norm_name(llama: Llama, layer: int, kind: str = "input") -> str:
    return (
        f"model.layers.{layer}.{'final_norm' if layer == llama.layers else kind}_layernorm.weight"
    )


def write_random_onnx(llama: Llama, path: Path) -> None:
    """Write the nodes and weight names that onnxruntime-genai's builder would."""
    graph, hidden, wide = _RandomGraph(), llama.hidden, llama.intermediate
    info = helper.make_tensor_value_info
    inputs = [
        info("input_ids", TensorProto.INT64, ["batch", "new"]),
        info("attention_mask", TensorProto.INT64, ["batch", "total"]),
    ]
    outputs = [info("logits", TensorProto.FLOAT, ["batch", "new", llama.vocabulary])]

    def norm_scale(layer: int, kind: str = "input") -> str:
        return graph.constant(_norm_name(llama, layer, kind), np.ones(hidden, np.float32))

    one = graph.constant("one", np.array([1]))
    past = graph.add("Sub", graph.add("ReduceSum", "attention_mask", one, keepdims=0), one)
    total = graph.add(
        "Gather", graph.add("Shape", "attention_mask"), graph.constant("i", np.array(1))
    )
    lengths = [graph.add("Cast", length, to=TensorProto.INT32) for length in (past, total)]
    frequencies = llama.rotary_base ** (np.arange(0, HEAD_SIZE, 2) / -HEAD_SIZE)
    angles = np.outer(np.arange(CONTEXT), frequencies)
    tables = [graph.constant(f.__name__, f(angles).astype(np.float32)) for f in (np.cos, np.sin)]

    head = graph.weights("lm_head", hidden, llama.vocabulary)
    table = graph.add("Reshape", head[0], graph.constant("rows", np.array([llama.vocabulary, -1])))
    settings = {"bits": 4, "block_size": BLOCK_SIZE, "gather_axis": 0, "quantize_axis": 1}
    x = graph.add("com.microsoft.GatherBlockQuantized", table, "input_ids", head[1], **settings)
    normal = graph.add("SimplifiedLayerNormalization", x, norm_scale(0), epsilon=EPSILON, axis=-1)
    for layer in range(llama.layers):
        name = f"model.layers.{layer}"
        pasts = [f"past_key_values.{layer}.{kind}" for kind in ("key", "value")]
        presents = [f"present.{layer}.{kind}" for kind in ("key", "value")]
        for declared, names, length in ((inputs, pasts, "past"), (outputs, presents, "total")):
            shape: list[str | int] = ["batch", llama.key_heads, length, HEAD_SIZE]
            declared += [info(each, TensorProto.FLOAT, shape) for each in names]
        qkv = graph.project(normal, f"{name}.attn.qkv_proj", hidden, llama.qkv)
        y = graph.add(
            "com.microsoft.GroupQueryAttention",
            *(qkv, "", "", *pasts, *lengths, *tables),
            num_heads=llama.heads,
            kv_num_heads=llama.key_heads,
            do_rotary=1,
        )
        graph.nodes[-1].output.extend(presents)
        y = graph.project(y, f"{name}.attn.o_proj", hidden, hidden)
        normal, x = graph.add_and_normalize(x, y, norm_scale(layer, "post_attention"))
        gate = graph.project(normal, f"{name}.mlp.gate_proj", hidden, wide)
        up = graph.project(normal, f"{name}.mlp.up_proj", hidden, wide)
        y = graph.add("Mul", graph.add("Mul", gate, graph.add("Sigmoid", gate)), up)
        y = graph.project(y, f"{name}.mlp.down_proj", wide, hidden)
        normal, x = graph.add_and_normalize(x, y, norm_scale(layer + 1))
    graph.matmul(normal, head, hidden, llama.vocabulary)
    graph.nodes[-1].output[0] = "logits"

    model = helper.make_model(
        helper.make_graph(graph.nodes, "llama", inputs, outputs, graph.initializers),
        opset_imports=[helper.make_opsetid("", 22), helper.make_opsetid("com.microsoft", 1)],
        ir_version=10,
    )
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def write_gguf(llama: Llama, source: Path, path: Path) -> None:
    """Store the ONNX model's own quantised values as Q4_0, so both files hold one model."""
    gguf = import_module("gguf")
    stored = {t.name: t for t in onnx.load(source, load_external_data=False).graph.initializer}

    def read(name: str) -> NDArray[Any]:
        return numpy_helper.to_array(stored.pop(name), str(source.parent))

    def q4_0(name: str) -> NDArray[np.uint8]:
        """A block is a float16 scale, and then bytes that hold the weights i and i + 16."""
        pairs = read(f"{name}.MatMul.weight_Q4")
        scales = read(f"{name}.MatMul.weight_scales").astype("<f2").reshape(len(pairs), -1, 1)
        first, second = pairs[..., :8], pairs[..., 8:]
        blocks = np.empty((*pairs.shape[:2], 18), np.uint8)
        blocks[..., :2] = scales.view(np.uint8)
        blocks[..., 2::2] = first & 15 | second << 4
        blocks[..., 3::2] = first >> 4 | second & 0xF0
        return blocks.reshape(len(pairs), -1)

    def interleave_halves(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """llama.cpp rotates neighbouring elements of a head, not its two halves."""
        halves = rows.reshape(-1, 2, HEAD_SIZE // 2, rows.shape[1])
        return halves.swapaxes(1, 2).reshape(rows.shape)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(llama.hidden)
    writer.add_block_count(llama.layers)
    writer.add_feed_forward_length(llama.intermediate)
    writer.add_head_count(llama.heads)
    writer.add_head_count_kv(llama.key_heads)
    writer.add_layer_norm_rms_eps(EPSILON)
    writer.add_rope_freq_base(llama.rotary_base)
    writer.add_vocab_size(llama.vocabulary)
    writer.add_tokenizer_model("none")
    tensors = {"token_embd": q4_0("lm_head"), "output_norm": read(_norm_name(llama, llama.layers))}
    for layer in range(llama.layers):
        name = f"model.layers.{layer}"
        ends = [llama.hidden, llama.hidden + llama.key_heads * HEAD_SIZE]
        q, k, v = np.split(q4_0(f"{name}.attn.qkv_proj"), ends)
        parts = {
            "attn_norm": read(_norm_name(llama, layer)),
            "attn_q": interleave_halves(q),
            "attn_k": interleave_halves(k),
            "attn_v": v,
            "attn_output": q4_0(f"{name}.attn.o_proj"),
            "ffn_norm": read(_norm_name(llama, layer, "post_attention")),
            **{f"ffn_{kind}": q4_0(f"{name}.mlp.{kind}_proj") for kind in ("gate", "up", "down")},
        }
        tensors |= {f"blk.{layer}.{kind}": array for kind, array in parts.items()}
    for name, array in tensors.items():
        kind = gguf.GGMLQuantizationType.Q4_0 if array.dtype == np.uint8 else None
        writer.add_tensor(f"{name}.weight", array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
