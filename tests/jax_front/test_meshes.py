import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("part", ["quantities", "kronecker", "influence", "laplace"])
def test_sharded_data_and_parameters_give_the_same_without_pytorch(kind, part):
    worker = Path(__file__).with_name("mesh_worker.py")
    done = subprocess.run([sys.executable, worker, kind, part], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
