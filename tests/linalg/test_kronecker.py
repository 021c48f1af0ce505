"""The Kronecker operator against dense matrices that are built entry by entry."""

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given, strategies as st

import camber
from camber import CamberError
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run
from camber.linalg.kronecker.factor import multiply
from camber.linalg.kronecker.root import Root
from camber.linalg.layout import Layout

LAYOUT = Layout(
    {
        "joint.bias": (4,),
        "linear.weight": (3, 4),
        "linear.bias": (3,),
        "table": (5, 2),
        "joint.weight": (4, 3),
        "packed": (4, 2),
        "scale": (3,),
    }
)


def gram(rng, groups, width, rank=None):
    root = rng.standard_normal((groups, width, rank or width + 2))
    return root @ root.mT


def example(seed=0, convert=np.asarray, corrected=False):
    """An operator with every kind of block, and its dense matrix."""
    rng = np.random.default_rng(seed)
    at = LAYOUT.unflatten(np.arange(LAYOUT.size))
    shared = gram(rng, 1, 3)
    joint = np.concatenate([at["joint.weight"], at["joint.bias"][:, None]], axis=1)
    table = {"arrangement": Arrangement((5, 2), (1, 0))}
    bias = {"bias": Run("joint.bias", 0, 4)}
    cases = [
        (Run("linear.weight", 0, 12), shared, gram(rng, 1, 4), {}, at["linear.weight"]),
        (Run("linear.bias", 0, 3), shared, None, {}, at["linear.bias"]),
        (Run("table", 0, 10), gram(rng, 1, 2), rng.random((1, 5)), table, at["table"].T),
        (Run("joint.weight", 0, 12), gram(rng, 2, 2), gram(rng, 2, 4), bias, joint),
        (Run("packed", 2, 8), rng.random((1, 3)), gram(rng, 1, 2), {}, at["packed"][1:]),
        (Run("packed", 0, 2), gram(rng, 1, 1), gram(rng, 1, 2), {}, at["packed"][:1]),
        (Run("scale", 0, 3), rng.random((1, 3)), None, {}, at["scale"]),
    ]
    arrays = {id(side): convert(side) for case in cases for side in case[1:3] if side is not None}
    dense, blocks = np.zeros((LAYOUT.size, LAYOUT.size)), []
    for run, B, A, options, positions in cases:
        block = KroneckerBlock(run, arrays[id(B)], arrays.get(id(A)), **options)
        sides = [B, np.ones((1, 1)) if A is None else A]
        if corrected:
            values = rng.random(block.shape) + 0.1
            block = block.with_eigenvalues(convert(values))
            sides = [s if s.ndim == 2 else np.linalg.eigh(s)[1] for s in sides]
            sides = [np.ones_like(s) if s.ndim == 2 else s for s in sides]
        groups = [[np.diag(g) if g.ndim == 1 else g for g in side] for side in sides]
        matrix = scipy.linalg.block_diag(*map(np.kron, *groups))
        if corrected:
            matrix = matrix * values.ravel() @ matrix.T
        dense[np.ix_(positions.ravel(), positions.ravel())] = matrix
        blocks.append(block)
    return KroneckerOperator(LAYOUT, blocks), dense


def single(B, A):
    size = B.shape[-1] * A.shape[-1]
    block = KroneckerBlock(Run("w", 0, size), B[None], A[None])
    return KroneckerOperator(Layout({"w": (B.shape[-1], A.shape[-1])}), [block])


def close(actual, expected, tolerance=1e-9):
    scale = np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=tolerance * scale)


@given(st.integers(0, 999), st.sampled_from([np.asarray, torch.tensor]), st.booleans())
def test_every_method_matches_the_dense_matrix(seed, convert, corrected):
    K, dense = example(seed, convert, corrected)
    damped = dense + 0.3 * np.eye(len(dense))
    close(K.to_dense(), dense)
    close(K.inverse(0.3).to_dense(), np.linalg.inv(damped))
    close(K.inverse(0).to_dense(), np.linalg.inv(dense), 1e-6)
    close(K.logdet(0.3), np.linalg.slogdet(damped)[1])
    close(K.trace(), np.trace(dense))
    close(LAYOUT.flatten(K.diagonal()), np.diag(dense))
    close((7 * K).inverse(2.1).to_dense(), np.linalg.inv(7 * damped))
    close((K / 2).to_dense(), dense / 2)
    for name, block in K.blocks.items():
        close(block.to_dense(), dense[LAYOUT.slices[name], LAYOUT.slices[name]])
    rows, columns = LAYOUT.slices["joint.weight"], LAYOUT.slices["joint.bias"]
    close(K.block("joint.weight", "joint.bias").to_dense(), dense[rows, columns])


