"""Profiles, logs and the assignment of nodes."""

import json
import logging
import time
from pathlib import Path

import pytest

import ortcore
from ortcore import InferenceSession, RunOptions, SessionOptions, errors
from ortcore._execution import trace
from tests.support.models import model, node, ramp, tensor
from tests.support.providers import CPU, SIMULATED, simulated

TWO_NODES = model(
    [node("Relu", ["x"], ["t"], name="first"), node("Mul", ["t", "t"], ["y"], name='"second"\n')],
    [tensor("x")],
    [tensor("y")],
)
FEED = {"x": ramp(2, 3)}


@pytest.fixture(autouse=True)
def default_logging():
    yield
    ortcore.set_default_logger_callback(None)
    ortcore.set_default_logger_verbosity(0)
    logging.getLogger("ortcore").setLevel(logging.NOTSET)


def profiled(folder, providers=None):
    options = SessionOptions(enable_profiling=True, profile_file_prefix=str(folder / "profile"))
    return InferenceSession(TWO_NODES, options, providers)


def events(path, category):
    return [each for each in json.loads(Path(path).read_text()) if each["cat"] == category]


def test_a_profile_has_runs_programs_kernels_and_copies(tmp_path):
    before = time.time_ns()
    session = profiled(tmp_path, [simulated("Relu")])
    session.run(None, FEED)
    path = session.end_profiling()

    header, loading, run = events(path, "Session")
    assert (header["args"]["version"], loading["name"]) == (1, "session_initialization")
    assert run["name"] == "model_run"
    assert [(each["name"], each["args"]["provider"]) for each in events(path, "Node")] == [
        ("first_kernel_time", SIMULATED),
        ('"second"\n_kernel_time', CPU),
    ]
    assert [each["name"] for each in events(path, "Program")] == [SIMULATED, CPU]
    assert [each["args"]["nbytes"] for each in events(path, "Copy")] == [24, 24]
    for inner in events(path, "Node") + events(path, "Program") + events(path, "Copy"):
        assert run["ts"] <= inner["ts"] <= inner["ts"] + inner["dur"] <= run["ts"] + run["dur"]
    assert before <= session.get_profiling_start_time_ns() <= time.time_ns()


def test_plain_and_bound_runs_are_profiled_until_the_end(tmp_path):
    session = profiled(tmp_path)
    binding = session.io_binding()
    binding.bind_cpu_input("x", FEED["x"])
    binding.bind_output("y")
    for _ in range(3):
        session.run(None, FEED)
        session.run_with_iobinding(binding)
    path = session.end_profiling()
    session.run(None, FEED)
    assert session.end_profiling() == ""
    assert [each["name"] for each in events(path, "Session")].count("model_run") == 6
    assert list(tmp_path.iterdir()) == [Path(path)]


def test_sessions_that_are_dropped_write_a_profile_each(tmp_path):
    for _ in range(3):
        profiled(tmp_path).run(None, FEED)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_full_profile_counts_what_it_drops(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_EVENTS", 1)
    session = profiled(tmp_path)
    session.run(None, FEED)
    assert events(session.end_profiling(), "Session")[0]["args"]["dropped_events"] >= 3


def test_a_profile_in_a_missing_folder_is_refused_at_once(tmp_path):
    with pytest.raises(errors.InvalidArgument, match=r"profile_file_prefix.*not a folder"):
        profiled(tmp_path / "absent")


def test_assignment_info_lists_each_partition():
    session = InferenceSession(TWO_NODES, providers=[simulated("Relu")])
    assert [
        (part.ep_name, [(each.op_type, each.domain) for each in part.get_nodes()])
        for part in session.get_provider_graph_assignment_info()
    ] == [(SIMULATED, [("Relu", "")]), (CPU, [("Mul", "")])]


def test_the_default_severity_and_verbosity_decide_what_is_logged(caplog):
    counts = []
    for severity, verbosity in [(2, 0), (1, 0), (0, 0), (0, 1)]:
        caplog.clear()
        ortcore.set_default_logger_severity(severity)
        ortcore.set_default_logger_verbosity(verbosity)
        InferenceSession(TWO_NODES, providers=[simulated("Relu")])
        counts.append(sum(record.name == "ortcore" for record in caplog.records))
    assert counts == [0, 1, 3, 5]
    assert f"{SIMULATED} declined" in caplog.text


def test_options_override_the_default_severity_either_way(caplog):
    session = InferenceSession(TWO_NODES, SessionOptions(log_severity_level=1, logid="mine"))
    assert caplog.messages[0].startswith("[mine] Created the session")
    caplog.clear()
    options = RunOptions()
    options.log_severity_level, options.logid = 0, "request 7"
    session.run(None, FEED, options)
    assert caplog.messages[0] == "[request 7] Running on 'x' float32[2, 3]."
    caplog.clear()
    ortcore.set_default_logger_severity(1)
    InferenceSession(TWO_NODES, SessionOptions(log_severity_level=3))
    assert caplog.messages == []


def test_with_logging_unconfigured_records_go_to_stderr(capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    InferenceSession(TWO_NODES, SessionOptions(log_severity_level=1))
    assert capsys.readouterr().err.startswith("INFO ortcore: Created")


def test_a_callback_gets_records_until_it_is_removed():
    calls = []
    ortcore.set_default_logger_callback(lambda *call: calls.append(call), 1)
    InferenceSession(TWO_NODES, SessionOptions(logid="mine"))
    ortcore.set_default_logger_callback(None)
    InferenceSession(TWO_NODES)
    assert [call[:3] for call in calls] == [(1, "ortcore", "mine")]


@pytest.mark.parametrize("severity", [5, -2, "2", None])
def test_a_wrong_severity_is_refused(severity):
    with pytest.raises(errors.InvalidArgument, match="0 \\(verbose\\)"):
        ortcore.set_default_logger_severity(severity)
    with pytest.raises(errors.InvalidArgument, match="log_severity_level"):
        InferenceSession(TWO_NODES, SessionOptions(log_severity_level=severity))
