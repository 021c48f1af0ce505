"""The hessian-eigenthings interface against dense matrices."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from camber import CamberError, ConvergenceWarning
from camber.compat.hessian_eigenthings import compute_hessian_eigenthings
from camber.compat.hessian_eigenthings.hvp_operator import HVPOperator
from camber.compat.hessian_eigenthings.lanczos import lanczos
from camber.compat.hessian_eigenthings.operator import LambdaOperator
from camber.compat.hessian_eigenthings.power_iter import deflated_power_iteration, power_iteration
from tests.compat.references import close, jacobian, slope


@pytest.fixture
def problem(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")  # for `use_gpu`
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))
    x, y = torch.randn(18, 3), torch.randint(3, (18,))
    return model, x, y, DataLoader(TensorDataset(x, y), 8)


def dense(model, x, y, criterion=F.cross_entropy):
    loss = criterion(model(x), y)
    gradient = torch.cat([slope(loss, p).flatten() for p in model.parameters()])
    return torch.cat([jacobian(gradient, p) for p in model.parameters()], 1)


@pytest.mark.parametrize(("mode", "dtype"), [("power_iter", np.float64), ("lanczos", np.float32)])
def test_top_pairs_of_uneven_batches(problem, mode, dtype):
    model, x, y, loader = problem
    values, vectors = compute_hessian_eigenthings(
        model, loader, nn.CrossEntropyLoss(), 3, mode=mode, max_samples=5
    )
    H = dense(model, x, y).numpy()
    expected = np.sort(sorted(np.linalg.eigvalsh(H), key=abs)[-3:])
    assert (values.dtype, vectors.dtype, vectors.shape) == (dtype, np.float32, (3, 31))
    np.testing.assert_allclose(values, expected if mode == "lanczos" else expected[::-1], 1e-4)
    np.testing.assert_allclose(vectors @ H, values[:, None] * vectors, atol=2e-4)
    assert all(p.grad is None for p in model.parameters())


def test_products_follow_the_batches_and_the_parameters(problem):
    model, x, y, loader = problem
    v, cyclic = torch.randn(31), HVPOperator(model, loader, F.cross_entropy, full_dataset=False)
    for rows in (slice(0, 8), slice(8, 16), slice(16, 18), slice(0, 8)):
        close(cyclic.apply(v), dense(model, x[rows], y[rows]) @ v, 1e-5)
    gradient = torch.autograd.grad(cyclic.prepare_grad() @ v, model[2].bias)[0]
    close(gradient, (dense(model, x[8:16], y[8:16]) @ v)[-3:], 1e-5)
    summed = HVPOperator(model, loader, nn.CrossEntropyLoss(reduction="sum"))
    for _ in range(2):
        close(summed.apply(v), dense(model, x, y) @ v * 18 / 3, 1e-5)
        model[0].weight.data *= 2


class OwnGradient(HVPOperator):
    def prepare_grad(self):
        try:
            x, y = next(self.dataloader_iter)
        except StopIteration:
            self.dataloader_iter = iter(self.dataloader)
            x, y = next(self.dataloader_iter)
        loss = self.criterion(2 * self.model(x), y)
        slopes = torch.autograd.grad(loss, self.model.parameters(), create_graph=self.twice)
        return torch.cat([g.flatten() for g in slopes])

    twice = True


class Delegating(HVPOperator):
    def prepare_grad(self):
        return 2 * super().prepare_grad()


@pytest.mark.parametrize(
    "criterion",
    [nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2])), lambda z, y: (z[:, 0] - y).pow(4).mean()],
)
def test_a_subclass_with_its_own_gradient(problem, criterion):
    model, x, y, loader = problem
    operator, v = OwnGradient(model, loader, criterion), torch.randn(31)
    for _ in range(2):
        close(operator.apply(v), dense(model, x, y, lambda z, y: criterion(2 * z, y)) @ v, 1e-5)
    close(
        Delegating(model, loader, criterion).apply(v), 2 * dense(model, x, y, criterion) @ v, 1e-5
    )
    operator.twice = False
    with pytest.raises(CamberError, match="create_graph"):
        operator.apply(v)


class Underscored(HVPOperator):
    twice, _prepare_grad = True, OwnGradient.prepare_grad


class Damped(HVPOperator):
    def _apply_batch(self, vec):
        return super()._apply_batch(vec) + 3 * vec


class OwnProduct(HVPOperator):
    def _apply_batch(self, vec):
        self._zero_grad()
        x, y = next(self.dataloader_iter)
        loss = self.criterion(self.model(x), y)
        slopes = torch.autograd.grad(loss, self.model.parameters(), create_graph=True)
        flat = torch.cat([g.flatten() for g in slopes])
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(flat, self.model.parameters(), vec)]
        )


class Negated(HVPOperator):
    def _apply_full(self, vec):
        return -super()._apply_full(vec)


class BothHooks(Damped):
    def _prepare_grad(self):
        return 2 * super()._prepare_grad()


def squared_sum(z, y):
    return (z[:, 0] - y).square().sum()


def root_mean_square(z, y):
    return F.mse_loss(z[:, 0], y.to(z)).sqrt()


def mean_over_batches(model, loader, criterion):
    return sum(dense(model, x, y, criterion) for x, y in loader) / len(loader)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", [F.cross_entropy, squared_sum, root_mean_square])
def test_every_hook_of_the_original(problem, criterion):
    model, x, y, loader = problem
    v = torch.randn(31)

    def product(loss):
        is_mean = criterion is F.cross_entropy
        return (dense(model, x, y, loss) if is_mean else mean_over_batches(model, loader, loss)) @ v

    plain = product(criterion)
    expected = {
        Underscored: product(lambda z, y: criterion(2 * z, y)),
        Damped: plain + 3 * v,
        OwnProduct: plain,
        Negated: -plain,
        BothHooks: 2 * plain + 3 * v,
    }
    for cls, value in expected.items():
        close(cls(model, loader, criterion).apply(v), value, 1e-5)
    first = dense(model, x[:8], y[:8], criterion) @ v
    close(Damped(model, loader, criterion, full_dataset=False).apply(v), first + 3 * v, 1e-5)


def test_hooks_that_are_assigned(problem, monkeypatch):
    model, x, y, loader = problem
    operator, v, calls = HVPOperator(model, loader, F.cross_entropy), torch.randn(31), []
    operator._zero_grad = lambda: calls.append(None)
    close(operator.apply(v), dense(model, x, y) @ v, 1e-5)
    assert len(calls) == 2 * len(loader)
    monkeypatch.setattr(HVPOperator, "_apply_batch", lambda self, vec: 2 * vec)
    close(operator.apply(v), 2 * v, 1e-6)


@pytest.mark.parametrize("name", ["root", "penalised sum", "maximum", "one entry"])
@pytest.mark.slow
def test_any_criterion_is_averaged_over_the_batches(problem, name):
    model, _, _, loader = problem
    criterion = {
        "root": root_mean_square,
        "penalised sum": lambda z, y: squared_sum(z, y) + model[0].weight.pow(4).sum(),
        "maximum": lambda z, y: F.cross_entropy(z, y, reduction="none").max(),
        "one entry": lambda z, y: z[:, :1].logsumexp(0),
    }[name]
    operator, v = HVPOperator(model, loader, criterion, max_samples=5), torch.randn(31)
    for _ in range(2):
        close(operator.apply(v), mean_over_batches(model, loader, criterion) @ v, 1e-5)


SPECTRUM = torch.tensor([5, 3, -8, 1, 0.5, -0.25, 2, -2.5, 1.5, -1.25])


@pytest.fixture
def operator():
    basis = torch.linalg.qr(torch.randn(10, 10))[0]
    matrix = basis * SPECTRUM @ basis.T
    return LambdaOperator(lambda v: matrix.to(v.device) @ v, 10)  # `use_gpu` decides where v is


def test_power_iteration(operator):
    value, vector = power_iteration(operator, momentum=0.5, init_vec=torch.ones(10))
    assert isinstance(value, float)
    assert value == pytest.approx(-8, 1e-4)
    close(operator.apply(vector), value * vector, 1e-3)
    np.testing.assert_allclose(deflated_power_iteration(operator, 3)[0], [5, 3, -8], 1e-4)
    with pytest.warns(ConvergenceWarning):
        power_iteration(operator, steps=1)


@pytest.mark.parametrize(
    ("which", "expected"),
    [
        ("LM", [-8, 3, 5]),
        ("LM", [-8]),
        ("LA", [2, 3, 5]),
        ("SA", [-8, -2.5]),
        ("BE", [-8, 3, 5]),
        ("SM", [-0.25, 0.5, 1]),
    ],
)
def test_lanczos(operator, which, expected):
    np.testing.assert_allclose(lanczos(operator, len(expected), which)[0], expected, 1e-4)


def test_products_that_vary_give_an_estimate_and_a_warning(operator):
    noisy = LambdaOperator(lambda v: operator.apply(v) + 0.01 * torch.randn_like(v), 10)
    with pytest.warns(ConvergenceWarning):
        assert power_iteration(noisy)[0] == pytest.approx(-8, 0.02)