def thin(rng, convert, groups=2):
    """An operator whose factors are roots, shared with a bias, and its dense matrix."""
    left, right = rng.standard_normal((groups, 2, 5)), rng.standard_normal((groups, 3, 6))
    B, A = 0.7 * left.mT @ left, 0.2 * right.mT @ right
    shared, layout = Root(convert(left), 0.7), Layout({"w": (groups * 5, 6), "b": (groups * 5,)})
    blocks = [
        KroneckerBlock(Run("w", 0, groups * 30), shared, Root(convert(right), 0.2)),
        KroneckerBlock(Run("b", 0, groups * 5), shared, None),
    ]
    return KroneckerOperator(layout, blocks), scipy.linalg.block_diag(*map(np.kron, B, A), *B)


@given(st.integers(0, 999), st.sampled_from([np.asarray, torch.tensor]), st.integers(1, 2))
def test_roots_serve_every_method_without_their_entries(seed, convert, groups):
    K, dense = thin(np.random.default_rng(seed), convert, groups)
    damped = dense + 0.3 * np.eye(len(dense))
    close(K.to_dense(), dense)
    close(K.inverse(0.3).to_dense(), np.linalg.inv(damped))
    close(K.logdet(0.3), np.linalg.slogdet(damped)[1])
    close(K.trace(), np.trace(dense))
    close(K.layout.flatten(K.diagonal()), np.diag(dense))
    close((7 * K).inverse(2.1).to_dense(), np.linalg.inv(7 * damped))
    close((-1 * K).blocks["b"].to_dense(), -dense[-5 * groups :, -5 * groups :])
    factored = [K.inverse(damping, factored=True).to_dense() for damping in (0.3, 1e-28)]
    with pytest.raises(CamberError, match="singular"):
        K.inverse(0)
    assert K.parts[0].output is K.parts[1].output
    close(K.moving_average(3 * K, 0.5).to_dense(), 2 * dense)
    assert all(side.thin for side in K.parts[0].sides)

    assert K.blocks["w"].factors
    assert not any(side.thin for side in K.parts[0].sides)
    close(factored[0], np.asarray(K.inverse(0.3, factored=True).to_dense()))
    close(factored[1], np.asarray(K.inverse(1e-28, factored=True).to_dense()))


def test_a_root_has_exact_zeros_whatever_the_damping():
    rows = torch.randn(1, 3, 40)
    K = KroneckerOperator(Layout({"b": (40,)}), [KroneckerBlock(Run("b", 0, 40), Root(rows), None)])
    values = torch.linalg.svdvals(rows.double()).square()
    close(K.logdet(1e-20), float(values.log().sum()) + 37 * np.log(1e-20), 1e-6)


def test_a_write_to_the_entries_of_a_root_counts():
    K, dense = thin(np.random.default_rng(0), np.asarray, 1)
    K.blocks["b"].factors[0][:] *= 2
    close(K.to_dense(), 2 * dense)
    close(K.logdet(0.3), np.linalg.slogdet(2 * dense + 0.3 * np.eye(len(dense)))[1])


def test_reading_the_entries_of_a_root_changes_no_draw(tmp_path):
    read, unread = (thin(np.random.default_rng(0), torch.tensor)[0] for _ in range(2))
    assert read.blocks["w"].factors
    camber.save(tmp_path / "K", read)
    for K in (read, camber.load(tmp_path / "K")):
        assert torch.equal(K.sample(0.3, seed=0)["w"], unread.sample(0.3, seed=0)["w"])


