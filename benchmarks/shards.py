"""The peak memory of each rank for `eigh` on a sharded Llama."""

import resource
import tempfile
import warnings
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import camber
from benchmarks.measuring import print_table

CONFIG = LlamaConfig(
    vocab_size=8192,
    hidden_size=512,
    intermediate_size=1536,
    num_hidden_layers=12,
    num_attention_heads=8,
    use_cache=False,
)
SEQUENCES, TOKENS = 4, 32
BASIS_SIZE = 22  # The default for one eigenvalue.


def build(is_sharded):
    """The weights are made after the sharding, so that no rank ever holds them all."""
    with torch.device("meta"):
        model = LlamaForCausalLM(CONFIG)
    if is_sharded:
        for module in (*model.model.layers, model):
            fully_shard(module)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(CONFIG)
    for parameter in model.parameters():
        own = parameter.to_local() if is_sharded else parameter
        torch.nn.init.normal_(own.detach(), mean=float(parameter.ndim == 1), std=0.02)
    return model.eval()


def work_on(rank, size, folder):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", camber.ConvergenceWarning)
    dist.init_process_group("gloo", f"file://{folder}/meeting", world_size=size, rank=rank)
    make_objective, base = camber.Objective, psutil.Process().memory_info().rss
    tokens = torch.randint(CONFIG.vocab_size, (SEQUENCES // size, TOKENS))
    objective = make_objective(build(size > 1), data={"input_ids": tokens, "labels": tokens})
    hessian = camber.Hessian(objective)
    # The run fills the basis and restarts once.
    camber.eigh(hessian, tol=1e-7, basis_size=BASIS_SIZE, max_matvecs=BASIS_SIZE + 4)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path(folder, f"{rank}.txt").write_text(str(peak - base))
    dist.destroy_process_group()


def largest_peak(size):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work_on, (size, folder), size)
        return max(int(path.read_text()) for path in Path(folder).glob("*.txt"))


def main(options):
    peaks = {size: largest_peak(size) for size in (1, 2, 4)}
    print_table(
        ["Ranks", "Peak of a rank, MB", "Share of one process's"],
        ([size, round(peak / 1e6), f"{peak / peaks[1]:.0%}"] for size, peak in peaks.items()),
    )
