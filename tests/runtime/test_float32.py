"""float32 keeps its precision, whatever the switches allow. Only some hardware acts on them."""

import copy
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.backends import cuda, cudnn, mkldnn

import camber
from tests.reference import Net, assert_near, classification, flat, mlp

KERNELS = cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv


@pytest.fixture
def _with_a_gpu(monkeypatch):
    """cuDNN's switches exist in every build, and camber sets them once a GPU is in use."""
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)


def switches():
    return [kernel.fp32_precision for kernel in KERNELS]


@contextmanager
def lowered(way):
    if way == "level":
        torch.set_float32_matmul_precision("medium")
    elif way == "kernel":
        cuda.matmul.fp32_precision = "tf32"
    elif way == "everywhere":
        torch.backends.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for owner in (torch.backends, cuda.matmul, mkldnn.matmul):
            owner.fp32_precision = "none"


every_way = pytest.mark.parametrize("way", ["default", "level", "kernel", "everywhere"])


def results(model, batch, vector):
    objective = camber.Objective(model, nn.CrossEntropyLoss(), batch, micro_batch=24)
    variance, kronecker = camber.collect(objective, camber.Variance(), camber.KFLR())
    hessian = camber.Hessian(objective)
    blocks = camber.hbp.curvature(objective)
    products = [operator @ vector for operator in (hessian, camber.GGN(objective), blocks)]
    products += [kronecker @ vector, kronecker.inverse(1.0) @ vector]
    return flat(variance), *products, camber.trace(hessian, 12).value


@every_way
@pytest.mark.slow
def test_results_have_the_accuracy_of_float32(way):
    layers = nn.Conv2d(16, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.Tanh(), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(128, 8))
    x, y = torch.randn(64, 16, 6, 6), torch.randint(8, (64,))
    vector = torch.randn(sum(p.numel() for p in model.parameters()))
    expected = results(copy.deepcopy(model).double(), (x.double(), y), vector)
    with lowered(way):
        for pair in zip(results(model, (x, y), vector), expected, strict=True):
            assert_near(*pair, 2e-5)


def loss_of(model, samples):
    objective = camber.Objective(model, nn.CrossEntropyLoss(), classification(samples))
    return camber.collect(objective, camber.Loss())


@every_way
@pytest.mark.usefixtures("_with_a_gpu")
def test_the_switches_are_off_during_a_call_and_come_back(way):
    def run(self, x):
        seen.update(switches())
        if len(x) > 7:
            raise ArithmeticError
        return self.body(x)

    seen, model = set(), Net(run, body=mlp())
    with lowered(way):
        before = switches()
        loss_of(model, 7)
        assert switches() == before
        with pytest.raises(ArithmeticError):
            loss_of(model, 8)
        assert switches() == before
    assert seen
    assert seen <= {"none", "ieee"}


@pytest.mark.usefixtures("_with_a_gpu")
def test_a_model_may_read_the_older_switches():
    def run(self, x):
        seen.add((cudnn.allow_tf32, cuda.matmul.allow_tf32))
        with cudnn.flags(enabled=False):
            return self.body(x)

    seen, model = set(), Net(run, body=mlp())
    with lowered("level"):
        loss_of(model, 7)
        assert (cudnn.allow_tf32, torch.get_float32_matmul_precision()) == (True, "medium")
    assert seen == {(False, False)}
