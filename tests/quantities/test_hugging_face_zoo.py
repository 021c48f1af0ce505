"""Every operator and quantity on models under their own loss, with the data in unequal batches."""

from functools import cache, partial

import pytest
import torch

import camber
from tests import hugging_face_zoo as zoo, reference
from tests.reference import cut, flat

pytestmark = pytest.mark.slow
every_problem = pytest.mark.parametrize("name", zoo.PROBLEMS)
assert_near = partial(reference.assert_near, tolerance=2e-5)  # Parts of the models run in float32.


@cache
def make(name):
    return zoo.make(zoo.PROBLEMS[name])


def direction(problem):
    return torch.randn_like(problem.gradient)


@every_problem
def test_products(name):
    problem = make(name)
    objective, vector, each = problem.objective(1, 3), direction(problem), problem.sample_gradients
    assert all(path.fast for path in camber.explain(objective).values())
    assert all(path.fast for path in camber.explain(problem.objective()).values())
    assert_near(camber.collect(objective, camber.Loss()), problem.result.loss.detach())
    assert_near(camber.Hessian(objective) @ vector, problem.hessian_times(vector))
    assert_near(camber.GGN(objective) @ vector, problem.ggn @ vector)
    assert_near(camber.EmpiricalFisher(objective) @ vector, each.T @ (each @ vector) / zoo.N)


@every_problem
@pytest.mark.parametrize("batching", [{"sizes": (3, 1)}, {"sizes": (), "micro_batch": 2}], ids=str)
def test_statistics(name, batching):
    problem = make(name)
    objective = problem.objective(*batching["sizes"], micro_batch=batching.get("micro_batch"))
    expected = problem.sample_gradients
    bound = float(expected.norm(dim=1).median())
    losses, gradient, each, gram, clipped, variance = camber.collect(
        objective,
        camber.SampleLosses(),
        camber.Gradient(),
        camber.SampleGradients(),
        camber.SampleGram(),
        camber.ClippedGradient(bound),
        camber.Variance(),
    )
    assert_near(losses, problem.sample_losses.detach())
    assert_near(flat(gradient), problem.gradient.detach())
    assert_near(flat(each, 1), expected)
    assert_near(gram, expected @ expected.T)
    assert_near(flat(clipped), (bound / expected.norm(dim=1)).clamp(max=1) @ expected / zoo.N)
    assert_near(flat(variance), expected.var(0, correction=0))
    # Alone, these take their own shortcuts.
    norms, second = (camber.SampleSquaredNorms(), camber.SecondMoment())
    assert_near(sum(camber.collect(objective, norms).values()), expected.square().sum(1))
    assert_near(flat(camber.collect(objective, second)), expected.square().mean(0))
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient.detach())


@every_problem
def test_curvature(name):
    problem = make(name)
    diagonal, root, kflr, ekfac, hessian = camber.collect(
        problem.objective(1, 3),
        camber.DiagGGN(),
        camber.SqrtGGN(),
        camber.KFLR(),
        camber.EKFAC(None),
        camber.DiagHessian(),
    )
    vectors = flat(root, 2).flatten(0, 1)
    assert_near(flat(diagonal), problem.ggn.diagonal())
    assert_near(vectors.T @ vectors, problem.ggn)
    assert_near(torch.as_tensor(ekfac.trace()), problem.ggn.trace())
    assert_near(kflr.to_dense(), camber.collect(problem.objective(), camber.KFLR()).to_dense())
    units = torch.eye(len(problem.ggn), dtype=torch.float64)[::7]
    assert_near(flat(hessian)[::7], torch.stack([problem.hessian_times(u) @ u for u in units]))


