import pytest

from tests.clients.runner import run_on_both

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("binding", ["bound", "unbound"])
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_greedy_generation_gives_the_same_tokens(model, binding):
    ours, theirs = run_on_both("optimum_generate.py", model, binding)
    assert len(set(theirs[0][0])) > 10
    assert ours == theirs
