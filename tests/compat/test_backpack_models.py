"""Models and losses on which BackPACK fails or errs, against plain autograd."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import camber
from camber import CamberError
from camber.compat.backpack import backpack, extend, extensions as ext
from camber.compat.backpack.utils.kroneckers import kfacs_to_mat
from tests.compat.references import close, ggn_block, hessian_block, sample_gradients

N = 4


class Net(nn.Module):
    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.run(self, x)


def images():
    return torch.randn(N, 2, 3, 3).double()


def vectors():
    return torch.randn(N, 3).double()


def resnet():
    def run(m, x):
        out = m.norm(m.first(x))
        out = m.second(m.relu(out))
        out += x
        return m.head(m.relu(out).mean((2, 3)))

    first = nn.Conv2d(2, 2, 3, padding="same", padding_mode="circular")
    layers = {"norm": nn.BatchNorm2d(2), "relu": nn.ReLU(inplace=True), "head": nn.Linear(2, 3)}
    return Net(run, first=first, second=nn.Conv2d(2, 2, 1, groups=2), **layers).eval(), images()


def transformer():
    def run(m, x):
        return m.block(m.table(x) + m.places(torch.arange(2))).mean(1) @ m.table.weight.T

    block = nn.TransformerEncoderLayer(4, 2, 4, 0.0, batch_first=True)
    model = Net(run, table=nn.Embedding(3, 4), places=nn.Embedding(2, 4), block=block)
    return model, torch.randint(3, (N, 2))


def reused():
    return Net(lambda m, x: m.layer(m.layer(x).tanh()), layer=nn.Linear(3, 3)), vectors()


def normalised():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    return nn.Sequential(layer, nn.GELU(), nn.Linear(3, 3)), vectors()


def checkpointed():
    inner = nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 3))
    return Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner), vectors()


def sequence_first():
    model = Net(lambda m, x: m.rnn(x)[1][0], rnn=nn.GRU(2, 3))
    return model, torch.randn(2, N, 2).double()


def assert_second_order(model, output, loss_of, value):
    """`value` is the extended form of `loss_of(output)`, and both have graphs."""
    chosen = ext.DiagGGNExact(), ext.DiagHessian(), ext.SqrtGGNExact(), ext.HMP(), ext.GGNMP()
    with backpack(*chosen):
        value.backward()
    for p in model.parameters():
        G, H = ggn_block(loss_of, output, p), hessian_block(loss_of(output), p)
        roots, v = p.sqrt_ggn_exact.flatten(0, 1).flatten(1), torch.randn_like(p)
        close(p.diag_ggn_exact.flatten(), G.diag())
        close(p.diag_h.flatten(), H.diag())
        close(roots.T @ roots, G)
        close(p.ggnmp(v).flatten(), G @ v.flatten())
        close(p.hmp(v).flatten(), H @ v.flatten())


@pytest.mark.parametrize(
    "build", [resnet, transformer, reused, normalised, checkpointed, sequence_first]
)
@pytest.mark.usefixtures("_without_cudnn")
def test_any_model(build):
    model, x = build()
    model, y = extend(model.double(), use_converter=True), torch.randint(3, (N,))
    loss = extend(nn.CrossEntropyLoss())
    with backpack(ext.BatchGrad(), ext.Variance(), ext.BatchDiagHessian(), ext.KFLR()):
        loss(model(x), y).backward()
    with sdpa_kernel(SDPBackend.MATH):
        output = model(x)
    if build is normalised:  # the fused kernel's second derivative is no reference
        weight = model[0].parametrizations.weight
        g, v = weight.original0, weight.original1
        output = model[2](model[1](F.linear(x, g * v / v.norm(dim=1, keepdim=True), model[0].bias)))
    shares = F.cross_entropy(output, y, reduction="none") / N
    for p in model.parameters():
        close(p.grad_batch, sample_gradients(shares, p))
        close(p.variance, p.grad_batch.var(0, correction=0))
        close(p.diag_h_batch[1].flatten(), hessian_block(shares[1], p).diag())
        assert kfacs_to_mat(p.kflr).shape == (p.numel(), p.numel())
    assert_second_order(model, output, lambda z: F.cross_entropy(z, y), loss(model(x), y))


def mlp(outputs=3):
    return extend(nn.Sequential(nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, outputs)).double())


LABELS, REALS = torch.tensor([0, -100, 2, 1]), torch.linspace(0, 1, 3 * N).view(N, 3).double()
WEIGHTS = torch.tensor([1.0, 2.0, 0.5]).double()


class Quartic(nn.Module):
    def forward(self, output, target):
        return (output - target).pow(4).mean()


LOSSES = {
    "ignored and weighted": lambda e, z: e(nn.CrossEntropyLoss(WEIGHTS))(z, LABELS),
    "scaled": lambda e, z: e(nn.CrossEntropyLoss())(z, LABELS) / 8,
    "two": lambda e, z: (
        e(nn.CrossEntropyLoss())(z, LABELS) + 3 * e(nn.MSELoss())(z[:, 0], REALS[:, 0])
    ),
    "unreduced": lambda e, z: e(nn.CrossEntropyLoss(reduction="none"))(z, LABELS) @ REALS[:, 1],
    "own module": lambda e, z: e(Quartic())(z, REALS),
    "link": lambda e, z: e(nn.NLLLoss())(z.log_softmax(1), LABELS),
    "flattened": lambda e, z: e(nn.BCEWithLogitsLoss())(z.T.flatten(), REALS.flatten()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss(name):
    model, x, loss = mlp(), vectors(), LOSSES[name]
    assert_second_order(model, model(x), lambda z: loss(lambda m: m, z), loss(extend, model(x)))


@settings(max_examples=8)
@given(samples=st.integers(1, 5), positions=st.integers(1, 3), shuffled=st.booleans())
def test_positions_folded_into_the_loss(samples, positions, shuffled):
    torch.manual_seed(0)
    model, x = mlp(), torch.randn(samples, positions, 3).double()
    y, count = torch.randint(3, (samples, positions)), samples * positions
    order = torch.randperm(count) if shuffled and positions > 1 else torch.arange(count)
    value = extend(nn.CrossEntropyLoss())(model(x).view(-1, 3)[order], y.flatten()[order])
    with backpack(ext.BatchGrad(), ext.BatchDiagGGNExact()):
        value.backward()
    output = model(x)
    shares = F.cross_entropy(output.mT, y, reduction="none").sum(1) / count
    for p in model.parameters():
        close(p.grad_batch, sample_gradients(shares, p))
        for n in range(samples):
            block = ggn_block(lambda z, n=n: F.cross_entropy(z, y[n]) / samples, output[n], p)
            close(p.diag_ggn_exact_batch[n].flatten(), block.diag())


def test_a_penalty_enters_the_hessian_alone():
    model, x, y = mlp(), vectors(), LABELS.clamp(min=0)

    def penalty():
        return 0.1 * sum(p.pow(4).sum() for p in model.parameters())

    with backpack(ext.BatchGrad(), ext.DiagGGNExact(), ext.DiagHessian(), ext.HMP()):
        (2 * (extend(nn.CrossEntropyLoss())(model(x), y) + penalty())).backward()
    for p in model.parameters():
        H = 2 * hessian_block(F.cross_entropy(model(x), y) + penalty(), p)
        close(p.grad_batch.sum(0), p.grad - 0.8 * p.detach() ** 3)
        close(
            p.diag_ggn_exact.flatten(),
            2 * ggn_block(lambda z: F.cross_entropy(z, y), model(x), p).diag(),
        )
        close(p.diag_h.flatten(), H.diag())
        close(p.hmp(torch.ones_like(p)).flatten(), H.sum(1))


def test_batch_norm_in_training_mode_is_exact_in_second_order():
    model = nn.Sequential(
        nn.Linear(3, 2, bias=False), nn.BatchNorm1d(2), nn.Tanh(), nn.Linear(2, 3)
    )
    model, x, loss = extend(model.double()), vectors(), extend(nn.MSELoss())
    assert_second_order(model, model(x), lambda z: F.mse_loss(z, REALS), loss(model(x), REALS))
    with pytest.raises(CamberError, match="training mode"), backpack(ext.KFAC()):
        loss(model(x), REALS).backward()


@pytest.mark.parametrize(("modify", "function"), [("clip", torch.relu), ("abs", torch.abs)])
def test_pchmp_follows_its_definition(modify, function):
    model, x = mlp(), vectors()
    with backpack(ext.PCHMP(modify=modify)):
        extend(nn.MSELoss())(model(x), REALS).backward()
    hidden = model[1](model[0](x))
    delta = torch.autograd.grad(F.mse_loss(model[2](hidden), REALS), hidden)[0]
    residual = function(-2 * hidden * (1 - hidden**2) * delta).sum(0).detach()
    block = ggn_block(lambda z: F.mse_loss(z, REALS), model(x), model[0].bias) + residual.diag()
    close(model[0].bias.pchmp(torch.eye(2).double()), block)


@pytest.mark.parametrize("extension", [ext.KFLR, ext.KFRA])
def test_factors_of_one_sample_are_exact(extension):
    layers = nn.Embedding(4, 3), nn.Flatten(), nn.LayerNorm(3), nn.Linear(3, 3)
    model, x, y = extend(nn.Sequential(*layers).double()), torch.tensor([[2]]), LABELS[:1]
    with backpack(extension()):
        extend(nn.CrossEntropyLoss())(model(x), y).backward()
    for p in model.parameters():
        block = ggn_block(lambda z: F.cross_entropy(z, y), model(x), p)
        close(kfacs_to_mat(getattr(p, extension().savefield)), block)


def test_factors_of_weights_in_other_layouts():
    def run(m, x):
        hidden = m.grouped(x).flatten(1) @ m.cube.flatten(1)
        return hidden.tanh() @ m.columns

    weights = {"cube": torch.randn(4, 2, 2), "columns": torch.randn(4, 3)}
    weights = {name: nn.Parameter(weight) for name, weight in weights.items()}
    model = extend(Net(run, grouped=nn.Conv1d(2, 4, 2, groups=2), **weights).double())
    x, y = torch.randn(1, 2, 2).double(), LABELS[:1]
    with backpack(ext.KFLR()):
        extend(nn.CrossEntropyLoss())(model(x), y).backward()
    for p in (model.cube, model.columns, model.grouped.weight):
        block = ggn_block(lambda z: F.cross_entropy(z, y), model(x), p)
        if p is model.grouped.weight:  # the groups are taken apart
            block = torch.block_diag(block[:4, :4], block[4:, 4:])
        close(kfacs_to_mat(p.kflr), block)


def test_a_linear_layer_over_positions_gets_the_expanded_factors():
    model, x, y = mlp(), torch.randn(N, 2, 3).double(), torch.randn(N, 2, 3).double()
    with backpack(ext.KFLR(), ext.KFRA()):
        extend(nn.MSELoss())(model(x), y).backward()
    last = model[2].weight
    block = ggn_block(lambda z: F.mse_loss(z, y), model(x), last)
    close(kfacs_to_mat(last.kflr), block)
    close(kfacs_to_mat(last.kfra), block)


@pytest.mark.parametrize("strategies", [("sum", "average"), ("exact", "sqrt")])
def test_hbp_with_the_mean_input(strategies):
    model, x = mlp(), vectors()
    with backpack(ext.HBP("ggn", *strategies, "E(J^T) E(H) E(J)")):
        extend(nn.MSELoss())(model(x), REALS).backward()
    close(model[0].weight.hbp[1], x.mean(0).outer(x.mean(0)))


def test_an_extended_model_serves_an_objective():
    model, data = mlp(), (vectors(), REALS)
    with backpack(ext.DiagGGNExact()):
        extend(nn.MSELoss())(model(data[0]), data[1]).backward()
    objective = camber.Objective(model, extend(nn.MSELoss()), data)
    for name, diagonal in camber.collect(objective, camber.DiagGGN()).items():
        close(diagonal, model.get_parameter(name).diag_ggn_exact)
