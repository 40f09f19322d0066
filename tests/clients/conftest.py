import pytest

from tests.clients.runner import compare

TIMES = pytest.StashKey[dict]()


@pytest.fixture
def run_on_both(request):
    """Return a script's results on ortcore and on onnxruntime, and note its times under a title."""

    def run(title, script, *arguments):
        ours, theirs, times = compare(script, *arguments)
        table = request.config.stash.setdefault(TIMES, {})
        table.update({f"{title}: {work}": each for work, each in times.items()})
        return ours, theirs

    return run


def pytest_terminal_summary(terminalreporter, config):
    if not (table := config.stash.get(TIMES, None)):
        return
    terminalreporter.section("time in session runs, and ortcore's over onnxruntime's")
    width = max(map(len, table))
    terminalreporter.line(f"{'':{width}}  ortcore, ms  onnxruntime, ms  Ratio  With the client")
    for title, ((ours, our_total), (theirs, their_total)) in table.items():
        terminalreporter.line(
            f"{title:{width}}  {1e3 * ours:11.2f}  {1e3 * theirs:15.2f}"
            f"  {ours / theirs:5.2f}  {our_total / their_total:15.2f}"
        )
