"""What a wheel should hold."""

import subprocess
import tomllib
from pathlib import Path

EXTENSIONS = {
    "ortcore_cpu/_native",
    "ortcore_onnxruntime/_outbound/_library",
    "ortcore_providers/_native",
}


def shipped_files(checkout):
    """Where each file of the packages, Python or not, belongs in a wheel."""
    settings = tomllib.loads((checkout / "pyproject.toml").read_text())["tool"]["scikit-build"]
    places = {folder: Path(folder).name for folder in settings["wheel"]["packages"]}
    places["providers/csrc/include"] = "ortcore_providers/include"
    return {
        f"{place}/{name}"
        for folder, place in places.items()
        for name in subprocess.check_output(
            ["git", "ls-files"], cwd=checkout / folder, text=True
        ).splitlines()
    }


def assert_whole(held, checkout):
    """`held` is every file of the packages, the extension modules, and nothing else."""
    extensions = {name for name in held if name.endswith(".so")}

    assert held - extensions == shipped_files(checkout)
    assert sorted(name.partition(".")[0] for name in extensions) == sorted(EXTENSIONS)
    for ending in (".cu", ".h", ".in", ".pyi", "/py.typed", ".egg-info"):
        assert any(name.endswith(ending) for name in held), ending
