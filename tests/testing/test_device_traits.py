"""`check` and `diff` on providers that compute in float16, or that need their buffers' handles."""

import json

import numpy as np
import onnx
import pytest

from ortcore import SessionManager
from ortcore.testing._results import Job, Status
from ortcore.testing._runner import check
from tests.support import half_device
from tests.support.cli import ortcore
from tests.support.graphs import normal, parse
from tests.support.providers import manager_with

OPERATORS = [f"generated/{name}/float32" for name in ("Add", "Exp", "Floor", "MatMul", "Softmax")]


def failures(target, patterns):
    report = check(Job(f"tests.support.{target}", patterns=patterns))
    return report, {result.name: result.message for result in report.having(Status.FAILED)}


def test_a_float16_device_is_blamed_only_for_its_own_faults():
    report, failed = failures("half_device:Wrong", [*OPERATORS, "node/exp"])
    assert {name.split("/")[1] for name in failed} == {"Add"}
    assert {"Exp", "Floor", "MatMul", "Softmax"} <= set(report.coverage()["passing"])


def test_a_provider_that_needs_a_handle_fails_on_a_foreign_pointer():
    report, failed = failures("handles:UsesHandles", ["pointers"])
    assert "Allocator.handle_for" in failed.pop("pointers/default/foreign")
    assert not failed
    assert [result.name for result in report.having(Status.PASSED)] == ["pointers/default/own"]


def test_a_provider_that_makes_handles_passes():
    report, _ = failures("handles:Importing", ["pointers/default"])
    assert len(report.having(Status.PASSED)) == 2


@pytest.mark.parametrize(
    ("provider", "verdict"),
    [("Half", "same"), ("Undeclared", "wrong kernel"), ("Wrong", "wrong kernel")],
)
def test_diff_allows_for_float16(provider, verdict, monkeypatch, tmp_path):
    manager = manager_with(getattr(half_device, provider)())
    monkeypatch.setattr(SessionManager, "_default", manager)
    text = """(float[4, 8] x) => (float[4, 8] y) {
        a = MatMul(x, w) b = Add(a, x) masked = Add(b, mask) p = Softmax(masked) y = Mul(p, x) }"""
    mask = np.where(np.tri(4, 8), 0, np.finfo(np.float32).min).astype(np.float32)
    onnx.save(parse(text, w=normal(8, 8), mask=mask), path := tmp_path / "masked.onnx")

    result = ortcore("diff", path, "-p", half_device.HALF, "-o", tmp_path / "out", "--json")
    assert json.loads(result.stdout)["verdict"] == verdict, result.stderr
