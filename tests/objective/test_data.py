"""However the data comes, the result is that of one batch, or a clear error."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

import camber
from tests.reference import Problem, assert_near, by_products, classification, cut, flat, mlp

LOSS = nn.CrossEntropyLoss()


@pytest.fixture
def problem():
    return Problem(mlp(), LOSS, classification(66))


def hessian(problem, data, **options):
    return camber.Hessian(camber.Objective(problem.model, problem.loss, data, **options))


def assert_is_the_hessian(operator, problem):
    for _ in range(3):  # the first product, and those from kept graphs
        vector = torch.randn(operator.shape[1], dtype=torch.float64)
        assert_near(operator @ vector, problem.hessian_times(vector), 1e-7)


@pytest.mark.parametrize("memory", [None, 100_000, 60_000, 2_000, 1])
def test_short_last_batch_and_one_without_targets(problem, memory):
    problem.batch[1][32:64] = -100
    assert_is_the_hessian(hessian(problem, cut(problem.batch, 32, 32, 2), memory=memory), problem)


@pytest.mark.parametrize("memory", [None, 4_000])
@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_shuffled_loader(problem, memory, generator):
    loader = DataLoader(TensorDataset(*problem.batch), 16, shuffle=True, generator=generator)
    assert_is_the_hessian(hessian(problem, loader, memory=memory), problem)


class Augmented(Dataset):
    def __init__(self, batch):
        self.batch, self.source = batch, random.Random(0)

    def __len__(self):
        return len(self.batch[0])

    def __getitem__(self, index):
        return self.batch[0][index] + self.source.random(), self.batch[1][index]


def test_random_data_is_kept_or_refused(problem):
    vector = torch.randn(43, dtype=torch.float64)
    loader = DataLoader(Augmented(problem.batch), 16, shuffle=True, drop_last=True)
    kept = hessian(problem, loader)
    assert torch.equal(kept @ vector, kept @ vector)
    streamed = hessian(problem, loader, memory=4_000)
    streamed @ vector
    with pytest.raises(camber.CamberError, match="augmentation"):
        streamed @ vector


def test_generator_is_kept_if_it_fits(problem):
    assert_is_the_hessian(hessian(problem, iter(cut(problem.batch, 60, 6))), problem)
    with pytest.raises(camber.CamberError, match="generator"):
        hessian(problem, iter(cut(problem.batch, 60, 6)), memory=1_000) @ torch.ones(43)


def test_empty_data_and_no_targets(problem):
    with pytest.raises(camber.CamberError, match="empty"):
        hessian(problem, []) @ torch.ones(43)
    problem.batch[1][:] = -100
    with pytest.raises(camber.CamberError, match="No target counts"):
        camber.collect(problem.objective(30, 36), camber.Variance())


@pytest.mark.parametrize("ignored", [False, True])
def test_nan_names_its_batch(problem, ignored):
    problem.batch[0][65, 0], problem.batch[1][65] = torch.nan, -100 if ignored else 0
    with pytest.raises(camber.CamberError, match="batch 2"):
        hessian(problem, cut(problem.batch, 32, 32, 2)) @ torch.ones(43)


def test_forms_of_a_batch(problem):
    x, y = problem.batch
    expected = LOSS(problem.model(x), y).detach()

    class Keywords(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = problem.model

        def forward(self, features):
            return self.body(features)

    def rows(model, batch):
        return model(batch[:, :4]), batch[:, 4].long()

    table = torch.cat([x, y[:, None]], 1)
    objectives = [
        camber.Objective(problem.model, LOSS, [x, y]),
        camber.Objective(problem.model, LOSS, tuple(cut(problem.batch, 6, 60))),
        camber.Objective(Keywords(), LOSS, {"features": x, "labels": y}, micro_batch=20),
        camber.Objective(problem.model, LOSS, table, forward=rows),
        camber.Objective(problem.model, LOSS, table.split(20), forward=rows, single_batch=False),
    ]
    for objective in objectives:
        assert_near(camber.collect(objective, camber.Loss()), expected)
    with pytest.raises(camber.CamberError, match="single_batch"):
        camber.Objective(problem.model, LOSS, table.split(33), forward=rows)


def test_micro_batch_bounds_every_forward_pass(problem):
    sizes = []
    problem.model.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    camber.collect(problem.objective(micro_batch=8), camber.Variance())
    assert max(sizes) == 8


def test_quantities_share_one_pass_and_products_keep_their_graphs(problem):
    objective = problem.objective(30, 36)
    quantities = camber.Variance(), camber.DiagGGN(), camber.KFAC(), camber.ClippedGradient(1.0)
    operator = camber.Hessian(objective)
    calls = []
    problem.model.register_forward_pre_hook(lambda module, inputs: calls.append(1))
    camber.collect(objective, *quantities), operator @ torch.ones(43)
    calls.clear()
    camber.collect(objective, *quantities), operator @ torch.ones(43, 3)
    assert len(calls) == 2


def masked_mean(output, target):
    return F.cross_entropy(output, target, reduction="none").sum() / (target >= 0).sum()


@pytest.mark.parametrize("ignored", [[40], list(range(0, 32, 2))])
def test_masked_mean_is_refused_over_batches_and_never_cut(problem, ignored):
    problem.loss, problem.batch[1][ignored] = masked_mean, -100
    with pytest.raises(camber.CamberError, match="weight="):
        camber.collect(problem.objective(32, 34), camber.Gradient())
    assert_near(
        flat(camber.collect(problem.objective(micro_batch=8), camber.Gradient())),
        problem.gradient(),
    )


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean])
@pytest.mark.parametrize("sizes", [(1, 1, 64), (60, 6)])
def test_reduction_is_inferred(problem, reduce, sizes):
    problem.loss = lambda output, target: reduce((output[:, 0] - target).cosh().log())
    assert_is_the_hessian(camber.Hessian(problem.objective(*sizes, micro_batch=16)), problem)


@pytest.mark.parametrize("terms", ["none", "mean", "averaged", "hand-made"])
def test_forward_returns_the_loss(problem, terms):
    def forward(model, batch):
        if terms == "hand-made":
            return -model(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()
        if terms == "averaged":
            return F.cross_entropy(model(batch[0]), batch[1], reduction="none").mean()
        return F.cross_entropy(model(batch[0]), batch[1], reduction=terms)

    objective = camber.Objective(
        problem.model, None, cut(problem.batch, 60, 6), forward=forward, micro_batch=16
    )
    assert_is_the_hessian(camber.Hessian(objective), problem)
    assert_near(
        flat(camber.collect(objective, camber.DiagHessian())), problem.hessian.diagonal(), 1e-6
    )
    if terms in ("mean", "averaged"):
        assert_near(by_products(camber.GGN(objective)), problem.ggn)
    else:
        with pytest.raises(camber.CamberError, match="loss=None"):
            camber.GGN(objective).to_dense()
        with pytest.raises(camber.CamberError, match=r"loss=None|scalar"):
            camber.collect(objective, camber.KFAC())
    if terms != "hand-made":
        assert_near(
            flat(camber.collect(objective, camber.SampleGradients()), 1), problem.sample_gradients
        )
    else:
        with pytest.raises(camber.CamberError, match="scalar"):
            camber.collect(objective, camber.Variance())


def test_several_outputs(problem):
    def forward(model, batch):
        output = model(batch[0])
        return {"logits": output, "extra": output[:, 0].sin()}, batch[1]

    def loss(output, target):
        return F.cross_entropy(output["logits"], target) + output["extra"].square().mean()

    x, y = problem.batch
    joined = Problem(
        problem.model,
        lambda z, t: loss({"logits": z[:, :3], "extra": z[:, 3]}, t),
        (x, y),
        lambda model, batch: (torch.cat([model(x), model(x)[:, :1].sin()], 1), y),
    )
    objective = camber.Objective(problem.model, loss, cut(problem.batch, 60, 6), forward=forward)
    assert_near(by_products(camber.GGN(objective)), joined.ggn)
    assert_near(flat(camber.collect(objective, camber.DiagGGN())), joined.ggn.diagonal())


def test_parameters_inside_the_loss(problem):
    weight = problem.model[0].weight
    problem.loss = lambda output, target: LOSS(output, target) + weight.pow(4).sum()
    objective = problem.objective(60, 6)
    assert_is_the_hessian(camber.Hessian(objective), problem)
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient())
    assert_near(
        flat(camber.collect(objective, camber.DiagHessian())), problem.hessian.diagonal(), 1e-6
    )
    with pytest.raises(camber.CamberError, match="penalty"):
        camber.collect(objective, camber.Variance())


def test_penalty_enters_once(problem):
    def penalty(model):
        return model[0].weight.square().sum() + model[2].bias.norm() ** 3

    objective = problem.objective(60, 6, penalty=penalty)
    whole = Problem(problem.model, lambda o, t: LOSS(o, t) + penalty(problem.model), problem.batch)
    loss, gradient, diagonal, ggn = camber.collect(
        objective, camber.Loss(), camber.Gradient(), camber.DiagHessian(), camber.DiagGGN()
    )
    assert_near(loss, whole.value(*whole.run()).detach())
    assert_near(flat(gradient), whole.gradient())
    assert_near(flat(diagonal), whole.hessian.diagonal(), 1e-6)
    assert_near(flat(ggn), problem.ggn.diagonal())
    assert_is_the_hessian(camber.Hessian(objective), whole)


def test_choosing_parameters(problem):
    model = problem.model
    model[2].weight.requires_grad_(False)
    for selector in ("2.*", "2", model[2], ["2.bias", model[2].weight], model[2].parameters()):
        assert list(camber.collect(problem.objective(params=selector), camber.Gradient())) == [
            "2.weight",
            "2.bias",
        ]
    block = camber.Hessian(problem.objective(params="2.*")).to_dense()
    assert not model[2].weight.requires_grad
    model[2].weight.requires_grad_(True)
    assert_near(block, problem.hessian[25:, 25:], 1e-7)
    with pytest.raises(camber.CamberError, match="matches no parameter"):
        problem.objective(params="head.*")


def test_a_first_batch_with_zero_loss_does_not_decide_the_reduction():
    model, x = mlp(), torch.randn(6, 4).double()
    y = torch.cat([model(x[:2]).detach(), torch.randn(4, 3).double()])
    problem = Problem(model, nn.HuberLoss(), (x, y))
    assert_is_the_hessian(camber.Hessian(problem.objective(2, 4)), problem)


def test_an_elementwise_mean_over_unequal_lengths():
    model = mlp()
    data = [(torch.randn(3, t, 4).double(), torch.randn(3, t, 3).double()) for t in (2, 6)]
    expected = torch.cat([(model(x) - y).abs().flatten() for x, y in data]).mean().detach()
    assert_near(camber.collect(camber.Objective(model, nn.L1Loss(), data), camber.Loss()), expected)


def test_sparse_features(problem):
    x, y = problem.batch
    objective = camber.Objective(problem.model, LOSS, (x.to_sparse(), y), micro_batch=40)
    assert_near(
        flat(camber.collect(objective, camber.SampleGradients()), 1), problem.sample_gradients
    )
