import pytest

from tests.clients.runner import exported

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_greedy_generation_gives_the_same_tokens_bound_and_unbound(run_on_both, model):
    name = model.rpartition("/")[2]
    folder = exported(name, "optimum_export.py", model)
    ours, theirs = run_on_both(f"optimum, {name}", "optimum_generate.py", folder)
    assert len(set(theirs["bound"][0][0])) > 10
    assert ours == theirs
