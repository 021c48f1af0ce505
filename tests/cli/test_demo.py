"""The demo, from a wheel and outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from camber.cli.demo import load_digits

ROOT = Path(__file__).parents[2]


def test_the_digits_are_whole():
    images, digits = load_digits()
    assert images.shape == (1797, 1, 8, 8)
    assert (images.min(), images.max()) == (0, 1)
    assert digits.bincount().tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    (scripts,) = (tmp_path / "site").glob("*.dist-info/entry_points.txt")
    assert "camber = camber.cli:main" in scripts.read_text()
    assert (tmp_path / "site/camber/cli/digits-credit.txt").exists()

    code = (
        "import sys, camber.cli; print(camber.__file__);"
        "sys.modules.update(sklearn=None, transformers=None);"
        "sys.exit(camber.cli.main(['demo', '--effort', 'low']))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(str(tmp_path / "site"))
    for expected in ("residual", "Trace", "Density", "noise", "conv1", "Alpaydin"):
        assert expected in done.stdout

    found = json.loads((tmp_path / "camber-demo/report.json").read_text())
    assert found["samples"] == 1000
    assert found["loss"] < 0.2
    # A ReLU network is linear in each layer, so its Hessian and its GGN have the same trace.
    exact = sum(layer["curvature"] for layer in found["layers"])
    assert abs(found["trace"]["value"] - exact) < 4 * found["trace"]["stderr"]
    assert (tmp_path / "camber-demo/density.png").read_bytes().startswith(b"\x89PNG")
