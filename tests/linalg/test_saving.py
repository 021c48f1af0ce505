import dataclasses
import json
import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from safetensors import safe_open

import camber
from camber.linalg.kronecker import KroneckerOperator
from camber.linalg.kronecker.block import Arrangement, KroneckerBlock, Run
from camber.linalg.kronecker.root import Root
from camber.linalg.layout import Layout
from camber.linalg.results import Density, Eigenpairs, Estimate, Solution
from tests.linalg.matrices import assert_close, each_library

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.safetensors"


def kronecker(cast):
    left, right = cast([[[2.0, 1], [1, 3]]]), cast([[[2.0, 0, 1], [0, 1, 0], [1, 0, 2]]])
    corrected = KroneckerBlock(Run("e", 0, 6), left, right)
    return KroneckerOperator(
        Layout({"w": (2, 2), "b": (2,), "e": (2, 3), "d": (2,)}),
        [
            KroneckerBlock(
                Run("w", 0, 4),
                left,
                right,
                arrangement=Arrangement((2, 2), (1, 0)),
                bias=Run("b", 0, 2),
            ),
            corrected.with_eigenvalues(cast([[[1.0, 1, 3], [4, 4, 6]]])),
            KroneckerBlock(Run("d", 0, 2), cast([[7.0, 8]]), None),
        ],
    )


def with_roots():
    """What the fixture of format 2 holds."""
    left, right = Root(np.array([[[1.0, 2]]]), 0.5), Root(np.array([[[3.0, 0, 1]]]), 0.25)
    blocks = [
        KroneckerBlock(Run("w", 0, 6), left, right),
        KroneckerBlock(Run("b", 0, 2), left, None),
    ]
    return KroneckerOperator(Layout({"w": (2, 3), "b": (2,)}), blocks)


def everything():
    """What the fixture of format 1 holds."""
    row = torch.tensor([1.0, 2.5])
    return {
        "z": (row, row.bfloat16(), torch.arange(6).view(2, 3).T, torch.tensor(True), row[:0]),
        "a": [np.array(1.5), np.arange(3, dtype=np.float16), jnp.ones(2, dtype=jnp.bfloat16)],
        3: [None, True, 7, 0.1, float("inf"), "λ"],
        "results": (
            Eigenpairs(row, torch.eye(2), row / 8, 12, True),
            Estimate(row[0], row[1], 100),
            Density(row, row / 4, 2),
            Solution({"w": row}, row[0], 5, False),
        ),
        "kronecker": kronecker(np.array),
    }


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, KroneckerOperator):
        assert repr(actual) == repr(expected)
        assert_close(actual.to_dense(), expected.to_dense(), 1e-6)
    elif dataclasses.is_dataclass(expected):
        assert_same(vars(actual), vars(expected))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tolist() == expected.tolist()
    else:
        assert actual == expected


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.safetensors"


def test_everything_returns_as_it_was(path):
    camber.save(path, everything())
    assert_same(camber.load(str(path)), everything())


def test_format_1_stays_readable():
    assert_same(camber.load(FIXTURE), everything())


def test_format_2_stays_readable():
    found = camber.load(FIXTURE.with_name("format-2.safetensors"))
    assert_same(found, with_roots())
    assert found.parts[0].output is found.parts[1].output


def test_format_3_stays_readable():
    """The fixture has its tree in a tensor, as a file with a very long tree does."""
    assert_same(
        camber.load(FIXTURE.with_name("format-3.safetensors")), [everything(), with_roots()]
    )


@pytest.mark.parametrize("version", "123")
def test_each_fixture_has_its_format(version):
    with safe_open(FIXTURE.with_name(f"format-{version}.safetensors"), "numpy") as file:
        assert file.metadata()["version"] == version


def test_collected_roots_return_with_the_same_draws(path):
    model, batch = torch.nn.Linear(40, 30), (torch.randn(4, 40), torch.randn(4, 30))
    K = camber.collect(camber.Objective(model, torch.nn.MSELoss(), batch), camber.KFAC())
    camber.save(path, K)
    assert path.stat().st_size < 4 * 40 * 40
    assert_same(camber.load(path).sample(1.0, seed=0), K.sample(1.0, seed=0))


@each_library
@pytest.mark.slow
def test_real_results(cast, path):
    A = cast(np.diag([3.0, 2, 1]))
    results = (
        camber.eigh(A, 2),
        camber.trace(A),
        camber.density(A),
        camber.solve(A, A[0]),
        kronecker(cast),
    )
    camber.save(path, results)
    assert_same(camber.load(path), results)


def test_refitted_eigenvalues_keep_their_bases(path):
    block = KroneckerBlock(Run("w", 0, 2), np.eye(2)[None], np.ones((1, 1, 1)))
    block.output.eigen = np.ones((1, 2)), np.array([[[0.6, 0.8], [-0.8, 0.6]]])
    K = KroneckerOperator(Layout({"w": (2, 1)}), [block.with_eigenvalues(np.array([[[1.0], [5]]]))])
    camber.save(path, K)
    assert_same(camber.load(path), K)


def test_safetensors_reads_the_arrays(path):
    tensors = [torch.randn(3).bfloat16(), torch.randn(3, 2, dtype=torch.float64).T.requires_grad_()]
    camber.save(path, tensors)
    found = safetensors.torch.load_file(path)
    assert_same([found["0"], found["1"]], tensors)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    camber.save(path, 1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(camber.CamberError, match="No space"):
        camber.save(path, 2)
    assert camber.load(path) == 1
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, kept):
    path.write_bytes(FIXTURE.read_bytes()[:kept])
    with pytest.raises(camber.CamberError, match="truncated"):
        camber.load(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "did not write"),
        ({"format": "pt"}, "did not write"),
        ({"format": "camber", "version": "4"}, "newer"),
        ({"format": "camber", "version": "1", "content": "{"}, "damaged"),
        ({"format": "camber", "version": "1", "content": json.dumps({"type": "novel"})}, "novel"),
    ],
)
def test_other_safetensors_files_are_refused(path, metadata, message):
    safetensors.numpy.save_file({"x": np.ones(2)}, path, metadata)
    with pytest.raises(camber.CamberError, match=message):
        camber.load(path)


def test_other_refusals(path):
    with pytest.raises(camber.CamberError, match="Cannot read"):
        camber.load(path)
    with pytest.raises(camber.CamberError, match="Cannot write"):
        camber.save(path / "below", 1)
    with pytest.raises(camber.CamberError, match="to_dense"):
        camber.save(path, camber.as_operator(abs, 3))
    with pytest.raises(camber.CamberError, match="path comes first"):
        camber.save({"w": torch.ones(2)}, path)
    torch.save({"w": torch.ones(2)}, path)
    with pytest.raises(camber.CamberError, match="not a safetensors"):
        camber.load(path)
