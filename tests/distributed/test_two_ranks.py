import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "last"), [("worker", "optimizers agree"), ("influence_worker", "influence agrees")]
)
def test_two_processes_give_what_one_gives(tmp_path, device, module, last):
    command = [sys.executable, "-m", f"tests.distributed.{module}", str(tmp_path / "rendezvous")]
    options = {
        "cwd": Path(__file__).parents[2],
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
    }
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    workers = [
        subprocess.Popen([*command, rank, str(device)], env=os.environ | loopback, **options)
        for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0], "\n".join(outputs)
    assert all(last in output for output in outputs)
