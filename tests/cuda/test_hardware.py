"""`make test-gpu` reports success only for what has run and passed."""

import sys

import pytest

from tests.cuda import hardware
from tests.cuda.hardware import Runner, Stage

HANG = "; exec sleep 60"


def stage(name, script, required=True):
    return Stage(name, 0.002 if HANG in script else 1, ["sh", "-c", script], required)


@pytest.fixture
def verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "GRACE_SECONDS", 0.2)

    def run(*stages, seconds=500):
        runner = Runner(seconds, tmp_path)
        runner.run(stages)
        capsys.readouterr()
        status = runner.verdict()
        return status, capsys.readouterr().out.splitlines()[2 + len(stages) :]

    return run


def test_a_failure_hides_no_other_result(verdict):
    assert verdict(stage("a", "true")) == (0, ["PASSED."])
    stages = stage("a", "exit 1", required=False), stage("b", "true"), stage("c", "true" + HANG)
    assert verdict(*stages) == (1, ["FAILED: a. UNFINISHED: c."])


def test_a_stage_that_had_no_time_does_not_pass(verdict):
    assert verdict(stage("a", "true"), seconds=0) == (1, ["UNFINISHED: a."])
    assert verdict(stage("a", "true", required=False), seconds=0) == (
        0,
        ["PASSED.", 'These did not finish. To run them, pass ARGS="--only a".'],
    )


def test_what_a_stage_found_before_its_time_ran_out_counts(verdict):
    lines = {
        "suite": "FAILED generated/Add/float32",
        "memcheck": "========= Invalid __global__ read of size 4 bytes",
        "racecheck": "========= Error: Race reported between Write access",
        "interrupted": "FAILED: 12 passed, in 3.0 s",
    }
    stages = [stage(name, f"echo '{line}'{HANG}", False) for name, line in lines.items()]
    status, (first, _) = verdict(*stages)
    assert (status, first) == (1, "FAILED: suite, memcheck, racecheck.")


def test_without_a_gpu_it_fails_and_says_what_it_needs(tmp_path, monkeypatch, capsys):
    (tmp_path / "torch.py").write_text("raise RuntimeError('Found no NVIDIA driver')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in (*hardware.ENVIRONMENT, "ORTCORE_TORCH_DEVICE"):
        monkeypatch.setenv(name, "")  # So that they are restored.
    monkeypatch.setattr(sys, "argv", ["hardware.py", f"--logs={tmp_path}"])
    assert hardware.main() == 1
    output = capsys.readouterr().out
    assert "Found no NVIDIA driver\nThis needs a GPU" in output
    assert output.endswith("FAILED: find-gpu.\n")


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_the_verdict_needs_both_providers_and_a_benchmark(vendor, monkeypatch):
    monkeypatch.setenv("ORTCORE_TORCH_DEVICE", "cuda:0")
    stages = [each for stages in hardware.rounds("python", vendor, False) for each in stages]
    required = {each.name for each in stages if each.required}
    assert required >= {"torch-tests", "torch-check", f"{vendor}-check", "first-benchmark"}
    files = [word for each in stages for word in each.command if word.startswith("tests/")]
    assert [name for name in files if not (hardware.ROOT / name).exists()] == []
