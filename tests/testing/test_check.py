"""The command, on sound providers and on ones that fail in a known way."""

import json
import shlex
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from ortcore.testing._checks import batches
from ortcore.testing._results import CLAIMS_NOTHING, Description, Job, Report, Result, Status
from ortcore.testing._runner import check
from ortcore.testing._selection import GROUPS, matches, may_hold

SAMPLES = "tests.testing.sample_providers"
RELU = "generated/Relu/float32/odd_sizes"
SHORT = [
    *GROUPS[: GROUPS.index("models")],
    "models/branches",
    "generated/Relu",
    "generated/Add/float32/broadcast",
]
DERIVED = [f"{group}/LeakyRelu" for group in ("attributes", "state", "races", "leaks")]


def ortcore(*arguments):
    command = [
        sys.executable,
        "-c",
        "from ortcore._tools.cli import main; main()",
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True)


def assert_passes(report):
    assert [(r.name, r.message) for r in report.having(Status.FAILED)] == []
    assert report.passed


@pytest.mark.parametrize("name", ["Toy", "host", "Opaque", "Windowed", "compiler"])
def test_every_shape_of_provider_passes(name):
    report = check(Job(f"{SAMPLES}:{name}", patterns=[*SHORT, *DERIVED, "node/relu"]))
    assert_passes(report)
    assert "Relu" in report.coverage()["passing"]
    assert report.by_group()["runs"][Status.PASSED] >= 5
    assert all(result.message for result in report.having(Status.SKIPPED))


@pytest.mark.parametrize("name", ["cpu", "reference", "simulated"])
def test_a_built_in_provider_passes_all_but_the_operators(name):
    assert_passes(check(Job(name, patterns=SHORT)))


def test_a_failure_comes_with_a_command_that_repeats_it():
    first = ortcore("check", f"{SAMPLES}:Tunable", "-o", "bias=0.5", "-k", "generated/Relu", "-x")
    assert first.returncode == 1
    (line,) = [line for line in first.stdout.splitlines() if "Repeat:" in line]
    words = shlex.split(line.partition("Repeat: ortcore ")[2])

    again = ortcore(*words, "--json", "-")
    assert again.returncode == 1
    assert [(c["name"], c["status"]) for c in json.loads(again.stdout)["cases"]] == [
        (RELU, "failed")
    ]
    assert ortcore("check", f"{SAMPLES}:Tunable", "-k", RELU).returncode == 0


def test_the_command_keeps_the_limit_that_a_hang_was_judged_by():
    assert Job("x", timeout_s=2).command("copies") == "ortcore check x --timeout 2 -k copies"


def test_no_two_cases_share_a_name_so_that_none_hides_another():
    made = [batch for batch in batches() if not batch.name.startswith(("node/", "fusions/"))]
    names = Counter(case.name for batch in made for case in batch.cases())
    assert [name for name, count in names.items() if count > 1] == []


def test_cases_go_on_after_a_crash():
    report = check(Job("tests.testing.mutants:segfault", patterns=["generated/Relu/float32"]))
    statuses = [result.status for result in report.results]
    assert statuses == [Status.PASSED] * 2 + [Status.FAILED] + [Status.PASSED] * 2


def test_an_expected_failure_is_strict_and_shown_as_text_in_every_format(tmp_path):
    target = f"{SAMPLES}:Confessing"
    files = {kind: tmp_path / kind for kind in ("json", "junit", "html")}
    flags = [word for kind, path in files.items() for word in (f"--{kind}", path)]
    done = ortcore("check", target, "-o", "bias=1", "-k", RELU, "-k", "streams/order", *flags)
    assert done.returncode == 0
    assert "<b>bias</b>" in done.stdout
    assert "\x1b" not in done.stdout

    document = json.loads(files["json"].read_text())
    assert (document["version"], document["passed"]) == (1, True)
    assert [case["status"] for case in document["cases"]] == ["skipped", "expected"]
    suite = ElementTree.parse(files["junit"]).find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["2", "0", "2"]
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(files["html"].read_text())
    assert "b" not in tags
    assert "&lt;b&gt;bias" in files["html"].read_text()

    (result,) = check(Job(target, patterns=[RELU])).results
    assert result.status is Status.FAILED
    assert "It passed, but expected_failures lists it" in result.message


def test_views_alone_and_stale_expectations_do_not_pass():
    results = check(Job(f"{SAMPLES}:idle", patterns=["node/reshape", "node/add"])).results
    assert {result.status for result in results} == {Status.PASSED, Status.DECLINED}
    whole = Report(Job("idle"), Description("idle", "", [], {"node/add": "wrong"}), results)
    stale, nothing = whole.problems()
    assert "'node/add' matches no case that ran" in stale
    assert nothing == CLAIMS_NOTHING
    assert not whole.passed


@pytest.mark.parametrize("results", [[], [Result("node/add/add", Status.DECLINED)]])
def test_a_selection_that_runs_nothing_does_not_pass(results):
    assert not Report(Job("x", patterns=["add"]), Description("x", "", [], {}), results).passed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulatd"], "Did you mean 'SimulatedExecutionProvider'"),
        (["simulated", "-o", "speed=1"], "has no option 'speed'"),
        (["simulated", "-o", "speed"], "must be KEY=VALUE"),
        (["missing.py:Acme"], "Cannot load missing.py:Acme"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    done = ortcore("check", *arguments)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("pattern", "chosen", "made"),
    [
        ("node", True, True),
        ("node/add", True, True),
        ("node/add/add_bcast", True, True),
        ("node/add/add", False, True),
        ("node/a*/*bcast", True, True),
        ("node/abs", False, False),
        ("BCAST", True, True),
        ("copies", False, False),
    ],
)
def test_patterns(pattern, chosen, made):
    assert matches("node/add/add_bcast", pattern) is chosen
    assert may_hold("node/add", [pattern]) is made
