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


def trained(wrap, shard, group, *, is_watched):
    """The parameters, and the histories of a monitor and of a callback."""
    torch.manual_seed(0)
    inner = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    model = wrap(inner)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)

    def data(seed):
        x, y = batch(seed)
        return x[shard].double(), y[shard]

    objective = camber.Objective(model, F.cross_entropy, data(9), group=group)
    monitor = camber.Monitor(objective, optimizer, every=2, tol=1e-4)
    callback = ProbeCallback(2, samples=24, loss=F.cross_entropy, tol=1e-4)
    callback._start(optimizer, is_new_run=True)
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


def on_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    try:
        shard, groups = slice(rank, None, 2), {"ddp": dist.group.WORLD}
        return [
            [trained(wrap, shard, groups.get(name), is_watched=x) for x in (False, True)]
            for name, wrap in WRAPPERS.items()
        ]
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(on_rank, range(2), [(tmp_path / "store").as_uri()] * 2))
    alone = trained(lambda model: model, slice(None), None, is_watched=True)[1]
    for plain, (values, *histories) in (runs for own in results for runs in own):
        assert values == plain[0]
        assert histories == [[pytest.approx(row, rel=1e-3) for row in alone]] * 2
