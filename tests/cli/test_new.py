import subprocess
import sys

import pytest

from tests.support.cli import ortcore, refusal


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "folder", "provider"),
    [
        ("acme", "ortcore-acme", "AcmeExecutionProvider"),
        ("my-NPU_2", "ortcore-my-npu-2", "MyNPU2ExecutionProvider"),
        ("AcmeExecutionProvider", "ortcore-acme", "AcmeExecutionProvider"),
        ("ortcore-class", "ortcore-class", "ClassExecutionProvider"),
    ],
)
def test_a_name_gives_a_provider_that_loads(tmp_path, name, folder, provider):
    assert f"ortcore check {provider}" in ortcore("new", name).stdout
    (source,) = (tmp_path / folder).glob("src/*/__init__.py")
    module = {}
    exec(source.read_text(), module)

    (made,) = module["ortcore_providers"]()
    assert made.name == provider
    assert len(made.devices()[0].allocators) == 3


def test_an_array_provider_takes_under_forty_lines():
    ortcore("new", "acme", "--style", "array", "--dir", ".")
    with open("src/ortcore_acme/__init__.py") as source:
        assert len(source.readlines()) < 40


@pytest.mark.parametrize("style", ["kernels", "array", "compiler", "native"])
def test_what_is_generated_is_clean_python(style):
    ortcore("new", "acme", "--style", style, "--dir", ".")
    for command in (["check", "--select", "E,F,I"], ["format", "--check"]):
        subprocess.run(
            [sys.executable, "-m", "ruff", *command, "--line-length=100", "src", "tests"],
            check=True,
        )


@pytest.mark.parametrize(
    "name", ["", "9lives", "a b", "../up", "é", "a--b", "x" * 31, "cpu", "a\n"]
)
def test_a_bad_name_is_refused_and_nothing_is_written(tmp_path, name):
    assert repr(name) in refusal("new", name)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("taken", ["README.md", "src"])
def test_nothing_is_ever_overwritten(tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    assert f"{taken} already exists" in refusal("new", "acme", "--dir", ".")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(taken, "mine")]
