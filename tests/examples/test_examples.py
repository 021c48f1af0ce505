"""Every example at its `--small` size."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import LinearOperator, eigsh

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(tmp_path):
    def run(name, plot=True):
        picture = tmp_path / "plot.png"
        options = ["--plot", str(picture)] if plot else []
        with torch.random.fork_rng():
            results = import_module(f"examples.{name}").main(["--small", *options])
        assert not plot or picture.read_bytes().startswith(b"\x89PNG")
        return results

    return run


def test_every_example_is_tested_and_documented():
    scripts = [p.stem for p in ROOT.glob("examples/*.py") if "def main(" in p.read_text("utf-8")]
    page = (ROOT / "docs/examples.md").read_text("utf-8")
    assert len(scripts) >= 7
    for name in scripts:
        assert f"test_{name}" in globals()
        assert f"python -m examples.{name}" in page


def test_gpt2_sharpness(run):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    from examples.gpt2_sharpness import load

    results = run("gpt2_sharpness", plot=False)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model, batch = load(small=True)
    parameters = list(model.parameters())

    def gradient(of, **options):
        return torch.cat([g.flatten() for g in torch.autograd.grad(of, parameters, **options)])

    counts = batch["attention_mask"].sum(1) - 1
    for n, count in enumerate(counts):
        alone = batch["input_ids"][n : n + 1, : count + 1]
        loss = model(alone, labels=alone).loss * count / counts.float().mean()
        assert results["norms"][n] == pytest.approx(gradient(loss).norm().item(), rel=1e-3)

    with sdpa_kernel(SDPBackend.MATH):
        first = gradient(model(**batch).loss, create_graph=True)

    def product(v):
        return gradient(first @ torch.tensor(v).float().flatten(), retain_graph=True).numpy()

    hessian = LinearOperator((len(first),) * 2, product, dtype=np.float32)
    expected = eigsh(hessian, 3, which="LA", tol=1e-4, v0=np.ones(len(first)))[0][::-1]
    np.testing.assert_allclose(results["eigenvalues"], expected, rtol=1e-2)

    last = results["traces"]["ln_f"]  # 16 parameters, at the end of the flat vector
    exact = sum(product(np.eye(1, len(first), len(first) - i))[-i] for i in range(1, 17))
    assert abs(last.value - exact) < 4 * last.stderr
    assert results["kfac_traces"].keys() == results["traces"].keys()
    assert min(results["kfac_traces"].values()) > 0


@pytest.mark.slow
def test_influence(run):
    results = run("influence")
    assert results["wrong labels found"] > 0.4  # By chance it would be 0.1.
    assert results["helpful"] > 0.5 > results["harmful"]


@pytest.mark.slow
def test_laplace(run):
    results = run("laplace")
    before, after = results["point estimate"], results["Laplace"]
    assert after["calibration error"] < 0.7 * before["calibration error"]
    assert after["log loss"] < before["log loss"]


@pytest.mark.slow
def test_pruning(run):
    results = run("pruning")
    curvature, magnitude = results["curvature"], results["magnitude"]
    assert curvature[0] == magnitude[0] > 0.5
    assert curvature[0.5] == pytest.approx(curvature[0], abs=0.02)
    assert 0.15 < curvature[0.95] < curvature[0.8] < curvature[0.5]


@pytest.mark.slow
def test_edge_of_stability(run):
    ((rate, history),) = run("edge_of_stability").items()
    assert history["Sharpness"][0] < 0.75 * 2 / rate
    assert history["Sharpness"][-5:].median() == pytest.approx(2 / rate, rel=0.2)
    assert history["Loss"][-1] < history["Loss"][0] / 2
    assert history["Noise scale"].min() > 0


def test_knowledge_graph(run):
    results = run("knowledge_graph")
    spectrum = np.linalg.eigvalsh(results["hessian"].to_dense())
    tolerance = 1e-3 * spectrum[-1]
    np.testing.assert_allclose(results["top"].values, spectrum[:-6:-1], atol=tolerance)
    np.testing.assert_allclose(results["bottom"].values, spectrum[:1], atol=tolerance)
    assert results["density"].nodes[-1] == pytest.approx(spectrum[-1], rel=0.05)
    assert sum(share.sum() for share in results["shares"].values()) == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
def test_flax_spectrum(run):
    trained = run("flax_spectrum")["trained"]
    spectrum = np.linalg.eigvalsh(trained["hessian"].to_dense())
    np.testing.assert_allclose(trained["top"].values, spectrum[:-4:-1], rtol=1e-3)
    assert abs(trained["trace"].value - spectrum.sum()) < 4 * trained["trace"].stderr


@pytest.mark.slow
def test_pinn(run):
    errors = run("pinn", plot=False)
    assert errors["gauss_newton", 0] < min(errors["lbfgs", 0], 0.01)


@pytest.mark.slow
def test_lora_monitor(run):
    history = run("lora_monitor")
    assert [row["step"] for row in history] == [0, 10, 20, 30, 40]
    assert all(row["sharpness"] > 0 and row["preconditioned_sharpness"] > 0 for row in history)
    assert history[-1]["threshold"] == pytest.approx(38 / 3e-3, rel=0.02)


def test_policy_step(run):
    rewards, divergences = zip(*run("policy_step", plot=False), strict=True)
    assert rewards[-1] > rewards[0] / 3
    assert max(divergences) < 0.1


@pytest.mark.slow
def test_private_training(run):
    from examples.private_training import train

    results = run("private_training", plot=False)
    assert results["accuracy"] > 0.5
    assert 1 < results["epsilon"] < 3
    # Most of these batches are empty.
    model, x = torch.nn.Linear(2, 2), torch.randn(50, 2)
    assert train(model, x, torch.arange(50) % 2, 0.3, 10) > 0
