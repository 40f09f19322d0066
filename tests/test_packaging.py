import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.cli import ortcore_process
from tests.support.models import save, unary
from tests.support.shipped import assert_whole, shipped_files

ROOT = Path(__file__).parent.parent

PYPROJECT = """
[build-system]
requires = ["setuptools>=70"]
build-backend = "setuptools.build_meta"

[project]
name = "ortcore-tiny"
version = "1.0"
entry-points.ortcore.tiny = "ortcore_tiny"
"""
PROVIDER = """
from ortcore_providers import Backend, Device, Program, Provider, hookimpl

class Negate(Program):
    def run(self, inputs, context):
        y = context.output(0, inputs[0].element_type, inputs[0].shape)
        y.numpy()[...] = -inputs[0].numpy()
        return [y]

class Tiny(Provider, Device, Backend):
    name = "TinyExecutionProvider"
    contract_version = 1

    def devices(self):
        return [self]

    def open(self, options):
        return self

    def decline(self, node):
        return None if node.op_type == "Neg" else "it only negates"

    def compile(self, partition, context):
        return Negate()

@hookimpl
def ortcore_providers():
    return [Tiny()]
"""
CLIENT = """
from importlib.metadata import version
import onnxruntime, ortcore
print(onnxruntime.InferenceSession is ortcore.InferenceSession)
print(version("onnxruntime") == onnxruntime.__version__)
"""


def call(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_provider_installed_by_pip_is_used_with_no_other_step(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").write_text(PYPROJECT)
    (project / "ortcore_tiny.py").write_text(PROVIDER)
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--target", "site"]
    call(sys.executable, "-m", "pip", "install", *offline, project, cwd=tmp_path)
    save(unary("Neg"), tmp_path / "neg.onnx")
    (tmp_path / "x.json").write_text("[1, -2]")

    def report(*arguments):
        options = ["neg.onnx", "--provider", "tiny", "--json"]
        done = ortcore_process(*arguments, *options, cwd=tmp_path, PYTHONPATH=tmp_path / "site")
        assert (done.returncode, done.stderr) == (0, "")
        return json.loads(done.stdout)

    assert [node["provider"] for node in report("explain")["nodes"]] == ["TinyExecutionProvider"]
    assert report("run", "-i", "x.json")["outputs"][0]["value"] == [-1, 2]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip is given for each way of installing. The wheel is built from the sdist."""
    dist = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", dist, ROOT, cwd=dist)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{ROOT.as_uri()}"}


def files_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [each.filename for each in archive.infolist() if not each.is_dir()]
    return {name for name in names if not name.startswith("ortcore-")}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="git lists the files")
def test_no_file_of_the_packages_is_filtered_out_on_the_way_to_a_wheel(tmp_path):
    """Through the sdist, and without CMake, which adds the extensions and the headers."""
    options = ["--no-isolation", "--skip-dependency-check", "-Cwheel.cmake=false"]
    call(sys.executable, "-m", "build", *options, "--outdir", tmp_path, ROOT, cwd=tmp_path)
    missing = shipped_files(ROOT) - files_in(*tmp_path.glob("*.whl"))
    assert {name for name in missing if "/include/" not in name} == set()


@pytest.mark.packaging
def test_the_wheel_holds_every_file_of_the_packages_and_no_stray_one(sources):
    assert_whole(files_in(sources["wheel"]), ROOT)


@pytest.mark.packaging
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_ortcore_installs_whole_and_runs_outside_the_checkout(sources, kind, tmp_path):
    venv = tmp_path / "venv"
    call(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    call(venv / "bin/pip", "install", "--no-compile", sources[kind], cwd=tmp_path)

    printed = call(venv / "bin/ortcore", "demo", cwd=tmp_path)
    assert "CPUExecutionProvider" in printed
    assert "matches float64 NumPy" in printed
    report = json.loads(call(venv / "bin/ortcore", "devices", "--json", cwd=tmp_path))
    assert report["set_aside"] == []

    (site,) = venv.glob("lib/python*/site-packages")
    assert sorted(name for name in shipped_files(ROOT) if not (site / name).is_file()) == []
    library = "import ortcore_onnxruntime; print(ortcore_onnxruntime.get_library_path())"
    path = Path(call(venv / "bin/python", "-c", library, cwd=tmp_path).strip())
    assert path.is_file()
    assert path.is_relative_to(site)
    call(venv / "bin/ortcore", "new", "acme", "--style", "native", cwd=tmp_path)
    (tmp_path / "client.py").write_text(CLIENT)
    assert call(venv / "bin/ortcore", "exec", "client.py", cwd=tmp_path).split() == ["True"] * 2
    shutil.rmtree(venv)
