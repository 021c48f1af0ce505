"""Gradients in vectors and scalars, against autograd through dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import camber
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import KroneckerBlock, Run
from camber.linalg.kronecker.root import Root
from camber.linalg.layout import Layout
from tests.linalg.matrices import assert_close, with_spectrum


def double(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


def leaves(*values):
    return [double(value).requires_grad_() for value in values]


def kronecker(left, right):
    block = KroneckerBlock(Run("w", 0, 12), left, right[None])
    return KroneckerOperator(Layout({"w": (4, 3)}), [block])


def problem():
    """A Kronecker operator with one factor of low rank, and its dense matrix."""
    rows, right = double([[1, 2, 0, -1], [0, 1, 3, 1]]), double(with_spectrum([1, 2, 5]))
    return kronecker(Root(rows[None]), right), torch.kron(rows.T @ rows, right)


def damped(matrix, damping):
    return matrix + damping * torch.eye(len(matrix), dtype=matrix.dtype)


def assert_same_gradients(found, expected, inputs, tolerance=1e-6):
    assert_close(found.detach(), expected.detach(), tolerance)
    weights = torch.randn_like(expected)
    gradients = (
        torch.autograd.grad(result, inputs, weights, materialize_grads=True, retain_graph=True)
        for result in (found, expected)
    )
    torch.testing.assert_close(*gradients, rtol=tolerance, atol=tolerance)


def opaque(matrix, **options):
    """An operator that autograd cannot follow."""
    return camber.as_operator(
        lambda v: (matrix @ v).detach(), len(matrix), dtype=matrix.dtype, **options
    )


# Each takes an operator A or its matrix M, a factor c, a damping d and a vector v.
ANY_OPERATOR = {
    "product": (lambda A, c, d, v: (c * A).damped(d) @ v, lambda M, c, d, v: damped(c * M, d) @ v),
    "quotient": (lambda A, c, d, v: v @ (A / c - A @ A), lambda M, c, d, v: v @ (M / c - M @ M)),
    "dense": (lambda A, c, d, v: (A * c).damped(d).to_dense(), lambda M, c, d, v: damped(c * M, d)),
    "solve": (
        lambda A, c, d, v: camber.solve(c * A, v, damping=d).x,
        lambda M, c, d, v: torch.linalg.solve(damped(c * M, d), v),
    ),
    "eigh": (
        lambda A, c, d, v: camber.eigh((c * A).damped(d), 2).values,
        lambda M, c, d, v: torch.linalg.eigvalsh(damped(c * M, d))[[-1, -2]],
    ),
    "logdet": (
        lambda A, c, d, v: camber.logdet(c * A, damping=d).value,
        lambda M, c, d, v: damped(c * M, d).logdet(),
    ),
    "logdet in the damping": (
        lambda A, c, d, v: camber.logdet(A, damping=d).value,
        lambda M, c, d, v: damped(M, d).logdet(),
    ),
    "trace": (
        lambda A, c, d, v: camber.trace((c * A).damped(d)).value,
        lambda M, c, d, v: damped(c * M, d).trace(),
    ),
    "diagonal": (lambda A, c, d, v: camber.diagonal(c * A).value, lambda M, c, d, v: c * M.diag()),
}
KRONECKER = {
    "inverse": (
        lambda K, c, d, v: ((c * K).inverse(d) @ {"w": v.view(4, 3)})["w"].flatten(),
        lambda M, c, d, v: torch.linalg.solve(damped(c * M, d), v),
    ),
    "own trace": (lambda K, c, d, v: (d * (K * c)).trace(), lambda M, c, d, v: c * d * M.trace()),
    "factors": (lambda K, c, d, v: torch.kron(*(c * K).factors), lambda M, c, d, v: c * M),
}


@pytest.mark.parametrize("factor", [1.0, 2.5])
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "function") for name in ANY_OPERATOR]
    + [(name, "kronecker") for name in ANY_OPERATOR | KRONECKER],
)
def test_vectors_and_scalars(name, kind, factor):
    K, matrix = problem()
    ours, reference = (ANY_OPERATOR | KRONECKER)[name]
    inputs = leaves(factor, 0.3, np.linspace(-1, 2, 12))
    found = ours(K if kind == "kronecker" else opaque(matrix), *inputs)
    assert_same_gradients(found, reference(matrix, *inputs), inputs)


def test_a_damping_of_zero_has_a_gradient():
    (damping,), v = leaves(0.0), double(range(12))
    assert_close(torch.autograd.grad(v @ (problem()[0].damped(damping) @ v), damping)[0], v @ v)


def test_samples_and_factored_inverses_against_finite_differences():
    K, v = problem()[0], double(range(12))
    assert torch.autograd.gradcheck(
        lambda c, d: ((c * K).sample(d, seed=0)["w"], (c * K).inverse(d, factored=True) @ v),
        leaves(2.0, 0.3),
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_first_use_without_grad_does_not_lose_the_gradient(mode):
    (K, matrix), (c,) = problem(), leaves(2.0)
    scaled = c * K
    with mode():
        scaled.logdet(1.0), scaled.factors
    expected = damped(c * matrix, 1).logdet() + c * matrix.trace()
    assert_same_gradients(scaled.logdet(1.0) + scaled.trace(), expected, [c])


def test_an_operator_keeps_the_value_that_its_scalar_had():
    (K, matrix), (damping,) = problem(), leaves(2.0)
    A = K.damped(damping)
    damping.detach().add_(1)
    assert_close(A.to_dense().detach(), damped(matrix, 2))


def test_moving_average():
    left, right = double(np.eye(4)), double(with_spectrum([1, 2, 5]))
    old, new = kronecker(left[None], right), kronecker(3 * left[None], right @ right)
    (decay,), v = leaves(0.9), double(range(12))
    mean = old.moving_average(new, decay)
    matrix = torch.kron((3 - 2 * decay) * left, decay * right + (1 - decay) * right @ right)
    assert_same_gradients(mean @ v, matrix @ v, [decay])
    assert_same_gradients(mean.logdet(0.1), damped(matrix, 0.1).logdet(), [decay])
    assert_same_gradients(camber.solve(mean, v).x, torch.linalg.solve(matrix, v), [decay])
    with pytest.raises(camber.CamberError, match="eigenvectors"):
        (mean.inverse(0.1) @ v).sum().backward()


def test_a_function_that_autograd_follows_only_in_part():
    matrix, (c, v) = problem()[1], leaves(0.5, range(12))
    A = camber.as_operator(lambda u: matrix @ u.detach() + c * u, 12, dtype=matrix.dtype)
    assert_same_gradients(v @ (A @ v), v @ damped(matrix, c) @ v, [c, v])
    assert_same_gradients(camber.solve(A, v).x, torch.linalg.solve(damped(matrix, c), v), [c, v])


def test_a_function_that_is_not_symmetric_needs_its_transpose():
    matrix, (v,) = problem()[1].triu(), leaves(range(12))
    A = opaque(matrix, symmetric=False, rmatvec=lambda u: (u @ matrix).detach())
    assert_same_gradients(A.T @ (A @ v), matrix.T @ matrix @ v, [v])
    with pytest.raises(camber.CamberError, match="rmatvec"):
        (opaque(matrix, symmetric=False) @ v).sum().backward()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_second_and_forward_derivatives():
    matrix, (c, v) = problem()[1], leaves(2.0, range(12))
    A = opaque(matrix)
    assert_close(torch.autograd.functional.hessian(lambda u: u @ (A @ u) / 2, v), matrix)
    second = torch.autograd.functional.hessian(lambda u: u @ camber.solve(A, u, damping=1).x / 2, v)
    assert_close(second, damped(matrix, 1).inverse())
    c, v = c.detach(), v.detach()
    assert_close(torch.func.jvp(lambda s, u: (s * A) @ u, (c, v), (c, v))[1], 2 * c * matrix @ v)


def test_a_dense_matrix_that_requires_grad():
    (root,) = leaves(with_spectrum([1, 2, 3, 7]))
    matrix = root @ root.T
    assert_same_gradients(camber.eigh(matrix).values, torch.linalg.eigvalsh(matrix)[-1:], [root])
    assert_same_gradients(camber.logdet(matrix).value, matrix.logdet(), [root])


def test_a_sampled_logdet_in_its_damping():
    values, (damping,) = double(np.linspace(1, 3, 500)), leaves(0.5)
    A = camber.as_operator(lambda v: values * v, 500, dtype=values.dtype)
    found = camber.logdet(A, 2, 30, damping=damping).value
    assert_same_gradients(found, (values + damping).log().sum(), [damping])


@pytest.mark.parametrize(
    "result",
    [
        lambda A, c: camber.eigh(A).vectors,
        lambda A, c: camber.trace(A, 6).value,
        lambda A, c: camber.density(A).nodes,
        lambda A, c: camber.logdet(A, 1, 11, damping=c).value,
        lambda A, c: torch.autograd.grad(camber.eigh(A).values, c, create_graph=True)[0],
        lambda A, c: torch.autograd.grad(
            camber.solve(A, double(range(12)), damping=c).x.sum(), c, create_graph=True
        )[0],
    ],
)
def test_what_has_no_derivative_raises_within_a_larger_loss(result):
    (c,) = leaves(2.0)
    loss = c**2 + result(c * opaque(problem()[1]), c).sum()
    with pytest.raises(camber.CamberError, match=r"not differentiable|first derivatives only"):
        torch.autograd.grad(loss, c)


def test_no_graph_is_built_without_need():
    (K, _), (c, v) = problem(), leaves(2.0, range(12))
    assert not camber.eigh(K, start=v).values.requires_grad
    assert not camber.solve(K, v.detach(), damping=1, start=v, preconditioner=c * K).x.requires_grad
    A = c * K
    with torch.no_grad():
        assert not camber.solve(A, v, damping=c).x.requires_grad


def test_another_library_cannot_pass_a_gradient_on():
    A, (c, v) = camber.as_operator(np.negative, 3, dtype=np.float64), leaves(2.0, range(3))
    for use in (lambda: c * A, lambda: A @ v, lambda: camber.solve(A, v)):
        with pytest.raises(camber.CamberError, match="another array library"):
            use()


@pytest.mark.slow
def test_jax():
    left, right = jnp.asarray(with_spectrum([1, 2, 3, 4])), jnp.asarray(with_spectrum([1, 2, 5]))
    K, matrix = kronecker(left[None], right), jnp.kron(left, right)
    found = jax.grad(lambda c, d: (c * K).logdet(d), (0, 1))(2.0, 0.5)
    dense = jax.grad(lambda c, d: jnp.linalg.slogdet(c * matrix + d * jnp.eye(12))[1], (0, 1))
    assert_close(found, dense(2.0, 0.5))
    with pytest.raises(camber.CamberError, match=r"jax\.grad"):
        jax.grad(lambda c: camber.eigh(c * K).values[0])(2.0)