@pytest.mark.parametrize("has_mask", [True, False])
def test_each_expert_has_the_block_of_a_linear_map_on_its_own_tokens(has_mask):
    problem = zoo.make(zoo.mixtral)
    if not has_mask:
        del problem.batch["attention_mask"]
    experts, seen = problem.twin.model.layers[0].mlp.experts, []
    experts.register_forward_pre_hook(lambda _, arguments: seen.extend(arguments))
    is_predicting = torch.nn.functional.pad(problem.batch["labels"][:, 1:] >= 0, (0, 1)).flatten()
    assert problem.result is not None
    rows, choices = (x.detach()[is_predicting] for x in seen[:2])
    for sizes in [(), (1, 1, 2)]:
        kflr = camber.collect(problem.objective(*sizes, params="*gate_up_proj"), camber.KFLR())
        assert len(kflr.parts) == 3
        for expert, block in enumerate(kflr.parts):
            own = rows[(choices == expert).any(1)]
            # Each O × O part of B ⊗ A is a multiple of A.
            corner = kflr.to_dense()[block.run.start :, block.run.start :][:4, :4]
            assert_near(corner / corner.trace(), own.T @ own / own.square().sum())


def test_a_shared_projection_has_a_kronecker_block():
    objective = make("shared_projections").objective(1, 3, params="*_proj.*")
    for bias in ("separate", "joint"):
        kflr = camber.collect(objective, camber.KFLR(bias=bias))
        assert all(b.kind == "kronecker" for name, b in kflr.blocks.items() if "weight" in name)
        assert len(kflr.parts) == (6 if bias == "separate" else 3)


@pytest.fixture(scope="module")
def balanced():
    return zoo.make(partial(zoo.mixtral, output_router_logits=True, router_aux_loss_coef=0.5))


@pytest.mark.parametrize("coupled", ["refuse", "approximate"])
def test_a_routers_term_is_in_the_loss_and_its_derivatives_and_not_in_the_ggn(balanced, coupled):
    objective, vector = balanced.objective(3, 1, coupled=coupled), direction(balanced)
    parts = cut(balanced.batch, 3, 1)
    counts = [(part["labels"][:, 1:] >= 0).sum() for part in parts]
    loss = sum(n * balanced.run(x).loss for n, x in zip(counts, parts, strict=True)) / sum(counts)
    gradient = balanced.slope(loss, create_graph=True)
    assert_near(camber.collect(objective, camber.Loss()), loss.detach())
    assert_near(flat(camber.collect(objective, camber.Gradient())), gradient.detach())
    assert_near(camber.Hessian(objective) @ vector, balanced.slope(gradient @ vector))
    assert_near(camber.GGN(objective) @ vector, balanced.ggn @ vector)
    assert_near(flat(camber.collect(objective, camber.DiagGGN())), balanced.ggn.diagonal())
    router = balanced.objective(3, 1, coupled=coupled, params="*gate.weight")
    dense = camber.Hessian(router).to_dense()
    assert_near(flat(camber.collect(router, camber.DiagHessian())), dense.diagonal())


def test_per_sample_results_with_a_routers_term_follow_coupled(balanced):
    for quantity in (camber.SampleGradients(), camber.SampleLosses(), camber.KFAC(empirical=True)):
        with pytest.raises(camber.CamberError, match='coupled="approximate"'):
            camber.collect(balanced.objective(), quantity)
    objective = balanced.objective(coupled="approximate")
    each, losses = camber.collect(objective, camber.SampleGradients(), camber.SampleLosses())
    assert_near(flat(each, 1).mean(0), balanced.gradient.detach())
    assert_near(losses.mean(), balanced.result.loss.detach())
    assert all(path.fast for path in camber.explain(objective).values())


def test_a_term_that_the_user_adds_is_not_taken_for_a_routers(balanced):
    def forward(model, batch):
        result = model(**batch)
        return result.loss + result.logits.cosh().mean()

    with pytest.raises(camber.CamberError, match="linear combination"):
        camber.GGN(balanced.objective(forward=forward)) @ direction(balanced)


@pytest.mark.parametrize("name", ["mixtral", "question_answering"])
def test_with_checkpointing(name):
    problem = zoo.make(zoo.PROBLEMS[name])
    vector, each = direction(problem), problem.sample_gradients
    problem.model.gradient_checkpointing_enable()
    for module in problem.model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    objective = problem.objective(1, 3)
    assert_near(camber.Hessian(objective) @ vector, problem.hessian_times(vector))
    assert_near(camber.GGN(objective) @ vector, problem.ggn @ vector)
    gradients, diagonal = camber.collect(objective, camber.SampleGradients(), camber.DiagGGN())
    assert_near(flat(gradients, 1), each)
    assert_near(flat(diagonal), problem.ggn.diagonal())
