"""`import onnxruntime` gives ortcore, after `install_as_onnxruntime` and under `ortcore exec`."""

import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.support.cli import ortcore_process, refusal
from tests.support.models import model, node, save, tensor
from tests.support.processes import printed, python

# Hides the real package from every way of finding it, as if it were not installed.
HIDE = """
import importlib.machinery, importlib.metadata, importlib.util, sys
PathFinder = importlib.machinery.PathFinder
class Hidden(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target)
        return None if name == "onnxruntime" and spec.submodule_search_locations else spec
    @staticmethod
    def find_distributions(*arguments):
        found = PathFinder.find_distributions(*arguments)
        return [each for each in found if each.name != "onnxruntime" or not each.requires]
sys.meta_path[sys.meta_path.index(PathFinder)] = importlib.machinery.PathFinder = Hidden
assert importlib.util.find_spec("onnxruntime") is None
assert not list(importlib.metadata.distributions(name="onnxruntime"))
"""

CLIENT = """
import importlib.metadata, importlib.util, sys
assert importlib.util.find_spec("onnxruntime").submodule_search_locations[0]
assert "ortcore" in importlib.metadata.metadata("onnxruntime")["Summary"]
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException
from onnxruntime.capi import _pybind_state, build_and_package_info
from onnxruntime.transformers.io_binding_helper import TypeHelper
from onnxruntime import *
import onnxruntime, onnxruntime.backend, ortcore, ortcore.backend
assert InferenceSession is ortcore.InferenceSession is _pybind_state.InferenceSession
assert InvalidArgument is ortcore.errors.InvalidArgument
assert onnxruntime.backend.Backend is ortcore.backend.Backend
assert onnxruntime.__version__ == importlib.metadata.version("onnxruntime") == "1.32.0"
assert importlib.util.find_spec("onnxruntime").submodule_search_locations[0]
assert importlib.util.find_spec("onnxruntime.training") is None
disable_telemetry_events()
try:
    from onnxruntime import quantization
    print(quantization.calibrate.onnxruntime.InferenceSession.__module__)
except ImportError as error:
    print(error)
assert "onnxruntime_pybind11_state" not in open("/proc/self/maps").read()
"""
ABSENT = "onnxruntime.quantization comes from the real onnxruntime package, which is not installed."
INSTALL = "import ortcore; ortcore.install_as_onnxruntime(); ortcore.install_as_onnxruntime()\n"


@pytest.mark.parametrize(
    ("setting", "start"), [("", "ortcore"), (HIDE, ABSENT)], ids=["installed", "absent"]
)
def test_a_client_gets_ortcore_whether_or_not_the_real_package_is_there(setting, start, tmp_path):
    assert printed(python(setting + INSTALL + CLIENT, folder=tmp_path)).startswith(start)


def test_it_is_an_error_once_the_real_package_is_imported():
    import onnxruntime

    import ortcore

    with pytest.raises(ortcore.errors.Fail, match=r"already been imported.*ortcore exec"):
        ortcore.install_as_onnxruntime()
    assert sys.modules["onnxruntime"] is onnxruntime


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_child_processes_get_ortcore_too(method, tmp_path):
    code = """
        import multiprocessing, sys
        def child():
            import onnxruntime
            print(onnxruntime.InferenceSession.__module__, flush=True)
        if __name__ == "__main__":
            import ortcore
            ortcore.install_as_onnxruntime()
            multiprocessing.get_context(sys.argv[1]).Process(target=child).start()
    """
    assert printed(python(code, method, folder=tmp_path)).startswith("ortcore")


def test_exec_runs_an_unmodified_client(tmp_path):
    (tmp_path / "client.py").write_text(CLIENT)
    assert printed(ortcore_process("exec", "client.py", cwd=tmp_path)).startswith("ortcore")


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (["tool/show.py", "--help", "--no-reference", "--", "-m", "é x"], "sys.exit(7)"),
        (["-m", "tool.show", "-h", "--no-reference"], "1 / 0"),
        (["-mtool.show"], "import os; os.kill(os.getpid(), 15)"),
        (["absent.py"], ""),
    ],
    ids=["script", "module", "signal", "missing"],
)
def test_exec_behaves_as_python_does(command, ending, tmp_path):
    (tmp_path / "tool").mkdir()
    shown = "import sys\nprint(sys.argv, sys.path[0], __name__, __file__, flush=True)\n"
    (tmp_path / "tool/show.py").write_text(shown + ending)
    got = ortcore_process("exec", *command, cwd=tmp_path)
    want = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    assert (got.returncode, got.stdout) == (want.returncode, want.stdout)
    assert got.stderr.split(": ")[1:] == want.stderr.split(": ")[1:]
    assert got.returncode in (7, 1, -signal.SIGTERM, 2)


