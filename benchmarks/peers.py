"""Time and peak memory beside the peers, in multiples of one plain gradient."""

import statistics
from dataclasses import dataclass
from functools import partial

import matplotlib.pyplot as plt
import torch

from benchmarks import workloads
from benchmarks.contenders import KRONECKER, ROWS, SPECTRUM, contenders, with_matrices
from benchmarks.measuring import fastest, peak_bytes, print_table


@dataclass
class Row:
    label: tuple[str, str]
    peer: str
    time: tuple[float, float]
    memory: tuple[float, float, float]  # camber, its result, the peer
    with_matrices: float  # camber's time if every Kronecker factor is read


def result_bytes(result):
    if isinstance(result, torch.Tensor):
        return result.nbytes
    if isinstance(result, dict | tuple):
        return sum(map(result_bytes, result.values() if isinstance(result, dict) else result))
    if hasattr(result, "vectors"):
        return result.vectors.nbytes
    factors = (side.held for part in result.parts for side in part.sides)
    return sum({factor.data_ptr(): factor.nbytes for factor in factors}.values())


def measure(work, row, device):
    builders = contenders(work, row)
    calls = {name: build() for name, build in builders.items()}
    if row in KRONECKER:
        calls["matrices"] = partial(with_matrices, work, row)
    rounds = 2 if row == SPECTRUM else 15 if work.name == "mlp" else 4
    times = fastest({**calls, "gradient": work.gradient}, rounds, device)
    unit, result = times.pop("gradient"), result_bytes(calls["camber"]())
    read = times.pop("matrices", times["camber"])
    peer = min(list(times)[1:], key=times.get)
    del calls
    ours, theirs = (
        peak_bytes(lambda name=name: builders[name]()(), device) for name in ("camber", peer)
    )
    plain = peak_bytes(work.gradient, device)
    return Row(
        (work.name, row),
        peer,
        (times["camber"] / unit, times[peer] / unit),
        (ours / plain, result / plain, theirs / plain),
        read / unit,
    )


def draw(rows, path):
    figure, axes = plt.subplots(figsize=(7.5, 0.27 * len(rows) + 1.2), layout="constrained")
    places = range(len(rows))
    ours, theirs = zip(*(row.time for row in rows), strict=True)
    axes.hlines(places, ours, theirs, color="#c8c8c8", zorder=1)
    axes.scatter(theirs, places, color="#777777", label="fastest peer")
    axes.scatter(ours, places, color="#0b6fb8", label="camber")
    axes.set_yticks(places, [": ".join(row.label) for row in rows], fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50, 100], map(str, ticks))
    axes.set(xlabel="time, in plain gradients (less is better)", ylim=(len(rows) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main(options):
    def cells():
        for name in options.workloads:
            work = workloads.load(name, options.device, options.scale)
            for label in ROWS[name]:
                rows.append(row := measure(work, label, options.device))
                ours, theirs = row.time
                times = f"{ours:.2f}", f"{theirs:.2f} {row.peer}", f"{theirs / ours:.2f}"
                yield [*row.label, *times, *(f"{m:.1f}" for m in row.memory)]

    rows = []
    header = ["Model", "Result", "Time", "Fastest peer", "Speed-up", "Peak memory"]
    print_table([*header, "Of which results", "Peer's peak"], cells())
    mean = statistics.geometric_mean(row.time[1] / row.time[0] for row in rows)
    print(f"Geometric mean of the speed-ups: {mean:.2f}\n")
    print_table(
        ["Model", "Result", "Time", "With every factor read", "Fastest peer"],
        (
            [*row.label, *(f"{t:.2f}" for t in (row.time[0], row.with_matrices, row.time[1]))]
            for row in rows
            if row.label[1] in KRONECKER
        ),
    )
    mean = statistics.geometric_mean(row.time[1] / row.with_matrices for row in rows)
    print(f"Geometric mean of all speed-ups, with every factor read: {mean:.2f}\n")
    if options.chart:
        draw(rows, options.chart)
