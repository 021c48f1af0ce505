"""The docs' code runs, and the reference holds every public name."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import camber

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if BLOCK.search(page.read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_python_block_escapes_that_test():
    pages = (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    languages = {name for page in pages for name in re.findall(r"```(\w+)", page.read_text())}
    assert languages <= {"python", "sh", "text"}


@pytest.mark.parametrize("package", ["camber", "camber.hbp", "camber.optim", "camber.jax"])
def test_the_reference_is_complete(package):
    listed = set(re.findall(r"^::: (\S+)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE))
    assert {f"{package}.{name}" for name in import_module(package).__all__} <= listed


def test_every_exported_name_is_there():
    assert all(getattr(camber, name).__name__ == name for name in camber.__all__)


def test_importing_camber_loads_no_framework():
    code = "import sys, camber; camber.eigh, camber.KFAC; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
