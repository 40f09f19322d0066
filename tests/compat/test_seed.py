"""`set_seed` seeds every random node of the sessions that are made after it."""

import numpy as np
import pytest

import ortcore
from ortcore._api.devices import environment
from tests.support.text_models import parse

MODEL = """g (float[1, 64] x) => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f,
                              int32[] g, float[] h, float[] looped, float[] j, float[] k)
    <float half = {0.5}, bool yes = {1}, int64 two = {2}> {
    a = RandomNormalLike(x)  b = RandomNormalLike(x)  c = RandomNormal<shape=[1, 64]>()
    d = RandomUniformLike(x)  e = RandomUniform<shape=[1, 64]>()
    f = Bernoulli(x)  g = Multinomial<sample_size=64>(x)  h = Dropout(x, half, yes)
    looped = Loop(two, "") <body = l (int64 i, bool p) => (bool q, float[] r) {
        q = Identity(p)  r = RandomNormalLike(x) }>
    j = local.Noise(x)  k = local.Noise(x)
}
<domain: "local", opset_import: ["": 21]> Noise (p) => (q) { q = RandomUniformLike(p) }"""
FEED = {"x": np.full((1, 64), 0.5, np.float32)}


@pytest.fixture(autouse=True)
def unseeded(monkeypatch):
    monkeypatch.setattr(environment.process, "seed", None)


@pytest.mark.parametrize("provider", ["CPUExecutionProvider", "ReferenceExecutionProvider"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_seed_repeats_every_draw_and_no_two_draws_are_alike(provider, cached, tmp_path):
    def draws(seed):
        ortcore.set_seed(seed)
        options = ortcore.SessionOptions()
        options.add_session_config_entry("session.cache_dir", str(tmp_path) if cached else "")
        session = ortcore.InferenceSession(parse(MODEL), options, [provider])
        results = session.run(None, FEED) + session.run(None, FEED)
        return [row.tobytes() for result in results for row in result]

    first, other = draws(7), draws(-8)
    assert draws(7) == first
    assert len({*first, *other}) == 2 * len(first)


def test_a_nodes_own_seed_comes_first():
    proto = parse("g (float[1, 64] x) => (float[] y) { y = RandomNormalLike<seed=3.0>(x) }")
    before = ortcore.InferenceSession(proto).run(None, FEED)
    ortcore.set_seed(7)
    np.testing.assert_array_equal(ortcore.InferenceSession(proto).run(None, FEED), before)
