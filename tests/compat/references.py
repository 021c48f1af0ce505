"""BackPACK's quantities by plain autograd, one sample and one entry at a time."""

import torch


def close(found, expected, tolerance=1e-9):
    assert found.shape == expected.shape
    scale = max(float(expected.abs().max()), 1e-6)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance * scale)


def slope(value, tensor):
    return torch.autograd.grad(value, tensor, create_graph=True, materialize_grads=True)[0]


def jacobian(values, tensor):
    """(entries of values, entries of tensor)."""
    if not values.requires_grad:
        return torch.zeros(values.numel(), tensor.numel(), dtype=tensor.dtype)
    rows = [
        torch.autograd.grad(value, tensor, retain_graph=True, materialize_grads=True)[0].flatten()
        for value in values.flatten()
    ]
    return torch.stack(rows)


def sample_gradients(shares, parameter):
    """The gradients of the (N,) shares of a loss."""
    return jacobian(shares, parameter).view(len(shares), *parameter.shape)


def hessian_block(loss, parameter):
    return jacobian(slope(loss, parameter), parameter)


def ggn_block(loss_of, output, parameter):
    leaf = output.detach().requires_grad_()
    J = jacobian(output, parameter)
    return J.T @ hessian_block(loss_of(leaf), leaf) @ J
