"""Ten times the data within a memory budget, and a thousand calls in a row."""

import gc

import psutil
import torch

import camber
from benchmarks import workloads
from benchmarks.measuring import peak_bytes, print_table, seconds

BUDGETS = {"cnn": 150e6, "resnet": 150e6, "gpt": 250e6}


def product(objective):
    operator = camber.Hessian(objective)
    operator @ torch.ones(operator.shape[0])


JOBS = {
    "variance": lambda objective: camber.collect(objective, camber.Variance()),
    "Hessian product": product,
}


def growth(device):
    """Resident bytes that 1,000 calls add, after 200 to settle."""
    model = torch.nn.Sequential(*workloads.perceptron(64, 64, 10)).to(device)
    work = workloads.Workload("small", model, torch.randn(32, 64), torch.randint(10, (32,)))
    sizes = []
    for calls in (200, 1000):
        for _ in range(calls):
            camber.collect(work.objective(), camber.Variance(), camber.KFAC())
            product(work.objective())
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss)
    return sizes[1] - sizes[0]


def main(options):
    rows = []
    for name in (name for name in options.workloads if name in BUDGETS):
        work, budget = workloads.load(name, options.device), BUDGETS[name]
        for label, job in JOBS.items():
            calls = [
                lambda n=n, job=job, work=work, budget=budget: job(work.objective(n, memory=budget))
                for n in (2, 20)
            ]
            calls[0]()
            small, large = (seconds(call, options.device) for call in calls)
            peaks = (f"{peak_bytes(call, options.device) / 1e6:.0f}" for call in calls)
            rows.append([name, label, f"{large / small:.1f}", f"{budget / 1e6:.0f}", *peaks])
    print_table(
        [
            "Model",
            "Result",
            "Time, 20 / 2 batches",
            "`memory`, MB",
            "Peak at 2, MB",
            "Peak at 20, MB",
        ],
        rows,
    )
    print(
        f"Growth of the resident memory over 1,000 calls: {growth(options.device) / 1e6:.2f} MB\n"
    )
