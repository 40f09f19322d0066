import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ortcore._tools.cli import tiny_transformer
from tests.support.cli import ortcore
from tests.support.models import from_hub, minilm_path
from tests.support.providers import CPU, REFERENCE, SIMULATED

EXAMPLE = Path(__file__).parents[2] / "examples/rank_sentences.py"


def rank(*arguments, **environment):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, text=True, timeout=120)


@pytest.mark.parametrize(("arguments", "provider"), [([], CPU), (["-p", "simulated"], SIMULATED)])
def test_the_demo_runs_without_the_reference_provider(arguments, provider):
    result = ortcore("demo", *arguments)
    assert (result.exit_code, result.stderr) == (0, "")
    for part in (provider, "read_only", "matches float64 NumPy"):
        assert part in result.stdout
    assert REFERENCE not in result.stdout


def test_the_demo_fails_on_a_wrong_result(monkeypatch):
    right = tiny_transformer.in_numpy
    monkeypatch.setattr(tiny_transformer, "in_numpy", lambda *given: right(*given) * 1.001)
    result = ortcore("demo")
    assert result.exit_code == 1
    assert "relative error of 1.0e-03" in result.stderr


def test_the_example_ranks_a_paraphrase_first():
    minilm_path()
    from_hub("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    lines = rank("A puppy is asleep.", "Taxes are due.", "The young dog sleeps.").splitlines()
    assert lines[1].endswith("The young dog sleeps.")


def test_the_example_ends_well_without_a_network(tmp_path):
    with socket.socket() as deaf:  # Bound but not listening, so it refuses connections.
        deaf.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        printed = rank(HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(tmp_path), no_proxy="127.0.0.1")
    assert printed.startswith("Skipping the sentence ranking")
