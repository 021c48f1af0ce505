"""Derivatives of the results after `backward(create_graph=True)`, against finite differences."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camber import CamberError
from camber.compat.backpack import backpack, extend, extensions as ext
from tests.compat.references import close, hessian_block, slope
from tests.compat.test_backpack_models import (
    LABELS,
    REALS,
    WEIGHTS,
    N,
    Net,
    Quartic,
    checkpointed,
    mlp,
    normalised,
    resnet,
    reused,
    transformer,
    vectors,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")

Y = LABELS.clamp(min=0)
FIRST_ORDER = [ext.BatchGrad(), ext.BatchL2Grad(), ext.SumGradSquared(), ext.Variance()]
GGN = [ext.DiagGGNExact(), ext.BatchDiagGGNExact(), ext.SqrtGGNExact([2, 0, 2])]
SAMPLED = [ext.DiagGGNMC(2), ext.BatchDiagGGNMC(), ext.SqrtGGNMC(2), ext.KFAC(2)]
HESSIAN = [ext.DiagHessian(), ext.BatchDiagHessian(), ext.HMP(), ext.GGNMP()]


def cross_entropy(output):
    return extend(nn.CrossEntropyLoss())(output, Y)


def scores(model, x, loss, extensions, create_graph):
    """For each extension, a fixed weighted sum of all entries of its results."""
    torch.manual_seed(0)
    with backpack(*extensions):
        torch.autograd.grad(loss(model(x)), list(model.parameters()), create_graph=create_graph)

    def weights(like):
        return torch.arange(1, like.numel() + 1).to(like).sin().view(like.shape)

    def score(parameter, extension):
        result = getattr(parameter, extension.savefield)
        result = result(weights(parameter)) if callable(result) else result
        parts = result if isinstance(result, list) else [result]
        assert create_graph or not any(part.requires_grad for part in parts)
        return sum((part * weights(part)).sum() for part in parts)

    return torch.stack([sum(score(p, e) for p in model.parameters()) for e in extensions])


def assert_derivatives(model, x, loss, extensions):
    model = extend(model.double())
    leaves = [*model.parameters(), *([x.requires_grad_()] if x.is_floating_point() else [])]
    steps = [1e-6 * torch.randn_like(leaf) for leaf in leaves]
    found, changes = scores(model, x, loss, extensions, True), []
    close(found.detach(), scores(model, x, loss, extensions, False), 1e-13)
    for score in found:
        slopes = torch.autograd.grad(score, leaves, retain_graph=True, materialize_grads=True)
        changes.append(sum((g * step).sum() for g, step in zip(slopes, steps, strict=True)))

    def moved(by):
        for leaf, step in zip(leaves, steps, strict=True):
            leaf.data.add_(step, alpha=by)
        return scores(model, x, loss, extensions, False)

    expected = (moved(1) - moved(-2)) / 2
    torch.testing.assert_close(torch.stack(changes), expected, rtol=1e-5, atol=1e-12)


def norms():
    layers = nn.Conv1d(2, 4, 2), nn.GroupNorm(2, 4), nn.PReLU(), nn.InstanceNorm1d(4, affine=True)
    model = nn.Sequential(*layers, nn.LayerNorm(3), nn.Flatten(), nn.RMSNorm(12), nn.Linear(12, 3))
    return model, torch.randn(N, 2, 4).double()


def batch_norm_first():
    return nn.Sequential(nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3)), vectors()


def convolutional():
    layers = nn.Conv2d(2, 2, 2, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3)), torch.randn(N, 2, 3, 3).double()


def sequences():
    def run(m, x):
        return m.head(m.norm(m.table(x)).tanh()).mean(1)

    model = Net(run, table=nn.Embedding(4, 3), norm=nn.LayerNorm(3), head=nn.Linear(3, 3))
    return model, torch.randint(4, (N, 2))


@pytest.mark.parametrize(
    "build",
    [
        resnet,
        reused,
        normalised,
        batch_norm_first,
        pytest.param(checkpointed, marks=pytest.mark.slow),
        pytest.param(norms, marks=pytest.mark.slow),
        pytest.param(transformer, marks=pytest.mark.slow),
    ],
)
def test_any_model(build):
    assert_derivatives(*build(), cross_entropy, FIRST_ORDER + GGN)


@pytest.mark.parametrize("build", [convolutional, sequences, reused])
def test_kronecker_factors(build):
    assert_derivatives(*build(), cross_entropy, [ext.KFLR(), ext.KFAC()])


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Sigmoid])
def test_the_hessian_with_a_penalty(activation):
    model = nn.Sequential(nn.Linear(3, 2), activation(), nn.Linear(2, 3))
    assert_derivatives(model, vectors(), cross_entropy, HESSIAN)

    def penalised(output):
        return cross_entropy(output) + model[2].bias.pow(4).sum()

    assert_derivatives(model, vectors(), penalised, [ext.BatchGrad([1]), *HESSIAN])


LOSSES = {
    "weighted": lambda z: extend(nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1))(z, LABELS),
    "two": lambda z: cross_entropy(z) / 2 + extend(nn.MSELoss())(z.sin(), REALS),
    "binary": lambda z: extend(nn.BCEWithLogitsLoss(pos_weight=WEIGHTS))(z, REALS),
    "link": lambda z: extend(nn.NLLLoss())(z.log_softmax(1), LABELS),
    "masked": lambda z: cross_entropy(F.pad(z, (0, 1), value=-torch.inf)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_known_loss(name):
    assert_derivatives(mlp(), vectors(), LOSSES[name], [*FIRST_ORDER, *GGN, *SAMPLED, ext.KFLR()])


def test_a_penalty_on_a_head_reaches_the_features():
    """As in Fishr: only the head is extended, and the body has a BatchNorm in training mode."""
    body, head, x = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double(), mlp(), vectors()
    features = body(x)
    losses = F.cross_entropy(head(features), Y, reduction="none")
    rows = [torch.autograd.grad(loss, head[0].weight, create_graph=True)[0] for loss in losses]
    with backpack(ext.BatchGrad()):
        losses.sum().backward(inputs=list(head.parameters()), create_graph=True)
    found, expected = (
        torch.autograd.grad(own.var(0).sum(), [features, body[0].weight], retain_graph=True)
        for own in (head[0].weight.grad_batch, torch.stack(rows))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("extension", [ext.HMP, ext.GGNMP, ext.PCHMP])
def test_products_are_differentiable_in_the_vector(extension, create_graph):
    model, x = mlp(), vectors()
    bias, v = model[2].bias, torch.randn(3).double().requires_grad_()
    with backpack(extension()):
        cross_entropy(model(x)).backward(create_graph=create_graph)
        product = getattr(bias, extension().savefield)(v)
    block = hessian_block(F.cross_entropy(model(x), Y), bias)
    close(torch.autograd.grad(v @ product / 2, v)[0], block @ v.detach())


@pytest.mark.parametrize("has_norm", [False, True])
def test_a_second_derivative_is_right_or_refused(has_norm):
    middle = nn.LayerNorm(3) if has_norm else nn.Tanh()
    model, x = extend(nn.Sequential(nn.Linear(3, 3), middle).double()), vectors().requires_grad_()
    with backpack(ext.BatchL2Grad()):
        cross_entropy(model(x)).backward(create_graph=True)
    shares = F.cross_entropy(model(x), Y, reduction="none") / N
    expected = sum(slope(share, model[0].weight).square().sum() for share in shares)
    found = model[0].weight.batch_l2.sum()
    close(slope(found, x), slope(expected, x).detach())
    if has_norm:
        with pytest.raises(CamberError, match="twice"):
            hessian_block(found, x)
    else:
        close(hessian_block(found, x), hessian_block(expected, x))


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("autocast", [False, True])
def test_lower_precision(samples, autocast, device):
    (model, x), extensions, found = convolutional(), [*FIRST_ORDER, ext.KFLR(), *HESSIAN], []
    for dtype in (torch.float64, torch.float32):
        model, inputs = extend(model.to(dtype)), x[:samples].to(dtype).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, autocast and dtype == torch.float32):
            total = scores(model, inputs, extend(SecondClass()), extensions, True).sum()
        found.append(torch.autograd.grad(total, inputs)[0].double())
    close(found[1], found[0], 0.2 if autocast else 1e-3)


class SecondClass(nn.CrossEntropyLoss):
    def forward(self, output):
        return super().forward(output, torch.ones_like(output[:, 0], dtype=torch.long))


class Once(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, g: 2 * g))


def variable():
    return torch.ones((), dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize(
    ("extension", "loss", "gradient", "message"),
    [
        (ext.KFRA(), cross_entropy, None, "batch averages"),
        (ext.DiagGGNExact(), lambda z: extend(Quartic())(z, REALS), None, "loss"),
        (ext.DiagGGNExact(), lambda z: variable() * cross_entropy(z), None, "factor"),
        (ext.BatchGrad(), cross_entropy, variable(), "gradient"),
        (ext.BatchGrad(), lambda z: cross_entropy(Once.apply(z)), None, "once_differentiable"),
        (ext.DiagHessian(), lambda z: cross_entropy(F.layer_norm(z, [3])), None, "third"),
    ],
)
def test_what_has_no_formula_keeps_its_value_and_refuses_its_derivative(
    extension, loss, gradient, message
):
    model, x, results = mlp(), vectors(), []
    for create_graph in (False, True):
        with backpack(extension):
            loss(model(x)).backward(gradient, create_graph=create_graph)
        results.append(getattr(model[0].bias, extension.savefield)[0])
    close(results[1].detach(), results[0])
    with pytest.raises(CamberError, match=message):
        (results[1].sum() + model[0].bias.sum()).backward()
