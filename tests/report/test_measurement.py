"""Every number of a report against dense float64 references."""

import json
from dataclasses import asdict

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn import functional as F

import camber
from camber.report.page import page
from camber.report.summary import summary
from tests.report.problems import classifier, in_batches, report_on

LAYERS = {"0": slice(0, 25), "2": slice(25, 43)}


def flat_form(model, x):
    """The parameters as one vector, and the output as a function of it."""
    named = dict(model.named_parameters())

    def output(theta):
        parts = zip(named.items(), theta.split([p.numel() for p in named.values()]), strict=True)
        return functional_call(model, {name: part.view_as(p) for (name, p), part in parts}, x)

    return nn.utils.parameters_to_vector(named.values()).detach(), output


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.slow
def test_all_numbers_match_dense_matrices(reduction):
    model, x, y = classifier()
    objective = camber.Objective(
        model,
        nn.CrossEntropyLoss(reduction=reduction),
        in_batches(x, y),
        penalty=lambda model: 0.01 * sum(p.square().sum() for p in model.parameters()),
    )
    report = report_on(objective, "high")
    theta, output = flat_form(model, x)

    def loss(theta):
        return F.cross_entropy(output(theta), y, reduction=reduction) + 0.01 * theta.square().sum()

    values, vectors = torch.linalg.eigh(torch.func.hessian(loss)(theta))
    slope = torch.func.grad(loss)(theta)
    assert (report.samples, report.parameters, report.reduction) == (23, 43, reduction)
    assert (report.loss, report.gradient_norm) == pytest.approx(
        (float(loss(theta)), float(slope.norm()))
    )
    assert report.largest.values == pytest.approx(values.flip(0)[:20].tolist(), rel=1e-4)
    assert report.smallest.values == pytest.approx(values[:5].tolist(), rel=1e-4)
    assert report.stable_step == pytest.approx(2 / float(values[-1]))
    assert (report.trace.value, report.trace.stderr) == pytest.approx((float(values.sum()), 0))
    mean = torch.tensor(report.density.nodes) @ torch.tensor(report.density.weights)
    assert float(mean) == pytest.approx(float(values.mean()), rel=0.5)

    top = vectors[:, -1] * -(vectors[:, -1] @ slope).sign()
    line = report.along_top
    assert line.losses == pytest.approx(
        [float(loss(theta + t * top)) for t in line.distances], rel=1e-4
    )
    assert line.slope == pytest.approx(float(top @ slope), rel=1e-4)

    losses = F.cross_entropy(output(theta), y, reduction="none")
    g = torch.func.jacrev(lambda t: F.cross_entropy(output(t), y, reduction="none"))(theta)
    J, p = torch.func.jacrev(output)(theta), output(theta).softmax(1)
    ggn = torch.einsum("nci,ncd,ndi->i", J, p.diag_embed() - p[:, None] * p[:, :, None], J)
    ggn = ggn / 23 if reduction == "mean" else ggn
    assert report.curvature_draws is None
    for layer, (name, run) in zip(report.layers, LAYERS.items(), strict=True):
        signal, noise = g[:, run].mean(0).norm(), g[:, run].var(0, correction=0).sum().sqrt()
        assert (layer.name, layer.parameters) == (name, run.stop - run.start)
        assert layer.curvature == pytest.approx(float(ggn[run].sum()))
        assert layer.top_share == pytest.approx(float(top[run].square().sum()), rel=1e-4)
        assert (layer.gradient, layer.noise) == pytest.approx((float(signal), float(noise)))
        assert layer.noise_scale == pytest.approx(float(noise / signal) ** 2)

    norms, order = g.norm(dim=1).topk(10)
    assert [int(sample.preview.name) for sample in report.top_samples] == order.tolist()
    assert [sample.gradient_norm for sample in report.top_samples] == pytest.approx(norms.tolist())
    assert [sample.loss for sample in report.top_samples] == pytest.approx(losses[order].tolist())
    assert report.median_gradient_norm == pytest.approx(float(g.norm(dim=1).median()))


def test_a_quadratic_loss_lies_on_its_quadratic_model():
    data = torch.randn(9, 3).double(), torch.randn(9, 2).double()
    report = report_on(camber.Objective(nn.Linear(3, 2).double(), nn.MSELoss(), data), "high")
    for line in (report.along_top, report.along_random):
        model = [report.loss + line.slope * t + line.curvature * t * t / 2 for t in line.distances]
        assert line.losses == pytest.approx(model, rel=1e-6)
    assert "No direction was found" in page(report)


