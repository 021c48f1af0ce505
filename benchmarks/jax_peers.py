"""Time and peak memory of `camber.jax`, beside `optax.second_order`.

Everything is in float32, under `jit`. Each figure comes from a process of its own, on a 784-H-10
tanh network with 16 samples. One that passes the memory limit is stopped, which needs Linux.

    python benchmarks/jax_peers.py
"""

import json
import re
import statistics
import subprocess
import sys
import time
import warnings
from importlib import import_module
from pathlib import Path

import psutil

LIBRARIES = {"camber": "camber.jax", "optax": "optax.second_order"}
CASES = [
    ("hvp", 128),
    ("hvp", 2048),
    ("hessian_diag", 4),
    ("hessian_diag", 26),
    ("hessian_diag", 128),
]
MEMORY_LIMIT = 4e9
SAMPLES = 16


def measure(library, function, hidden):
    """Seconds for one call after compilation, peak bytes, and the norm of the result."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.flatten_util import ravel_pytree

    def loss(params, x, y):
        logits = jnp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]
        return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, 10)).sum(1).mean()

    warnings.simplefilter("ignore", DeprecationWarning)
    rng = np.random.default_rng(0)
    shapes = {"w1": (784, hidden), "b1": (hidden,), "w2": (hidden, 10), "b2": (10,)}
    params = {name: rng.normal(0, 0.04, shape) for name, shape in shapes.items()}
    point = jax.device_put((params, rng.normal(size=(SAMPLES, 784)), np.arange(SAMPLES) % 10))
    arguments = (ravel_pytree(point[0])[0], *point) if function == "hvp" else point
    jitted = jax.jit(getattr(import_module(LIBRARIES[library]), function), static_argnums=0)
    compiled = jitted.lower(loss, *arguments).compile()
    if compiled.memory_analysis().temp_size_in_bytes > 2 * MEMORY_LIMIT:
        return None
    seconds = []
    while sum(seconds) < 1:
        start = time.perf_counter()
        result = jax.block_until_ready(compiled(*arguments))
        seconds.append(time.perf_counter() - start)
    # Not getrusage, whose peak starts at that of the parent process.
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return statistics.median(seconds), peak, float(jnp.linalg.norm(ravel_pytree(result)[0]))


def measure_apart(library, function, hidden):
    """`measure` in a new process, or `None` if that needs more than the limit."""
    command = [sys.executable, __file__, library, function, str(hidden)]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            if process.memory_info().rss > MEMORY_LIMIT:
                process.kill()
                return None
            time.sleep(0.05)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        return json.load(process.stdout)


def cells(measured):
    if measured is None:
        return f"not finished | over {MEMORY_LIMIT / 1e9:.0f} GB"
    seconds, peak, _ = measured
    duration = f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
    return f"{duration} | {peak / 1e9:.2f} GB"


def main():
    print("| Function | Parameters | camber | Peak memory | optax | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for function, hidden in CASES:
        ours, theirs = (measure_apart(library, function, hidden) for library in LIBRARIES)
        if ours and theirs and abs(ours[2] - theirs[2]) > 1e-3 * theirs[2]:
            raise RuntimeError(f"The results of {function} differ: {ours[2]} and {theirs[2]}.")
        size = 795 * hidden + 10
        print(f"| `{function}` | {size:,} | {cells(ours)} | {cells(theirs)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(json.dumps(measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
    else:
        main()
