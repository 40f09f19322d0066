"""What an ordinary session on the CPU must not import. `benchmarks/startup.py` times it."""

import onnx
import pytest

import ortcore
from tests.support.models import model, node, ramp, tensor
from tests.support.processes import printed, python

LIBRARIES = """difflib email google importlib.abc importlib.metadata ml_dtypes numpy.typing onnx
    pathlib re2 rich shutil tempfile typer"""
OURS = """ortcore._api.devices.memory_info ortcore._api.session.assignment
    ortcore._api.session.binding ortcore._api.values.value ortcore._compat.modules
    ortcore._execution.trace ortcore._explanation ortcore._tools ortcore_cpu._operators.qdq
    ortcore._api.devices.enums ortcore._execution.steps ortcore._planning.per_shape
    ortcore_cpu._described ortcore_providers._passes.qdq
    ortcore_cpu._operators.strings ortcore_cuda ortcore_onnxruntime ortcore_providers._kernels
    ortcore_providers._lowerings ortcore_providers._reference ortcore_providers._simulated"""

SESSION = """
    import os, sys
    import traceback  # `logging` needs it, and from Python 3.15 on it imports pathlib.
    import numpy as np

    before, os.environ["ORTCORE_CACHE_DIR"] = set(sys.modules), sys.argv[1]
    import ortcore

    options = ortcore.SessionOptions()
    options.graph_optimization_level = ortcore.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = ortcore.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: np.ones((1, 2, 4), np.float32)}
    assert session.run(["y"], feed)[0].shape == session.run(None, feed)[0].shape == (1, 3)
    print(*set(sys.modules) - before)
"""


@pytest.fixture
def folder(tmp_path):
    nodes = [
        node("Conv", ["x", "filters"], ["a"]),
        node("Relu", ["a"], ["b"]),
        node("Reshape", ["b", "flat"], ["c"]),
        node("MatMul", ["c", "w"], ["d"]),
        node("Softmax", ["d"], ["y"]),
    ]
    weights = {"filters": ramp(2, 2, 1), "flat": [1, -1], "w": ramp(8, 3)}
    proto = model(nodes, [tensor("x", ["n", 2, 4])], [tensor("y"), tensor("b")], 12, **weights)
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path


def imported(folder, cache=""):
    return set(printed(python(SESSION, cache, folder=folder)).split())


def test_a_session_imports_only_what_it_needs(folder):
    modules = imported(folder)
    assert "ortcore._loading.reader" in modules
    assert not modules & {"json", *LIBRARIES.split(), *OURS.split()}


def test_a_session_from_the_cache_does_not_import_the_parser_either(folder):
    imported(folder, "cache")
    unwanted = {"ortcore._loading.reader", "ortcore._simplify", *LIBRARIES.split(), *OURS.split()}
    assert not imported(folder, "cache") & unwanted


def test_what_was_left_out_is_there_when_it_is_asked_for(folder):
    script = """
        import numpy as np, ortcore, ortcore_providers
        from ortcore_providers import ElementType

        session = ortcore.InferenceSession("model.onnx")
        assert type(session.io_binding()).__module__ == "ortcore"
        assert ortcore.OrtMemType.__module__ == "ortcore"
        assert ortcore_providers.QdqGroup.__module__ == "ortcore_providers"
        for package in (ortcore, ortcore_providers):
            assert set(package.__all__) <= set(dir(package))
        assert ElementType.of("bfloat16").dtype.itemsize == 2
        import ml_dtypes

        assert ElementType.of(ml_dtypes.int4) is ElementType.INT4
        print(*ortcore.get_available_providers(include_emulated=True))
    """
    everything = ortcore.SessionManager().get_available_providers(include_emulated=True)
    assert printed(python(script, folder=folder)).split() == everything


def test_threads_may_race_for_what_is_imported_on_first_use(folder):
    script = """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, ortcore, ortcore_providers

        def run(*providers):
            session = ortcore.InferenceSession("model.onnx", providers=providers)
            feed = {"x": np.ones((1, 2, 4), np.float32)}
            return session.run(["y"], feed, ortcore.RunOptions())[0].sum().round(3)

        def count_names(package):
            return len([getattr(package, name) for name in package.__all__]) / len(package.__all__)

        def together(job):
            start.wait()
            return job[0](*job[1:])

        jobs = [(run,), (run,), (run, "SimulatedExecutionProvider")]
        jobs += [(count_names, ortcore), (count_names, ortcore_providers)]
        start = threading.Barrier(len(jobs))
        sys.setswitchinterval(1e-5)
        print(*ThreadPoolExecutor(len(jobs)).map(together, jobs))
    """
    assert printed(python(script, folder=folder)) == "1.0 1.0 1.0 1.0 1.0"


def test_exec_starts_its_program_without_importing_ortcore(tmp_path):
    script = """
        import sys
        import ortcore_launcher

        sys.modules["ortcore"] = sys.modules["numpy"] = None
        ortcore_launcher.main()
    """
    program = """
import os, onnxruntime, ortcore
from ortcore._api.devices.environment import NO_REFERENCE_VARIABLE
print(onnxruntime.InferenceSession is ortcore.InferenceSession, os.environ[NO_REFERENCE_VARIABLE])
"""
    done = python(script, "exec", "--no-reference", "-c", program, folder=tmp_path)
    assert printed(done) == "True 1"


def test_the_command_words_what_the_launcher_refuses(tmp_path):
    script = "import ortcore_launcher; ortcore_launcher.main()"
    done = python(script, "exec", "no-such-program", folder=tmp_path)
    assert done.returncode == 127
    assert "'no-such-program' is neither a script nor a program" in done.stderr
