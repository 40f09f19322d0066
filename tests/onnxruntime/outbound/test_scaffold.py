"""What `ortcore new` writes runs in onnxruntime as it is."""

import runpy
import subprocess
import sys

import numpy as np
import pytest

import ortcore_onnxruntime
from tests.support.in_onnxruntime import parse, registered, run_profiled


@pytest.mark.parametrize("style", ["kernels", "compiler"])
def test_a_new_provider_runs_its_operators_and_leaves_the_rest(style, tmp_path):
    command = [sys.executable, "-m", "ortcore", "new", "fresh", "--style", style, "--dir", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    package = runpy.run_path(str(tmp_path / "src/ortcore_fresh/__init__.py"))
    assert package["get_library_path"]() == ortcore_onnxruntime.get_library_path()
    model = parse("m (float[n] x) => (float[n] y) { r = Relu(x) s = Add(r, x) y = Floor(s) }")

    with registered(package["get_ep_name"](), package["FreshProvider"]()) as name:
        outputs, ours, others = run_profiled(model, name, {"x": np.float32([-1.5, 1.75])})

    assert name == "FreshExecutionProvider"
    assert (outputs[0].tolist(), ours, others) == ([-2, 3], 1, ["Floor"])
