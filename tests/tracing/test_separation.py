"""What the trace proves about whole forward passes, and when camber then splits a batch."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F

import camber
from camber.autograd.dispatch import observing
from camber.autograd.replacements.overrides import Overriding, for_order
from camber.tracing.codes import coupled_axes, separating_subsets
from camber.tracing.labels import Axis
from camber.tracing.trace import Trace
from tests.reference import Net, Problem, assert_near, flat

WIDTH = 4
TINY = 1e-30


def written(x, place, value):
    x = x.clone()
    x[place] = value
    return x


def rows(x):
    return torch.arange(len(x))


def like(x, *shape):
    return torch.arange(np.prod(shape)).view(shape).cos().to(x)


# Each function maps (N, 4) to (N, 4).
APART = {
    "tanh": torch.tanh,
    "product": lambda x: x @ like(x, 4, 4),
    "product from the left": lambda x: (like(x, 4, 4) @ x.T).T,
    "softmax": lambda x: x.softmax(1),
    "layer norm": lambda x: F.layer_norm(x, [4]),
    "instance norm": lambda x: F.instance_norm(x.reshape(-1, 1, 4))[:, 0],
    "positions as rows": lambda x: (x.reshape(-1, 2) @ like(x, 2, 2)).view(-1, 4),
    "sequence first": lambda x: x.T.reshape(-1, 1).sin().view(4, -1).T,
    "halves swapped": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
    "two views": lambda x: torch.cat([x, x.cos()]).sin().view(2, -1, 4).sum(0),
    "loop": lambda x: torch.stack([row.cumsum(0) for row in x]),
    "sorted": lambda x: x.sort(1).values,
    "own largest": lambda x: x + x[rows(x), x.argmax(1)][:, None],
    "own largest erased": lambda x: written(x, (rows(x), x.argmax(1)), 0.0),
    "columns written": lambda x: written(x, np.s_[:, 1:], x[:, :-1]),
    "masked": lambda x: written(x, x > 1, 1.0),
    "convolution": lambda x: F.conv1d(x[:, None], like(x, 1, 1, 3), padding=1)[:, 0],
    "attention": lambda x: F.scaled_dot_product_attention(*[x.reshape(-1, 1, 2, 2)] * 3).flatten(1),
    "empty columns": lambda x: torch.cat([x[:, :4], x[:, 4:]], 1),
}
ACROSS = {
    "mean": lambda x: x.mean(0).expand_as(x),
    "softmax": lambda x: x.softmax(0),
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1),
    "first": lambda x: x[0].expand_as(x),
    "similarities": lambda x: x @ x.T @ x,
    "batch norm": lambda x: F.batch_norm(torch.cat([x, -x]), None, None, training=True)[: len(x)],
    "reshape for transpose": lambda x: x.T.reshape(-1, 4),
    "shifted in place": lambda x: written(x, np.s_[1:], x[:-1]),
    "one row written": lambda x: written(x, -1, x[0]),
    "padded": lambda x: F.pad(x, (0, 0, 1, -1)),
    "sorted": lambda x: x[x[:, 0].argsort()],
    "loop in reverse": lambda x: torch.stack([*x][::-1]),
    "without a gradient": lambda x: x * x.detach().abs().max(),
    "through Python": lambda x: x * x[0, 0].item(),
    "compared in Python": lambda x: x * (1 + torch.equal(x > -9, x > -1.5)),
    "split by the data": lambda x: torch.cat(x.tensor_split(x[:1].argmax(1), 1)[::-1], 1),
}
BY_PLACE = {
    "batch size": lambda x: x / len(x),
    "batch size as a tensor": lambda x: x / torch.ones(len(x)).sum(),
    "row number": lambda x: x * rows(x)[:, None],
    "first erased": lambda x: written(x, 0, 0.0),
    "first masked": lambda x: written(x, rows(x) == 0, 0.0),
    "first scattered": lambda x: x.scatter(1, torch.zeros(1, 1, dtype=torch.long), 0.0),
    "beyond a capacity": lambda x: written(x, np.s_[3:], 0.0),
    "masked beyond a capacity": lambda x: x * (rows(x) < 4)[:, None],
    "halves": lambda x: torch.cat([x[: len(x) // 2].sin(), x[len(x) // 2 :].cos()]),
}


def is_proved(function, x):
    trace, x = Trace(len(x)), x.clone()
    trace.start(x, Axis(0, 1))
    with observing([trace]), Overriding(for_order(1)):
        output = function(x)
    return trace.keeps_rows(output) and not (trace.doubt or trace.has_batch_statistics)


def inputs(count):
    return torch.randn(count, WIDTH, dtype=torch.float64)


def problem(function, count):
    parts = {"first": nn.Linear(WIDTH, WIDTH), "last": nn.Linear(WIDTH, 3)}
    model = Net(lambda net, x: net.last(function(net.first(x))), **parts).double()
    return Problem(model, nn.CrossEntropyLoss(), (inputs(count), torch.randint(3, (count,))))


def largest_batch_of_last_run(found, **options):
    sizes = []
    found.model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    camber.collect(found.objective(**options), camber.Gradient())
    return sizes[-1]


@pytest.mark.parametrize("count", [2, 4, 5])
@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart_are_proved_to(name, count):
    assert is_proved(APART[name], inputs(count))


@pytest.mark.parametrize("count", [2, 4, 5])
@pytest.mark.parametrize("name", ACROSS)
def test_a_coupling_is_seen_at_any_scale(name, count):
    x = inputs(count)
    x[0, 0] = 3  # The rows are then not sorted by chance.
    assert not is_proved(lambda x: x + TINY * ACROSS[name](x), x)


@pytest.mark.parametrize("name", APART)
def test_a_proved_batch_is_split(name):
    assert largest_batch_of_last_run(problem(APART[name], 8), micro_batch=4) == 4


@pytest.mark.parametrize("micro_batch", [1, 2, 3])
@pytest.mark.parametrize("name", BY_PLACE)
def test_a_dependence_on_the_place_keeps_a_batch_whole(name, micro_batch):
    assert largest_batch_of_last_run(problem(BY_PLACE[name], 6), micro_batch=micro_batch) == 6


@pytest.mark.filterwarnings("ignore:The model draws random numbers")
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("shuffle", [torch.randperm, np.random.permutation])
def test_a_shuffle_that_leaves_two_samples_in_place_proves_nothing(shuffle, seed):
    mixup = problem(lambda x: x + x[shuffle(len(x))], 6)
    assert largest_batch_of_last_run(mixup, micro_batch=1, seed=seed) == 6


def test_an_index_from_the_data_that_happens_to_count_proves_nothing():
    found = problem(torch.tanh, 4)
    found.batch = (*found.batch, torch.tensor([0, 1, 0, 1]))
    found.forward = lambda model, batch: (model(batch[0])[batch[2]], batch[1])
    gradient = camber.collect(found.objective(micro_batch=2), camber.Gradient())
    assert_near(flat(gradient), found.gradient())


def test_labels_that_happen_to_count_do_not_hide_that_each_sample_picks_its_own():
    found = problem(torch.tanh, 6)
    found.batch = found.batch[0], torch.tensor([2, 2, 0, 0, 1, 2])
    found.forward = lambda model, batch: (
        (z := model(batch[0])) * z[rows(z), batch[1]][:, None],
        batch[1],
    )
    assert largest_batch_of_last_run(found, micro_batch=3) == 3


@pytest.mark.parametrize("micro_batch", [1, 2, 3])
def test_a_batch_is_split_although_the_models_own_loss_divides_by_its_size(micro_batch):
    found = problem(torch.tanh, 6)
    found.forward = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
    found.loss = None
    assert largest_batch_of_last_run(found, micro_batch=micro_batch) == micro_batch


def scaled(function, scale):
    return lambda x: x + scale * function(x)


def chain(functions):
    def run(x):
        for function in functions:
            x = function(x)
        return x

    return run


def networks(*others):
    """Steps that keep the samples apart, and perhaps one of the `others` at some scale."""
    apart = st.lists(st.sampled_from([*APART.values()]), min_size=1, max_size=3)
    other = st.sampled_from([function for group in others for function in group.values()])
    hidden = st.lists(st.builds(scaled, other, st.sampled_from([1, 1e-6, TINY])), max_size=1)
    return st.tuples(apart, hidden, apart).map(
        lambda parts: chain([*parts[0], *parts[1], *parts[2]])
    )


@pytest.mark.slow
@settings(max_examples=150)
@given(networks(ACROSS), st.integers(2, 5), st.integers(0, 99))
def test_proved_samples_have_no_jacobian_between_them_and_run_alone(network, count, seed):
    torch.manual_seed(seed)
    x = inputs(count)
    if is_proved(network, x):
        jacobian = torch.autograd.functional.jacobian(network, x).transpose(1, 2)
        assert not jacobian[~torch.eye(count, dtype=torch.bool)].any()
        assert_near(torch.cat([network(part) for part in x.split(1)]), network(x))


@pytest.mark.slow
@settings(max_examples=100)
@given(networks(ACROSS, BY_PLACE), st.integers(4, 7), st.integers(1, 3), st.integers(0, 99))
def test_micro_batches_change_no_result(network, count, micro_batch, seed):
    torch.manual_seed(seed)
    found = problem(network, count)
    objective = found.objective(micro_batch=micro_batch)
    assert_near(flat(camber.collect(objective, camber.Gradient())), found.gradient())


@pytest.mark.parametrize("size", [1, 2, 3, 7, 70, 71])
def test_for_any_two_members_some_subset_holds_the_first_and_not_the_second(size):
    subsets = separating_subsets(size)
    tells_apart = (subsets[:, :, None] & ~subsets[:, None]).any(0)
    assert torch.equal(tells_apart, ~torch.eye(size, dtype=torch.bool, device="cpu"))


def test_coupled_axes_are_found_at_any_scale():
    x = torch.zeros(3, 4, 5, dtype=torch.float64)
    assert list(coupled_axes(lambda v: v + TINY * v.roll(1, 1), x)) == [1]
    assert not list(coupled_axes(lambda v: 2 * v, x))
