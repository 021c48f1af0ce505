"""Samples that affect each other: never split, refused or approximated."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import Net, Problem, assert_near, by_products, classification, flat, mlp


def normalised(dropout=0.0):
    return nn.Sequential(
        nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(dropout), nn.Tanh(), nn.Linear(5, 3)
    ).double()


def hidden_by_a_zero_weight():
    model = normalised()
    nn.init.zeros_(model[4].weight)
    return model


def contrastive(output, target):
    return F.cross_entropy(output @ output.T.tanh(), torch.arange(len(output)))


COUPLED = {
    "batch norm": lambda: (normalised(), nn.CrossEntropyLoss()),
    "hidden": lambda: (hidden_by_a_zero_weight(), nn.CrossEntropyLoss()),
    "by hand": lambda: (
        Net(lambda s, x: s.body(x) - s.body(x).mean(0), body=mlp()),
        nn.CrossEntropyLoss(),
    ),
    "in the input": lambda: (
        Net(lambda s, x: s.body(x / x.std(0)), body=mlp()),
        nn.CrossEntropyLoss(),
    ),
    "in the loss": lambda: (mlp(), contrastive),
}


@pytest.mark.parametrize("name", COUPLED)
@pytest.mark.slow
def test_never_cut_and_refused_per_sample(name):
    problem = Problem(*COUPLED[name](), classification(64))
    objective = problem.objective(micro_batch=16)
    assert_near(camber.Hessian(objective).to_dense(), problem.hessian, 1e-6)
    assert_near(by_products(camber.GGN(objective)), problem.ggn)
    assert_near(
        flat(camber.collect(objective, camber.DiagHessian())), problem.hessian.diagonal(), 1e-6
    )
    for quantity in (camber.Variance(), camber.DiagGGN(), camber.KFAC()):
        with pytest.raises(camber.CamberError, match="affect each other"):
            camber.collect(objective, quantity)
    rows = camber.collect(problem.objective(coupled="approximate"), camber.SampleGradients())
    assert_near(flat(rows, 1).mean(0), problem.gradient())


def test_approximate_splits_by_row():
    model, (x, y) = normalised(), classification()
    hidden = model[0](x)
    (cotangent,) = torch.autograd.grad(
        F.cross_entropy(model[1:](hidden), y, reduction="sum"), hidden
    )
    objective = camber.Objective(model, nn.CrossEntropyLoss(), (x, y), coupled="approximate")
    rows = camber.collect(objective, camber.SampleGradients())["0.weight"]
    assert_near(rows, cotangent[:, :, None] * x[:, None])


@pytest.mark.filterwarnings("ignore:The model draws random numbers")
def test_found_through_dropout_and_named():
    objective = camber.Objective(normalised(0.5), nn.CrossEntropyLoss(), classification())
    with pytest.raises(camber.CamberError, match="BatchNorm1d '1'"):
        camber.collect(objective, camber.Variance())


def test_a_coupled_batch_that_does_not_fit_is_refused():
    objective = camber.Objective(
        normalised(), nn.CrossEntropyLoss(), classification(640), memory=5_000
    )
    with pytest.raises(camber.CamberError, match="cannot be cut"):
        camber.collect(objective, camber.Gradient())


SWITCH = {"coupled": False}


def test_findings_follow_the_model():
    def run(self, x):
        output = self.body(x)
        return output.softmax(0 if SWITCH["coupled"] else 1)

    problem = Problem(Net(run, body=mlp()), nn.CrossEntropyLoss(), classification(8))
    for SWITCH["coupled"] in (False, True, False, True):
        gradient = camber.collect(problem.objective(micro_batch=4), camber.Gradient())
        assert_near(flat(gradient), problem.gradient())


def test_a_model_that_needs_its_whole_batch():
    problem = Problem(
        Net(lambda s, x: s.body(x.view(8, 4)), body=mlp()), nn.CrossEntropyLoss(), classification(8)
    )
    rows = camber.collect(problem.objective(micro_batch=4), camber.SampleGradients())
    assert_near(flat(rows, 1), problem.sample_gradients)


@pytest.mark.parametrize("rows", ["sequence first", "selected"])
def test_output_rows_that_are_not_in_sample_order(rows):
    def forward(model, batch):
        output, target = model(batch[0]), batch[1]
        if rows == "selected":
            return output[target > 0], target[target > 0]
        return output.transpose(0, 1).flatten(0, 1), target.T.flatten()

    target = torch.tensor([[1, 2, 1, 0], [0, 0, 0, 2], [1, 1, 2, 2], [0, 0, 0, 0]])
    problem = Problem(
        mlp(), nn.CrossEntropyLoss(), (torch.randn(4, 4, 4).double(), target), forward
    )
    assert_near(by_products(camber.GGN(problem.objective(micro_batch=2))), problem.ggn)
    with pytest.raises(camber.CamberError, match="sample order"):
        camber.collect(problem.objective(), camber.SampleGradients())


def test_a_layout_that_depends_on_the_data_is_not_reused():
    def run(self, x):
        order = x[:, 0].argsort()
        return self.body(x[order])[order.argsort()]

    model, (x, y) = Net(run, body=mlp()), classification()
    for inputs in (x[x[:, 0].argsort()], x):
        problem = Problem(model, nn.CrossEntropyLoss(), (inputs, y))
        assert_near(
            flat(camber.collect(problem.objective(), camber.SampleGradients()), 1),
            problem.sample_gradients,
        )


@pytest.mark.parametrize("chooser", ["product", "where"])
def test_a_chance_pairing_of_rows_and_samples_is_not_reused(chooser):
    def run(self, x):
        table, picks = self.body(self.seeds), F.one_hot((x[:, 0] > 0).long(), 2)[..., None]
        return (picks * table if chooser == "product" else torch.where(picks > 0, table, 0)).sum(1)

    model = Net(run, body=mlp(), seeds=torch.randn(2, 4).double())
    for signs in ([-1.0, 1], [1.0, -1], [1.0, 1]):
        problem = Problem(
            model, nn.CrossEntropyLoss(), (torch.tensor(signs)[:, None], torch.arange(2))
        )
        rows = camber.collect(problem.objective(), camber.SampleGradients())
        assert_near(flat(rows, 1), problem.sample_gradients)


def test_equal_samples_do_not_hide_a_coupling():
    problem, (x, y) = Problem(normalised(), nn.CrossEntropyLoss(), None), classification(4)
    for inputs in (torch.ones(16, 4).double(), x.repeat_interleave(4, 0)):
        problem.batch = inputs, y.repeat_interleave(4)
        gradient = camber.collect(problem.objective(micro_batch=4), camber.Gradient())
    assert_near(flat(gradient), problem.gradient())


def test_a_known_loss_whose_weights_depend_on_the_batch():
    def balanced(output, target):
        return F.cross_entropy(
            output, target, 1 / target.bincount(minlength=3).clamp(min=1).double()
        )

    problem = Problem(mlp(), balanced, classification(16))
    given = camber.Objective(
        problem.model,
        None,
        problem.batch,
        forward=lambda m, b: balanced(m(b[0]), b[1]),
        micro_batch=4,
    )
    for objective in (problem.objective(micro_batch=4), given):
        assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient())
    with pytest.raises(camber.CamberError, match="adds up"):
        camber.collect(problem.objective(9, 7), camber.Gradient())


def test_the_summed_hessian_diagonal_is_never_approximated():
    problem = Problem(normalised(), nn.CrossEntropyLoss(), classification())
    diagonal = camber.collect(problem.objective(coupled="approximate"), camber.DiagHessian())
    assert_near(flat(diagonal), problem.hessian.diagonal(), 1e-6)


def test_sorted_sequences_padded_to_their_longest():
    def forward(model, batch):
        packed = nn.utils.rnn.pack_padded_sequence(batch[0], batch[1].cpu(), batch_first=True)
        return nn.utils.rnn.pad_packed_sequence(model(packed)[0], batch_first=True)[0], None

    def terms(output, target):
        return (output - 1).square()

    batch = torch.randn(4, 4, 2).double(), torch.tensor([4, 3, 2, 1])
    problem = Problem(nn.GRU(2, 2).double(), lambda o, t: terms(o, t).mean(), batch, forward, terms)
    rows = camber.collect(problem.objective(), camber.SampleGradients())
    assert_near(flat(rows, 1), problem.sample_gradients)