def test_what_is_cached_in_inference_mode_serves_autograd():
    K, dense = thin(np.random.default_rng(0), torch.tensor)
    with torch.inference_mode():
        assert K.blocks["w"].factors
        K.logdet(0.3)
    vector = torch.ones(len(dense), dtype=torch.float64, requires_grad=True)
    (K @ vector + K.inverse(0.3) @ vector).sum().backward()
    close(vector.grad, (dense + np.linalg.inv(dense + 0.3 * np.eye(len(dense)))).sum(0))


def test_entries_may_be_read_in_the_middle_of_a_product(monkeypatch):
    def interrupted(*arguments):  # as by another thread
        assert K.blocks["w"].factors
        return multiply(*arguments)

    K, dense = thin(np.random.default_rng(0), np.asarray)
    monkeypatch.setattr("camber.linalg.kronecker.block.multiply", interrupted)
    close(K @ np.ones(len(dense)), dense.sum(1))


@pytest.mark.slow
def test_jax_arrays_work():
    jnp = pytest.importorskip("jax.numpy")
    K = single(jnp.array([[2.0, 1.0], [1.0, 2.0]]), jnp.array([1.0, 3.0]))
    damped = np.kron([[2, 1], [1, 2]], np.diag([1, 3])) + np.eye(4)
    close(K.inverse(1.0) @ jnp.ones(4), np.linalg.solve(damped, np.ones(4)), 1e-5)
    assert K.sample(1.0)["w"].shape == (2, 2)


def test_the_inverse_takes_dicts_and_is_not_inverted_again():
    K, dense = example()
    vector = np.arange(LAYOUT.size, dtype=float)
    step = K.inverse(1.0) @ LAYOUT.unflatten(vector)
    close(LAYOUT.flatten(step), np.linalg.solve(dense + np.eye(len(dense)), vector))
    assert not hasattr(K.inverse(1.0), "inverse")


@pytest.mark.parametrize("damping", [0.0, 1e-30, 0.5])
def test_factored_damping_balances_the_mean_eigenvalues(damping):
    K, dense = example()
    B, A = K.blocks["linear.weight"].factors
    pi, root = np.sqrt(np.trace(A) / 4 / (np.trace(B) / 3)), np.sqrt(damping)
    expected = np.kron(B + root / pi * np.eye(3), A + root * pi * np.eye(4))
    inverse = K.inverse(damping, factored=True)
    close(inverse.block("linear.weight").to_dense(), np.linalg.inv(expected))
    close(inverse.block("linear.bias").to_dense(), np.linalg.inv(B + damping * np.eye(3)))
    close(inverse.block("scale").to_dense(), np.diag(1 / (np.diag(dense)[-3:] + damping)))


def test_blocks_tell_their_kind_and_factors():
    K, _ = example()
    kinds = [K.blocks[name].kind for name in ("linear.weight", "linear.bias", "scale")]
    assert kinds == ["kronecker", "dense", "diagonal"]
    for name in ("linear.weight", "linear.bias"):
        close(np.kron(*K.blocks[name].factors), K.blocks[name].to_dense())
    assert K.block("joint.*").factors[1].shape == (2, 4, 4)
    assert K.blocks["joint.weight"].factors[1].shape == (2, 3, 3)
    assert "kronecker 2×2 ⊗ diag(5)" in repr(K)
    assert "joint.weight + joint.bias" in repr(K)
    with pytest.raises(CamberError, match="parts"):
        _ = K.blocks["packed"].factors
    for name in ("linear.weight", "joint.weight"):
        with pytest.raises(CamberError, match="refitted"):
            _ = example(corrected=True)[0].blocks[name].factors


def test_a_shared_factor_is_decomposed_once(monkeypatch):
    K, other = example()[0].block("linear.*"), example(1)[0].block("linear.*")
    calls, eigh = [], K.xp.linalg.eigh
    monkeypatch.setattr(K.xp.linalg, "eigh", lambda matrix: calls.append(1) or eigh(matrix))
    K.inverse(1.0), K.logdet(2.0), (3 * K).inverse(1.0)
    assert len(calls) == 2
    (3 * K).moving_average(other, 0.9).inverse(1.0)
    assert len(calls) == 4


