import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

USERS_TEST = """
import numpy as np
from ortcore.testing import assert_runs_on
from tests.support.models import unary

def test_mine(ortcore_session, ortcore_provider):
    session = ortcore_session(unary("Relu"))
    assert_runs_on(session, ortcore_provider)
    (given,) = session.get_inputs()
    shape = [size if isinstance(size, int) else 3 for size in given.shape]
    assert not session.run(None, {given.name: -np.ones(shape, np.float32)})[0].any()
"""


def run_pytest(folder, source, *arguments):
    (folder / "test_user.py").write_text(source)
    (folder / "pytest.ini").write_text(f"[pytest]\npythonpath = {ROOT / 'tests' / '..'}\n")
    command = [sys.executable, "-m", "pytest", "-q", "-rs", *arguments]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_it_imports_nothing_until_asked(tmp_path):
    source = """
import sys
def test_cheap():
    assert "pytest_ortcore" in sys.modules
    assert not {"ortcore", "ortcore_providers", "numpy", "onnx"} & set(sys.modules)
def test_needs_a_provider(ortcore_provider):
    assert False
"""
    done = run_pytest(tmp_path, source)
    assert "1 passed, 1 skipped" in done.stdout, done.stdout
    assert "needs --ortcore-provider NAME" in done.stdout


def test_the_suite_runs_beside_a_users_tests(tmp_path):
    chosen = "mine or generated/Relu or generated/Sqrt or verdict"
    target = "--ortcore-provider=tests.testing.sample_providers:Toy"
    done = run_pytest(tmp_path, USERS_TEST, target, "-k", chosen)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed, 1 skipped" in done.stdout
    assert "declined: no kernel for Sqrt" in done.stdout


def test_guards_reach_a_users_own_test(tmp_path):
    target = "--ortcore-provider=tests.testing.mutants:overrun"
    done = run_pytest(tmp_path, USERS_TEST, target, "-k", "mine or generated/Relu")
    assert "1 failed, 1 passed" in done.stdout, done.stdout
    assert "1 error" in done.stdout
    assert "Overrun: 1 byte past the end" in done.stdout
    assert "Repeat: ortcore check tests.testing.mutants:overrun -k generated/Relu/" in done.stdout
