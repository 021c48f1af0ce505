"""Files, changed models, memory, scores and plots."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import camber
from benchmarks.measuring import peak_bytes
from camber.laplace.prediction import Prediction
from tests.laplace.dense import CURVATURES, jacobian
from tests.reference import assert_near, classification, flat, mlp


@pytest.mark.parametrize("curvature", CURVATURES.values(), ids=list(CURVATURES))
def test_a_saved_posterior_gives_the_same_results(curvature, tmp_path):
    model, x, y = mlp(), torch.randn(9, 4).double(), torch.randn(9, 3).double()
    train = camber.Objective(model, nn.MSELoss(), (x, y), params=["0.bias", "2"])
    posterior = camber.Laplace(train, curvature, temperature=2).tune(per_parameter=True)
    camber.save(tmp_path / "posterior", {"run": posterior})
    loaded, expected = camber.load(tmp_path / "posterior")["run"], posterior.predict(x)
    assert_near(loaded.log_evidence(), posterior.log_evidence())
    assert_near(flat(loaded.sample(2, seed=0)), flat(posterior.sample(2, seed=0)))
    assert_near(loaded.predict(train).variance, expected.variance)
    with pytest.raises(camber.CamberError, match="attach"):
        loaded.predict(x)
    assert_near(loaded.attach(copy.deepcopy(model)).predict(x).variance, expected.variance)
    other = copy.deepcopy(model)
    other[1] = nn.ReLU()
    for stranger in (mlp(), other):
        with pytest.raises(camber.CamberError, match="differs"):
            loaded.attach(stranger)


def test_a_stored_posterior_keeps_loading():
    model = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(model.weight, 0.5)
    posterior = camber.load(Path(__file__).parents[1] / "fixtures/posterior.safetensors")
    # It was fitted to x = 1 and 2 with noise 0.5, so its precision is 5 / 0.25 + 1.
    found = posterior.attach(model).predict(torch.tensor([[3.0]]).double())
    assert float(found.variance) == pytest.approx(9 / 21)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].weight.data.neg_(),
        lambda model: model[0].weight.data.copy_(model[0].weight.flip(0)),
        lambda model: model[0].weight.data.copy_(model[0].weight.flip(1)),
        lambda model: model[2].bias.data.add_(1e-6),
        lambda model: model[1].running_mean.add_(1),
        lambda model: model.double(),
        lambda model: setattr(model[1], "eps", 0.1),
    ],
)
def test_a_model_that_changed_is_refused(change):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)).eval()
    x, y = torch.randn(7, 4), torch.randint(3, (7,))
    posterior = camber.Laplace(camber.Objective(model, nn.CrossEntropyLoss(), (x, y), params="2"))
    evidence = posterior.log_evidence()
    change(model)
    with pytest.raises(camber.CamberError, match="differs"):
        posterior.predict(x)
    assert posterior.log_evidence() == evidence


def test_batch_statistics_are_refused():
    model, (x, y) = nn.Sequential(nn.BatchNorm1d(4), mlp()).double(), classification()
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, y))
    with pytest.raises(camber.CamberError, match="affect each other"):
        camber.Laplace(objective, "full")


def test_rows_follow_the_data_set_where_a_loader_shuffles_it():
    model, (x, y) = mlp(), classification()
    data, loss = TensorDataset(x, y), nn.CrossEntropyLoss()
    posterior = camber.Laplace(camber.Objective(model, loss, (x, y)))
    for options, rows in [
        ({"shuffle": True, "drop_last": True}, slice(None)),
        ({"sampler": SubsetRandomSampler([6, 0, 3, 4, 1])}, [0, 1, 3, 4, 6]),
    ]:
        objective = camber.Objective(model, loss, DataLoader(data, 4, **options))
        camber.collect(objective, camber.Loss())  # The objective now keeps shuffled batches.
        prediction, J = posterior.predict(objective), jacobian(model, x[rows]).flatten(0, 1)
        assert_near(prediction.mean, model(x[rows]))
        assert_near(prediction.variance, posterior.predict(x[rows]).variance)
        assert_near(camber.ntk(objective), J @ J.T)
    for options, cause in [
        ({"batch_sampler": [[0, 2], [1, 3]]}, "apart in the data set"),
        ({"sampler": [0, 1, 1]}, "more than once"),
    ]:
        for call in (posterior.predict, camber.ntk):
            with pytest.raises(camber.CamberError, match=cause):
                call(camber.Objective(model, loss, DataLoader(data, **options)))


@pytest.mark.parametrize("curvature", [camber.KFLR(), "full"])
def test_a_frozen_model_in_inference_mode_and_a_copy(curvature):
    model, (x, y) = mlp(), classification()
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, y))
    expected = camber.Laplace(objective, curvature).tune(objective).predict(x).variance
    model.requires_grad_(False)
    with torch.inference_mode():
        posterior = camber.Laplace(objective, curvature).tune(objective)
        assert_near(posterior.predict(x).variance, expected)
        assert posterior.predict(x, draws=2).variance.shape == expected.shape
    assert_near(copy.deepcopy(posterior).predict(x).variance, expected)
    assert posterior.log_evidence(torch.tensor(2.0, requires_grad=True)).requires_grad


def test_dropout_warns_and_evaluation_mode_may_follow_the_fit():
    model, (x, y) = nn.Sequential(nn.Dropout(0.5), mlp()), classification()
    with pytest.warns(camber.CamberWarning, match="dropout"):
        posterior = camber.Laplace(camber.Objective(model, nn.CrossEntropyLoss(), (x, y)))
    with pytest.warns(camber.CamberWarning, match="dropout"):
        posterior.predict(x)
    with torch.inference_mode():
        expected = model.eval()(x)
        assert_near(posterior.predict(x.clone()).mean, expected)


@pytest.mark.slow
def test_the_variances_of_many_classes_take_no_jacobian(device):
    model = nn.Sequential(nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 200))
    x, y = torch.randn(32, 300), torch.randint(200, (32,))
    posterior = camber.Laplace(
        camber.Objective(model, nn.CrossEntropyLoss(), (x, y)), camber.KFAC()
    )
    size = sum(parameter.nbytes for parameter in model.parameters())
    assert device.type != "cpu" or peak_bytes(lambda: posterior.predict(x), device) < 10 * size


def test_scores_and_the_reliability_plot():
    probabilities = torch.tensor([[0.9, 0.1], [0.4, 0.6], [0.3, 0.7], [0.2, 0.8], [0.5, 0.5]])
    labels = torch.tensor([0, 0, 1, 1, -100])
    softmax = Prediction(probabilities.log(), torch.zeros(5, 2), None, "softmax")
    bernoulli = Prediction(probabilities[:, 1:].logit(), torch.zeros(5, 1), None, "bernoulli")
    for found in (softmax, bernoulli):
        assert found.log_loss(labels) == pytest.approx(-np.log(0.9 * 0.4 * 0.7 * 0.8) / 4)
        assert found.calibration_error(labels, bins=2) == pytest.approx(0.15)
        curve = found.plot_reliability(labels, Figure().subplots(), bins=2).lines[-1]
        np.testing.assert_allclose(curve.get_xydata(), [[0.65, 0.5], [0.85, 1]], rtol=1e-6)
        for wrong in (labels[:3], labels + 2, labels / 2):
            with pytest.raises(camber.CamberError, match="labels must"):
                found.log_loss(wrong)


def test_the_band_of_a_regression():
    mean, variance = torch.tensor([[1.0], [0.0]]), torch.tensor([[16.0], [0.0]])
    found = Prediction(mean, variance, None, "gaussian", noise=3.0)
    outer, inner = found.plot_band(torch.tensor([5.0, 2.0]), Figure().subplots()).collections
    assert set(map(tuple, outer.get_paths()[0].vertices)) == {(2, -6), (2, 6), (5, -9), (5, 11)}
    assert set(map(tuple, inner.get_paths()[0].vertices)) == {(2, 0), (5, -7), (5, 9)}
