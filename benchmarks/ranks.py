"""Two processes against one, with one thread each, on the same data in all."""

import tempfile
from functools import partial

import torch
import torch.distributed as dist

import camber
from benchmarks import workloads
from benchmarks.measuring import fastest, print_table

BATCHES, ROUNDS = 4, 7


def jobs(work, batches, group):
    objective = work.objective(batches, group=group)
    hessian = camber.Hessian(objective)
    return {
        "Hessian product": lambda: hessian @ torch.ones(hessian.shape[0]),
        "variance": lambda: camber.collect(objective, camber.Variance()),
        "KFAC": lambda: camber.collect(objective, camber.KFAC()),
        # These exchange nothing, so they show what the machine allows.
        "plain gradients": lambda: [work.gradient() for _ in range(batches)],
    }


def until_all_are_done(job):
    if job is not None:
        job()
    dist.barrier()


def work_on(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
    work = workloads.load("cnn")
    shared = jobs(work, BATCHES // 2, dist.group.WORLD)
    alone = jobs(work, BATCHES, None) if rank == 0 else {}
    calls = {
        (name, count): partial(until_all_are_done, job)
        for name in shared
        for count, job in ((1, alone.get(name)), (2, shared[name]))
    }
    times = fastest(calls, ROUNDS, "cpu")
    if rank == 0:
        pairs = {name: (times[name, 1], times[name, 2]) for name in shared}
        print_table(
            [f"cnn, {BATCHES} batches", "One rank, s", "Two ranks, s", "Speed-up"],
            (
                [n, f"{one:.2f}", f"{two:.2f}", f"{one / two:.2f}"]
                for n, (one, two) in pairs.items()
            ),
        )
    dist.destroy_process_group()


def main(options):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work_on, (folder,), 2)
