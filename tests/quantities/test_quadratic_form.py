"""gₙᵀ (C + δ)⁻¹ gₙ from factored gradients, against a dense solve."""

import pytest
import torch

import camber
from camber.capture.capture import Capture
from camber.per_sample.workspace import Workspace
from camber.quantities.quadratic_form import QuadraticForm
from camber.runtime.passes import Passes
from camber.runtime.plan import Plan
from tests import zoo
from tests.reference import assert_near, flat

CURVATURES = [
    camber.DiagGGN(),
    camber.KFLR(),
    camber.EKFAC(bias="joint"),
    camber.KFAC(max_factor=3),
    camber.KFAC(max_factor=3, bias="joint"),
]


def evaluate(objective, forms, memory=2**30):
    """Each form at the sample gradients. The second cotangent reads what the first has cached."""
    plan, found = Plan.of(objective, "test", per_sample=True), [[] for _ in forms]

    def work(data):
        for micro_batch in data:
            capture = Capture(micro_batch, plan.parameters, Workspace(plan.like, memory))
            gradient, caches = micro_batch.loss.gradient(), [{} for _ in forms]
            for cotangent in (torch.randn_like(gradient), gradient):
                layers = []
                capture.backward(cotangent, plan.parameters, (), layers.append)
                with torch.no_grad():
                    shares = [
                        sum(x for layer in layers for x in form(layer, cache).values())
                        for form, cache in zip(forms, caches, strict=True)
                    ]
            for own, share in zip(found, shares, strict=True):
                own.append(share)
        return {}

    _, counts = Passes(objective, plan).run(work)
    return [torch.cat(own) * counts.sample_scale**2 for own in found]


def dense_form(problem, curvature, damping):
    matrix = flat(curvature).diag() if isinstance(curvature, dict) else curvature.to_dense()
    gradients = problem.sample_gradients
    damped = matrix + torch.eye(len(matrix)) * damping
    return (gradients * torch.linalg.solve(damped, gradients.T).T).sum(1)


@pytest.mark.parametrize("name", [n for n in zoo.PROBLEMS if n != "loss_that_is_not_convex"])
@pytest.mark.slow
def test_zoo(name):
    problem = zoo.make(name)
    objective = problem.objective(2, 3)
    curvatures = camber.collect(objective, *CURVATURES)
    found = evaluate(objective, [QuadraticForm(curvature, 0.25) for curvature in curvatures])
    for curvature, values in zip(curvatures, found, strict=True):
        assert_near(values, dense_form(problem, curvature, 0.25))


@pytest.mark.parametrize("name", ["piecewise_linear_cnn", "tied_table_and_positions", "huber_loss"])
@pytest.mark.parametrize("quantity", CURVATURES[:2], ids=repr)
def test_dampings_by_parameter_and_their_multiples_in_little_memory(name, quantity):
    problem = zoo.make(name)
    objective = problem.objective()
    curvature, shapes = camber.collect(objective, quantity), objective.layout.shapes
    damping = {name: 0.125 * (1 + i) for i, name in enumerate(shapes)}
    entries = flat({name: torch.full(shape, damping[name]) for name, shape in shapes.items()})
    forms = QuadraticForm(curvature, damping, [1, 4]), QuadraticForm(curvature, [*damping.values()])
    both, by_block = evaluate(objective, forms, memory=64)
    assert_near(by_block, dense_form(problem, curvature, entries))
    assert_near(both, torch.stack([dense_form(problem, curvature, m * entries) for m in (1, 4)], 1))


def test_refusals():
    objective = zoo.make("huber_loss").objective()
    joint, diagonal = camber.collect(objective, camber.KFLR(bias="joint"), camber.DiagGGN())
    with pytest.raises(camber.CamberError, match="share a block"):
        QuadraticForm(joint, {name: 1.0 + i for i, name in enumerate(diagonal)})
    with pytest.raises(camber.CamberError, match=r"no entry for 0\.bias"):
        QuadraticForm(diagonal, {"0.weight": 1.0})
    with pytest.raises(camber.CamberError, match="larger damping"):
        QuadraticForm(diagonal, -1e3)