def test_the_model_is_left_as_it_was():
    model, x, y = classifier(norm=True)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    marks = [(p.data_ptr(), p._version) for p in model.parameters()]
    state = torch.get_rng_state()
    report_on(camber.Objective(model, nn.CrossEntropyLoss(), in_batches(x, y)))
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert marks == [(p.data_ptr(), p._version) for p in model.parameters()]
    assert all(p.grad is None for p in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_coupled_samples_are_shown_with_the_reason():
    model, x, y = classifier(norm=True)
    report = report_on(camber.Objective(model, nn.CrossEntropyLoss(), in_batches(x, y)))
    assert "affect each other" in report.unavailable["per_sample"]
    assert report.top_samples == []
    assert all(layer.noise is None for layer in report.layers)
    assert sum(layer.top_share for layer in report.layers) == pytest.approx(1)
    assert "affect each other" in page(report)
    assert "affect each other" in " ".join(summary(report).split())


@pytest.mark.parametrize(
    ("reduction", "missing"), [("none", {"curvature"}), ("mean", {"curvature", "per_sample"})]
)
@pytest.mark.slow
def test_without_a_loss_function_the_rest_is_still_measured(reduction, missing):
    model, x, y = classifier()

    def forward(model, batch):
        losses = -model(batch[0]).log_softmax(1).gather(1, batch[1][:, None])[:, 0]
        return losses.mean() if reduction == "mean" else losses

    report = report_on(camber.Objective(model, None, in_batches(x, y), forward=forward, seed=0))
    plain = report_on(camber.Objective(model, nn.CrossEntropyLoss(), in_batches(x, y), seed=0))
    assert set(report.unavailable) == missing
    assert report.largest.values == pytest.approx(plain.largest.values)
    assert ("loss=None" if reduction == "none" else "is a scalar") in page(report)
    assert "Not available: curvature" in summary(report)


def test_many_outputs_take_draws_and_say_so():
    model, x, y = classifier(classes=40)
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, y))
    report, exact = report_on(objective), camber.collect(objective, camber.DiagGGN())
    total = sum(float(part.sum()) for part in exact.values())
    assert sum(layer.curvature for layer in report.layers) == pytest.approx(total, rel=0.25)
    assert "estimated from 2 draws" in page(report)


def test_warnings_become_notes():
    model, x, y = classifier()
    report = report_on(camber.Objective(model.append(nn.Dropout()), nn.CrossEntropyLoss(), (x, y)))
    assert ["dropout" in note for note in report.notes] == [True]


def test_half_precision_and_approximate_splits_are_noted():
    model, x, y = classifier(norm=True)
    data = x.bfloat16(), y
    objective = camber.Objective(model.bfloat16(), F.cross_entropy, data, coupled="approximate")
    report = report_on(objective)
    assert report.unavailable == {}
    assert "are approximate" in report.notes[0]
    assert "half precision" in report.notes[1]


def test_negative_curvature_is_found_among_very_many_flat_directions():
    model = nn.ParameterList([torch.zeros(50), torch.zeros(600_000)])
    spectrum = torch.cat([1000 / torch.arange(1.0, 41), -70 / torch.arange(1.0, 11)])

    def forward(model, batch):
        return spectrum @ model[0].square() / 2

    report = report_on(camber.Objective(model, None, torch.ones(1), forward=forward))
    assert report.smallest.values == pytest.approx([-70], rel=1e-2)
    assert report.largest.values == pytest.approx([1000, 500, 1000 / 3], rel=1e-2)


def test_an_end_that_the_density_reaches_beyond_is_not_called_converged(monkeypatch):
    def too_low(hessian, k, **options):
        return camber.eigh(hessian / 2, k, **options)

    monkeypatch.setattr("camber.report.measurement.eigh", too_low)
    model, x, y = classifier()
    assert not report_on(camber.Objective(model, F.cross_entropy, (x, y))).largest.converged


def test_a_zero_hessian_has_no_step_size():
    objective = camber.Objective(
        nn.Linear(1, 1, bias=False), None, torch.ones(4, 1), forward=lambda m, x: m(x)[:, 0]
    )
    report = report_on(objective)
    assert (report.largest.values, report.stable_step) == ([0], None)
    assert "sets no limit" in page(report)
    assert "no curvature is positive" in summary(report)


def test_a_loss_that_ends_along_the_way_leaves_gaps():
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 0.01)
    objective = camber.Objective(
        model, None, torch.ones(4, 1), forward=lambda m, x: -m(x)[:, 0].log()
    )
    report = report_on(objective)
    assert report.along_top.losses[0] is None
    assert "not finite at 1 point" in page(report)
    assert json.loads(json.dumps(asdict(report), allow_nan=False))["along_top"]["losses"][0] is None
