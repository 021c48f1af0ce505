"""Cost in proportion to the job, by counts of operations, and the values that those ways give."""

import cProfile
import pstats
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import camber
from camber.capture.capture import Capture
from camber.compat.backpack import backpack, extend, extensions
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, flat, mlp


class Work(TorchDispatchMode):
    """Counts the operations that are no views, and the entries of their results."""

    def __init__(self):
        super().__init__()
        self.calls, self.entries = Counter(), 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.calls[operation.overloadpacket.__name__] += 1
            self.entries += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


def work_of(function, *arguments):
    with Work() as work:
        function(*arguments)
    return work


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), nn.BCEWithLogitsLoss()], ids=str)
@pytest.mark.parametrize("quantity", [camber.DiagGGN, camber.KFAC, camber.EKFAC, camber.SqrtGGN])
def test_many_draws_on_a_small_model_take_few_operations(quantity, loss):
    objective = camber.Objective(mlp(), loss, (classification()[0], torch.rand(7, 3).double()))
    few, many = (work_of(camber.collect, objective, quantity(samples=m)) for m in (10, 300))
    assert many.calls.total() < few.calls.total() + 50


def test_backpacks_draws_go_back_together():
    def run(draws):
        model, (x, y) = extend(mlp()), classification()
        with backpack(extensions.DiagGGNMC(draws), extensions.SqrtGGNMC(draws)):
            extend(nn.CrossEntropyLoss())(model(x), y).backward()
        assert_near(model[0].weight.sqrt_ggn_mc.square().sum((0, 1)), model[0].weight.diag_ggn_mc)

    assert work_of(run, 300).calls["mm"] <= work_of(run, 10).calls["mm"]


@pytest.mark.parametrize("name", sorted(set(zoo.PROBLEMS) - {"loss_that_is_not_convex"})[::3])
@pytest.mark.slow
def test_cotangents_give_together_what_they_give_one_by_one(name):
    def results():
        *by_name, kfac, ekfac = camber.collect(
            zoo.make(name).objective(2, 3),
            camber.DiagGGN(samples=6),
            camber.DiagGGN(samples=6, per_sample=True),
            camber.SqrtGGN(samples=6),
            camber.KFAC(samples=6, sharing="reduce"),
            camber.EKFAC(samples=6),
        )
        return [*map(flat, by_name), kfac.to_dense(), torch.as_tensor(ekfac.trace())]

    with mock.patch.object(Capture, "group_size", return_value=1):
        expected = results()
    for found, one_by_one in zip(results(), expected, strict=True):
        assert_near(found, one_by_one)


def test_many_cotangents_through_a_checkpoint_with_dropout():
    model = nn.Sequential(nn.Linear(4, 5), nn.Dropout(), nn.Linear(5, 8)).double()
    x, y = classification()
    roots = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=False)):
        torch.manual_seed(0)
        extend(model)
        with backpack(extensions.DiagGGNExact()):
            extend(nn.CrossEntropyLoss())(run(x), y).backward()
        roots.append(model[0].weight.diag_ggn_exact)
    assert_near(*roots)


def distilled(output, target):
    return F.kl_div((output / 2).log_softmax(1), target, reduction="batchmean") * 4


SOFTMAX_LOSSES = {
    "distillation": distilled,
    "with labels": lambda o, t: 0.3 * distilled(o, t) + F.cross_entropy(o, t.argmax(1)),
    "with squared error": lambda o, t: distilled(o, t) + 0.1 * F.mse_loss(o, t),
    "by hand": lambda o, t: (o.logsumexp(1) - (o * t).sum(1)).mean() + 0.01 * o.square().mean(),
}


def teacher_and_student(classes):
    x, targets = torch.randn(4, 3).double(), torch.randn(4, classes).double().softmax(1)
    return nn.Linear(3, classes).double(), (x, targets)


@pytest.mark.parametrize("name", SOFTMAX_LOSSES)
def test_draws_with_a_distillation_loss_take_work_linear_in_the_classes(name):
    def entries(classes):
        model, batch = teacher_and_student(classes)
        objective = camber.Objective(model, SOFTMAX_LOSSES[name], batch)
        return work_of(camber.collect, objective, camber.DiagGGN(samples=1)).entries

    assert entries(400) < 4.2 * entries(100)


@pytest.mark.parametrize(
    "loss",
    [
        *SOFTMAX_LOSSES.values(),
        lambda o, t: distilled(o, t) - 0.5 * F.mse_loss(o, t),
        lambda o, t: F.kl_div(t.log(), o.softmax(1), reduction="batchmean"),
    ],
    ids=[*SOFTMAX_LOSSES, "a concave term", "reversed"],
)
def test_those_draws_are_unbiased(loss):
    model, batch = teacher_and_student(4)
    problem = Problem(model, loss, batch)
    vector = torch.randn(16).double()
    assert_near(camber.GGN(problem.objective(), samples=1500) @ vector, problem.ggn @ vector, 0.08)


def citation_graph(labelled, nodes=45):
    """Two graph convolutions without an activation, and a squared error on some of the nodes."""
    torch.manual_seed(0)
    edges, features = torch.randint(nodes, (2, 151)), torch.randn(nodes, 3).double()

    def spread(rows):
        return rows.index_add(0, edges[0], rows[edges[1]]) / 3

    def run(self, batch):
        return spread(self.second(spread(self.first(batch[1]))))[torch.arange(labelled)]

    model = Net(run, first=nn.Linear(3, 4), second=nn.Linear(4, 2)).double()
    batch = torch.randn(labelled, 2).double(), features, edges.T
    options = {"forward": lambda model, batch: (model(batch), batch[0]), "seed": 0}
    return camber.Objective(model, nn.MSELoss(), [batch], **options)


def test_kfac_on_a_graph_takes_no_more_work_for_more_labelled_nodes():
    few, many = (work_of(camber.collect, citation_graph(n), camber.KFAC()) for n in (7, 28))
    assert many.calls.total() < few.calls.total() + 10
    assert many.entries < 1.2 * few.entries


def test_kfac_on_a_graph_has_the_exact_factors_as_its_mean():
    drawn, exact = camber.collect(citation_graph(7), camber.KFAC(samples=3000), camber.KFLR())
    assert_near(drawn.to_dense(), exact.to_dense(), 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DiagNewton", "KFAC", "LineSearch", "NewtonCG"])
def test_a_step_takes_calls_linear_in_the_number_of_tensors(name):
    def calls(layers):
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(layers)]).double()
        objective = camber.Objective(model, nn.CrossEntropyLoss(), classification())
        profile = cProfile.Profile()
        profile.runcall(getattr(camber.optim, name)(model.parameters()).step, objective)
        return pstats.Stats(profile).total_calls

    calls(2)  # The first step imports modules.
    assert calls(120) < 5 * calls(30)


def test_the_norms_of_experts_need_no_per_sample_gradients():
    def run(self, x):
        return F.grouped_mm(x, self.weights, offs=torch.arange(2, 33, 2, dtype=torch.int32))

    model = Net(run, weights=torch.randn(16, 64, 64))
    batch = torch.randn(32, 64), torch.randint(64, (32,))
    objective = camber.Objective(model, nn.CrossEntropyLoss(), batch)
    work = work_of(camber.collect, objective, camber.SampleSquaredNorms())
    assert work.entries < 32 * model.weights.numel() / 2
