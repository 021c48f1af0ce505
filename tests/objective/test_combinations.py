"""A model's own loss that combines several known losses."""

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import camber
from tests.reference import assert_near, cut, flat


class Heads(nn.Module):
    def __init__(self, combine):
        super().__init__()
        self.combine, self.body = combine, nn.Linear(3, 4)
        self.classes, self.number = nn.Linear(4, 3), nn.Linear(4, 2)
        self.double()

    def outputs(self, x):
        hidden = self.body(x).tanh()
        return self.classes(hidden), self.number(hidden)

    def forward(self, x, labels, values):
        return self.combine(*self.outputs(x), labels, values)


def data():
    labels = torch.tensor([0, -100, 2, 1, -100, -100, 1, 0])
    return torch.randn(8, 3).double(), labels, torch.randn(8, 2).double()


def slope(scalar, model, **options):
    leaves = list(model.parameters())
    found = torch.autograd.grad(scalar, leaves, None, True, materialize_grads=True, **options)
    return torch.cat([g.flatten() for g in found])


def plain(z, u, y, v):
    return F.cross_entropy(z, y) + 0.3 * F.mse_loss(u, v)


def in_place(z, u, y, v):
    loss = F.cross_entropy(z, y)
    loss += 2 * F.mse_loss(u, v)
    return loss.div_(3)


def summed(z, u, y, v):
    return F.cross_entropy(z, y, reduction="sum") + F.mse_loss(u, v, reduction="sum") / 4


def masked(z, u, y, v):
    terms = F.cross_entropy(z, y.clamp(min=0), reduction="none")
    return (terms * (y >= 0)).sum() / (y >= 0).sum()


def weighted(z, u, y, v):
    """Each entry has a weight of its own, and some are negative."""
    return (F.smooth_l1_loss(u, v, reduction="none", beta=0.7) * v.flip(1)).sum()


COMBINATIONS = {
    "masked by hand": masked,
    "picked by hand": lambda z, u, y, v: F.mse_loss(u, v, reduction="none")[y >= 0].mean(),
    "weighted by hand": weighted,
    "sum over the targets": lambda z, u, y, v: (
        F.cross_entropy(z, y, reduction="sum") / (y >= 0).sum()
    ),
    "target first": lambda z, u, y, v: F.mse_loss(v, u),
    "robust": lambda z, u, y, v: F.cross_entropy(z, y) + F.huber_loss(u, v) + F.l1_loss(u, v),
    "plain": plain,
    "in place": in_place,
    "summed": summed,
    "scaled": lambda z, u, y, v: F.cross_entropy(z, y) / 4,
    "stacked": lambda z, u, y, v: torch.stack([F.cross_entropy(z, y), F.mse_loss(u, v)]).mean(),
    "negative": lambda z, u, y, v: F.cross_entropy(z, y) - 0.1 * F.mse_loss(u, v),
    "mean and sum": lambda z, u, y, v: F.cross_entropy(z, y) + F.mse_loss(u, v, reduction="sum"),
    "one output twice": lambda z, u, y, v: sum(F.cross_entropy(z, t) for t in (y, y.clamp(min=0))),
    "picked rows": lambda z, u, y, v: F.cross_entropy(z[y >= 0], y[y >= 0]) + F.mse_loss(u, v),
    "sum over the size": lambda z, u, y, v: summed(z, u, y, v) / len(z),
    "mean times the size": lambda z, u, y, v: F.mse_loss(u, v) * len(z),
}


def assert_like_one_batch(model, batch, objective):
    loss = model(*batch)
    gradient = slope(loss, model, create_graph=True)
    vector = torch.randn_like(gradient)
    outputs = torch.cat(model.outputs(batch[0]), 1)
    jacobian = torch.stack([slope(entry, model) for entry in outputs.flatten()])
    middle = torch.autograd.functional.hessian(
        lambda both: model.combine(*both.split([3, 2], 1), *batch[1:]), outputs.detach()
    )
    ggn = jacobian.T @ middle.reshape(len(jacobian), -1) @ jacobian
    assert_near(camber.collect(objective, camber.Loss()), loss.detach())
    assert_near(flat(camber.collect(objective, camber.Gradient())), gradient.detach())
    assert_near(camber.Hessian(objective) @ vector, slope(gradient @ vector, model))
    assert_near(camber.GGN(objective) @ vector, ggn @ vector)
    assert_near(flat(camber.collect(objective, camber.DiagGGN())), ggn.diagonal())
    return gradient.detach(), ggn


@pytest.mark.parametrize("sizes", [(8,), (4, 4), (3, 5)], ids=str)
@pytest.mark.parametrize("name", COMBINATIONS)
@pytest.mark.slow
def test_it_is_weighted_as_one_batch(name, sizes):
    model, batch = Heads(COMBINATIONS[name]), data()
    objective = camber.Objective(model, data=cut(batch, *sizes))
    gradient, _ = assert_like_one_batch(model, batch, objective)
    each = flat(camber.collect(objective, camber.SampleGradients()), 1)
    is_sum = name in ("summed", "mean times the size", "weighted by hand")
    assert_near(each.sum(0) if is_sum else each.mean(0), gradient)