def test_exec_refuses_options_that_would_let_the_real_package_through():
    assert "-I is not an option" in refusal("exec", "-I", "script.py")


SHOW = "import onnxruntime, sys; print(onnxruntime.InferenceSession.__module__, *sys.argv[1:])"


@pytest.mark.parametrize(
    "command",
    [
        ["serve"],
        ["./bin/serve"],
        ["./bin/bare"],
        ["python", "show.py"],
        ["python", "-u", "-W", "error::ImportWarning", "-Xfrozen_modules=on", "-m", "show"],
        ["sh", "-c", 'python show.py "$@"', "sh"],
    ],
    ids=" ".join,
)
def test_exec_launches_any_command(command, tmp_path):
    (tmp_path / "serve").mkdir()  # A project's package often has its command's name.
    (tmp_path / "bin").mkdir()
    for name, first_line in {
        "bin/serve": f"#!{sys.executable}",
        "bin/bare": "",
        "show.py": "",
    }.items():
        (tmp_path / name).write_text(f"{first_line}\n{SHOW}")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([f"{tmp_path}/bin", os.path.dirname(sys.executable), os.defpath])
    done = ortcore_process("exec", *command, "-I", "--help", cwd=tmp_path, PATH=path)
    assert printed(done) == "ortcore -I --help"


def test_a_launched_command_has_its_own_status_and_the_usual_signals():
    assert ortcore_process("exec", "sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE
    done = ortcore_process("exec", "no-such-program")
    assert done.returncode == 127
    assert "'no-such-program' is neither a script nor a program" in done.stderr


@pytest.mark.parametrize("options", [["-I"], ["-uE"], ["-W", "error", "-I"]], ids=" ".join)
def test_exec_refuses_a_python_that_would_ignore_it(options):
    done = ortcore_process("exec", "python", *options, "script.py")
    assert done.returncode == 1
    assert f"With {options[-1]}, Python ignores PYTHONPATH" in done.stderr


@pytest.mark.parametrize("first_line", [f"#!{sys.executable} -E", "#!/usr/bin/env -S python3 -sI"])
def test_exec_refuses_a_script_whose_python_would_ignore_it(first_line, tmp_path):
    (tmp_path / "serve").write_text(f"{first_line}\n{SHOW}")
    (tmp_path / "serve").chmod(0o755)
    done = ortcore_process("exec", "serve", PATH=tmp_path)
    assert done.returncode == 1
    assert "Python ignores PYTHONPATH" in done.stderr
    assert str(tmp_path / "serve") in done.stderr


def test_exec_runs_a_shell_script_given_by_its_bare_name(tmp_path):
    (tmp_path / "start.sh").write_text(f"#!/bin/sh\n{sys.executable} -c '{SHOW}' $1")
    (tmp_path / "start.sh").chmod(0o755)
    assert printed(ortcore_process("exec", "start.sh", "now", cwd=tmp_path)) == "ortcore now"


def test_exec_still_runs_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    code = "import sys, sitecustomize; print(sys.customized, sitecustomize.__file__)"
    done = ortcore_process("exec", "-c", code, PYTHONPATH=tmp_path)
    assert printed(done) == f"True {tmp_path}/sitecustomize.py"


def test_exec_can_turn_the_reference_off(tmp_path):
    save(model([node("Neg", ["x"], ["y"])], [tensor("x")], [tensor("y")]), tmp_path / "m.onnx")
    code = """
        import onnxruntime
        manager = onnxruntime.SessionManager()
        manager.unregister("CPUExecutionProvider")
        declining = [("SimulatedExecutionProvider", {"operators": "Add"})]
        onnxruntime.InferenceSession("m.onnx", providers=declining, manager=manager)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    done = ortcore_process("exec", "--no-reference", "script.py", cwd=tmp_path)
    assert done.returncode == 1
    assert "ORTCORE_DISABLE_REFERENCE_FALLBACK is set" in done.stderr
