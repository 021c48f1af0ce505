"""A parameter that camber cannot find in the graph is an error, and never a zero."""

import pytest
import torch
from torch import nn

import camber
from tests.reference import Net, Problem, assert_near, classification, flat, mlp

CROSS_ENTROPY = nn.CrossEntropyLoss()
CALLS = {
    "gradient": lambda objective: camber.collect(objective, camber.Gradient()),
    "statistics": lambda objective: camber.collect(objective, camber.Variance(), camber.KFAC()),
    "sharpness": lambda objective: camber.eigh(camber.Hessian(objective)),
    "ggn": lambda objective: camber.GGN(objective).to_dense(),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("use", [lambda p: 0, torch.Tensor.detach], ids=["unused", "detached"])
def test_no_chosen_parameter_is_in_use(call, use):
    model = Net(lambda s, x: s.body(x) + use(s.shift), body=mlp(), shift=torch.ones(3)).double()
    with pytest.raises(camber.CamberError, match="none of the chosen"):
        CALLS[call](camber.Objective(model, CROSS_ENTROPY, classification(), params="shift"))


def test_one_unused_parameter_has_zeros():
    model = Net(lambda s, x: s.body(x), body=mlp(), spare=torch.ones(3)).double()
    problem = Problem(model, CROSS_ENTROPY, classification())
    assert_near(flat(camber.collect(problem.objective(), camber.Gradient())), problem.gradient())


def flat_sharded(model, mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)


def tensor_parallel(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, mesh, plan)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("wrap", "name"), [(flat_sharded, "FSDP1"), (tensor_parallel, "tensor parallelism")]
)
def test_other_shardings_than_fully_shard_are_refused_by_name(wrap, name, mesh):
    with torch.device("cpu"):
        model, batch = wrap(mlp(), mesh), classification()
    model(batch[0]).sum().backward()
    for call in CALLS.values():
        with pytest.raises(camber.CamberError, match=name):
            call(camber.Objective(model, CROSS_ENTROPY, batch))
