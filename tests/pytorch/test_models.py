"""Whole networks, each as one partition. `make test-torch-models` adds the ones to download."""

import numpy as np
import onnxruntime
import pytest

from benchmarks.gpu import language_model, networks
from tests.pytorch.support import placed, torch_session
from tests.support.in_place import bind_in_place
from tests.support.models import minilm_feed, minilm_path, relative_error

pytestmark = pytest.mark.pytorch


def whole_session(model):
    session = torch_session(model)
    assert len(session.explain().partitions) == 1
    return session


def assert_runs_whole(model, feed):
    (want,) = onnxruntime.InferenceSession(model).run(None, feed)
    assert relative_error(whole_session(model).run(None, feed)[0], want) < 1e-5


def pixels(size):
    return np.random.default_rng(0).standard_normal((1, 3, size, size), np.float32)


def test_minilm():
    assert_runs_whole(minilm_path(), minilm_feed([24, 9]))


def test_a_random_encoder():
    ids = np.random.default_rng(0).integers(0, 50, (2, 24))
    feed = {"ids": ids, "mask": (np.arange(24) < [[24], [9]]).astype(np.int64)}
    assert_runs_whole(networks.encoder(np.float32, 2, vocabulary=50).SerializeToString(), feed)


def test_a_random_resnet():
    assert_runs_whole(networks.resnet(np.float32).SerializeToString(), {"images": pixels(224)})


@pytest.mark.downloads
def test_resnet50():
    from benchmarks.convolutional import resnet50

    assert_runs_whole(resnet50(), {"x": pixels(224)})


def assert_decodes_in_place(model, exact, states, ids):
    """The model has SmolLM2's heads. `exact` is the same model, for onnxruntime."""
    oracle, session = onnxruntime.InferenceSession(exact.SerializeToString()), whole_session(model)
    names = [each.name for each in session.get_inputs() if each.name not in states.values()]
    past = dict.fromkeys(states.values(), np.zeros((1, 3, 0, 64), np.float32))
    caches = {name: np.full((1, 3, 16, 64), 7, np.float32) for name in past}
    binding, values = bind_in_place(session, caches, states, place=placed)
    length = 0
    for _ in range(3):
        length += ids.size
        feed = dict(zip(names, (ids, np.ones((1, length), np.int64)), strict=True))
        want, *present = oracle.run(None, feed | past)
        past = dict(zip(past, present, strict=True))
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(session.get_outputs()[0].name)
        session.run_with_iobinding(binding)
        assert relative_error(binding.get_outputs()[0].numpy(), want) < 1e-4
        ids = want[:, -1:].argmax(2)
    for name, want in past.items():
        cache = values[name].numpy()
        assert relative_error(cache[:, :, :length], want) < 1e-4
        assert (cache[:, :, length:] == 7).all()


def test_a_random_four_bit_llama_decodes_with_its_cache_in_place():
    model = language_model.llama(np.float32, layers=2, vocabulary=50)
    assert_decodes_in_place(model, model, language_model.states(model), np.array([[4, 35, 28, 9]]))


@pytest.mark.downloads
def test_a_four_bit_language_model_decodes_with_its_cache_in_place():
    import onnx

    from benchmarks.four_bit_models import smollm2

    exact = onnx.load(smollm2())  # Otherwise onnxruntime rounds the activations to int8.
    for each in exact.graph.node:
        for attribute in each.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
    names = [output.name for output in exact.graph.output[1:]]
    states = {name: name.replace("present", "past_key_values") for name in names}
    assert_decodes_in_place(smollm2(), exact, states, np.array([[504, 3575, 282, 4649, 314]]))
