"""Writing a new provider's distribution from the templates beside this file."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

from ortcore.errors import InvalidArgument
from ortcore_providers import CONTRACT_VERSION

_PURE = {"pyproject.toml": "pure.toml"}
_COMMON = {"README.md": "readme.md", ".gitignore": "gitignore", "tests/test_$stem.py": "test.py"}
STYLES = {
    "kernels": {**_PURE, "src/$package/__init__.py": "kernels.py"},
    "array": {**_PURE, "src/$package/__init__.py": "array.py"},
    "compiler": {**_PURE, "src/$package/__init__.py": "compiler.py"},
    "native": {
        "pyproject.toml": "native.toml",
        "CMakeLists.txt": "native.cmake",
        "src/$package/__init__.py": "native.py",
        "src/$package/_kernels.pyi": "native.pyi",
        "src/kernels.cpp": "native.cpp",
    },
}
_BUILT_IN = ("cpu", "cuda", "providers", "reference", "rocm", "simulated", "torch")
_LONGEST_NAME = 30


@dataclass(frozen=True, slots=True)
class Project:
    folder: Path
    provider: str
    files: list[str]
    install: list[str]
    """The commands that install it, from inside its folder."""


def create(name: str, folder: Path | None, style: str) -> Project:
    """Write every file or none. `folder` is by default the distribution's name."""
    words = _words(name)
    stem, title = "_".join(words).lower(), "".join(word[0].upper() + word[1:] for word in words)
    install = ["pip install -e ."]
    if style == "native":
        install = ["pip install scikit-build-core pybind11", "pip install --no-build-isolation ."]
    fields = {
        "stem": stem,
        "title": title,
        "package": f"ortcore_{stem}",
        "distribution": f"ortcore-{stem.replace('_', '-')}",
        "provider": f"{title}ExecutionProvider",
        # Past the range of PCI vendors, so that it passes for no real one.
        "vendor_id": f"0x{0x10000 | zlib.crc32(stem.encode()) & 0xFFFF:X}",
        "contract_version": str(CONTRACT_VERSION),
        "requirement": "ortcore[arrays]" if style == "array" else "ortcore",
        "install": "\n".join(install),
        "backend": f"{title}Backend()" if style == "compiler" else "KernelBackend(KERNELS)",
    }
    for part in ("device.py", "project.toml"):
        fields[part.partition(".")[0]] = _render(part, fields).rstrip()
    files = {
        Template(path).substitute(fields): _render(template, fields)
        for path, template in {**STYLES[style], **_COMMON}.items()
    }
    folder = folder or Path(fields["distribution"])
    _check_free(folder, list(files))
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        with (folder / path).open("x", encoding="utf-8") as file:
            file.write(text)
    return Project(folder, fields["provider"], sorted(files), install)


def _words(name: str) -> list[str]:
    bare = re.sub(r"^ortcore[-_]|[-_]?ExecutionProvider$", "", name)
    if len(bare) > _LONGEST_NAME or not re.fullmatch(
        r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", bare
    ):
        raise InvalidArgument(
            f"The name {name!r} cannot name a provider. Use up to {_LONGEST_NAME} ASCII letters "
            "and digits, starting with a letter, with - or _ between words: acme, or my-npu."
        )
    if bare.lower() in _BUILT_IN:
        raise InvalidArgument(f"The name {name!r} is taken by a part of ortcore. Choose another.")
    return re.split("[-_]", bare)


def _render(template: str, fields: dict[str, str]) -> str:
    source = resources.files(__name__) / "templates" / f"{template}.in"
    return Template(source.read_text(encoding="utf-8")).substitute(fields)


def _check_free(folder: Path, paths: list[str]) -> None:
    targets = [folder / path for path in paths]
    taken = [path for path in targets if path.is_symlink() or path.exists()]
    taken += [up for path in targets for up in path.parents if up.exists() and not up.is_dir()]
    if taken:
        raise InvalidArgument(
            f"{', '.join(map(str, dict.fromkeys(taken)))} already exists, and is never "
            "overwritten. Nothing was written; choose another folder with --dir."
        )
