"""Graphs that the user built, with operations and hooks that camber could not replace."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from camber import CamberError, CamberWarning, exact_hessian
from camber.compat.backpack import backpack, extend, extensions as ext
from camber.compat.backpack.hessianfree.ggnvp import ggn_vector_product
from camber.compat.backpack.hessianfree.hvp import hessian_vector_product
from camber.compat.backpack.hessianfree.lop import L_op
from tests.compat.references import close, ggn_block, hessian_block, sample_gradients, slope
from tests.compat.test_backpack_models import LABELS, Net, mlp, vectors

Y = LABELS.clamp(min=0)


@pytest.mark.parametrize(("channels", "stride"), [(3, 2), (12, (1, 2))], ids=str)
def test_a_strided_pointwise_convolution_on_few_channels(channels, stride):
    layers = nn.Conv2d(channels, 4, 1, stride), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, x, y = nn.Sequential(*layers), torch.randn(32, channels, 20, 20), torch.arange(32) % 4
    exact = copy.deepcopy(model).double()
    v, loss = torch.randn_like(model[0].weight), F.cross_entropy(exact(x.double()), y)
    gradient = slope(loss, exact[0].weight)
    product = slope((gradient * v).sum(), exact[0].weight).detach().float()
    model, x = (item.to(memory_format=torch.channels_last) for item in (extend(model), x))
    weight = model[0].weight
    with torch.backends.cudnn.flags(enabled=False):
        close(hessian_vector_product(F.cross_entropy(model(x), y), [weight], [v])[0], product, 1e-4)
        dense = exact_hessian(F.cross_entropy(model(x), y), weight)
        close(dense @ v.flatten(), product.flatten(), 1e-4)
        with backpack(ext.BatchGrad(), ext.HMP()):
            F.cross_entropy(model(x), y).backward()
        close(weight.hmp(v), product, 1e-4)
    close(weight.grad, gradient.detach().float(), 1e-4)
    close(weight.grad_batch.sum(0), weight.grad, 1e-4)
    assert torch.backends.mkldnn.enabled


def hooked(hook):
    def run(m, x):
        hidden = m.first(x).tanh()
        hidden.register_hook(hook)
        return m.second(hidden) + x

    return extend(Net(run, first=nn.Linear(3, 3), second=nn.Linear(3, 3)).double())


def test_a_hook_may_read_the_data_of_a_gradient():
    seen, x = [], vectors()
    model = hooked(lambda gradient: seen.append(gradient.data.norm().item()))
    with backpack(ext.BatchGrad(), ext.DiagHessian(), ext.GGNMP()):
        extend(nn.CrossEntropyLoss())(model(x), Y).backward()
    weight, output = model.first.weight, model(x)
    close(
        weight.grad_batch,
        sample_gradients(F.cross_entropy(output, Y, reduction="none") / 4, weight),
    )
    close(weight.diag_h.flatten(), hessian_block(F.cross_entropy(output, Y), weight).diag())
    block = ggn_block(lambda z: F.cross_entropy(z, Y), output, weight)
    close(weight.ggnmp(torch.ones_like(weight)).flatten(), block.sum(1))


def double_the_data(gradient):
    gradient = gradient.clone()
    gradient.data.mul_(2)
    return gradient


@pytest.mark.parametrize("hook", [lambda g: g.data, lambda g: 1e-9 * g.data, double_the_data])
def test_a_hook_that_hides_its_work_from_autograd_is_refused_in_second_order(hook):
    model, x, loss = hooked(hook), vectors(), extend(nn.CrossEntropyLoss())
    parameters = list(model.parameters())

    def through(extension):
        with backpack(extension):
            loss(model(x), Y).backward()

    for attempt in (
        lambda: hessian_vector_product(loss(model(x), Y), parameters, parameters),
        lambda: ggn_vector_product(loss(z := model(x), Y), z, model, parameters),
        lambda: exact_hessian(loss(model(x), Y), parameters),
        lambda: L_op(model(x), parameters, x, detach=False),
        lambda: through(ext.HMP()),
        lambda: through(ext.GGNMP()),
        lambda: through(ext.DiagHessian()),
    ):
        with pytest.raises(CamberError, match=r"\.data"):
            attempt()
    through(ext.BatchGrad())
    close(model.first.bias.grad_batch.sum(0), model.first.bias.grad)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_product_belongs_to_the_values_before_a_write_to_data(in_place):
    model, x = mlp(), vectors()
    bias, weight = model[0].bias, model[2].weight
    block, moved = hessian_block(F.cross_entropy(model(x), Y), bias), weight.detach() + 1
    with backpack(ext.HMP()):
        F.cross_entropy(model(x), Y).backward()
    weight.data = weight.data.add_(1) if in_place else weight.data + 1
    close(bias.hmp(torch.eye(2).double()), block)
    assert torch.equal(weight, moved)


def test_products_within_the_context_leave_its_results_alone():
    model, x = mlp(), vectors()
    bias, loss = model[0].bias, F.cross_entropy(model(x), Y)
    block = hessian_block(loss, bias)
    with backpack(ext.HMP(), ext.BatchGrad()):
        loss.backward(retain_graph=True)
        rows = bias.grad_batch
        close(bias.hmp(torch.eye(2).double()), block)
        close(hessian_vector_product(loss, [bias], [torch.ones_like(bias)])[0], block.sum(1))
    assert bias.grad_batch is rows


HIDDEN = {
    "tiny scale": lambda hidden, normalised: hidden + 1e-12 * normalised,
    "masked logit": lambda hidden, normalised: F.pad(normalised, (0, 1), value=-1e9),
}


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.parametrize("extension", [ext.BatchGrad, ext.Variance, ext.KFAC, ext.KFRA])
def test_a_hidden_batch_norm_is_noticed(name, extension):
    layers = {"layer": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3, affine=False)}
    model = extend(Net(lambda m, x: HIDDEN[name](h := m.layer(x), m.norm(h)), **layers).double())
    is_first_order = extension in (ext.BatchGrad, ext.Variance)
    expect, kind = (pytest.warns, CamberWarning) if is_first_order else (pytest.raises, CamberError)
    with expect(kind, match="training mode"), backpack(extension()):
        extend(nn.CrossEntropyLoss())(model(vectors()), Y).backward()


def with_hook(hidden):
    hidden = hidden.tanh()
    hidden.register_hook(lambda gradient: gradient.flip(0))
    return hidden


MIXING = {
    "tiny mean": lambda h: h + 1e-6 * h.mean(0),
    "kept mean": lambda h: h * h.mean(0, keepdim=True),
    "softmax": lambda h: h.softmax(-2),
    "layer norm": lambda h: F.layer_norm(h, (4, 4)),
    "transposed": lambda h: h.T,
    "on the right": lambda h: torch.ones_like(h) @ h,
    "as a bias": lambda h: torch.addmm(h.sum(1), h, torch.eye(4).double()),
    "broadcast": lambda h: h + h.sum(1),
    "as channels": lambda h: F.conv1d(h, torch.ones(4, 4, 1).double()),
    "as a kernel": lambda h: F.conv1d(torch.ones(4, 4, 1).double(), h.view(4, 4, 1)).view(4, 4),
    "pooled": lambda h: F.avg_pool2d(h.view(2, 2, 4), 3, 1, 1).view(4, 4),
    "hook": with_hook,
}


@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_give_the_gradients_of_the_samples_losses(name):
    layers = {"first": nn.Linear(3, 4), "second": nn.Linear(4, 3)}
    model = extend(Net(lambda m, x: m.second(MIXING[name](m.first(x))), **layers).double())
    x = vectors()
    with backpack(ext.BatchGrad()):
        F.cross_entropy(model(x), Y, reduction="sum").backward()
    for p in model.parameters():
        close(p.grad_batch, sample_gradients(F.cross_entropy(model(x), Y, reduction="none"), p))


@pytest.mark.parametrize("extension", [ext.BatchGrad, ext.DiagGGNMC])
def test_a_plain_network_takes_no_pass_to_find_its_samples(monkeypatch, extension):
    layers = nn.Conv2d(1, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    model, passes = extend(nn.Sequential(*layers, nn.Linear(2, 3)).eval()), []
    grad = torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: passes.append(a) or grad(*a, **k))
    with backpack(extension()):
        extend(nn.MSELoss())(model(torch.randn(64, 1, 3, 3)), torch.zeros(64, 3)).backward()
    assert len(passes) == 2  # One through the loss, and one through the model.
