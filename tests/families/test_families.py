"""Tiny random models from onnxruntime-genai's builder run natively, and agree with onnxruntime."""

import json
import runpy
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest

from ortcore.testing import assert_no_copies
from ortcore_cpu._lowering import Emitter
from tests.support.cpu import cpu_session
from tests.support.in_place import bind_in_place

pytestmark = pytest.mark.families

HERE = Path(__file__).parent
BUILDER = HERE.parent.parent / ".venv-builder/bin/python"
# Each model, with operators that it must have if it is to test what it is here for.
MODELS = {
    "gemma2-int4": "GatherBlockQuantized",
    "gemma3-int4": "GatherBlockQuantized",
    "gemma3-fp32-borrowed": "GroupQueryAttention",
    "gemma3-fp32-int8_cache": "GroupQueryAttention",
    "gemma4-int4": "RotaryEmbedding",
    "gpt_oss-fp32": "MoE",
    "gpt_oss-int4": "QMoE",
    "lfm2-int4": "CausalConvWithState",
    "lfm2_moe-int4": "CausalConvWithState QMoE",
    "qwen3_5-int4": "CausalConvWithState GatedRMSNorm LinearAttention LinearAttentionGate",
    "qwen3_5_moe-fp32": "GatedAdd LinearAttention LpNormalization MoE",
    "qwen3_5_moe-int4": "GatedAdd LinearAttention MRotaryEmbedding QMoE",
    "qwen3_vl-int4": "MRotaryEmbedding",
}
WINDOW, CAPACITY = 8, 32
STEPS = [6] + [1] * 8  # A prompt, and then single tokens until the sliding window has moved.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    subprocess.run([BUILDER, HERE / "tiny_models.py", folder, *MODELS], check=True)
    return folder


def load(model, allow_int8):
    proto = onnx.load(model / "model.onnx")
    assert set(MODELS[model.name].split()) <= {node.op_type for node in proto.graph.node}
    for attribute in (each for node in proto.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level" and not allow_int8:
            attribute.i = 0
    return proto


def empty_states(model, session, batch, capacity):
    """Return zeros for each cache and recurrent state, and the input that each output renews."""
    config = json.loads((model / "genai_config.json").read_text())
    sizes = {
        "batch_size": batch,
        "kv_cache_dim": config["model"]["decoder"]["head_size"],
        "past_sequence_length": capacity,
        "past_sliding_length": WINDOW,
    }
    types = {"tensor(float)": np.float32, "tensor(int8)": np.int8}
    states = {
        each.name: np.zeros([sizes.get(size, size) for size in each.shape], types[each.type])
        for each in session.get_inputs()
        if each.name.startswith("past")
    }
    return states, {"present." + name.partition(".")[2]: name for name in states}


def token_feeds(session, batch):
    """Yield each step's inputs, other than the states. The three position streams differ."""
    rng, seen = np.random.default_rng(0), 0
    ranks = {each.name: len(each.shape) for each in session.get_inputs()}
    for count in STEPS:
        positions = np.tile(np.arange(seen, seen + count), (batch, 1))
        if ranks.get("position_ids") == 3:
            positions = np.stack([positions, positions // 2, positions % 3])
        seen += count
        feed = {
            "input_ids": rng.integers(3, 96, (batch, count)),
            "attention_mask": np.ones((batch, seen), np.int64),
            "position_ids": positions,
        }
        yield {name: array for name, array in feed.items() if name in ranks}


def generate(session, model, batch):
    """Return every token's logits, and the last states."""
    states, renewed = empty_states(model, session, batch, capacity=0)
    logits = []
    for feed in token_feeds(session, batch):
        scores, *presents = session.run(["logits", *renewed], feed | states)
        states = dict(zip(renewed.values(), presents, strict=True))
        logits.append(scores)
    return np.concatenate(logits, 1), states


def generate_in_place(session, model, batch):
    states, renewed = empty_states(model, session, batch, CAPACITY)
    logits = []
    for feed in token_feeds(session, batch):
        binding, _ = bind_in_place(session, feed | states, renewed)
        with assert_no_copies():
            session.run_with_iobinding(binding)
        logits.append(binding.get_outputs()[0].numpy())
    return np.concatenate(logits, 1), states


def both_sessions(model, allow_int8):
    proto = load(model, allow_int8)
    with mock.patch.object(Emitter, "numpy", side_effect=AssertionError("a NumPy step")):
        ours = cpu_session(proto)
    return ours, onnxruntime.InferenceSession(proto.SerializeToString())


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("run", [generate, generate_in_place])
@pytest.mark.parametrize("batch", [1, 2])
def test_logits_and_states_with_float_activations(folder, name, run, batch):
    ours, theirs = both_sessions(folder / name, allow_int8=False)
    logits, states = run(ours, folder / name, batch)
    expected, expected_states = generate(theirs, folder / name, batch)
    np.testing.assert_allclose(logits, expected, rtol=1e-3, atol=1e-3)
    for key, state in expected_states.items():
        used = tuple(map(slice, state.shape))
        np.testing.assert_allclose(states[key][used], state, rtol=1e-3, atol=1e-3, err_msg=key)


@pytest.mark.parametrize("name", [name for name in MODELS if name.startswith("gemma")])
def test_gemma_has_a_sliding_cache(folder, name):
    nodes = load(folder / name, allow_int8=True).graph.node
    assert any(a.name == "sliding_window_cache" and a.i for node in nodes for a in node.attribute)


@pytest.mark.parametrize("name", [name for name in MODELS if name.endswith("int4")])
def test_int8_activations_cost_no_more_accuracy_than_in_onnxruntime(folder, name):
    exact, _ = generate(both_sessions(folder / name, allow_int8=False)[1], folder / name, 2)

    def error(logits):  # The median token's, since rounding can send a few to other experts.
        return np.median(np.linalg.norm(logits - exact, axis=2) / np.linalg.norm(exact, axis=2))

    ours, theirs = both_sessions(folder / name, allow_int8=True)
    allowed = 1.5 * error(generate(theirs, folder / name, 2)[0])
    assert error(generate_in_place(ours, folder / name, 2)[0]) < allowed


@pytest.mark.parametrize("name", ["lfm2-int4", "qwen3_5_moe-fp32", "qwen3_vl-int4"])
def test_the_chat_example_binds_every_kind_of_state(folder, name):
    """Token by token, it must choose what one unbound run over all the tokens does."""
    example = runpy.run_path(str(HERE.parent.parent / "examples/chat.py"))
    conversation = example["Conversation"](folder / name)
    session, tokens = conversation.session, np.random.default_rng(0).integers(3, 96, 12)
    chosen = [conversation.append([token]) for token in tokens]

    feed, _ = empty_states(folder / name, session, batch=1, capacity=0)
    feed |= {"input_ids": tokens[None], "attention_mask": np.ones((1, 12), np.int64)}
    if name.startswith("qwen"):
        feed["position_ids"] = np.tile(np.arange(12), (3, 1, 1))
    assert chosen == session.run(["logits"], feed)[0][0].argmax(1).tolist()
