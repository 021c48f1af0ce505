"""Models under `fully_shard`, in real processes that meet on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run(folder, size, *checks):
    meeting = str(folder / f"meeting of {size}".replace(" ", "-"))
    command = [sys.executable, "-m", "tests.distributed.sharded_worker", meeting]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    logs = [folder / f"{size}-{rank}.log" for rank in range(size)]
    workers = []
    for rank, log in enumerate(logs):
        with log.open("w") as file:
            options = {"cwd": Path(__file__).parents[2], "stdout": file, "stderr": file}
            arguments = [*command, str(rank), str(size), *checks]
            workers.append(subprocess.Popen(arguments, env=os.environ | loopback, **options))
    codes = [worker.wait() for worker in workers]
    assert not any(codes), "\n".join(log.read_text() for log in logs)
    assert all(log.read_text().count(" holds\n") == len(checks) for log in logs)


def test_two_and_three_ranks_give_what_one_process_gives(tmp_path):
    run(
        tmp_path,
        2,
        "algorithms",
        "llama",
        "influence",
        "training_goes_on",
        "errors",
        "starts_a_checkpoint",
    )
    run(tmp_path, 3, "every_result", "other_shardings", "llama", "resumes_the_checkpoint")


def test_a_rank_may_hold_no_entry_of_a_vector(tmp_path):
    run(tmp_path, 3, "a_rank_without_entries")


def test_a_mesh_with_two_axes(tmp_path):
    run(tmp_path, 4, "two_axes")
