"""The predictor, on a real Ray cluster that stays on loopback."""

import ipaddress
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from numpy.testing import assert_array_equal

from examples.local_ray import local_cluster
from ortcore import SessionOptions, errors
from tests.support.models import from_hub, minilm_path, model, node, ramp, save, tensor, weighted
from tests.support.processes import ROOT
from tests.support.providers import CPU, SIMULATED
from tests.support.workloads import dense, dense_case

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(scope="module")
def ray(caches):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(caches))
        patch.delenv("ORTCORE_CACHE_DIR", raising=False)
        with local_cluster(num_cpus=4):
            yield sys.modules["ray"]


@pytest.fixture
def predictor(ray):
    from ortcore.ray import Predictor

    return Predictor


def test_every_row_comes_once_though_a_worker_is_killed_midway(ray, predictor, tmp_path):
    feed, want = dense_case(2000)

    class Mortal(predictor):
        def __call__(self, batch):
            if 1000 in batch["row"] and not (tmp_path / "killed").exists():
                (tmp_path / "killed").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return super().__call__(batch)

    rows = ray.data.from_items(
        [{"row": row, "features": x} for row, x in enumerate(feed["x"])], override_num_blocks=10
    ).map_batches(
        Mortal,
        fn_constructor_args=[save(dense(), tmp_path / "m.onnx")],
        fn_constructor_kwargs={"inputs": {"x": "features"}, "outputs": {"y": "score"}},
        batch_size=50,
        compute=ray.data.ActorPoolStrategy(size=2),
    )
    got = sorted(rows.take_all(), key=lambda row: row["row"])

    assert (tmp_path / "killed").exists()
    assert [row["row"] for row in got] == list(range(2000))
    assert_array_equal(np.stack([row["score"] for row in got]), want, strict=True)


def test_actors_get_threads_for_their_cpus_and_map_the_same_weights(
    ray, predictor, caches, tmp_path
):
    path = save(weighted("MatMul", ramp(1024, 1024)), tmp_path / "m.onnx")

    @ray.remote
    class Inspected(predictor):
        def facts(self):
            mapped = {each.path for each in psutil.Process().memory_maps() if each.size >= 4 << 20}
            threads = self.session.get_session_options().intra_op_num_threads
            return threads, self.session.get_providers(), mapped

    actors = [Inspected.options(num_cpus=cpus).remote(path) for cpus in (2, 0.5)]
    first, second = ray.get([actor.facts.remote() for actor in actors], timeout=120)
    assert (first[:2], second[:2]) == ((2, [CPU]), (1, [CPU]))
    assert [each for each in first[2] & second[2] if each.startswith(str(caches / "ortcore"))]


def test_ray_listens_on_and_talks_to_loopback_only(ray):
    hosts = set()
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        try:
            hosts |= {end.ip for each in process.net_connections() for end in each[3:5] if end}
        except psutil.NoSuchProcess:
            continue
    assert hosts
    assert all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), (
        hosts
    )


def test_a_predictor_takes_the_callers_settings_and_columns_of_lists(predictor):
    feed, want = dense_case(3)
    lists = np.fromiter(feed["x"], object)
    options = SessionOptions(intra_op_num_threads=3)
    predict = predictor(dense().SerializeToString(), sess_options=options, providers=[SIMULATED])
    assert_array_equal(predict({"x": lists})["y"], want, strict=True)
    assert predict.session.get_providers()[0] == SIMULATED
    assert predict.session.get_session_options().intra_op_num_threads == 3


def test_a_predictor_names_what_does_not_fit(predictor):
    total = model(
        [node("ReduceSum", ["x"], ["y"])], [tensor("x")], [tensor("y")]
    ).SerializeToString()
    with pytest.raises(errors.InvalidArgument, match="no output 'z'"):
        predictor(total, outputs={"z": "total"})
    for name in ("inputs", "outputs", "sess_options", "providers"):
        with pytest.raises(errors.InvalidType, match=name):
            predictor(total, **{name: object()})
    for batch, cause in [
        (object(), "batch is of type object"),
        ({"pixels": ramp(2, 2)}, r"needs the column 'x', but the batch has \['pixels'\]"),
        ({"x": np.fromiter([ramp(1), ramp(2)], object)}, r"shapes \[\(1,\), \(2,\)\]"),
        ({"x": ramp(2, 2)}, "not a column of 2 rows"),
    ]:
        with pytest.raises(errors.InvalidArgument, match=cause):
            predictor(total)(batch)


def test_the_example_embeds_a_parquet_file(caches, tmp_path, monkeypatch):
    import onnxruntime
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tokenizers import Tokenizer

    oracle = onnxruntime.InferenceSession(minilm_path())
    tokenizer = Tokenizer.from_file(from_hub("Xenova/all-MiniLM-L6-v2", "tokenizer.json"))
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    texts = [f"Parcel {number} is {'very ' * (number % 5)}late." for number in range(300)]
    pq.write_table(pa.table({"body": texts}), tmp_path / "in.parquet")
    monkeypatch.setenv("XDG_CACHE_HOME", str(caches))
    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = ROOT / "examples/embed_parquet.py"
    command = [sys.executable, script, "in.parquet", "out.parquet", "--column", "body"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    assert done.returncode == 0, done.stderr
    assert "100%" in done.stdout
    table = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert table["body"] == texts
    for row in (0, 299):
        (encoding,) = encoder.encode_batch([texts[row]])
        ids = np.array([[each for each in encoding.ids if each]], np.int64)
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = oracle.run(None, feed)[0][0].mean(axis=0)
        np.testing.assert_allclose(table["embedding"][row], mean / np.linalg.norm(mean), atol=1e-5)
