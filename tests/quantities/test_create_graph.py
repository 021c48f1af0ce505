"""Differentiable results, the noise scale and empty batches, against dense autograd in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import camber
from camber import collect


class Net(nn.Module):
    """With `plain`, the same function in operations that have derivatives of any order."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 3)
        self.unused = nn.Parameter(torch.ones(2))

    def forward(self, x, plain=False):
        if plain:
            h = self.first(x)
            h = (h - h.mean(-1, True)) / (h.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
            h = h * self.norm.weight + self.norm.bias
        else:
            h = checkpoint(lambda x: self.norm(self.first(x)), x, use_reentrant=False)
        return self.last(h.tanh())


def flat(tensors, lead=0):
    tensors = tensors.values() if isinstance(tensors, dict) else tensors
    return torch.cat([x.flatten(lead) for x in tensors], -1)


def derivative(value, inputs):
    if not value.requires_grad:
        return flat(map(torch.zeros_like, inputs))
    return flat(grad(value, inputs, create_graph=True, materialize_grads=True))


def own_loss(output, target):
    return (output.softmax(1) - F.one_hot(target, 3)).pow(2).sum(1).mean()


class Problem:
    def __init__(self, loss=F.cross_entropy, **options):
        self.model, self.x = Net().double(), torch.randn(6, 3).double().requires_grad_()
        self.y, self.loss = torch.tensor([0, 0, 0, 1, 0, 2]), loss
        self.decay = torch.tensor(0.1).double().requires_grad_()
        self.variables = [*self.model.parameters(), self.x, self.decay]
        self.objective = camber.Objective(
            self.model, loss, (self.x, self.y), penalty=self.penalty, micro_batch=4, **options
        )
        named = dict(self.model.named_parameters())
        self.chosen = [named[name] for name in self.objective.layout.shapes]
        self.output = self.model(self.x, plain=True)
        self.value = loss(self.output, self.y) + self.penalty(self.model)

    def penalty(self, model):
        return self.decay * model.last.weight.pow(4).sum()

    def rows(self):
        losses = (self.loss(f[None], y[None]) for f, y in zip(self.output, self.y, strict=True))
        return torch.stack([derivative(loss, self.chosen) for loss in losses])

    def hessian(self):
        return torch.stack(
            [derivative(g, self.chosen) for g in derivative(self.value, self.chosen)]
        )

    def ggn(self):
        J = torch.stack([derivative(f, self.chosen) for f in self.output.flatten()])
        slopes = derivative(self.loss(self.output, self.y), [self.output])
        return J.T @ torch.stack([derivative(g, [self.output]) for g in slopes]) @ J

    def check(self, found, expected, **tolerances):
        torch.testing.assert_close(found, expected, **tolerances)
        weights = torch.randn_like(expected)
        slopes = [
            grad((x * weights).sum(), self.variables, retain_graph=True, materialize_grads=True)
            for x in (found, expected)
        ]
        assert flat(slopes[1]).abs().max() > 1e-3
        torch.testing.assert_close(*slopes, **tolerances)


def dense_noise_scale(rows):
    noise, count = rows.var(0).sum(), len(rows)
    gram = rows @ rows.T
    return noise / ((gram.sum() - gram.trace()) / (count * (count - 1)))


@pytest.mark.parametrize("params", [None, "last"])
@pytest.mark.parametrize("loss", [F.cross_entropy, own_loss])
def test_first_order_quantities(loss, params):
    problem = Problem(loss, params=params)
    rows = problem.rows()
    limit = float(rows.detach().norm(dim=1).mean())
    clipped = rows * (limit / rows.norm(dim=1, keepdim=True)).clamp(max=1)
    cases = {
        camber.Loss(): (torch.clone, problem.value),
        camber.Gradient(): (flat, derivative(problem.value, problem.chosen)),
        camber.SampleGradients([5, 0]): (lambda x: flat(x, 1), rows[[5, 0]]),
        camber.SampleSquaredNorms(): (lambda x: sum(x.values()), rows.square().sum(1)),
        camber.SampleGram(): (torch.clone, rows @ rows.T),
        camber.ClippedGradient(limit): (flat, clipped.mean(0)),
        camber.SecondMoment(): (flat, rows.square().mean(0)),
        camber.Variance(): (flat, rows.var(0, correction=0)),
        camber.GradientNoiseScale(): (torch.clone, dense_noise_scale(rows)),
    }
    results = collect(problem.objective, *cases, create_graph=True)
    for result, (shaped, expected) in zip(results, cases.values(), strict=True):
        problem.check(shaped(result), expected)


@pytest.mark.parametrize("params", [None, "last"])
@pytest.mark.parametrize("kind", ["Hessian", "GGN"])
def test_eigenvalues_traces_and_solutions(kind, params):
    problem = Problem(params=params)
    A, dense = getattr(camber, kind)(problem.objective), getattr(problem, kind.lower())()
    close = {"rtol": 1e-5, "atol": 1e-6}
    top = camber.eigh(A, 2, create_graph=True).values
    problem.check(top, torch.linalg.eigvalsh(dense).flip(0)[:2], **close)
    problem.check(
        camber.trace((2 * A).damped(1), create_graph=True).value, 2 * dense.trace() + len(dense)
    )
    b = torch.randn(len(dense)).double()
    x = camber.solve(A, b, damping=dict.fromkeys(A.unflatten(b), 50), create_graph=True).x
    problem.check(1e3 * x, 1e3 * torch.linalg.solve(dense + 50 * torch.eye(len(b)), b), **close)
    last = camber.trace(A.block("last.bias"), create_graph=True).value
    problem.check(last, dense[-3:, -3:].trace())


@pytest.mark.slow
def test_a_sampled_trace_has_an_unbiased_gradient():
    problem = Problem(params="last")
    H, inputs = camber.Hessian(problem.objective), problem.chosen
    estimates = [camber.trace(H, 6, seed=seed, create_graph=True) for seed in range(25)]
    assert float(estimates[0]) == float(camber.trace(H, 6))
    slopes = torch.stack(
        [flat(grad(found.value, inputs, materialize_grads=True)) for found in estimates]
    )
    errors = slopes.mean(0) - derivative(problem.hessian().trace(), inputs)
    assert (errors.abs() <= 4 * slopes.std(0) / 5 + 1e-12).all()
    assert errors.norm() < 0.5 * slopes.mean(0).norm()


def test_the_sharpness_of_a_sum_under_batch_norm_has_the_slope_of_finite_differences():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 2)).double()
    a, b = (
        camber.Objective(
            model, nn.MSELoss(), (torch.randn(n, 3).double(), torch.randn(n, 2).double())
        )
        for n in (5, 6)
    )

    def sharpness(**options):
        return camber.eigh(camber.Hessian(a + 2 * b), **options).values[0]

    sharpness(create_graph=True).backward()
    step, values = 1e-6 * torch.randn_like(model[0].weight), []
    for change in (step, -2 * step):
        model[0].weight.data += change
        values.append(sharpness())
    assert float((model[0].weight.grad * step).sum()) == pytest.approx(
        float(values[0] - values[1]) / 2, rel=1e-5
    )
    assert model[1].num_batches_tracked == 0
    by_row = camber.Objective(model, a.loss, a.data.kept, coupled="approximate")
    with pytest.raises(camber.CamberError, match="affect each other"):
        collect(by_row, camber.Variance(), create_graph=True)


