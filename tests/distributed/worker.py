"""One of two ranks. Each compares its results with those of one process on all the data."""

import copy
import datetime
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import camber
from tests import zoo
from tests.devices import tensors_on
from tests.objective import test_combinations
from tests.reference import assert_near, cut, flat

SUMMED = (
    camber.Gradient(), camber.ClippedGradient(0.5), camber.SecondMoment(), camber.Variance(),
    camber.DiagGGN(), camber.DiagHessian(),
)  # fmt: skip


def penalty(model):
    return sum(parameter.pow(4).sum() for parameter in model.parameters())


def objectives(problem, sizes, **options):
    shard = cut(problem.batch, *sizes)[dist.get_rank()]
    settings = {"forward": problem.forward, **options}
    sharded = camber.Objective(
        problem.model,
        problem.loss,
        [shard] if len(shard[0]) else [],
        group=dist.group.WORLD,
        **settings,
    )
    return sharded, camber.Objective(problem.model, problem.loss, problem.batch, **settings)


def compare(problem, sizes):
    sharded, whole = objectives(problem, sizes, penalty=penalty)
    vectors = torch.randn(whole.layout.size, 2, dtype=torch.float64)
    for kind in (camber.Hessian, camber.GGN, camber.EmpiricalFisher):
        assert_near(kind(sharded) @ vectors, kind(whole) @ vectors)
    one, two = camber.Jacobian(sharded), camber.Jacobian(whole)
    assert_near(one.T @ (one @ vectors), two.T @ (two @ vectors))
    assert_near(
        *(camber.eigh(camber.Hessian(o), 2, tol=1e-8).values for o in (sharded, whole)), 1e-7
    )
    assert_near(*(camber.trace(camber.GGN(o), 12).value for o in (sharded, whole)), 1e-7)
    assert_near(*(camber.collect(o, camber.Loss()) for o in (sharded, whole)))
    for ours, expected in zip(*(camber.collect(o, *SUMMED) for o in (sharded, whole)), strict=True):
        assert_near(flat(ours), flat(expected))
    for quantity in (camber.KFLR(bias="joint"), camber.KFAC(empirical=True)):
        assert_near(*(camber.collect(o, quantity) @ vectors for o in (sharded, whole)))
    assert_near(*(camber.collect(o, camber.EKFAC(None)).trace() for o in (sharded, whole)))
    own = slice(0, sizes[0]) if dist.get_rank() == 0 else slice(sizes[0], None)
    rows, gram = camber.collect(sharded, camber.SampleGradients(), camber.SampleGram())
    assert_near(torch.cat([r.flatten(1) for r in rows.values()], 1), problem.sample_gradients[own])
    assert_near(gram, problem.sample_gradients[own] @ problem.sample_gradients[own].T)


def results():
    for name in ("tied_table_and_positions", "routed_experts"):
        for sizes in ((4, 1), (0, 5)):
            compare(zoo.make(name), sizes)
    compare(zoo.make("targets_converted_inside_the_loss"), (2, 3))
    problem = zoo.make("piecewise_linear_cnn")
    operator = camber.Hessian(objectives(problem, (2, 3))[0])
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as counted:
        dense = operator @ torch.eye(operator.shape[0])
    assert counted.call_count == 1
    problem.model = nn.parallel.DistributedDataParallel(problem.model)
    assert_near(camber.Hessian(objectives(problem, (0, 5))[0]).to_dense(), dense)


def own_loss_with_two_counts():
    model, batch = test_combinations.Heads(test_combinations.plain), test_combinations.data()
    expected = test_combinations.slope(model(*batch), model)
    for shards in ([cut(batch, 3, 5)[:1], cut(batch, 3, 5)[1:]], [[], cut(batch, 2, 6)]):
        sharded = camber.Objective(model, data=shards[dist.get_rank()], group=dist.group.WORLD)
        assert_near(flat(camber.collect(sharded, camber.Gradient())), expected)


def repeats_of_a_sampler():
    problem = zoo.make("summed_squared_error")
    data = TensorDataset(*problem.batch)  # The sampler pads these five samples to six.
    for shuffle in (False, True):
        loader = DataLoader(data, 2, sampler=DistributedSampler(data, shuffle=shuffle))
        sharded = camber.Objective(problem.model, problem.loss, loader, group=dist.group.WORLD)
        assert_near(flat(camber.collect(sharded, camber.Gradient())), problem.gradient())


def optimizers():
    builders = [
        lambda p: camber.optim.DiagNewton(p, curvature="ggn"),
        lambda p: camber.optim.LineSearch(p, preconditioner="adam"),
        camber.optim.NewtonCG,
    ]
    for build in builders:
        ends = []
        for side in (0, 1):
            problem = zoo.make("summed_squared_error")
            optimizer = build(problem.model.parameters())
            for _ in range(2):
                optimizer.step(objectives(problem, (4, 1))[side])
            ends.append(nn.utils.parameters_to_vector(problem.parameters).detach())
        assert_near(*ends, 1e-6)


def failures():
    problem = zoo.make("summed_squared_error")
    broken = copy.deepcopy(problem)
    broken.batch[0][4] = torch.nan
    sharded = objectives(broken, (4, 1))[0]
    with pytest.raises(camber.CamberError, match="not finite"):
        camber.collect(sharded, camber.Variance())
    with pytest.raises(
        camber.CamberError, match="not finite" if dist.get_rank() else "Rank 1 failed: .*not finite"
    ):
        camber.eigh(camber.Hessian(sharded))
    uneven = (torch.randn(3, 2 + dist.get_rank(), 4).double(), None)
    sharded = camber.Objective(
        problem.model, lambda output, _: output.abs().mean(), uneven, group=dist.group.WORLD
    )
    with pytest.raises(camber.CamberError, match="differ in shape"):
        camber.collect(sharded, camber.Loss())
    operator = camber.Hessian(objectives(problem, (4, 1))[0])
    with pytest.raises(camber.CamberError, match="different vectors"):
        operator @ torch.eye(operator.shape[0]).double()[dist.get_rank()]
    problem.model[0].bias.data += dist.get_rank()
    with pytest.raises(camber.CamberError, match="different parameter values"):
        camber.collect(objectives(problem, (4, 1), params="*weight")[0], camber.Gradient())
    with pytest.raises(camber.CamberError, match="different parameter values"):
        camber.collect(objectives(problem, (4, 1))[0], camber.Gradient())


if __name__ == "__main__":
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(
        "gloo", f"file://{sys.argv[1]}", timeout, world_size=2, rank=int(sys.argv[2])
    )
    for check in (results, own_loss_with_two_counts, repeats_of_a_sampler, failures, optimizers):
        with tensors_on(sys.argv[3]):
            check()
        print(check.__name__, "agree")
    if dist.get_rank():
        sys.stdout.flush()
        os._exit(0)
    with pytest.raises(camber.CamberError, match="Another rank did not answer"):
        camber.collect(objectives(zoo.make("summed_squared_error"), (4, 1))[0], camber.Loss())
    # Gloo's threads can abort a process while Python shuts down, so that is skipped.
    sys.stdout.flush()
    os._exit(0)
