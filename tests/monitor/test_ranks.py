"""Under DDP and FSDP2, two ranks train the same with a monitor, which sees all their samples."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import camber
from camber.integrations.probe import ProbeCallback
from tests.optim.problems import batch


def sharded(model, **policy):
    mesh = init_device_mesh("cpu", (2,))
    for unit in (model[0], model):
        fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(**policy))
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "fsdp": sharded,
    "mixed fsdp": partial(sharded, param_dtype=torch.float32),
}
TOLERANCES = {"ddp": (1e-8, 1e-6), "fsdp": (1e-8, 1e-6), "mixed fsdp": (1e-4, 1e-3)}
"""That of `eigh`, and that of the comparison. The last computes in float32."""


def trained(wrap, shard, group, tol, *, is_watched):
    """The parameters, and the histories of a monitor and of a callback."""
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    model = wrap(inner)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    def data(seed):
        x, y = batch(seed)
        return x[shard].double(), y[shard]

    objective = camber.Objective(model, F.cross_entropy, data(9), group=group)
    monitor = camber.Monitor(objective, optimizer, every=2, tol=tol)
    callback = ProbeCallback(2, samples=24, loss=F.cross_entropy, tol=tol)
    callback._start(optimizer, 0)
    callback._keep(data(9))
    for step in range(3):
        for part in range(2):
            x, y = data(2 * step + part)
            loss = F.cross_entropy(model(x), y)
            if is_watched and part:
                camber.Monitor(objective, optimizer).step()  # Between forward and backward.
            loss.backward()
        optimizer.step()
        if is_watched:
            monitor.step()
            callback._step(inner, 2)
        optimizer.zero_grad()
    values = [getattr(p, "full_tensor", p.detach)().tolist() for p in model.parameters()]
    return values, monitor.history, callback.monitor.history


def summed_loss_sharpness(shard):
    torch.manual_seed(0)
    loss = partial(F.cross_entropy, reduction="sum")
    callback = ProbeCallback(loss=loss, tol=1e-8)
    callback._keep((batch(9)[0][shard].double(), batch(9)[1][shard]))
    return callback._step(nn.Linear(4, 3).double(), 1)["sharpness"]


def on_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    try:
        shard, groups = slice(rank, None, 2), {"ddp": dist.group.WORLD}
        results = {}
        for name, wrap in WRAPPERS.items():
            run = partial(trained, wrap, shard, groups.get(name), TOLERANCES[name][0])
            results[name] = run(is_watched=False), run(is_watched=True)
        return results, summed_loss_sharpness(shard)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(on_rank, range(2), [(tmp_path / "store").as_uri()] * 2))
    alone = trained(lambda model: model, slice(None), None, 1e-8, is_watched=True)[1]
    for runs, sharpness in results:
        # The trainers average the ranks' gradients, also those of a summed loss.
        assert sharpness == pytest.approx(summed_loss_sharpness(slice(None)) / 2, rel=1e-6)
        for name, (plain, (values, *histories)) in runs.items():
            assert values == plain[0]
            assert histories == [[pytest.approx(row, rel=TOLERANCES[name][1]) for row in alone]] * 2