def test_the_ggn_of_a_model_with_two_losses_of_its_own():
    problem = Problem()

    def forward(model, batch):
        output = model(batch[0])
        return F.cross_entropy(output, batch[1]) + 0.3 * F.mse_loss(
            output[:, 0].sin(), batch[0][:, 0].detach()
        )

    objective = camber.Objective(problem.model, data=(problem.x, problem.y), forward=forward)
    J = torch.stack([derivative(f, problem.chosen) for f in problem.output[:, 0].sin()])
    expected = torch.linalg.eigvalsh(problem.ggn() + 0.1 * J.T @ J)[-1:]
    problem.check(
        camber.eigh(camber.GGN(objective), create_graph=True).values, expected, rtol=1e-5, atol=1e-6
    )


def test_implicit_hypergradient_of_ridge_regression():
    x, y, z, t = (torch.randn(8, size).double() for size in (3, 1, 3, 1))
    decay = torch.tensor(0.3).double().requires_grad_()
    best = torch.linalg.solve(x.T @ x / 8 + decay * torch.eye(3), x.T @ y / 8)
    model = nn.Linear(3, 1, bias=False).double()
    model.weight.data = best.detach().T.clone()
    train = camber.Objective(
        model, nn.MSELoss(), (x, y), penalty=lambda m: decay * m.weight.square().sum()
    )
    outer = collect(camber.Objective(model, nn.MSELoss(), (z, t)), camber.Gradient())
    direction = camber.solve(camber.Hessian(train), outer).x["weight"]
    inner = collect(train, camber.Gradient(), create_graph=True)["weight"]
    torch.testing.assert_close(grad(inner, decay, -direction), grad(F.mse_loss(z @ best, t), decay))