@given(cuts=st.sets(st.integers(1, 7), max_size=3), micro_batch=st.sampled_from([None, 1, 3]))
@pytest.mark.slow
def test_sample_gradients_do_not_depend_on_the_batching(cuts, micro_batch):
    model, batch = Heads(plain), data()
    sizes = torch.tensor([0, *sorted(cuts), 8]).diff().tolist()
    z, u = model.outputs(batch[0])
    losses = F.cross_entropy(z, batch[1], reduction="none") * 8 / 5
    losses = losses + 0.3 * (u - batch[2]).square().mean(1)
    objective = camber.Objective(model, data=cut(batch, *sizes), micro_batch=micro_batch)
    found = camber.collect(objective, camber.SampleLosses(), camber.SampleGradients())
    assert_near(found[0], losses.detach())
    assert_near(flat(found[1], 1), torch.stack([slope(loss, model) for loss in losses]))


@pytest.mark.parametrize("kind", ["loader", "generator"])
def test_the_data_may_be_read_once_or_shuffled(kind):
    model, batch = Heads(plain), data()
    loader = DataLoader(TensorDataset(*batch), 3, shuffle=True, generator=torch.Generator())
    objective = camber.Objective(model, data=loader if kind == "loader" else iter(loader))
    assert_like_one_batch(model, batch, objective)


def test_a_mean_that_is_masked_by_hand_equals_one_that_ignores_targets():
    model, batch, results = Heads(masked), data(), []
    for model.combine in (masked, lambda z, u, y, v: F.cross_entropy(z, y)):
        objective = camber.Objective(model, data=cut(batch, 3, 5))
        each, losses, kflr = camber.collect(
            objective, camber.SampleGradients(), camber.SampleLosses(), camber.KFLR()
        )
        fisher = camber.EmpiricalFisher(objective, per="term")
        results.append([flat(each, 1), losses, kflr.to_dense(), fisher.to_dense()])
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected)


def test_a_head_without_chosen_parameters_keeps_its_weight():
    model, batch = Heads(plain), data()
    objective = camber.Objective(model, data=cut(batch, 3, 5), params=model.number)
    loss, gradient = camber.collect(objective, camber.Loss(), camber.Gradient())
    assert_near(loss, model(*batch).detach())
    assert_near(flat(gradient), slope(model(*batch), model.number))


@pytest.mark.parametrize("combine", [plain, masked])
def test_draws_of_all_terms_share_a_column_and_are_unbiased(combine):
    model, batch = Heads(combine), data()
    objective = camber.Objective(model, data=cut(batch, 3, 5), seed=0)
    assert len(camber.collect(objective, camber.SqrtGGN(samples=2))["body.bias"]) == 2
    found, exact = camber.collect(objective, camber.DiagGGN(samples=500), camber.DiagGGN())
    assert_near(flat(found), flat(exact), 0.05)


def test_the_jacobian_is_that_of_what_the_losses_get():
    model, batch = Heads(plain), data()
    outputs = torch.cat(model.outputs(batch[0]), 1).flatten()
    expected = torch.stack([slope(entry, model) for entry in outputs])
    assert_near(
        camber.Jacobian(camber.Objective(model, data=cut(batch, 3, 5))).to_dense(), expected
    )


@pytest.mark.parametrize(
    "combine",
    [
        lambda z, u, y, v: F.cross_entropy(z, y) * F.mse_loss(u, v),
        lambda z, u, y, v: plain(z, u, y, v).clamp(min=0.1),
        lambda z, u, y, v: F.cross_entropy(z, y) + u.abs().mean(),
    ],
    ids=["product", "clamped", "unknown term"],
)
def test_any_other_loss_has_a_hessian_and_no_ggn(combine):
    model, batch = Heads(combine), data()
    objective, gradient = camber.Objective(model, data=[batch]), slope(model(*batch), model)
    assert_near(flat(camber.collect(objective, camber.Gradient())), gradient)
    with pytest.raises(camber.CamberError, match="linear combination"):
        camber.GGN(objective) @ gradient


def test_weights_that_depend_on_the_parameters_are_no_mask():
    model = Heads(lambda z, u, y, v: (F.mse_loss(u, v, reduction="none") * z[:, :2].exp()).mean())
    batch = data()
    objective = camber.Objective(model, data=cut(batch, 3, 5))
    assert_near(camber.collect(objective, camber.Loss()), model(*batch).detach())
    assert_near(flat(camber.collect(objective, camber.Gradient())), slope(model(*batch), model))


def test_terms_that_change_between_batches_are_refused():
    def combine(z, u, y, v):
        return plain(z, u, y, v) if y[0] == 0 else F.cross_entropy(z, y)

    with pytest.raises(camber.CamberError, match="other terms"):
        camber.collect(camber.Objective(Heads(combine), data=cut(data(), 3, 5)), camber.Loss())


def test_a_term_of_the_parameters_is_not_taken_for_the_samples():
    def combine(z, u, y, v):
        return F.mse_loss(u, v) + F.mse_loss(model.body.weight, torch.zeros(4, 3).double())

    model, batch = Heads(combine), cut(data(), 4, 4)[0]
    with pytest.raises(camber.CamberError, match="no rows of its own"):
        camber.collect(camber.Objective(model, data=[batch]), camber.SampleGradients())


def test_the_gradients_of_a_term_with_layers_of_its_own_are_not_lost():
    model = Heads(lambda z, u, y, v: F.cross_entropy(z, y) + u[:5].mean(0).square().sum())
    batch = data()
    objective = camber.Objective(model, data=[batch], coupled="approximate", reduction="mean")
    each = flat(camber.collect(objective, camber.SampleGradients()), 1)
    assert_near(each.mean(0), slope(model(*batch), model))
