"""Whisper and a 4-bit language model, on a device that has only the primitives."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ortcore
from tests.clients.runner import exported
from tests.support.lowerings import primitives_session
from tests.support.models import relative_error
from tests.support.providers import simulated

pytestmark = pytest.mark.primitives


def test_whisper_runs_as_one_partition():
    """The model has both the encoder and the decoder, and PyTorch gave the expected logits."""
    folder = exported("whisper-dynamo", "torch_export.py", "whisper", "dynamo")
    with primitives_session(folder / "model.onnx") as session:
        assert len(session.explain().partitions) == 1
        (logits,) = session.run(None, dict(np.load(folder / "feed.npz")))
    assert relative_error(logits, np.load(folder / "expected.npy")) < 1e-4


def test_a_four_bit_language_model_runs_as_one_partition_with_packed_weights():
    from benchmarks.four_bit_models import SMOLLM2_SIZES, smollm2

    path = smollm2()
    proto = onnx.load(path)
    for attribute in (each for node in proto.graph.node for each in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 1  # Otherwise the oracle rounds its activations to int8.
    oracle = onnxruntime.InferenceSession(proto.SerializeToString())
    options = ortcore.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    limit = int(4 * SMOLLM2_SIZES.weights * 0.4)  # Far too little to hold them as floats.
    device = simulated("primitives", memory_limit=limit)

    with ortcore.InferenceSession(path, options, providers=[device]) as session:
        assert len(session.explain().partitions) == 1
        names = [each.name for each in oracle.get_inputs() if each.name.startswith("past")]
        caches = dict.fromkeys(names, np.zeros((1, SMOLLM2_SIZES.key_heads, 0, 64), np.float32))
        tokens = np.array([[504, 3575, 282, 4649, 314]])  # "The capital of France is"
        for length in range(tokens.size, tokens.size + 3):
            feed = {"input_ids": tokens, "attention_mask": np.ones((1, length), np.int64), **caches}
            results = session.run(None, feed)
            for got, want in zip(results, oracle.run(None, feed), strict=True):
                assert relative_error(got, want) < 1e-4
            tokens, caches = (
                results[0][:, -1:].argmax(-1),
                dict(zip(names, results[1:], strict=True)),
            )