def test_a_product_on_a_computed_loss():
    problem = Problem()
    vectors = [torch.randn_like(p) for p in problem.chosen]
    found = camber.hessian_vector_product(problem.value, problem.chosen, vectors, create_graph=True)
    problem.check(flat(found), problem.hessian() @ flat(vectors))
    fused = problem.model(problem.x).square().sum()
    with pytest.raises(camber.CamberError, match="third derivative of NativeLayerNorm"):
        camber.hessian_vector_product(fused, problem.chosen, vectors, create_graph=True)


def test_what_has_no_differentiable_form_is_refused():
    objective = Problem().objective
    with pytest.raises(camber.CamberError, match="DiagGGN takes no create_graph"):
        collect(objective, camber.DiagGGN(), create_graph=True)
    for A in (collect(objective, camber.KFAC()), camber.GGN(objective, samples=1)):
        with pytest.raises(camber.CamberError, match="not differentiable in the parameters"):
            camber.eigh(A, create_graph=True)
    model, batch = (
        nn.Sequential(nn.Linear(3, 3), nn.LogSoftmax(1)),
        (torch.randn(3, 3), torch.arange(3)),
    )
    with pytest.raises(camber.CamberError, match="last log-softmax"):
        camber.eigh(camber.GGN(camber.Objective(model, nn.NLLLoss(), batch)), create_graph=True)
    fisher = camber.FisherLoss(lambda logits: torch.distributions.Categorical(logits=logits))
    with pytest.raises(camber.CamberError, match="FisherLoss"):
        camber.eigh(camber.Hessian(camber.Objective(model, fisher, batch)), create_graph=True)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_noise_scale_does_not_depend_on_the_reduction_or_the_batches(reduction):
    problem = Problem()
    data = list(zip(problem.x.detach().split(4), problem.y.split(4), strict=True))
    objective = camber.Objective(problem.model, nn.CrossEntropyLoss(reduction=reduction), data)
    found = collect(objective, camber.GradientNoiseScale())
    torch.testing.assert_close(found, dense_noise_scale(problem.rows()))
    alone = camber.Objective(problem.model, objective.loss, (problem.x[:1], problem.y[:1]))
    with pytest.raises(camber.CamberError, match="two samples"):
        collect(alone, camber.GradientNoiseScale())


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_clipped_gradient_of_an_empty_batch_is_zero(reduction):
    model, batch = nn.Linear(4, 3), [torch.zeros(0, 4), torch.zeros(0).long()]
    objective = camber.Objective(model, nn.CrossEntropyLoss(reduction=reduction), batch)
    zeros = {name: torch.zeros_like(p) for name, p in model.named_parameters()}
    torch.testing.assert_close(collect(objective, camber.ClippedGradient(1.0)), zeros)
    with pytest.raises(camber.CamberError, match="empty"):
        collect(objective, camber.ClippedGradient(1.0), camber.Loss())
