"""A batch is split, and its samples are told apart, only on what this very call shows."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import Net, Problem, assert_near, by_products, classification, flat, mlp

CROSS_ENTROPY = nn.CrossEntropyLoss()


def centred(x):
    return x - x.mean(0)


def batch_sizes(model):
    """A list that gets the size of each batch that the model is called on."""
    sizes = []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    return sizes


def with_capacity(self, x):
    """An expert takes the first six samples that ask for it, so small batches never fill it."""
    asks = x[:, 0] > -2
    return self.body(x) * (asks & (asks.cumsum(0) <= 6))[:, None]


def centring_gradients(self, x):
    output = self.body(x)
    output.register_hook(centred)
    return output


HIDDEN = {
    "behind a masked logit": lambda s, x: s.body(s.norm(x)).masked_fill(torch.arange(3) == 2, -1e9),
    "behind a layer scale": lambda s, x: s.body(x + 1e-12 * s.norm(x)),
    "without a gradient": lambda s, x: s.body(x + 1e-9 * x.detach().amax(0)),
    "through Python": lambda s, x: s.body(x / float(x.abs().max())),
    "through NumPy": lambda s, x: s.body(x - x.new_tensor(x.cpu().numpy().mean(0))),
    "through the batch's size": lambda s, x: s.body(x / len(x)),
    "through a sample's place": lambda s, x: s.body(x + torch.arange(len(x))[:, None]),
    "an expert's capacity": with_capacity,
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_coupling_keeps_the_batch_whole(name):
    model = Net(HIDDEN[name], body=mlp(), norm=nn.BatchNorm1d(4)).double()
    problem = Problem(model, CROSS_ENTROPY, classification(16, classes=2))
    objective, vector = problem.objective(micro_batch=4), torch.randn(len(problem.gradient()))
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient(), 1e-13)
    assert_near(camber.GGN(objective) @ vector.double(), problem.ggn @ vector.double())


@pytest.mark.parametrize("name", ["behind a masked logit", "behind a layer scale"])
def test_hidden_batch_statistics_are_refused_per_sample(name):
    model = Net(HIDDEN[name], body=mlp(), norm=nn.BatchNorm1d(4)).double()
    objective = camber.Objective(model, CROSS_ENTROPY, classification(8, classes=2))
    with pytest.raises(camber.CamberError, match="BatchNorm"):
        camber.collect(objective, camber.Variance())


@pytest.mark.parametrize("order", [1, -1])
def test_a_coupling_that_only_one_batch_sets_off(order):
    model = Net(lambda s, x: s.body(x / x.abs().max().clamp(min=8)), body=mlp())
    calm, wild = classification(8), classification(8)
    wild[0][0] *= 50
    expected = sum(Problem(model, CROSS_ENTROPY, batch).gradient() for batch in (calm, wild)) / 2
    objective = camber.Objective(model, CROSS_ENTROPY, [calm, wild][::order], micro_batch=2)
    assert_near(flat(camber.collect(objective, camber.Gradient())), expected)


CHANGES = {
    "a hook": lambda model: model.register_forward_pre_hook(lambda _, args: centred(args[0])),
    "a flag": lambda model: setattr(model.config, "centre", True),
    "a list": lambda model: model.steps.append(centred),
}


@pytest.mark.parametrize("name", CHANGES)
def test_nothing_found_outlives_a_change_to_the_model(name):
    def run(self, x):
        for step in self.steps:
            x = step(x)
        return self.body(centred(x) if self.config.centre else x)

    model = Net(run, body=mlp(), steps=[], config=SimpleNamespace(centre=False))
    problem, sizes = Problem(model, CROSS_ENTROPY, classification(12)), batch_sizes(model)
    objective = problem.objective(micro_batch=4)
    camber.collect(objective, camber.Variance())
    assert max(sizes) == 4
    CHANGES[name](model)
    assert_near(flat(camber.collect(objective, camber.Gradient())), problem.gradient())
    with pytest.raises(camber.CamberError, match="affect each other"):
        camber.collect(objective, camber.Variance())


def test_each_batch_has_its_own_owners_of_rows():
    def forward(model, batch):
        nodes, sizes, target = batch
        member = torch.arange(4).repeat_interleave(sizes) == torch.arange(4)[:, None]
        return member.double() @ model(nodes)[:, 0], target

    model = mlp(outputs=1)
    batches = [
        (torch.randn(12, 4).double(), torch.tensor(sizes), torch.randn(4).double())
        for sizes in ([3, 3, 3, 3], [1, 6, 2, 3])
    ]
    problem = Problem(model, nn.MSELoss(), batches[0])
    losses = torch.cat([F.mse_loss(*forward(model, b), reduction="none") for b in batches])
    objective = camber.Objective(model, nn.MSELoss(), batches, forward=forward)
    found = camber.collect(objective, camber.SampleGradients())
    assert_near(flat(found, 1), torch.stack([problem.slope(loss) for loss in losses]))


def test_a_model_that_sorts_its_batch_is_refused_even_after_a_sorted_one():
    def forward(model, batch):
        order = batch[2].argsort(descending=True)
        return model(batch[0][order]), batch[1][order]

    model, (x, y) = mlp(), classification(5)

    def losses(lengths):
        batch = x, y, torch.tensor(lengths)
        objective = camber.Objective(model, CROSS_ENTROPY, batch, forward=forward)
        return camber.collect(objective, camber.SampleLosses(), camber.SampleSquaredNorms())[0]

    assert_near(losses([5, 4, 3, 2, 1]), F.cross_entropy(model(x), y, reduction="none"))
    with pytest.raises(camber.CamberError, match="order"):
        losses([2, 5, 1, 4, 3])


def test_a_first_tensor_of_length_one_does_not_set_the_count():
    class Text(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(9, 3), nn.Embedding(5, 3)

        def forward(self, positions, tokens):
            return (self.words(tokens) + self.places(positions)).tanh().mean(1)

    model, labels = Text().double(), torch.randint(3, (8,))
    inputs = {"positions": torch.arange(5)[None], "tokens": torch.randint(9, (8, 5))}
    objective = camber.Objective(model, CROSS_ENTROPY, {**inputs, "labels": labels})
    expected = F.cross_entropy(model(**inputs), labels, reduction="none")
    assert_near(camber.collect(objective, camber.SampleLosses()), expected)


def test_a_ragged_batch_that_starts_with_one_token():
    model = Net(lambda s, rows: torch.stack([s.table(r).mean(0) for r in rows]))
    model.table = nn.Embedding(9, 3).double()
    batch = [torch.randint(9, (length,)) for length in (1, 3, 7, 2)], torch.randint(3, (4,))
    losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    expected = torch.stack([Problem(model, None, batch).slope(loss) for loss in losses])
    found = camber.collect(camber.Objective(model, CROSS_ENTROPY, batch), camber.SampleGradients())
    assert_near(flat(found, 1), expected)


def test_logits_masked_with_minus_infinity_are_no_coupling():
    def terms(logits, advantage):
        return -logits.log_softmax(1)[:, 0] * advantage

    def masked(self, x):
        return self.body(x).masked_fill(x[:, :3] * torch.tensor([0, 1, 1]) > 0.5, -torch.inf)

    batch = torch.randn(8, 4).double(), torch.randn(8).double()
    problem = Problem(Net(masked, body=mlp()), lambda *a: terms(*a).mean(), batch, terms=terms)
    found = camber.collect(problem.objective(), camber.Variance())
    assert_near(flat(found), problem.sample_gradients.var(0, correction=0))


def test_a_hook_that_mixes_gradients_keeps_the_batch_whole():
    problem = Problem(Net(centring_gradients, body=mlp()), CROSS_ENTROPY, classification(8))
    found = camber.collect(problem.objective(micro_batch=2), camber.Gradient())
    assert_near(flat(found), problem.gradient())


def test_a_constant_made_in_the_forward_pass_holds_no_sample():
    model = Net(lambda s, x: s.body(x) + torch.tensor([0.0, 1.0, 2.0]).double(), body=mlp())
    problem, sizes = Problem(model, CROSS_ENTROPY, classification(6)), batch_sizes(model)
    found = [camber.collect(problem.objective(micro_batch=3), camber.Loss()) for _ in range(5)]
    assert max(sizes) == 3
    assert_near(torch.stack(found), problem.value(*problem.run()).expand(5))


@pytest.mark.filterwarnings("ignore:The device ran out of memory")
def test_running_out_of_memory_in_a_probe_decides_nothing():
    model = mlp()
    sizes = batch_sizes(model)
    problem = Problem(model, CROSS_ENTROPY, classification(16))

    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    with model.register_forward_pre_hook(fail), pytest.raises(camber.CamberError, match="ran out"):
        camber.collect(problem.objective(micro_batch=2), camber.Gradient())
    found = camber.collect(problem.objective(micro_batch=2), camber.Gradient())
    assert max(sizes) == 2
    assert_near(flat(found), problem.gradient())


def test_a_forward_that_closes_over_an_unassigned_variable():
    def build(is_scaled):
        if is_scaled:
            scale = 2.0
        return lambda model, batch: (model(batch[0]) * (scale if is_scaled else 1), batch[1])

    problem = Problem(mlp(), CROSS_ENTROPY, classification(), forward=build(False))
    assert_near(by_products(camber.GGN(problem.objective())), problem.ggn)
