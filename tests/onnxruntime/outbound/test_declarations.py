"""Our declarations of onnxruntime's C interface, against the headers of conda-forge's package."""

import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.bridge

CHECK = Path(__file__).with_name("declarations_check.cpp")


@pytest.fixture
def compile_check(pytestconfig):
    """`make test-bridge` fetches the headers."""
    headers = pytestconfig.rootpath / "build/onnxruntime-cpp/include/onnxruntime/core/session"

    def run(sources):
        command = ["c++", "-std=c++20", "-fsyntax-only", "-I", headers, "-I", sources, CHECK]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_every_slot_signature_and_number_agrees(compile_check, pytestconfig):
    done = compile_check(pytestconfig.rootpath / "plugins_onnxruntime/csrc")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("X(378, ", "X(377, "),
        ("Slot unused[9]", "Slot unused[8]"),
        ("kNpu = 3", "kNpu = 2"),
        ("(*Alloc)(Allocator*, size_t)", "(*Alloc)(Allocator*, int)"),
    ],
)
def test_a_wrong_declaration_is_caught(compile_check, pytestconfig, tmp_path, right, wrong):
    source = pytestconfig.rootpath / "plugins_onnxruntime/csrc/declarations.h"
    header = Path(shutil.copy(source, tmp_path))
    header.write_text(header.read_text().replace(right, wrong))
    assert "static assertion failed" in compile_check(tmp_path).stderr
