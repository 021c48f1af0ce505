"""`memory` bounds what is held, and changes no value."""

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import camber
from benchmarks.measuring import peak_bytes
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, flat, mlp

SAMPLES = 48


def short_sequences():
    model = Net(lambda m, x: m.body(x).mean(1)[:, :4], body=nn.Linear(128, 128))
    return model, torch.randn(SAMPLES, 2, 128)


def wide_kernels():
    model = Net(lambda m, x: m.body(x).mean((2, 3))[:, :4], body=nn.Conv2d(16, 32, 7, padding=3))
    return model, torch.randn(SAMPLES, 16, 3, 3)


def normalised_weight():
    model = Net(lambda m, x: m.body(x)[:, :4], body=weight_norm(nn.Linear(128, 128)))
    return model, torch.randn(SAMPLES, 128)


def without_a_rule():
    model = Net(lambda m, x: m.body(x, x), body=nn.Bilinear(64, 64, 4))
    return model, torch.randn(SAMPLES, 64)


def most_logits_dropped():
    def run(self, tokens):
        return (self.table(tokens) @ self.table.weight.T)[:, -1, :4]

    return Net(run, table=nn.Embedding(2000, 8)), torch.randint(2000, (SAMPLES, 8))


JOBS = {
    "variance": lambda objective: flat(camber.collect(objective, camber.Variance())),
    "clipped": lambda objective: flat(camber.collect(objective, camber.ClippedGradient(0.1))),
    "gram": lambda objective: camber.collect(objective, camber.SampleGram()),
    "product": lambda objective: camber.Hessian(objective) @ torch.ones(objective.layout.size),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    "build", [short_sequences, wide_kernels, normalised_weight, without_a_rule, most_logits_dropped]
)
@pytest.mark.slow
def test_the_peak_stays_within_a_budget_that_the_per_sample_gradients_exceed(build, job, device):
    def run(memory):
        return JOBS[job](camber.Objective(model, nn.CrossEntropyLoss(), batch, memory=memory))

    model, inputs = build()
    batch = inputs, torch.randint(4, (SAMPLES,))
    budget = SAMPLES // 2 * sum(parameter.nbytes for parameter in model.parameters())
    assert_near(run(budget), run(None), 1e-4)
    if device.type == "cpu":  # a GPU's libraries take workspaces of their own
        assert peak_bytes(lambda: run(budget), device) <= budget


def test_kept_graphs_make_room_for_a_basis_and_come_back():
    def runs_of_a_product():
        runs.clear()
        assert_near(hessian @ vector, expected)
        return len(runs)

    runs, model = [], Net(lambda m, x: runs.append(1) or m.body(x), body=mlp(inputs=400))
    data = [classification(4, inputs=400) for _ in range(3)]
    vector = torch.randn(sum(p.numel() for p in model.parameters()), dtype=torch.float64)
    roomy, hessian = (
        camber.Hessian(camber.Objective(model, nn.CrossEntropyLoss(), data, memory=memory))
        for memory in (None, 40 * vector.nbytes)
    )
    expected, values = roomy @ vector, camber.eigh(roomy, 2).values
    assert runs_of_a_product() == len(data)
    assert runs_of_a_product() == 0
    assert_near(camber.eigh(hessian, 2).values, values)
    assert len(runs) > 10 * len(data)
    assert runs_of_a_product() == len(data)
    assert runs_of_a_product() == 0


@given(st.integers(400, 6000), st.integers(1, 6))
@pytest.mark.slow
def test_the_gram_matrix_is_the_same_however_many_samples_are_held(memory, first):
    problem = Problem(mlp(), nn.CrossEntropyLoss(), classification())
    gram = camber.collect(problem.objective(first, 7 - first, memory=memory), camber.SampleGram())
    assert_near(gram, problem.sample_gradients @ problem.sample_gradients.T)
    assert torch.equal(gram, gram.T)


def test_wide_output_within_a_small_memory():
    model, x = nn.Linear(2, 3000).double(), torch.randn(4, 2).double()
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, torch.arange(4)), memory=5e6)
    p = model(x).detach().softmax(1)
    assert_near(
        camber.collect(objective, camber.DiagGGN())["weight"], (p * (1 - p)).T @ x.square() / 4
    )


@pytest.mark.parametrize(
    "quantity",
    [
        camber.SampleGradients(),
        camber.DiagGGN(per_sample=True),
        camber.SqrtGGN(),
        camber.SampleGram(),
    ],
)
def test_a_result_that_cannot_fit_is_refused(quantity):
    objective = camber.Objective(mlp(), nn.CrossEntropyLoss(), classification(1000), memory=2e5)
    with pytest.raises(camber.CamberError, match="of memory"):
        camber.collect(objective, quantity)


@pytest.mark.parametrize(
    "name", ["piecewise_linear_cnn", "bilinear_layer", "tied_table_and_positions"]
)
def test_small_memory_changes_no_value(name):
    problem = zoo.make(name)
    gram, variance = camber.collect(
        problem.objective(2, 3, memory=400), camber.SampleGram(), camber.Variance()
    )
    assert_near(gram, problem.sample_gradients @ problem.sample_gradients.T)
    assert_near(flat(variance), problem.sample_gradients.var(0, correction=0))
