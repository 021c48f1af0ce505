import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests import zoo
from tests.reference import Problem, assert_near, classification, flat, mlp


@pytest.fixture
def problem():
    return Problem(mlp(), nn.CrossEntropyLoss(), classification())


def test_blocks_and_dicts(problem):
    operator, dense = camber.Hessian(problem.objective(4, 3)), problem.hessian
    mixed = operator.block("0.weight", problem.model[2])
    assert_near(mixed.to_dense(), dense[:20, 25:], 1e-7)
    assert_near(mixed.T.to_dense(), dense[25:, :20], 1e-7)
    runs = (slice(0, 20), slice(20, 25), slice(25, 40), slice(40, 43))
    assert_near(
        operator.block_diagonal().to_dense(), torch.block_diag(*(dense[r, r] for r in runs)), 1e-7
    )
    vector = {name: torch.randn_like(p) for name, p in problem.model.named_parameters()}
    assert_near(flat(operator @ vector), dense @ flat(vector), 1e-7)


def test_jacobian(problem):
    jacobian = camber.Jacobian(problem.objective(4, 3, micro_batch=2))
    assert_near(jacobian @ torch.eye(43), problem.jacobian)
    assert_near(jacobian.T @ torch.eye(21), problem.jacobian.T)


def test_algorithms_on_the_hessian(problem):
    operator, values = (
        camber.Hessian(problem.objective(4, 3)),
        torch.linalg.eigvalsh(problem.hessian),
    )
    assert_near(camber.eigh(operator, 5, tol=1e-8).values, values.flip(0)[:5], 1e-7)
    assert_near(camber.eigh(operator, 2, which="smallest", tol=1e-8).values, values[:2], 1e-7)
    power = camber.eigh(operator, method="power", minibatch=True, tol=1e-4)
    assert_near(power.values, values[-1:], 1e-4)


@pytest.mark.parametrize(
    "name",
    ["tied_table_and_positions", "sigmoid_and_binary_cross_entropy", "loss_that_is_not_convex"],
)
def test_monte_carlo_converges_and_matches_its_diagonal(name):
    problem = zoo.make(name)
    few = camber.GGN(problem.objective(3, 2), samples=2).to_dense()
    assert_near(
        flat(camber.collect(problem.objective(3, 2), camber.DiagGGN(samples=2))), few.diagonal()
    )
    assert_near(
        flat(camber.collect(problem.objective(3, 2), camber.DiagGGN(samples=500))),
        problem.ggn.diagonal(),
        0.08,
    )


def test_empirical_fisher_per_term():
    problem = zoo.make("tied_table_and_positions")
    output, target = problem.run()
    terms = torch.stack(
        [problem.slope(t) for t in F.cross_entropy(output, target, reduction="none")[target >= 0]]
    )
    assert_near(
        camber.EmpiricalFisher(problem.objective(3, 2), per="term").to_dense(),
        terms.T @ terms / len(terms),
    )


@pytest.mark.parametrize("logit", [15, 30, 50])
@pytest.mark.parametrize("kind", [camber.Hessian, camber.GGN])
def test_confident_softmax_in_float32(logit, kind):
    model = nn.Linear(1, 3)
    model.weight.data.zero_()
    model.bias.data = torch.tensor([0.0, logit, 1.0])
    p = model.bias.detach().double().softmax(0)
    weights = p[:, None] * p * (1 - torch.eye(3))  # the Hessian is this graph's Laplacian
    expected = weights.sum(1).diag() - weights
    objective = camber.Objective(
        model, nn.CrossEntropyLoss(), (torch.ones(1, 1), torch.tensor([1])), params="bias"
    )
    dense = kind(objective).to_dense()
    assert_near(dense, expected, 1e-5)
    assert torch.linalg.eigvalsh(dense.double())[0] >= -1e-6 * expected.norm()
    assert_near(camber.collect(objective, camber.KFLR()).to_dense(), expected, 1e-5)


def test_a_dense_matrix_that_cannot_fit_is_refused():
    objective = camber.Objective(
        nn.Linear(2000, 2000), nn.MSELoss(), (torch.ones(1, 2000), torch.ones(1, 2000))
    )
    with pytest.raises(camber.CamberError, match="TB"):
        camber.Hessian(objective).to_dense()
    with pytest.raises(camber.CamberError, match="TB"):
        camber.exact_hessian(
            objective.model(torch.ones(2000)).square().sum(), objective.model.weight
        )


@pytest.mark.parametrize(
    "name", ["normalised_weights", "custom_function", "checkpointed", "huber_loss"]
)
def test_on_a_computed_loss(name):
    problem = zoo.make(name)
    expected, tensors = problem.hessian, problem.parameters
    loss, size = problem.value(*problem.run()), tensors[0].numel()
    assert_near(camber.exact_hessian(loss, tensors), expected, 1e-7)
    block = camber.hessians(loss, tensors)[0]
    assert block.shape == tensors[0].shape * 2
    assert_near(block.view(size, size), expected[:size, :size], 1e-7)
    vector = torch.randn_like(tensors[0])
    mixed = camber.hessian_vector_product(loss, tensors[:1], [vector], params2=tensors[1:])
    assert_near(
        torch.cat([part.flatten() for part in mixed]),
        expected[size:, :size] @ vector.flatten(),
        1e-7,
    )


def test_exact_hessian_in_inputs_and_activations():
    x, unused = (
        torch.randn(3, dtype=torch.float64, requires_grad=True),
        torch.ones(2, requires_grad=True),
    )
    hidden = 2 * x
    dense = camber.exact_hessian(hidden.exp().sum(), [x, hidden])
    assert_near(
        dense, torch.kron(torch.tensor([[4.0, 2], [2, 1]]).double(), hidden.detach().exp().diag())
    )
    assert not camber.hessians(hidden.sum(), [unused])[0].any()
