"""Each page's Python blocks run in order, in one process, in an empty folder.

A `text` block that follows one, with at most a line of prose between, is what it must print.
In that, `...` stands for anything.
"""

import doctest
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(r"^```(\w*)[^\n]*\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SEPARATOR = "\n--- end of block ---\n"
DRIVER = f"""
import json, sys, types
page, blocks = json.load(sys.stdin)
main = sys.modules["__main__"] = types.ModuleType("__main__")
for line, code in blocks:
    exec(compile("\\n" * line + code, page, "exec"), vars(main))
    print(end={SEPARATOR!r}, flush=True)
"""


def examples(text):
    """Yield the line, the code and the expected output, or None, of each Python block."""
    fences = list(FENCE.finditer(text))
    for fence, after in zip(fences, [*fences[1:], None], strict=False):
        if fence[1] == "python":
            shown = after and after[1] == "text"
            shown = shown and "\n" not in text[fence.end() : after.start()].strip()
            yield text.count("\n", 0, fence.start(2)), fence[2], after[2] if shown else None


def run_page(page, folder):
    found = list(examples(page.read_text(encoding="utf-8")))
    done = subprocess.run(
        [sys.executable, "-c", DRIVER],
        input=json.dumps([str(page), [(line, code) for line, code, _ in found]]),
        cwd=folder,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for (line, _, shown), printed in zip(found, done.stdout.split(SEPARATOR)[:-1], strict=True):
        assert shown is None or doctest.OutputChecker().check_output(shown, printed, flags), (
            f"{page.name}:{line} printed\n{printed}\nbut the page shows\n{shown}"
        )


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=name_of
)
def test_examples_run_and_print_what_the_page_shows(page, tmp_path):
    run_page(page, tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_to_files(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text("utf-8")))
    targets = re.findall(r"\]\((?![a-z]+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 1\n```\n```python\nprint(x)\n```\n\n```text\n2\n```\n", "page.md:4"),
        ("Prose.\n\n```python\n1 / 0\n```\n", 'page.md", line 4'),
    ],
    ids=["wrong output", "error"],
)
def test_a_wrong_example_fails_with_its_line(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(AssertionError, match=complaint):
        run_page(tmp_path / "page.md", tmp_path)
