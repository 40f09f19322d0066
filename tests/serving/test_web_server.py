"""The web server of docs/serving.md, with two workers, on a loopback socket that the test opens."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import psutil
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
WORKERS = 2
WEIGHT = np.random.default_rng(0).standard_normal((256, 256), np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        layer (float[N, 256] x) => (float[N, 256] y) { y = MatMul(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    onnx.save(model, folder / "model.onnx")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    """Yield the server's process and address, once every worker has loaded the model."""
    settings = {"MODEL": str(folder / "model.onnx"), "ORTCORE_CACHE_DIR": str(folder / "cache")}
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(
            [
                *(sys.executable, "-m", "uvicorn", "web_server:app", "--app-dir", "examples"),
                *("--workers", str(WORKERS), "--fd", str(listener.fileno())),
            ],
            cwd=ROOT,
            env=os.environ | settings,
            pass_fds=[listener.fileno()],
            stderr=subprocess.PIPE,
            text=True,
        ) as process,
    ):
        try:
            log = ""
            while log.count("Application startup complete") < WORKERS:
                log += (line := process.stderr.readline())
                # uvicorn would restart a worker that cannot load for ever.
                assert line, log
                assert "died" not in line, log
            yield psutil.Process(process.pid), listener.getsockname()
        finally:
            process.terminate()


def post(address, inputs):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/predict", json.dumps(inputs), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_a_request_gets_the_models_outputs(server):
    _, address = server
    status, answer = post(address, {"x": np.eye(3, 256).tolist()})
    assert status == 200
    np.testing.assert_array_equal(json.loads(answer)["y"], WEIGHT[:3])


@pytest.mark.parametrize(
    "inputs",
    [{}, {"x": [[1, 2]]}, {"x": "text"}, {"x": [[1], [1, 2]]}, {"x": None}, {"x": {"a": 1}}],
    ids=["missing", "wrong shape", "text", "ragged", "null", "object"],
)
def test_a_bad_request_is_told_which_input_is_wrong(server, inputs):
    _, address = server
    status, answer = post(address, inputs)
    assert status == 422
    assert "'x'" in json.loads(answer)["detail"]


def test_an_output_that_json_cannot_hold_is_an_error(server):
    _, address = server
    status, _ = post(address, {"x": [[3e38] * 256]})
    assert status == 500


def test_workers_that_start_together_map_one_copy_of_the_weights(server, folder):
    process, _ = server
    mapped = [
        each.path
        for worker in process.children()
        for each in worker.memory_maps()
        if each.path.startswith(str(folder / "cache")) and each.size >= WEIGHT.nbytes
    ]
    assert len(mapped) == WORKERS
    assert len(set(mapped)) == 1
    assert Path(mapped[0]).is_file()


def test_the_page_shows_the_whole_example():
    source = (ROOT / "examples" / "web_server.py").read_text("utf-8")
    assert f"```py\n{source}```" in (ROOT / "docs" / "serving.md").read_text("utf-8")
