"""Prints the tables of docs/benchmarks.md. Keep the machine otherwise idle."""

import argparse
import importlib
import subprocess
import sys
import warnings

import torch

from benchmarks import real_workloads
from benchmarks.workloads import BUILDERS

PARTS = (
    "real", "peers", "influence", "laplace", "scaling", "spectra", "ranks", "shards",
    "jax_quantities", "jax_peers",
)  # fmt: skip


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=list(BUILDERS), default=list(BUILDERS))
    real = list(real_workloads.BUILDERS)
    parser.add_argument("--models", nargs="+", choices=real, default=real, help="for the part real")
    parser.add_argument("--compile", action="store_true", help="add a compiled peer to that part")
    parser.add_argument("--device", default="cpu", help="for the parts real, peers and scaling")
    parser.add_argument("--scale", type=int, default=1, help="times the batch, for the part peers")
    parser.add_argument("--chart", help="a file to draw the comparison with the peers in")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module="backpack|opacus|torch|curvlinops|benchmarks")
    torch.backends.cudnn.allow_tf32 = False  # camber never uses it, so nobody does
    for part in options.parts:
        module = importlib.import_module(f"benchmarks.{part}")
        print(f"## {module.__doc__.splitlines()[0]}\n", flush=True)
        if part.startswith("jax"):  # In a process of its own, which holds no threads of PyTorch.
            subprocess.run([sys.executable, module.__file__], check=True)
        else:
            module.main(options)


if __name__ == "__main__":
    main()
