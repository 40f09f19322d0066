"""ORTCORE_CPU_ISA, and the arithmetic tests again under each other set that this machine runs."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from ortcore_cpu import _native

pytestmark = pytest.mark.slow

# Each set needs those before it.
SETS = {"x86_64": ["baseline", "avx2", "avx512"], "aarch64": ["baseline", "neon"]}.get(
    platform.machine(), ["baseline"]
)
FILES = [
    "test_integer_matmul.py",
    "test_attention.py",
    "test_elementwise.py",
    "test_normalization.py",
    "test_matmul.py",
]
FILES += ["test_convolution.py", "test_convolution_fusions.py", "test_pooling.py"]
FILES += ["test_decoding.py", "test_distances.py"]

OPEN_A_SESSION = """
from ortcore import OrtError
from ortcore_cpu import _native
from tests.support.cpu import cpu_session
from tests.support.models import unary
try:
    cpu_session(unary("Softmax"))
    print(_native.instruction_set())
except OrtError as error:
    print(error)
"""


def python(instruction_set, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments],
        env={**os.environ, "ORTCORE_CPU_ISA": instruction_set},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("name", SETS[: SETS.index(_native.instruction_set())])
def test_a_lower_set_can_be_forced_and_is_right(name):
    assert python(name, "-c", OPEN_A_SESSION) == name
    assert "passed" in python(name, "-m", "pytest", "-q", *(f"tests/cpu/{file}" for file in FILES))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("avx9", "is not an instruction set"), ("avx2" if "neon" in SETS else "neon", "cannot run")],
)
def test_an_unknown_or_unavailable_set_is_an_error_that_lists_the_choices(name, reason):
    message = python(name, "-c", OPEN_A_SESSION)

    assert f"ORTCORE_CPU_ISA is '{name}'" in message
    assert reason in message
    assert "baseline" in message
