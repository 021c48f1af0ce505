"""The names that BackPACK's clients import, and laplace-torch with only its imports changed."""

import copy
import gc
import importlib
import inspect
import re
import weakref
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from camber import CamberError, CamberWarning
from camber.compat.backpack import backpack, extend, extensions as ext, memory_cleanup
from camber.compat.backpack.context import CTX
from camber.compat.backpack.core.derivatives.convnd import weight_jac_t_save_memory
from camber.compat.backpack.extensions.backprop_extension import BackpropExtension
from tests.compat.references import close

pytestmark = pytest.mark.filterwarnings(
    "ignore:Full backward hook", "ignore:Using backward.. with create_graph"
)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("curvature", "Curvature"),
        ("secondorder.hbp", "Curvature"),
        ("secondorder.hbp", "LossHessianStrategy"),
        ("secondorder.hbp.hbp_options", "BackpropStrategy"),
        ("secondorder.hbp.hbp_options", "ExpectationApproximation"),
    ],
)
def test_the_options_of_hbp(path, name):
    theirs = getattr(pytest.importorskip(f"backpack.extensions.{path}"), name)
    ours = getattr(importlib.import_module(f"camber.compat.backpack.extensions.{path}"), name)
    for key, value in vars(theirs).items():
        if key.isupper() and isinstance(value, str | list):
            assert getattr(ours, key) == value


def test_the_context_can_be_read():
    outer = ext.BatchGrad()
    with backpack(outer, retain_graph=True), weight_jac_t_save_memory(save_memory=True):
        with backpack():
            assert not CTX.is_extension_active(BackpropExtension)
        assert CTX.get_active_exts() == (outer,)
        assert CTX.get_retain_graph()
    assert CTX.get_active_exts() == ()


def test_removed_hooks_leave_a_plain_model_and_no_stale_result():
    model, x = extend(nn.Linear(2, 1)), torch.randn(3, 2)
    for _ in range(2):
        with backpack(ext.BatchGrad()):
            extend(model)(x).sum().backward()
        close(model.weight.grad_batch[:, 0], x)
        CTX.remove_hooks()
        assert model(x).grad_fn.name() == "AddmmBackward0"
        with pytest.warns(CamberWarning, match="extend"), backpack(ext.BatchGrad()):
            model(x).sum().backward()
        assert not hasattr(model.weight, "grad_batch")


def test_memory_cleanup_frees_the_graph():
    model, x = extend(nn.Linear(2, 1)), torch.randn(3, 2)
    memory = weakref.ref(x.untyped_storage())
    with backpack(ext.HMP()):
        model(x).square().sum().backward()
    del x
    assert memory() is not None
    memory_cleanup(model)
    gc.collect()
    assert memory() is None


def test_an_extension_with_rules_for_layers_is_refused():
    class Own(BackpropExtension):
        def __init__(self):
            super().__init__(savefield="own", module_exts={}, fail_mode="ERROR")

    with pytest.raises(CamberError, match="extension_hook"):
        Own()


@pytest.fixture
def backends(curvlinops):
    """laplace-torch's module of BackPACK backends as it is, and with camber's name imported."""
    original = pytest.importorskip("laplace.curvature.backpack")
    source, count = re.subn(
        r"(?m)^from backpack\b", "from camber.compat.backpack", inspect.getsource(original)
    )
    assert count == 3
    changed = ModuleType("laplace_on_camber")
    exec(source, vars(changed))
    torch.set_default_dtype(torch.float64)
    yield original, changed
    torch.set_default_dtype(torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize("weights", ["all", "last_layer"])
@pytest.mark.parametrize(
    ("backend", "structure"),
    [("GGN", "full"), ("GGN", "kron"), ("GGN", "diag"), ("EF", "full"), ("EF", "diag")],
)
def test_laplace(backends, backend, structure, weights, likelihood):
    from laplace import Laplace

    model = nn.Sequential(nn.Conv1d(2, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(4, 3))
    y = torch.randint(3, (10,)) if likelihood == "classification" else torch.randn(10, 3)
    loader, x = DataLoader(TensorDataset(torch.randn(10, 2, 3), y), 6), torch.randn(4, 2, 3)

    def run(module):
        chosen = getattr(module, f"BackPack{backend}")
        posterior = Laplace(
            copy.deepcopy(model),
            likelihood,
            weights,
            structure,
            backend=chosen,
            enable_backprop=True,
        )
        posterior.fit(loader)
        inputs = x.clone().requires_grad_()
        prediction = posterior(inputs)
        spread = prediction if likelihood == "classification" else prediction[1]
        (derivative,) = torch.autograd.grad(spread.square().sum(), inputs)
        assert derivative.any()
        return posterior.log_marginal_likelihood(), spread, derivative

    for expected, found in zip(*map(run, backends), strict=True):
        close(found.detach(), expected.detach(), 1e-8)
