"""Autocast acts on the user's code, and never on camber's own arithmetic."""

import copy

import pytest
import torch
from torch import nn

import camber
from camber.compat import backpack, hessian_eigenthings
from camber.compat.backpack.hessianfree.rop import R_op
from camber.compat.backpack.utils.kroneckers import apply_inv_kfac_mat_prod
from tests.reference import assert_near, flat


class Exempt(nn.Linear):
    """A layer that opts out, so that autocast should change nothing at all."""

    def forward(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x)


class Case:
    def __init__(self, model, batch):
        self.model, self.batch, self.loss = copy.deepcopy(model), batch, nn.CrossEntropyLoss()
        self.parameters = list(self.model.parameters())
        self.objective = camber.Objective(self.model, self.loss, batch, seed=0)
        self.hessian = camber.Hessian(self.objective)
        self.vector = torch.arange(self.hessian.shape[0]).cos()

    def collect(self, kind):
        return camber.collect(self.objective, kind())

    def value(self):
        return self.loss(self.model(self.batch[0]), self.batch[1])

    def step(self, kind):
        before = nn.utils.parameters_to_vector(self.parameters)
        kind(self.parameters).step(self.objective)
        return nn.utils.parameters_to_vector(self.parameters) - before

    def extended(self, extension):
        backpack.extend(self.model), backpack.extend(self.loss)
        with backpack.backpack(extension):
            self.value().backward()
        return getattr(self.parameters[0], extension.savefield)

    def backpropagated(self, **options):
        whole, (x, y) = nn.Sequential(self.model, self.loss), self.batch
        return camber.hbp.backward_hessian(whole, x, target=y, **options).input.to_dense()


CALLS = {
    "Kronecker product": lambda c: c.collect(camber.KFLR) @ c.vector,
    "Kronecker inverse": lambda c: c.collect(camber.KFLR).inverse(0.1) @ c.vector,
    "factored inverse": lambda c: c.collect(camber.KFAC).inverse(0.1, factored=True) @ c.vector,
    "Kronecker draws": lambda c: c.collect(camber.KFLR).sample(0.1, seed=0),
    "Kronecker logdet": lambda c: c.collect(camber.KFAC).logdet(0.1),
    "Kronecker factors": lambda c: c.collect(camber.KFAC).blocks["0.weight"].factors[1],
    "corrected diagonal": lambda c: c.collect(camber.EKFAC).diagonal(),
    "eigh": lambda c: camber.eigh(c.hessian, 2).values,
    "trace": lambda c: camber.trace(c.hessian, 30).value,
    "diagonal": lambda c: camber.diagonal(c.hessian, 30).value,
    "density": lambda c: camber.density(c.hessian, steps=8, probes=2).nodes,
    "solve": lambda c: camber.solve(c.hessian, c.vector, damping=3.0).x,
    "computed loss": lambda c: camber.exact_hessian(c.value(), c.parameters),
    "Jacobian product": lambda c: R_op(c.model(c.batch[0]), c.parameters, c.parameters)[0],
    "exact steps": lambda c: c.backpropagated(),
    "averaged steps": lambda c: c.backpropagated(average_input="outer"),
    "KFAC optimizer": lambda c: c.step(camber.optim.KFAC),
    "NewtonCG": lambda c: c.step(camber.optim.NewtonCG),
    "BackPACK's product": lambda c: c.extended(backpack.extensions.GGNMP())(c.parameters[0]),
    "BackPACK's inverse": lambda c: apply_inv_kfac_mat_prod(
        c.extended(backpack.extensions.KFLR()), c.parameters[0].detach().flatten(), 0.1
    ),
    "eigenthings": lambda c: torch.as_tensor(
        hessian_eigenthings.compute_hessian_eigenthings(c.model, [c.batch], c.loss, 2)[0]
    ),
}


def both_ways(name, layer, device):
    model = nn.Sequential(layer(12, 10), nn.Tanh(), layer(10, 3))
    batch = torch.randn(5, 12), torch.randint(3, (5,))
    for enabled in (True, False):
        with torch.autocast(device.type, torch.bfloat16, enabled):
            result = CALLS[name](Case(model, batch))
            assert torch.is_autocast_enabled(device.type) == enabled
        yield flat(result) if isinstance(result, dict) else result


@pytest.mark.parametrize("name", CALLS)
def test_a_model_that_opts_out_gets_the_same_results(name, device):
    assert_near(*both_ways(name, Exempt, device), 1e-6)


@pytest.mark.filterwarnings("ignore::camber.ConvergenceWarning")
@pytest.mark.parametrize("name", [name for name in CALLS if "draws" not in name])
def test_any_other_model_gets_them_within_its_precision(name, device):
    assert_near(*both_ways(name, nn.Linear, device), 0.1)


class Product(torch.autograd.Function):
    """Without `custom_bwd`, its backward needs the autocast that its forward had."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, cotangent):
        x, weight = ctx.saved_tensors
        return cotangent @ weight, cotangent.T @ x


class Custom(nn.Linear):
    def forward(self, x):
        return Product.apply(x, self.weight) + self.bias


@pytest.mark.parametrize("name", ["computed loss", "exact steps", "Jacobian product"])
def test_a_custom_backward_runs_with_its_callers_setting(name, device):
    assert_near(*both_ways(name, Custom, device), 0.1)


def test_a_function_runs_with_its_callers_setting(device):
    def product(vector):
        seen.add(torch.is_autocast_enabled(device.type))
        return torch.arange(1.0, 7) * vector

    operator = camber.as_operator(product, 6, device=device)
    for enabled in (True, False):
        seen = set()
        with torch.autocast(device.type, enabled=enabled):
            camber.eigh(2 * operator, 1)
        assert seen == {enabled}
