"""Two real processes on loopback against one."""

import json
import socket
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# One launch runs several commands, as starting the processes takes longer than the reports.
DRIVER = """
import json, os, sys
import torch.distributed as dist
from camber.cli import main

dist.init_process_group("gloo")
rank = dist.get_rank()
for index, arguments in enumerate(json.loads(sys.argv[1])):
    main(["report", "--effort", "low", "--out", f"out{index}-rank{rank}", *arguments])
dist.destroy_process_group()
# Gloo's threads can abort a process while Python shuts down, so that is skipped.
sys.stdout.flush()
os._exit(0)
"""


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)


def assert_same(folder, alone, *, names=True):
    def numbers(found):
        return [
            found["samples"],
            found["loss"],
            found["trace"]["value"],
            found["median_gradient_norm"],
            *found["largest"]["values"],
            *found["along_random"]["losses"],
            *(layer["noise"] for layer in found["layers"]),
            *(sample["gradient_norm"] for sample in found["top_samples"]),
        ]

    together = json.loads((folder / "report.json").read_text())
    assert (together["ranks"], together["notes"]) == (2, alone["notes"])
    assert numbers(together) == pytest.approx(numbers(alone), rel=1e-3)
    if names:
        previews = [[s["preview"] for s in found["top_samples"]] for found in (together, alone)]
        assert previews[0] == previews[1]


def test_the_module_runs_under_torchrun(report, work):
    done = torchrun("-m", "camber", "report", "problem.py:build", "--effort=low", "--out=two")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == done.stderr.count("[1/7]") == 1
    assert_same(work / "two", report("problem.py:build"))


def test_every_source_is_sharded_without_repeats(report, work, language_model, image_model, pets):
    cases = [
        ["problem.py:sharded"],
        ["problem.py:stream", "--samples", "12"],
        ["problem.py:build", "--shard"],
        ["problem.py:first_twelve"],  # one batch, so that a rank has nothing
        ["--hf", str(language_model), "--text", "lines.txt", "--params", "transformer.ln_f"],
        ["--hf", str(image_model), "--images", "pets", "--samples", "3", "--params", "classifier"],
    ]
    (work / "driver.py").write_text(DRIVER)
    done = torchrun("driver.py", json.dumps([*cases, ["problem.py:sharded_without_group"]]))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("camber: error") == done.stderr.count("has no group") == 2, done.stderr
    assert not list(work.glob("*rank1"))
    for index, case in enumerate(cases):
        assert_same(
            work / f"out{index}-rank0",
            report(*(x for x in case if x != "--shard")),
            names=index > 0,
        )