def test_moving_average_blends_the_factors():
    (old, _), (new, _) = example(0), example(1)
    blocks = [K.blocks["linear.weight"] for K in (old.moving_average(new, 0.9), old, new)]
    for mixed, first, second in zip(*(block.factors for block in blocks), strict=True):
        close(mixed, 0.9 * first + 0.1 * second)
    with pytest.raises(CamberError, match="same blocks"):
        old.moving_average(new.block("linear.*"), 0.9)
    with pytest.raises(CamberError, match="decay"):
        old.moving_average(new, 1.5)


def test_corrected_blocks_are_averaged_in_the_newer_bases():
    old, new = (example(s, corrected=True)[0].block("linear.weight") for s in (0, 1))
    basis = np.kron(*(side[0] for side in new.parts[0].eigenbases()))
    values = np.diag(basis.T @ (0.9 * old.to_dense() + 0.1 * new.to_dense()) @ basis)
    close(old.moving_average(new, 0.9).to_dense(), basis * values @ basis.T)


def test_samples_have_the_inverse_as_covariance():
    K, dense = example(convert=torch.tensor)
    state = torch.get_rng_state()
    draws = K.sample(0.5, count=40_000, seed=0)
    flat = torch.cat([draw.flatten(1) for draw in draws.values()], dim=1)
    close(flat.T @ flat / len(flat), np.linalg.inv(dense + 0.5 * np.eye(len(dense))), 0.03)
    assert torch.equal(K.sample(1, seed=3)["table"], K.sample(1, seed=3)["table"])
    assert not torch.equal(K.sample(1)["table"], K.sample(1)["table"])
    assert torch.equal(state, torch.get_rng_state())


def test_rank_deficient_single_precision_factors_stay_positive():
    rng = np.random.default_rng(0)
    K = single(*(torch.tensor(1e3 * gram(rng, 1, n, rank=2)[0]).float() for n in (30, 200)))
    assert K.logdet(1e-8).isfinite()
    assert K.sample(1e-8)["w"].isfinite().all()
    for call in (K.inverse, K.logdet, K.sample, lambda d: K.inverse(d, factored=True)):
        with pytest.raises(CamberError, match="singular"):
            call(0)


def test_a_failed_decomposition_is_repeated_in_double_precision(monkeypatch):
    K = single(torch.tensor([[2.0, 1.0], [1.0, 2.0]]), torch.ones(1))
    eigh = K.xp.linalg.eigh

    def fragile(matrix):
        if matrix.dtype == torch.float32:
            raise torch.linalg.LinAlgError("no convergence")
        return eigh(matrix)

    monkeypatch.setattr(K.xp.linalg, "eigh", fragile)
    close(K.logdet(0), np.log(3), 1e-6)


def test_a_narrow_factor_stays_positive_despite_the_rounding_of_long_sums():
    softmax = torch.eye(10) - 0.1  # singular, as the last layer's factor is
    K = single(1e6 * (softmax - 5e-7), torch.ones(1))
    close(K.logdet(0.1), 9 * np.log(1e6) + np.log(0.1), 1e-4)


def test_indefinite_factors_are_inverted_but_not_sampled():
    B = np.array([[0.0, 1.0], [1.0, 0.0]])
    K = single(B, np.ones(1))
    close(K.inverse(0.5).to_dense(), np.linalg.inv(B + 0.5 * np.eye(2)))
    with pytest.raises(CamberError, match="positive definite"):
        K.sample(0.5)
    with pytest.raises(CamberError, match="singular"):
        K.inverse(1.0)


def test_logdet_is_differentiable_in_the_damping():
    K, dense = example(convert=torch.tensor)
    damping = torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    K.logdet(damping).backward()
    close(damping.grad, np.trace(np.linalg.inv(dense + 0.4 * np.eye(len(dense)))))


def test_bad_input_is_refused():
    K, _ = example()
    for parts in (K.parts[1:], K.parts[:5] + K.parts[6:], K.parts + K.parts[:1]):
        with pytest.raises(CamberError, match=r"cover|gap"):
            KroneckerOperator(LAYOUT, parts)
    with pytest.raises(CamberError, match="do not fit"):
        KroneckerBlock(Run("w", 0, 5), np.ones((1, 2)), np.ones((1, 2)))
    with pytest.raises(CamberError, match="at least 0"):
        K.inverse(-1.0)
    with pytest.raises(CamberError, match="NaN"):
        single(np.full((2, 2), np.nan), np.ones(1)).inverse(1.0)
