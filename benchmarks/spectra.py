"""Products that `eigh` needs beside ARPACK, and how often `trace`'s error bars hold the truth."""

import statistics

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh

import camber
from benchmarks import workloads
from benchmarks.measuring import print_table


def hessian():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*workloads.perceptron(64, 40, 10)).double()
    work = workloads.Workload(
        "small", model, torch.randn(500, 64).double(), torch.randint(10, (500,))
    )
    return camber.Hessian(work.objective()).to_dense().numpy()


def arpack_products(matrix, tol, seed):
    """Its products, and the largest residual that it reached, relative to the eigenvalue."""
    count = 0

    def times(vector):
        nonlocal count
        count += 1
        return matrix @ vector

    start = np.random.default_rng(seed).normal(size=len(matrix))
    values, vectors = eigsh(
        LinearOperator(matrix.shape, times, dtype=float), 10, which="LA", tol=tol, v0=start
    )
    return count, (np.linalg.norm(matrix @ vectors - vectors * values, axis=0) / values).max()


def main(options):
    ranks, rows = np.arange(1, 3001), []
    matrices = {
        "Hessian of a small MLP": hessian(),
        "1 / i": np.diag(1 / ranks),
        "1 / √i": np.diag(ranks**-0.5),
    }
    for name, matrix in matrices.items():
        row = [name]
        for tol in (1e-3, 1e-6):
            theirs = [arpack_products(matrix, tol, seed) for seed in range(5)]
            # camber must reach the residuals that ARPACK has reached.
            ours = [
                camber.eigh(matrix, 10, tol=max(reached, 1e-13), seed=seed).matvecs
                for seed, (_, reached) in enumerate(theirs)
            ]
            row.append(
                f"{statistics.median(ours)} / {statistics.median(count for count, _ in theirs)}"
            )
        estimates = [camber.trace(matrix, 100, seed=seed) for seed in range(100)]
        hits = sum(abs(found.value - matrix.trace()) <= 2 * found.stderr for found in estimates)
        rows.append([*row, f"{hits}%"])
    print_table(
        ["Spectrum", "Products, camber / ARPACK at 1e-3", "At 1e-6", "Trace within two errors"],
        rows,
    )
