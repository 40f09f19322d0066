"""The page of `ortcore explain`, in the system's Chromium. `make test-browser` runs this."""

import shutil

import onnx.parser
import pytest
from onnx.numpy_helper import from_array

from tests.support.cli import ortcore
from tests.support.models import model, node, ramp, save, tensor

pytestmark = pytest.mark.browser

HOSTILE = '</script><img src=x onerror="console.error(1)"><!--'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium")
    assert program, "Install Chromium, as with `apt install chromium`."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a model's page. Anything in the console, and any other request, fails the test."""
    faults, target, context = [], tmp_path / "plan.html", browser.new_context()

    def open_page(proto, *arguments):
        path = save(proto, tmp_path / "model.onnx")
        assert ortcore("explain", path, "--html", target, *arguments).exit_code == 0
        page = context.new_page()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda each: each.url == target.as_uri() or faults.append(each.url))
        page.goto(target.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []


@pytest.fixture
def small():
    proto = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        small (float[N, 64] x) => (float[N, 64] y, float[M] u)
            <float far = {1e30}> {
            [dense] h = MatMul(x, w)
            [bias] i = Add(h, b)
            [relu] j = Relu(i)
            [unique] u = Unique(j)
            [largest] m = ReduceMax <keepdims = 0> (j)
            [test] c = Less(m, far)
            [choose] y = If(c) <
                then_branch = a () => (float[N, 64] p) { [exp] p = Exp(j) },
                else_branch = b () => (float[N, 64] q) { [tanh] q = Tanh(j) }>
        }""")
    proto.graph.initializer.extend([from_array(ramp(64, 64), "w"), from_array(ramp(64), "b")])
    proto.graph.node[0].name = HOSTILE
    return proto


def column(page, table, position):
    return page.locator(f"#{table} tbody td:nth-child({position})").all_inner_texts()


def in_view(page, selector):
    box, graph = page.locator(selector).bounding_box(), page.locator("#graph").bounding_box()
    return all(
        graph[start] <= box[start] <= graph[start] + graph[size] - box[size]
        for start, size in (("x", "width"), ("y", "height"))
    )


def test_a_click_shows_a_step_with_its_names_as_text(show, small):
    page = show(small, "--dim", "N=5")
    page.locator(".box", has_text="MatMul + Add + Relu").click()
    details = page.inner_text("#details")
    assert all(text in details for text in ("3 nodes", HOSTILE, "float32[5, 64]"))
    assert page.locator("img").count() == 0
    page.locator("#details button", has_text="unique").click()
    assert "NumPy" in page.text_content(".box.selected")


def test_the_panel_leads_to_fused_and_numpy_steps(show, small):
    page = show(small)
    summary = ["NumPy steps", "Unique", "1", "Fused steps", "Linear", "3 nodes → 1"]
    assert page.inner_text("#summary").splitlines() == summary
    page.locator("#summary button", has_text="Unique").click()
    assert page.inner_text("#details h3") == "Unique · step 1"
    assert not page.is_visible("#summary")


def test_the_keyboard_searches_and_goes_through_the_steps(show, small):
    page = show(small)
    page.keyboard.press("/")
    page.keyboard.type("</script>")
    assert (page.inner_text("#found"), column(page, "steps", 2)) == ("1 of 1", ["Linear"])
    page.keyboard.press("ArrowDown")  # From the search to the graph.
    page.keyboard.press("ArrowDown")
    assert page.inner_text("#details h3") == "Unique · step 1"
    page.keyboard.press("Escape")
    page.keyboard.press("Escape")
    assert (page.inner_text("#details"), len(column(page, "steps", 2))) == ("", 7)
    page.fill("#search", "no such node")
    assert page.inner_text("#found") == "None found"


def test_a_profile_heats_the_graph_and_the_tables_sort(show, small):
    page = show(small, "--profile")
    shares = [float(text[:-1] or 0) for text in column(page, "steps", 4)]
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(100, abs=1)
    assert "made up N = 1. For others, add --dim N=SIZE." in page.inner_text("#conditions")
    slowest = page.locator("#summary button", has_text="#").first
    assert slowest.inner_text().startswith(f"#{column(page, 'steps', 1)[0]} ")
    slowest.click()
    assert "--heat:100%" in page.get_attribute(".box.selected", "style")
    assert "tanh" in page.text_content(".box.idle")
    page.locator("#steps th button", has_text="#").click()
    assert column(page, "steps", 1) == list("0123456")
    page.locator("#operators tbody button", has_text="Exp").click()
    assert column(page, "steps", 2) == ["Exp"]


def test_partitions_and_copies_fit_a_dark_and_narrow_window(show, small):
    page = show(small, "-p", "simulated:operators=MatMul,Exp")
    light = page.screenshot()
    page.emulate_media(color_scheme="dark")
    assert page.screenshot() != light
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert "Partition 0, Simulated:0" in page.text_content("svg")
    page.locator(".box.copy").first.click()
    assert "host → Simulated:0" in page.inner_text("#details")


def test_thousands_of_steps_can_be_searched(show):
    count = 1500  # Each takes two steps.
    nodes = [
        node("Max", [f"v{i}", f"v{i // 10 * 10}", "v0"], [f"v{i + 1}"], f"layer.{i}.max")
        for i in range(count)
    ]
    page = show(model(nodes, [tensor("v0", [2])], [tensor(f"v{count}")]))
    assert page.locator(".box").count() > 2 * count
    page.fill("#search", "layer.1234.")
    assert "layer.1234.max" in page.text_content(".box.selected")
    assert in_view(page, ".box.selected")
    page.click("#smaller")
    assert in_view(page, ".box.selected")
    page.click("#overview", position={"x": 5, "y": 5})
    assert not in_view(page, ".box.selected")
