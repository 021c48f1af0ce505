"""One of two processes. Each check compares influence over the group with that of one process."""

import datetime
import gc
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import camber
from tests import zoo
from tests.devices import tensors_on
from tests.reference import assert_near, cut


def objectives(problem):
    """Ways to shard five samples: by a sampler, in unequal parts, and with nothing on a rank."""
    rank, group = dist.get_rank(), dist.group.WORLD
    dataset = TensorDataset(*problem.batch)
    options = {"forward": problem.forward, "group": group, "single_batch": False}
    for data in (
        DataLoader(dataset, 2, sampler=DistributedSampler(dataset)),
        DataLoader(TensorDataset(*cut(problem.batch, 1, 4)[rank]), 3, shuffle=True),
        cut(problem.batch, 2, 3) if rank else [],
    ):
        yield camber.Objective(problem.model, problem.loss, data, **options)


def results(folder):
    problem = zoo.make("tied_table_and_positions")  # Its samples have unequal numbers of tokens.
    whole = problem.objective()
    alone = camber.Influence(whole, camber.KFLR())
    scores, terms = alone.scores(whole), alone.scores(whole, per="term")
    exact = camber.Influence(whole, camber.GGN(whole), 5.0).self_scores()
    for number, train in enumerate(objectives(problem)):
        influence = camber.Influence(train, camber.KFLR())
        assert_near(influence.scores(whole), scores)
        assert_near(influence.scores(train, per="term"), terms)
        assert_near(influence.self_scores(), alone.self_scores())
        values, indices = influence.top(train, 2)
        assert_near(values, scores.topk(2).values)
        assert_near(scores.gather(1, indices), values)
        for _ in range(2):  # The second call finds it complete.
            assert_near(influence.index(folder / str(number), shard=1).scores(whole), scores)
        if number == 0:
            assert_near(camber.Influence(train, camber.GGN(train), 5.0).self_scores(), exact, 1e-6)

        train.memory = 4 * 8 * train.layout.size  # for two queries at a time
        small = camber.Influence(train, None)
        train.memory = None
        assert_near(small.scores(train), camber.Influence(whole, None).scores(whole))


def failures(folder):
    problem = zoo.make("summed_squared_error")
    influence = camber.Influence(next(objectives(problem)), None)
    own = cut(problem.batch, 2, 2, 1)[dist.get_rank()]
    with pytest.raises(camber.CamberError, match="different queries"):
        influence.scores(camber.Objective(problem.model, problem.loss, own))
    with pytest.raises(camber.CamberError, match="differs in its weights"):
        influence.index(folder / "0")
    with pytest.raises(camber.CamberError, match="shared file system"):
        influence.index(folder / f"rank-{dist.get_rank()}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "gloo", f"file://{sys.argv[1]}", timeout, world_size=2, rank=int(sys.argv[2])
    )
    with tensors_on(sys.argv[3]):
        results(Path(sys.argv[1]).parent)
        failures(Path(sys.argv[1]).parent)
    # Gloo's threads free the last tensors, and abort the process if Python is shutting down by
    # then. They are joined when the group goes, which the caught errors' frames still hold.
    gc.collect()
    dist.destroy_process_group()
    print("influence agrees")
