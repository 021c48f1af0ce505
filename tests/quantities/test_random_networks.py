"""Random compositions of layers against a loop over the samples."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F

import camber
from tests.reference import Net, Problem, assert_near, flat

WIDTH = LENGTH = 4  # equal, and sometimes equal to N, so that no shape tells the axes apart


def on_channels(module):
    return Net(lambda self, x: self.inner(x.mT).mT, inner=module)


def sequence_first(module):
    return Net(lambda self, x: self.inner(x.transpose(0, 1))[0].transpose(0, 1), inner=module)


LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.3, inplace=True)),
    nn.Tanh,
    nn.GELU,
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.RMSNorm(WIDTH, eps=1e-5),
    lambda: on_channels(nn.GroupNorm(2, WIDTH)),
    lambda: on_channels(nn.BatchNorm1d(WIDTH)),
    lambda: on_channels(
        nn.Conv1d(WIDTH, WIDTH, 3, padding=2, dilation=2, groups=2, padding_mode="circular")
    ),
    lambda: on_channels(nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1)),
    lambda: sequence_first(nn.RNN(WIDTH, WIDTH)),
    lambda: Net(lambda s, x: x + s.cell(s.cell(x).tanh()), cell=nn.Linear(WIDTH, WIDTH)),
    lambda: Net(lambda s, x: s.cell(x).tanh() @ s.cell.weight, cell=nn.Linear(WIDTH, WIDTH)),
    lambda: Net(
        lambda s, x: x * s.scale + s.table,
        scale=torch.randn(WIDTH),
        table=torch.randn(LENGTH, WIDTH),
    ),
    lambda: Net(
        lambda s, x: x + s.mix(x, x, x)[0], mix=nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    ),
    lambda: Net(lambda s, x: x + torch.hypot(x, s.radius), radius=torch.rand(WIDTH) + 1),
]


@settings(max_examples=40)
@given(
    layers=st.lists(st.sampled_from(LAYERS), min_size=1, max_size=4),
    sizes=st.lists(st.integers(1, 4), min_size=2, max_size=3),
    reduction=st.sampled_from(["mean", "sum"]),
    regression=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_quantities_equal_a_per_sample_loop(layers, sizes, reduction, regression, dtype, seed):
    torch.manual_seed(seed)
    count, head = sum(sizes), nn.Linear(WIDTH * LENGTH, 3)
    model = nn.Sequential(*(build() for build in layers), nn.Flatten(), head).eval()
    x, y = (
        torch.randn(count, LENGTH, WIDTH),
        torch.randn(count, 3) if regression else torch.randint(3, (count,)),
    )
    loss = (nn.MSELoss if regression else nn.CrossEntropyLoss)(reduction=reduction)

    def problem(dtype):
        return Problem(
            copy.deepcopy(model).to(dtype), loss, (x.to(dtype), y.to(dtype) if regression else y)
        )

    reference, objective = problem(torch.float64), problem(dtype).objective(*sizes)
    expected, tolerance = reference.sample_gradients, 1e-9 if dtype == torch.float64 else 1e-4
    rows, norms, gram, second, variance, ggn, root, hessian = camber.collect(
        objective,
        camber.SampleGradients(),
        camber.SampleSquaredNorms(),
        camber.SampleGram(),
        camber.SecondMoment(),
        camber.Variance(),
        camber.DiagGGN(),
        camber.SqrtGGN(),
        camber.DiagHessian(),
    )
    assert_near(flat(rows, 1), expected, tolerance)
    assert_near(sum(norms.values()), expected.square().sum(1), tolerance)
    assert_near(gram, expected @ expected.T, tolerance)
    assert_near(flat(second), expected.square().mean(0), tolerance)
    assert_near(flat(variance), expected.var(0, correction=0), tolerance)
    assert_near(flat(ggn), reference.ggn.diagonal(), tolerance)
    assert_near(flat(root, 2).square().sum((0, 1)), reference.ggn.diagonal(), tolerance)
    assert_near(
        flat(hessian), camber.Hessian(reference.objective()).to_dense().diagonal(), tolerance
    )


def counting(self, x):
    return x * self.calls.add_(1)


def written_in_place(self, x):
    hidden = self.cell(x)
    hidden[:, 0] *= 2
    return hidden.add_(x)


def averaging(self, x):
    with torch.no_grad():
        self.average.mul_(0.5).add_(self.cell.bias)
    return self.cell(x) + self.average


def with_buffer(run, name, value, **parts):
    module = Net(run, **parts)
    module.register_buffer(name, value)
    return module


WRITERS = [
    lambda: with_buffer(counting, "calls", torch.zeros(())),
    lambda: with_buffer(averaging, "average", torch.ones(WIDTH), cell=nn.Linear(WIDTH, WIDTH)),
    lambda: Net(written_in_place, cell=nn.Linear(WIDTH, WIDTH)),
]
COUPLINGS = [
    lambda x: x.mean(0),
    lambda x: x.detach().roll(1, 0),
    lambda x: x.softmax(0),
    lambda x: F.batch_norm(x, None, None, training=True),
]


@settings(max_examples=40)
@given(
    layers=st.lists(st.sampled_from(LAYERS + WRITERS * 3), min_size=1, max_size=3),
    coupling=st.sampled_from(COUPLINGS),
    strength=st.sampled_from([1, 1e-5, 1e-10]),
    ratio=st.sampled_from([1e-6, 1, 1e6]),
    seed=st.integers(0, 1000),
)
@pytest.mark.slow
def test_a_model_that_writes_and_later_couples_its_samples(layers, coupling, strength, ratio, seed):
    def terms(output, target):
        squares = (output[:, 3] - target).square()
        return F.cross_entropy(output[:, :3], target, reduction="none") + ratio * squares

    def on_copies_of_the_buffers(model, batch):
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        return torch.func.functional_call(model, buffers, batch[0]), batch[1]

    def reference():
        return Problem(model, loss, batch, on_copies_of_the_buffers, terms)

    def loss(output, target):
        return terms(output, target).mean()

    torch.manual_seed(seed)
    body = nn.Sequential(*(build() for build in layers), nn.Flatten())
    model = nn.Sequential(body, nn.Linear(WIDTH * LENGTH, 4)).double().eval()
    batch = torch.randn(4, LENGTH, WIDTH).double(), torch.randint(3, (4,))
    objective = Problem(model, loss, batch).objective(micro_batch=2)
    before = copy.deepcopy(model.state_dict())

    rows, diagonal = camber.collect(objective, camber.SampleGradients(), camber.DiagGGN())
    assert_near(flat(rows, 1), reference().sample_gradients)
    # Each head's bias sees one of the terms alone, and must be right at its own scale.
    expected = reference().ggn.diagonal()
    assert_near(flat(diagonal), expected)
    assert_near(diagonal["1.bias"][:3], expected[-4:-1])
    assert_near(diagonal["1.bias"][3:], expected[-1:])

    body.register_forward_hook(lambda _, inputs, x: x + strength * coupling(x))
    found = flat(camber.collect(objective, camber.Gradient()))
    assert_near(found, reference().gradient(), 1e-13)
    with pytest.raises(camber.CamberError, match="affect each other"):
        camber.collect(objective, camber.SampleGradients())
    assert all(torch.equal(model.state_dict()[name], old) for name, old in before.items())
