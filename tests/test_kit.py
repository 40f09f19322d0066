"""A provider author's first steps, for real: each in a new environment beside this ortcore."""

import os
import re
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.kit

TUTORIAL = Path(__file__).parent.parent / "docs" / "tutorial.md"
IN_ONNXRUNTIME = """
import numpy as np, onnx.parser, onnxruntime, ortcore_acme
name = ortcore_acme.get_ep_name()
onnxruntime.register_execution_provider_library(name, ortcore_acme.get_library_path())
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
model = onnx.parser.parse_model(
    "<ir_version: 10, opset_import: [\\"\\": 21]> m (float[2] x) => (float[2] y) { y = Relu(x) }"
)
session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=[name])
print("onnxruntime gave", session.run(None, {"x": np.float32([-1, 2])})[0])
"""


@pytest.fixture
def shell(tmp_path):
    """Run a script in an environment that sees our packages, but installs into itself alone."""
    root = tmp_path / "environment"
    venv.create(root, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": root}))
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    for tool in ("ortcore", "pip", "pytest"):
        script = root / "bin" / tool
        script.write_text(f'#!/bin/sh\nexec "$(dirname "$0")/python" -m {tool} "$@"\n')
        script.chmod(0o755)
    environment = {
        **os.environ,
        "PATH": os.pathsep.join([str(root / "bin"), os.environ["PATH"]]),
        "PIP_NO_INDEX": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # To pip, this means no isolation.
    }

    def run(script):
        command = ["bash", "-euxc", script]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_every_step_of_the_tutorial_works(shell):
    steps = re.findall(r"^```sh\n(.*?)^```$", TUTORIAL.read_text(), re.MULTILINE | re.DOTALL)

    printed = shell("".join(steps) + "pytest")

    for shown in (
        "no kernel for LeakyRelu",
        "check failed, as it should",
        "gets LeakyRelu node 'leaky' wrong",
        "diff failed, as it should",
        "agrees with CPUExecutionProvider",
        "onnxruntime ran AcmeExecutionProvider and got [ 4. -3.]",
        "1 passed",
    ):
        assert shown in printed


@pytest.mark.parametrize("style", ["array", "compiler", "native"])
def test_the_other_styles_pass_untouched(shell, style):
    # The tutorial runs the whole suite. These leave out the operators that no template implements.
    operators = [f"node/{name.lower()}" for name in ("Add", "MatMul", "Relu")]
    for group in ("generated", "attributes", "values", "sizes", "state", "races", "leaks"):
        operators += [f"{group}/{name}" for name in ("Add", "MatMul", "Relu")]
    groups = ["contract allocators copies streams placement runs faults models", *operators]
    selection = " ".join(f"-k {pattern}" for pattern in " ".join(groups).split())
    printed = shell(f"""
        ortcore new acme --style {style} --dir here && cd here
        pip install --no-build-isolation .
        ortcore check AcmeExecutionProvider {selection}
        pytest
        python -c '{IN_ONNXRUNTIME}'
    """)
    assert "1 passed" in printed
    assert "onnxruntime gave [0. 2.]" in printed
