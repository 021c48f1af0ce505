"""Every operator and quantity against the dense reference, with the data in unequal batches."""

import pytest
import torch

import camber
from tests import zoo
from tests.reference import assert_near, flat

every_problem = pytest.mark.parametrize("name", zoo.PROBLEMS)


@every_problem
@pytest.mark.slow
def test_products(name):
    problem = zoo.make(name)
    objective, gradients = problem.objective(1, 4), problem.sample_gradients
    vector = torch.randn(gradients.shape[1], dtype=torch.float64)
    share = 1 / 5 if getattr(problem.loss, "reduction", "mean") == "mean" else 1
    assert_near(camber.GGN(objective) @ vector, problem.ggn @ vector)
    assert_near(
        camber.EmpiricalFisher(objective) @ vector, share * gradients.T @ (gradients @ vector)
    )
    assert_near(camber.Hessian(objective) @ vector, problem.hessian_times(vector), 1e-6)


@every_problem
@pytest.mark.parametrize("batching", [{"sizes": (4, 1)}, {"sizes": (), "micro_batch": 3}], ids=str)
def test_statistics(name, batching):
    problem = zoo.make(name)
    objective = problem.objective(*batching["sizes"], micro_batch=batching.get("micro_batch"))
    expected = problem.sample_gradients
    bound = float(expected.norm(dim=1).median())
    losses, gradient, gradients, norms, gram, clipped, second, variance = camber.collect(
        objective,
        camber.SampleLosses(),
        camber.Gradient(),
        camber.SampleGradients(),
        camber.SampleSquaredNorms(),
        camber.SampleGram(),
        camber.ClippedGradient(bound),
        camber.SecondMoment(),
        camber.Variance(),
    )
    share = 1 / 5 if getattr(problem.loss, "reduction", "mean") == "mean" else 1
    assert_near(losses, problem.sample_losses().detach())
    assert_near(flat(gradient), problem.gradient())
    assert_near(flat(gradients, 1), expected)
    assert_near(sum(norms.values()), expected.square().sum(1))
    assert_near(gram, expected @ expected.T)
    assert_near(flat(clipped), share * (bound / expected.norm(dim=1)).clamp(max=1) @ expected)
    assert_near(flat(second), expected.square().mean(0))
    assert_near(flat(variance), expected.var(0, correction=0))
    # Alone, these take their own shortcuts.
    assert_near(
        sum(camber.collect(objective, camber.SampleSquaredNorms()).values()), gram.diagonal()
    )
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient())
    assert_near(camber.collect(objective, camber.Loss()), share * losses.sum())


@every_problem
def test_diagonals(name):
    problem = zoo.make(name)
    quantities = [camber.DiagGGN(), camber.DiagGGN(per_sample=True)]
    quantities += [camber.DiagHessian(), camber.DiagHessian(per_sample=True)]
    ggn, ggn_each, hessian, hessian_each = camber.collect(problem.objective(3, 2), *quantities)
    share = 1 / 5 if getattr(problem.loss, "reduction", "mean") == "mean" else 1
    assert_near(flat(ggn), problem.ggn.diagonal())
    assert_near(share * flat(ggn_each, 1).sum(0), problem.ggn.diagonal())
    assert_near(flat(hessian), problem.hessian.diagonal(), 1e-6)
    assert_near(share * flat(hessian_each, 1).sum(0), flat(hessian))
    units = torch.eye(len(problem.ggn), dtype=torch.float64)
    for entry in torch.randperm(len(units))[:6]:
        own = problem.difference(lambda: problem.slope(problem.sample_losses()[2]), units[entry])
        assert flat(hessian_each, 1)[2, entry] == pytest.approx(
            float(own[entry]), rel=1e-5, abs=1e-7
        )


@pytest.mark.parametrize("name", sorted(set(zoo.PROBLEMS) - {"loss_that_is_not_convex"}))
@pytest.mark.slow
def test_square_root_and_kronecker_blocks(name):
    problem = zoo.make(name)
    objective = problem.objective(1, 4)
    root, kflr, ekfac = camber.collect(
        objective, camber.SqrtGGN(), camber.KFLR(), camber.EKFAC(None)
    )
    vectors = flat(root, 2).flatten(0, 1)
    assert_near(vectors.T @ vectors, problem.ggn)
    assert_near(kflr.to_dense(), camber.collect(problem.objective(), camber.KFLR()).to_dense())
    assert_near(torch.as_tensor(ekfac.trace()), problem.ggn.trace())
    assert (ekfac.to_dense() - problem.ggn).norm() <= (kflr.to_dense() - problem.ggn).norm() + 1e-12
    vector = torch.randn(len(problem.ggn), dtype=torch.float64)
    for quantity in (
        camber.KFAC(),
        camber.KFAC(sharing="reduce", bias="joint"),
        camber.EKFAC(bias="joint"),
    ):
        kfac = camber.collect(objective, quantity)
        assert_near(kfac.damped(0.01) @ (kfac.inverse(0.01) @ vector), vector, 1e-8)


@every_problem
def test_explain_names_the_general_path(name, device):
    unfused = {"encoded_prompt"} if device.type == "cpu" else set()  # a GPU's cell has rules
    explanation = camber.explain(zoo.make(name).objective())
    assert all(path.fast for path in explanation.values()) == (
        name not in zoo.GENERAL_PATH | unfused
    )
    assert all(parameter in repr(explanation) for parameter in explanation)
