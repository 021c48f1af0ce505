"""Two processes against one, with one thread each, on the same data in all."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

import camber
from benchmarks import workloads
from benchmarks.measuring import fastest, print_table

BATCHES = 4


def work_on(rank, count, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting-{count}", world_size=count, rank=rank)
    objective = workloads.load("cnn").objective(
        BATCHES // count, group=dist.group.WORLD if count > 1 else None
    )
    hessian = camber.Hessian(objective)
    calls = {
        "Hessian product": lambda: hessian @ torch.ones(hessian.shape[0]),
        "variance": lambda: camber.collect(objective, camber.Variance()),
        "KFAC": lambda: camber.collect(objective, camber.KFAC()),
    }
    times = fastest(calls, 3, "cpu")
    if rank == 0:
        torch.save(times, Path(folder) / f"times-{count}")
    dist.destroy_process_group()


def main(options):
    with tempfile.TemporaryDirectory() as folder:
        for count in (1, 2):
            torch.multiprocessing.spawn(work_on, (count, folder), count)
        one, two = (torch.load(Path(folder) / f"times-{count}") for count in (1, 2))
    rows = [
        [name, f"{one[name]:.2f}", f"{two[name]:.2f}", f"{one[name] / two[name]:.2f}"]
        for name in one
    ]
    print_table([f"cnn, {BATCHES} batches", "One rank, s", "Two ranks, s", "Speed-up"], rows)
