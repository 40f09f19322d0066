"""Builds the documentation site, and checks what the generator lets pass: `make docs`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

from tests.generated.public_api import MODULES, load

ROOT = Path(__file__).parents[2]
PAGES, SITE = ROOT / "build" / "pages", ROOT / "build" / "site"
PUBLISHED = ["*.md", "docs/**/*.*", "examples/*.py", "examples/*/README.md"]


def copy_pages():
    """Each file keeps its path, so that a link works both in the repository and in the site."""
    shutil.rmtree(PAGES, ignore_errors=True)
    for pattern in PUBLISHED:
        for path in ROOT.glob(pattern):
            target = PAGES / path.relative_to(ROOT)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def build():
    """Return the generator's complaints. Those about docstrings do not change its exit status."""
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    output = done.stdout + done.stderr
    failed = done.returncode or re.search(r"^(griffe|mkdocs\w+):", output, re.MULTILINE)
    return [output] if failed else []


def pages_outside_the_menu():
    listed = re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    present = [str(path.relative_to(PAGES)) for path in PAGES.rglob("*.md")]
    for name in sorted(set(listed) ^ set(present)):
        yield f"{name} must both exist and be in the nav of mkdocs.yml."


def missing_names():
    html = "".join(page.read_text("utf-8") for page in (SITE / "docs" / "api").glob("*.html"))
    for module in MODULES:
        for name in (f"{module}.{exported}" for exported in load(module).__all__):
            if name not in MODULES and f'id="{name}"' not in html:
                yield f"The API reference lacks {name}."


def bad_addresses():
    """Find links to files that are not published, and anything loaded from another site."""
    for page in sorted(set(SITE.rglob("*.html")) - {SITE / "404.html"}):
        found = re.findall(r'<(\w+)\s[^>]*?\b(?:href|src)="([^"]*)"', page.read_text("utf-8"))
        for tag, address in sorted(set(found)):
            url = urlsplit(address)
            if url.scheme or url.netloc:
                if tag != "a":
                    yield f"{page.relative_to(SITE)} loads {address} from another site."
            elif not (page.parent / url.path).exists():
                yield f"{page.relative_to(SITE)} links to {address}, which is not in the site."


if __name__ == "__main__":
    copy_pages()
    if problems := build() or [*pages_outside_the_menu(), *missing_names(), *bad_addresses()]:
        sys.exit("\n".join(problems))
    print(f"Wrote {SITE / 'index.html'}.")
