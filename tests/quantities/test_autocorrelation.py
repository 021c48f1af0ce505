"""A 3 × 3 convolution's input factor from the autocorrelation, on any x86 CPU and at any size."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.nn import functional as F

import camber
from camber.objective import onednn
from camber.quantities.kronecker import autocorrelation, factors
from tests.reference import Net, assert_near


@pytest.fixture(autouse=True)
def _preferred(monkeypatch, device):
    if device.type != "cpu" or not torch.backends.mkl.is_available():
        pytest.skip("oneDNN stands in for MKL alone")
    monkeypatch.setattr(onednn, "_outruns_blas", lambda: True)


@pytest.fixture
def _always(monkeypatch):
    monkeypatch.setattr(autocorrelation, "_SHORTEST_SIDE", 1)
    monkeypatch.setattr(autocorrelation, "_FEWEST_ENTRIES", 0)
    monkeypatch.setattr(autocorrelation, "_ROWS_FOR_A_CHANNEL", 1)


def input_factor(model, images, batch=None):
    """That of the first weight, and whether it came from the autocorrelation."""
    data = [(x, model(x).detach()) for x in images.split(batch or len(images))]
    with mock.patch.object(
        factors, "add_by_autocorrelation", wraps=factors.add_by_autocorrelation
    ) as add:
        operator = camber.collect(camber.Objective(model, nn.MSELoss(), data), camber.KFAC())
    return operator.parts[0].factors[1].double(), add.called


def mean_outer_product(images, kernel=3, padding=1, **window):
    patches = F.unfold(images.double(), kernel, padding=padding, **window).mT.flatten(0, 1)
    return patches.T @ patches / len(patches)


def assert_each_entry_near(found, expected):
    """In units of its row's and its column's size, so that a row of zeros must be exact."""
    sizes = expected.diagonal().sqrt()
    assert ((found - expected).abs() <= 1e-5 * sizes.outer(sizes)).all()


@pytest.mark.usefixtures("_always")
@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(6, 9), st.integers(3, 9), st.integers(3, 9), st.integers(1, 9)),
    edges=st.tuples(*[st.sampled_from([0.0, 1.0, 1e4])] * 4),
    inside=st.sampled_from([0.0, 1.0]),
    batch=st.sampled_from([None, 3]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_every_entry_keeps_its_digits(shape, edges, inside, batch, layout):
    torch.manual_seed(0)
    scales = torch.full(shape[2:], inside)
    scales[0], scales[-1], scales[:, 0], scales[:, -1] = edges
    images = torch.randn(shape) + 1
    images[:, 1:] *= scales
    layer = nn.Conv2d(shape[1], 2, 3, padding=1)
    found, is_taken = input_factor(layer, images.contiguous(memory_format=layout), batch)
    assert is_taken
    assert_each_entry_near(found, mean_outer_product(images))


def test_long_sums_at_a_size_where_it_pays():
    images = torch.rand(70, 16, 32, 32)
    images[:, 0, 1:] = 0
    found, is_taken = input_factor(nn.Conv2d(16, 2, 3, padding=1), images)
    assert is_taken
    assert_each_entry_near(found, mean_outer_product(images))
    assert_near(found, found.T, 1e-6)


@pytest.mark.usefixtures("_always")
def test_a_layer_that_is_used_at_two_sizes():
    def run(self, x):
        return self.layer(x).mean((2, 3)) + self.layer(x[:, :, ::2, ::2]).mean((2, 3))

    images = torch.randn(4, 3, 8, 8)
    found, is_taken = input_factor(Net(run, layer=nn.Conv2d(3, 2, 3, padding=1)), images)
    assert is_taken
    large, small = mean_outer_product(images), mean_outer_product(images[:, :, ::2, ::2])
    assert_each_entry_near(found, (4 * large + small) / 5)


@pytest.mark.usefixtures("_always")
@pytest.mark.parametrize(
    ("kernel", "window"),
    [
        (3, {"padding": 0}),
        (3, {"padding": (1, 2)}),
        (3, {"padding": 1, "stride": (1, 2)}),
        (3, {"padding": 1, "dilation": 2}),
        ((3, 2), {"padding": 1}),
    ],
)
def test_other_windows_take_the_patches(kernel, window):
    images = torch.randn(4, 3, 8, 8)
    found, is_taken = input_factor(nn.Conv2d(3, 2, kernel, **window), images)
    assert not is_taken
    assert_each_entry_near(found, mean_outer_product(images, kernel, **window))
