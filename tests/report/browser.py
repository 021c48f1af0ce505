"""Loads a page in headless Chromium, at the widths of a desktop and of a phone."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

AWKWARD = (
    '</title></td><script>document.title="ran"</script><img src=x onerror="x"> &amp; \' '
    + "w" * 200
)
WIDTHS = (1280, 360)
FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--allow-file-access-from-files",
]


def inspect(page, harness, folder):
    """What the harness, which has the page in frames in place of its %s, writes into #found."""
    browser = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    if browser is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("Chromium is not on PATH")
    (folder / "report.html").write_text(page, "utf-8")
    frames = "".join(f'<iframe src="report.html" width="{width}"></iframe>' for width in WIDTHS)
    (folder / "harness.html").write_text(harness % frames, "utf-8")
    flags = [*FLAGS, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")  # it does not start as root otherwise
    command = [browser, *flags, (folder / "harness.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True)
    return json.loads(html.unescape(re.search(r'id="found">(.*?)</pre>', dom.stdout, re.S)[1]))
