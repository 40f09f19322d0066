"""Tests of an installed wheel. They run from a copy of `tests`, outside ORTCORE_CHECKOUT."""

import _thread
import importlib.metadata
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pybind11
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import ortcore
import ortcore_providers
from ortcore_providers import (
    Arena,
    ArenaConfig,
    Fail,
    HostAllocator,
    InvalidArgument,
    OutOfMemory,
    Tensor,
)
from ortcore_providers._native import Lock, Statistics
from tests.support.cli import ortcore_process
from tests.support.models import model, node, tensor
from tests.support.shipped import assert_whole
from tests.support.workloads import dense, dense_case

pytestmark = pytest.mark.wheel


@pytest.fixture(scope="module")
def installed():
    files = importlib.metadata.files("ortcore")
    return {
        str(file): file.locate()
        for file in files
        if not file.parts[0].startswith(("..", "ortcore-")) and file.suffix != ".pyc"
    }


def test_it_holds_every_file_of_the_packages_and_no_stray_one(installed):
    assert Path(ortcore.__file__).samefile(installed["ortcore/__init__.py"])
    assert_whole(set(installed), Path(os.environ["ORTCORE_CHECKOUT"]))


def test_its_modules_are_stripped_and_use_the_systems_standard_library(installed):
    for path in (path for name, path in installed.items() if name.endswith(".so")):
        command = ["readelf", "--wide", "--sections", "--dynamic", path]
        described = subprocess.check_output(command, text=True)
        assert "[libstdc++.so.6]" in described
        for unwanted in (".symtab", ".debug_", "RPATH", "RUNPATH"):
            assert unwanted not in described, path


def test_a_convolutional_network_matches_float64_numpy():
    random = np.random.default_rng(0)
    x, filters, classes = (
        random.normal(scale=0.3, size=shape).astype(np.float32)
        for shape in [(2, 16, 20, 20), (32, 16, 3, 3), (32, 10)]
    )
    nodes = [
        node("Conv", ["x", "filters"], ["convolved"]),
        node("Relu", ["convolved"], ["active"]),
        node("GlobalAveragePool", ["active"], ["pooled"]),
        node("Flatten", ["pooled"], ["features"]),
        node("MatMul", ["features", "classes"], ["scores"]),
        node("Softmax", ["scores"], ["y"]),
    ]
    proto = model(nodes, [tensor("x", x.shape)], [tensor("y")], filters=filters, classes=classes)
    windows = sliding_window_view(x.astype(np.float64), (3, 3), axis=(2, 3))
    features = np.einsum("nchwij,fcij->nfhw", windows, filters).clip(0).mean(axis=(2, 3))
    weights = np.exp(features @ classes)

    session = ortcore.InferenceSession(proto, providers=["CPUExecutionProvider"])

    assert {each.provider for each in session.explain().nodes} == {"CPUExecutionProvider"}
    (y,) = session.run(None, {"x": x})
    assert_allclose(y, weights / weights.sum(axis=1, keepdims=True), rtol=1e-5)


def test_the_cpu_provider_passes_a_part_of_the_conformance_suite():
    cases = ["contract", "allocators", "runs", "faults", "models", "generated/MatMul/float32"]
    done = ortcore_process("check", "cpu", *(f"-k{case}" for case in cases))
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_plugin_built_by_the_systems_compiler_exchanges_objects_and_errors(tmp_path, monkeypatch):
    source = Path(__file__).parent / "support/wheel_plugin.cpp"
    headers = [
        ortcore_providers.get_include(),
        pybind11.get_include(),
        sysconfig.get_path("include"),
    ]
    options = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        *(f"-I{h}" for h in headers),
    ]
    subprocess.run(["g++", *options, source, "-o", tmp_path / "plugin.so"], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    plugin = importlib.import_module("plugin")
    arena = Arena(HostAllocator(), ArenaConfig(limit=1 << 16), Statistics())

    assert plugin.negate(Tensor.from_numpy(np.float32([1, -2])), arena).numpy().tolist() == [-1, 2]
    assert (plugin.fits(64, arena), plugin.fits(1 << 20, arena)) == (True, False)
    with pytest.raises(InvalidArgument, match="Floats"):
        plugin.negate(Tensor.from_numpy(np.int32([1])), arena)
    with pytest.raises(OutOfMemory):
        plugin.negate(Tensor.from_numpy(np.zeros(1 << 20, np.float32)), arena)


@pytest.mark.parametrize("depth", [0, 1])
def test_ctrl_c_as_a_with_statement_starts_leaves_a_lock_as_it_was(depth):
    """Python 3.14 handles the signal after `__enter__`, and then never calls `__exit__`."""
    lock = Lock()
    # This yields the lock with a signal pending, and runs no Python code that would handle it.
    interrupted = map({None: lock}.get, iter(_thread.interrupt_main, "never"))

    def enter():
        for each in interrupted:
            with each:
                os.getpid()

    for _ in range(depth):
        lock.acquire()
    with pytest.raises(KeyboardInterrupt):
        enter()
    for _ in range(depth):
        lock.release()
    with pytest.raises(Fail, match="does not hold"):
        lock.release()


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="onnxruntime has no wheel for this Python")
def test_stock_onnxruntime_runs_the_cpu_provider():
    from tests.support.in_onnxruntime import CPU, registered, run_profiled

    feed, want = dense_case(8)
    with registered(CPU) as name:
        (y,), ours, others = run_profiled(dense(), name, feed)

    assert (ours, others) == (1, [])
    assert_array_equal(y, want)
