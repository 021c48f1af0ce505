"""Dense float64 references, by `torch.autograd.functional` and by the formulas as written."""

import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.func import functional_call


def close(actual, expected):
    actual = actual if isinstance(actual, torch.Tensor) else actual.to_dense()
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def square(function, x):
    return hessian(function, x.detach()).reshape(x.numel(), x.numel())


def as_function_of(model, name, x):
    buffers = {key: value.clone() for key, value in model.named_buffers()}
    return lambda value: functional_call(model, {name: value, **buffers}, x.clone())


def hessian_blocks(model, x, loss):
    return {
        name: square(lambda value, n=name: loss(as_function_of(model, n, x)(value)), p)
        for name, p in model.named_parameters()
    }


def ggn_blocks(model, x, loss):
    middle, blocks = square(loss, model(x.clone())), {}
    for name, p in model.named_parameters():
        J = jacobian(as_function_of(model, name, x), p.detach()).reshape(-1, p.numel())
        blocks[name] = J.T @ middle @ J
    return blocks


def sample_blocks(matrix, samples):
    """(N, F, F): the diagonal blocks of a matrix over the flattened batch."""
    return torch.einsum("nanb->nab", matrix.view(samples, len(matrix) // samples, samples, -1))


def averaged(jacobians, matrix, average):
    jacobians = jacobians.mean(0, keepdim=True) if average == "mean" else jacobians
    return (jacobians.mT @ matrix @ jacobians).mean(0)


def recursion(model, x, loss, residual, average_input=None, average_params=None):
    """The Hessian in the input of a Sequential, its blocks, and the Hessian after each module."""
    values, samples = [x], len(x)
    for layer in model:
        values.append(layer(values[-1].clone()).detach())
    matrix, gradient = square(loss, values[-1]), jacobian(loss, values[-1])
    matrix = sample_blocks(matrix, samples).sum(0) if average_input else matrix
    blocks, after = {}, {}
    for i in reversed(range(len(model))):
        layer, value, after[i] = model[i], values[i], matrix
        for name, p in layer.named_parameters():
            J = jacobian(as_function_of(layer, name, value), p.detach())
            J = J.reshape(samples if average_input else 1, -1, p.numel())
            blocks[f"{i}.{name}"] = averaged(J, matrix, average_params)
        if not value.is_floating_point():
            break
        K = jacobian(lambda v, f=layer: f(v.clone()), value).reshape(-1, value.numel())
        term = square(lambda v, f=layer, g=gradient: (f(v.clone()) * g).sum(), value)
        gradient = (gradient.flatten() @ K).view_as(value)
        if average_input:
            term = sample_blocks(term, samples).sum(0)
        K = sample_blocks(K, samples) if average_input else K[None]
        term = {"exact": term, "zero": 0 * term, "clip": term.relu(), "abs": term.abs()}[residual]
        matrix = averaged(K, matrix, average_input) + term
    return matrix, blocks, after


def mlp():
    inner = nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True))
    layers = [nn.Linear(6, 4), nn.Sigmoid(), *inner, nn.Tanh(), nn.Linear(5, 3)]
    return nn.Sequential(*layers).double(), torch.randn(4, 6).double()


def cnn():
    model = nn.Sequential(
        nn.ZeroPad2d((1, 0, 0, 1)),
        nn.Conv2d(1, 2, 2, padding=1, padding_mode="circular"),
        nn.Tanh(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(2, 2, 2, padding=1, groups=2),
        nn.AvgPool2d(2),
        nn.Sigmoid(),
        nn.Flatten(),
        nn.Linear(8, 3),
    )
    return model.double(), torch.randn(4, 1, 3, 3).double()


def cross_entropy():
    target = torch.tensor([0, 2, 1, 2])
    return target, lambda output: nn.functional.cross_entropy(output, target)
