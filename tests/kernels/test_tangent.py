"""The tangent kernel and the dense GGN, against dense Jacobians."""

import pytest
import torch
from hypothesis import given, strategies as st
from torch import nn

import camber
from benchmarks.measuring import peak_bytes
from tests import zoo
from tests.reference import Net, Problem, assert_near, classification, cut, mlp


def expected_kernels(first, second):
    """From (N, C, P) and (M, C, P) Jacobians."""
    full = torch.einsum("ncp,mdp->ncmd", first, second)
    diagonal = full.diagonal(dim1=1, dim2=3)
    return {"full": full.flatten(0, 1).flatten(1), "diagonal": diagonal, "trace": diagonal.sum(2)}


def jacobian_of(model, x):
    return Problem(model, None, (x, None)).jacobian.unflatten(0, (len(x), -1))


@pytest.mark.parametrize("name", zoo.PROBLEMS)
@pytest.mark.slow
def test_zoo(name):
    problem = zoo.make(name)
    objective, linked = problem.objective(2, 3), problem.objective().model
    rows = Problem(linked, None, problem.batch, problem.forward).jacobian.unflatten(0, (5, -1))
    assert_near(camber.ntk(objective), expected_kernels(rows, rows)["full"])
    other = camber.Objective(
        objective.model, problem.loss, cut(problem.batch, 2, 3)[1:], forward=problem.forward
    )
    expected = expected_kernels(rows, rows[2:])["diagonal"]
    assert_near(camber.ntk(objective, other, "diagonal"), expected)
    assert_near(camber.GGN(objective).to_dense(), problem.ggn)


def wide_sequences():
    def run(self, tokens):
        hidden = self.mix(self.table(tokens)).tanh()
        return self.head(self.pooled(hidden.sum(1)).tanh())

    parts = {"mix": nn.Linear(24, 24), "pooled": nn.Linear(24, 20), "head": nn.Linear(20, 3)}
    return Net(run, table=nn.Embedding(30, 24), **parts).double()


@pytest.mark.slow
@given(
    st.sampled_from(["full", "diagonal", "trace"]),
    st.sampled_from([2e4, 1e5, 1e9]),
    st.integers(1, 6),
    st.booleans(),
)
def test_any_memory_and_batching(outputs, memory, first, is_one_set):
    model, x, z = wide_sequences(), torch.randint(30, (7, 2)), torch.randint(30, (4, 3))
    a = camber.Objective(model, data=[(x[:first],), (x[first:],)], memory=memory)
    b = None if is_one_set else camber.Objective(model, data=z)
    expected = expected_kernels(jacobian_of(model, x), jacobian_of(model, x if b is None else z))
    assert_near(camber.ntk(a, b, outputs), expected[outputs])


def test_outputs_of_unequal_lengths():
    model, batches = mlp(), [(torch.randn(2, length, 4).double(),) for length in (2, 3, 2)]
    objective = camber.Objective(model, data=batches)
    rows = torch.cat([jacobian_of(model, x).flatten(0, 1) for (x,) in batches])
    assert_near(camber.ntk(objective), rows @ rows.T)
    with pytest.raises(camber.CamberError, match="same number of outputs"):
        camber.ntk(objective, outputs="trace")


def test_the_output_of_a_model_with_its_own_loss_is_what_the_loss_reads():
    model, (x, y) = mlp(), classification()

    def forward(model, batch):
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    rows = jacobian_of(model, x).flatten(0, 1)
    assert_near(camber.ntk(camber.Objective(model, None, (x, y), forward=forward)), rows @ rows.T)


def counting(model):
    """A list that grows with each backward pass through the model's output."""
    passes = []
    model.register_forward_hook(
        lambda module, x, y: y.register_hook(lambda g: passes.append(1)) and None
    )
    return passes


def test_dense_matrices_take_a_pass_for_each_output_and_not_for_each_column():
    model = nn.Sequential(nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 20), nn.Linear(20, 3)).double()
    problem = Problem(model, nn.CrossEntropyLoss(), classification(40, 12))
    rows, ggn, passes = problem.jacobian, problem.ggn, counting(model)
    objective = problem.objective()
    J, few = camber.Jacobian(objective), camber.Jacobian(problem.objective(10, 30))
    assert_near((J @ J.T).damped(2.0).to_dense(), rows @ rows.T + 2 * torch.eye(120))
    assert_near((J @ few.T).to_dense(), rows @ rows.T)
    assert_near((3 * camber.GGN(objective)).to_dense(), 3 * ggn)
    assert_near(camber.GGN(objective).block("0.*").to_dense(), ggn[:117, :117])
    assert len(passes) < 120


def test_dense_matrices_of_coupled_samples_and_of_a_changed_model():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).double()
    problem = Problem(model, nn.CrossEntropyLoss(), classification())
    expected = problem.jacobian @ problem.jacobian.T, problem.ggn
    objective = problem.objective(coupled="approximate")
    J, ggn = camber.Jacobian(objective), camber.GGN(objective)
    assert_near((J @ J.T).to_dense(), expected[0])
    assert_near(ggn.to_dense(), expected[1])
    with pytest.raises(camber.CamberError, match="affect each other"):
        camber.ntk(problem.objective())
    model.eval()
    for operator in (J @ J.T, ggn):
        with pytest.raises(camber.CamberError, match="changed"):
            operator.to_dense()


def test_the_peak_stays_within_a_budget_that_the_jacobian_exceeds(device):
    model = Net(lambda m, x: m.body(x).mean((2, 3))[:, :4], body=nn.Conv2d(16, 32, 7, padding=3))
    x, budget = torch.randn(24, 16, 6, 6), 6e6
    objective = camber.Objective(model, data=x, memory=budget)
    assert_near(camber.ntk(objective), camber.ntk(camber.Objective(model, data=x)), 1e-5)
    assert device.type != "cpu" or peak_bytes(lambda: camber.ntk(objective), device) <= budget


def test_refusals():
    model, (x, _) = mlp(), classification(1000)
    objective = camber.Objective(model, data=x, memory=1e6)
    with pytest.raises(camber.CamberError, match='outputs="trace"'):
        camber.ntk(objective)
    for other in (camber.Objective(mlp(), data=x), camber.Objective(model, data=x, params="0")):
        with pytest.raises(camber.CamberError, match="same model"):
            camber.ntk(objective, other)
    with pytest.raises(camber.CamberError, match="takes a camber"):
        camber.ntk(objective, x)
