"""Ranks that each hold a shard take the steps of one process that holds the batch."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import camber
from camber import optim
from tests.optim.problems import batch, same

SHARDS = [slice(7), slice(7, None)]
BUILDERS = [
    partial(optim.DiagNewton, curvature="ggn"),
    optim.LineSearch,
    optim.NewtonCG,
    partial(optim.NewtonCG, curvature="hbp", split=2),
    partial(optim.KFAC, samples=None, factor_interval=2, inverse_interval=2),
]


def trained(shard, group=None):
    results = []
    for build in BUILDERS:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
        optimizer = build(model.parameters())
        for x, y in map(batch, range(3)):
            data = (x[shard].double(), y[shard])
            optimizer.step(camber.Objective(model, nn.CrossEntropyLoss(), data, group=group))
        results.append([p.tolist() for p in model.parameters()])
    return results


def averaged_curvatures(shards, group=None):
    """Batch averages treat each rank's shard as a batch of its own."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    x, y = batch(0)
    data = [(x[shard].double(), y[shard]) for shard in shards]
    objective = camber.Objective(model, nn.CrossEntropyLoss(), data, group=group)
    joint = camber.collect(objective, camber.KFRA(bias="joint"))
    means = camber.hbp.curvature(objective, residual="abs", average_params="mean")
    return [Q.to_dense().tolist() for Q in (joint, means)]


def on_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )
    try:
        shard, group = SHARDS[rank], dist.group.WORLD
        return trained(shard, group), averaged_curvatures([shard], group)
    finally:
        dist.destroy_process_group()


@pytest.mark.slow
def test_unequal_shards(tmp_path):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first, second = pool.map(on_rank, range(2), [(tmp_path / "store").as_uri()] * 2)
    assert same(first, second)
    expected = trained(slice(None)), averaged_curvatures(SHARDS)
    torch.testing.assert_close(first, expected, rtol=1e-7, atol=1e-9)
