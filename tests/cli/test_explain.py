from html.parser import HTMLParser
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortcore._tools.explain.layout import lay_out
from tests.support.cli import ortcore, ortcore_json, refusal
from tests.support.models import model, node, ramp, save, tensor
from tests.support.providers import SIMULATED

HOSTILE = '"><script>alert(1)</script>[red]\x1b[2J\u202e'
SHOWN = '"><script>alert(1)</script>[red]\\x1b[2J\\u202e'
SPLIT = ["-p", "simulated:operators=Add", "-p", "simulated:device_id=1"]


@pytest.fixture
def path(tmp_path):
    nodes = [node("Add", ["x", "w"], [HOSTILE], HOSTILE), node("Neg", [HOSTILE], ["y"])]
    proto = model(nodes, [tensor("x", ["n", 3])], [tensor("y")], w=ramp(3))
    return save(proto, tmp_path / "<b>.onnx")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("sizes", [["--dim", "n=5"], ["--shape", "x=5x3"], ["--shape", "x=[5, 3]"]])
def test_sizes_give_each_copy_its_bytes(path, sizes):
    report = ortcore_json("explain", path, *SPLIT, *sizes)
    assert [copy["nbytes"] for copy in report["copies"]] == [60, 60, 60]
    assert report["nodes"][0]["name"] == HOSTILE
    assert list(report["nodes"][1]["declined"]) == [SIMULATED]


def test_names_stay_text_in_the_terminal(path):
    printed = ortcore("explain", path, *SPLIT).stdout
    assert SHOWN in printed
    assert "\x1b" not in printed
    assert "--shape or --dim" in printed


def test_the_page_draws_the_plan_and_keeps_names_as_text(path, tmp_path):
    assert ortcore("explain", path, *SPLIT, "--html", tmp_path / "plan.html").exit_code == 0
    page = Page(tmp_path / "plan.html")
    classes = [attributes.get("class") for _, attributes in page.tags]
    assert (classes.count("box kernel"), classes.count("box copy")) == (2, 3)
    assert SHOWN in page.text
    assert "<b>.onnx" in page.text
    assert [each for tag, each in page.tags if tag == "script"] == [
        {"type": "application/json", "id": "data"},
        {},
    ]
    assert all(each.get("href", "#")[0] == "#" and "src" not in each for _, each in page.tags)


def test_a_profile_gives_each_step_its_shapes_and_time(path):
    plain = ortcore_json("explain", path)["steps"]
    assert [(step["outputs"][0]["shape"], step["seconds"]) for step in plain] == [
        (["n", 3], None)
    ] * 2
    for step in ortcore_json("explain", path, "--profile", "--dim", "n=4")["steps"]:
        assert (step["outputs"][0]["shape"], step["calls"]) == ([4, 3], 1)
        assert step["seconds"] > 0
    assert "Share" in ortcore("explain", path, "--profile").stdout


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(30, 600), st.sets(st.integers(0, 40), max_size=4)), max_size=40)
)
def test_in_a_layout_edges_go_down_and_nothing_overlaps(boxes):
    sources = [[each for each in read if each < index] for index, (_, read) in enumerate(boxes)]
    layout = lay_out([(width, 50) for width, _ in boxes], sources)
    spans = [[] for _ in layout.tops]
    for (width, _), centre, row in zip(boxes, layout.centres, layout.rows, strict=True):
        spans[row].append((centre - width / 2, centre + width / 2))
    passed = set()
    for reader, read in enumerate(sources):
        for source in read:
            assert layout.rows[source] < layout.rows[reader]
            passed |= {(source, row) for row in range(layout.rows[source] + 1, layout.rows[reader])}
    for source, row in passed:
        spans[row].append((layout.trunks[source],) * 2)
    for row in spans:
        assert all(0 <= left <= right <= layout.width for left, right in row)
        assert all(before[1] < after[0] for before, after in pairwise(sorted(row)))


def test_a_large_model_is_summarised_unless_all_is_asked_for(tmp_path):
    nodes = [node("Exp", [f"v{i}"], [f"v{i + 1}"], f"step{i}") for i in range(50)]
    path = save(model(nodes, [tensor("v0")], [tensor("v50")]), tmp_path / "long.onnx")
    assert "step0 and 49 more" in ortcore("explain", path, "-p", "simulated").stdout
    assert "step49" in ortcore("explain", path, "-p", "simulated", "--all").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dim", "m=1"], "no dimension named 'm'. They have: 'n'"),
        (["--dim", "n=-1"], "must be a size"),
        (["--dim", "n"], "must be a name, '=' and a value"),
        (["--shape", "x=2x4"], "declares float32[n, 3]"),
        (["--shape", "z=2"], "no input 'z'"),
        (["-p", "simulated:colour=red"], "no option 'colour'"),
        (["--random"], "Add --profile"),
        (["--html", "."], "Is a directory"),
    ],
)
def test_mistakes_are_messages(path, arguments, message):
    assert message in refusal("explain", path, "-p", "simulated:device_id=1", *arguments)


def test_a_missing_model_is_a_message(tmp_path):
    assert "nothing.onnx" in refusal("explain", tmp_path / "nothing.onnx")


def test_a_profile_names_the_sizes_that_were_made_up(path):
    assert "made up n = 1" in ortcore("explain", path, "--profile").stdout
    assert "made up" not in ortcore("explain", path, "--profile", "--dim", "n=4").stdout


def test_long_names_of_sizes_leave_room_for_the_rest_of_a_shape(tmp_path):
    inputs = [tensor("x", ["number_of_sentences", "sequence_length", 384])]
    path = save(model([node("Neg", ["x"], ["y"])], inputs, [tensor("y")]), tmp_path / "long.onnx")
    ortcore("explain", path, "--html", tmp_path / "plan.html")
    assert "float32[number_of…,sequence_…,384]" in Page(tmp_path / "plan.html").text
