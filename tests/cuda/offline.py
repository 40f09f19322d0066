"""Installs ortcore on a machine that has PyTorch but no network, from wheels fetched beforehand.

`fetch VERSION` downloads the wheels for that Python. `install` makes an environment that sees all
of this one, and builds ortcore there. Both use only the standard library and pip.
"""

import platform
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "build" / "gpu-wheels"
ENVIRONMENT = ROOT / "build" / "gpu-venv"
PYTHON = ENVIRONMENT / "bin" / "python"
PIP = ["-m", "pip", "--disable-pip-version-check"]


def requirements():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    arrays, tools = project["optional-dependencies"]["arrays"], ["hypothesis", "pytest-xdist"]
    return [*settings["build-system"]["requires"], *project["dependencies"], *arrays, *tools]


def fetch(version, machine=None):
    machine = machine or platform.machine()
    # pip matches these exactly, so every glibc up to PyTorch's own minimum is listed.
    tags = ["manylinux2014", *[f"manylinux_2_{minor}" for minor in range(17, 29)]]
    flags = ["--only-binary=:all:", f"--python-version={version}", f"--dest={WHEELS}"]
    flags += [f"--platform={tag}_{machine}" for tag in tags]
    shutil.rmtree(WHEELS, ignore_errors=True)
    subprocess.run([sys.executable, *PIP, "download", "-q", *flags, *requirements()], check=True)
    for wheel in WHEELS.glob("numpy-*"):  # It is large, and PyTorch's environment has it.
        wheel.unlink()
    print(f"{WHEELS} holds {sum(each.stat().st_size for each in WHEELS.iterdir()) >> 20} MiB.")


def install():
    venv.create(ENVIRONMENT, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(ENVIRONMENT)}))
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    command = [PYTHON, *PIP, "install", "--no-index", f"--find-links={WHEELS}"]
    subprocess.run([*command, *requirements()], check=True)
    build = ["--no-build-isolation", "-Cbuild-dir=build/gpu", "--editable", ROOT]
    subprocess.run([*command, *build], check=True)


if __name__ == "__main__":
    {"fetch": fetch, "install": install}[sys.argv[1]](*sys.argv[2:])
