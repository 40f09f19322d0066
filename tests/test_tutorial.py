import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", ["webgpu", "openvino"])
def test_the_tutorial_gives_each_example_providers_size(name):
    package = ROOT / "examples" / f"ortcore-{name}" / f"ortcore_{name}"
    sources = [*package.rglob("*.py"), *package.rglob("*.wgsl")]
    lines = sum(len(path.read_text("utf-8").splitlines()) for path in sources)
    tutorial = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    (stated,) = re.findall(rf"\[ortcore-{name}\].*about (\d+) lines", tutorial)
    assert int(stated) == pytest.approx(lines, rel=0.05)
